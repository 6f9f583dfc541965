"""Dask arrays, however they are chunked, as blocks of whole rows of bounded size."""

import bisect
import itertools
import math
from collections import ChainMap, Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, DataNode, GraphNode
from dask.typing import Key

from daskdim.blocks.execution import Runner, new_key, share
from daskdim.blocks.source import (
    BLOCK_ELEMENTS,
    NARROWEST,
    Block,
    Numbering,
    Source,
    as_plain_array,
    as_table,
    join,
    largest_block,
    split,
)
from daskdim.blocks.staging import staged
from daskdim.core.rows import Array, Rows

SLAB_BYTES = 1 << 28  # the most that is read at once to complete some rows: four blocks
FEWEST_BLOCKS = 16  # small chunks are joined, but not so far that workers would idle
MOST_JOINED = 256  # chunks that one task reads in turn: some seconds of waiting, on an object store

Window = tuple[slice, ...]
Pieces = list[tuple[Window, Key]]  # the chunks that make up a block of one array, and where they lie in it


@dataclass(frozen=True)
class Grid:
    """Finds the window of a block from its index."""

    chunks: tuple[tuple[int, ...], ...]

    def window(self, block_id: Sequence[Any]) -> tuple[slice, ...]:
        return tuple(slice(edges[index], edges[index + 1]) for edges, index in zip(self._edges, block_id))

    def chunks_in(self, window: Window) -> list[tuple[int, ...]]:
        """The indices of the chunks that start in a window of the leading axes."""
        starts = [range(len(axis)) for axis in self.chunks]
        for axis, (span, edges) in enumerate(zip(window, self._edges)):
            first = bisect.bisect_left(edges, span.start)
            starts[axis] = range(first, bisect.bisect_left(edges, span.stop, first + 1))
        return list(itertools.product(*starts))

    def nests_in(self, coarser: Grid) -> bool:
        """Whether no chunk crosses an edge of the other's."""
        return all(set(theirs) <= set(own) for own, theirs in zip(self._edges, coarser._edges))

    @cached_property
    def _edges(self) -> list[list[int]]:
        return [list(itertools.accumulate(axis, initial=0)) for axis in self.chunks]


@dataclass(frozen=True, eq=False)
class ChunkedBlocks:
    """The blocks of a `source`, on a `grid` in which the chunks of the `arrays` nest.

    Those are the source's, and then its weights if they are a Dask array. `scratch` holds the temporary
    stores that they read. Tasks are made only for the blocks asked for, since there may be millions.
    """

    source: Source
    grid: Grid
    arrays: list[tuple[da.Array, Grid]]
    n_chunks: int
    scratch: list[Any]

    @staticmethod
    def of(source: Source, runner: Runner) -> ChunkedBlocks:
        require_classic_arrays()
        ndim, chunks = len(source.shape), _block_chunks(source, runner.threads)
        arrays, scratch = list(source.arrays), []
        for index, array in enumerate(arrays):
            if runner.client is None and is_scattered(array, chunks):  # a cluster's workers spill for themselves
                dense = array.map_blocks(as_plain_array, source.dtype, meta=np.empty((0,) * array.ndim, array.dtype))
                arrays[index], folder = staged(dense, [max(axis) for axis in chunks], runner)
                chunks = list(arrays[index].chunks[:ndim])
                scratch.append(folder)
        if isinstance(source.weights, da.Array):
            arrays.append(da.broadcast_to(source.weights, source.shape))
        grid, n_chunks = Grid(tuple(chunks)), sum(array.npartitions for array in arrays)
        for index, array in enumerate(arrays):
            if not Grid(array.chunks).nests_in(grid) or is_scattered(array, chunks):
                arrays[index] = array.rechunk((*chunks, *array.shape[ndim:]))
        return ChunkedBlocks(source, grid, [(array, Grid(array.chunks)) for array in arrays], n_chunks, scratch)

    def __len__(self) -> int:
        return math.prod(map(len, self.grid.chunks))

    def __getitem__(self, span: slice) -> list[Block]:
        counts = [len(axis) for axis in self.grid.chunks]
        windows = [self.grid.window(np.unravel_index(number, counts)) for number in range(len(self))[span]]
        pieces = [[_pieces_in(window, array.name, grid) for array, grid in self.arrays] for window in windows]
        wanted = [key for block in pieces for own in block for _, key in own]
        # All arrays at once, since they may share tasks.
        merged = HighLevelGraph.merge(*(array.__dask_graph__() for array, _ in self.arrays))
        tasks = dict(self.arrays[0][0].__dask_optimize__(merged, list(set(wanted))))
        own_tasks = _take_own_tasks(tasks, wanted)
        reads = [
            [[(place, own_tasks.get(key) or Alias(key)) for place, key in own] for own in block] for block in pieces
        ]
        needs = [{key for own in block for _, read in own for key in read.dependencies} for block in reads]
        # The constants that blocks share are one node: Dask spreads tasks evenly only if they need few others.
        uses = Counter(itertools.chain(*needs))
        constants = {key: tasks[key]() for key in uses if isinstance(tasks.get(key), DataNode)}
        common = share(
            "constants", (self.source.numbering, {key: constants[key] for key in constants if uses[key] > 1})
        )
        layer = new_key("chunks")
        graph = HighLevelGraph.from_collections(layer, tasks)
        blocks = []
        for window, own, keys in zip(windows, reads, needs):
            known = {key: constants[key] for key in keys if key in constants and uses[key] == 1}
            results = [key for key in keys if key not in constants]
            reader = _BlockReader(
                window, own, known, results, self.source.dtype, self._weights_in(window), self._is_weighted
            )
            blocks.append(Block(reader, (common, *(Delayed(key, graph, layer=layer) for key in results)), not results))
        return blocks

    @property
    def _is_weighted(self) -> bool:
        return self.source.weights is not None

    def _weights_in(self, window: Window) -> Array | None:
        """The window of weights that are in memory, without broadcasting them."""
        if self.source.weights is None or isinstance(self.source.weights, da.Array):
            return None
        weights = np.array(self.source.weights, copy=None, ndmin=len(window))
        return weights[tuple(span if size > 1 else slice(None) for span, size in zip(window, weights.shape))]


def _block_chunks(source: Source, threads: int) -> list[tuple[int, ...]]:
    """The sample chunks, cut if they are large and joined if they are small."""
    chunks = [tuple(filter(None, axis)) or (0,) for axis in sample_chunks(source)]
    most_rows = max(1, BLOCK_ELEMENTS // max(source.n_features, NARROWEST))
    if largest_block(chunks) > 2 * most_rows:
        chunks = split(chunks, most_rows)
    share = source.n_samples // max(FEWEST_BLOCKS, 2 * threads)
    return join(chunks, min(most_rows, share, MOST_JOINED * largest_block(chunks)))


def _pieces_in(window: Window, name: str, grid: Grid) -> Pieces:
    pieces: list[tuple[Window, Any]] = []
    origin = [span.start for span in window] + [0] * (len(grid.chunks) - len(window))
    for index in grid.chunks_in(window):
        place = tuple(slice(span.start - start, span.stop - start) for span, start in zip(grid.window(index), origin))
        pieces.append((place, (name, *index)))
    return pieces


def _take_own_tasks(tasks: dict[Key, Any], wanted: Sequence[Key]) -> dict[Key, GraphNode]:
    """Take out of a graph the tasks of those `wanted` chunks that need only constants, and that no other task needs.

    A block's task then runs them itself. Small chunks are so joined where they are read, and never travel.
    """
    if not all(isinstance(node, GraphNode) for node in tasks.values()):
        return {}
    uses = Counter(itertools.chain(wanted, *(node.dependencies for node in tasks.values())))
    taken = {}
    for key in wanted:
        chain = [key]
        while isinstance(node := tasks.get(chain[-1]), Alias):
            chain.append(node.target)
        is_own = node is not None and all(uses[link] == 1 for link in chain)
        if is_own and node is not None and all(isinstance(tasks.get(need), DataNode) for need in node.dependencies):
            taken[key] = node
            for link in chain:
                del tasks[link]
    return taken


@dataclass(frozen=True, eq=False)
class _BlockReader:
    """Makes the rows of a `window` by running, for each array, the tasks of its chunks (`reads`).

    Those need the common constants, their own `constants`, and the results of `keys`. Where the rows are
    `weighted` but there are no `weights`, those are the last array.
    """

    window: Window
    reads: list[list[tuple[Window, GraphNode]]]
    constants: dict[Key, Any]
    keys: list[Key]
    dtype: np.dtype[Any]
    weights: Array | None
    weighted: bool

    def __call__(self, common: tuple[Numbering, dict[Key, Any]], *results: Any) -> Rows:
        numbering, known = common[0], ChainMap(dict(zip(self.keys, results)), self.constants, common[1])
        shape = [span.stop - span.start for span in self.window]
        pieces = [self._joined(own, known) for own in self.reads]
        weights = None
        if self.weighted:
            weights = pieces.pop() if self.weights is None else np.broadcast_to(self.weights, shape)
        return numbering.rows(self.window, as_table(pieces, len(shape), self.dtype), weights)

    def _joined(self, reads: list[tuple[Window, GraphNode]], known: Mapping[Key, Any]) -> Array:
        chunks = (as_plain_array(read(known), self.dtype) for _, read in reads)
        first = next(chunks)
        if len(reads) == 1:
            return first
        shape = [span.stop for span in reads[-1][0]]
        joined = np.empty_like(first, np.result_type(first, self.dtype), shape=shape)  # in the chunks' memory order
        for (place, _), chunk in zip(reads, itertools.chain([first], chunks)):
            joined[place] = chunk
        return joined


def sample_chunks(source: Source) -> list[tuple[int, ...]]:
    """The chunks of the widest array, which would be the dearest to change."""
    return list(source.arrays[int(np.argmax(source.widths))].chunks[: len(source.shape)])


def whole_rows(array: da.Array, chunks: Sequence[tuple[int, ...]]) -> da.Array:
    """The array in these sample chunks, with its features along one last axis."""
    ndim = len(chunks)
    joined = array.rechunk((*chunks, *((size,) for size in array.shape[ndim:])))
    return joined.reshape((*array.shape[:ndim], math.prod(array.shape[ndim:])))


def is_scattered(array: da.Array, chunks: Sequence[tuple[int, ...]]) -> bool:
    """Whether completing the rows of one block would hold many of the array's chunks, and too much."""
    spans = [max(*own, *wanted) for own, wanted in zip(array.chunks, chunks)]
    slab = math.prod(spans) * math.prod(array.shape[len(chunks) :])
    return slab * array.dtype.itemsize > SLAB_BYTES and slab > 2 * largest_block(array.chunks)


def require_classic_arrays() -> None:
    if da.array_expr_enabled():
        raise ValueError(
            "daskdim cannot use Dask arrays with query planning. Switch it off before dask.array is first imported: "
            "set the environment variable DASK_ARRAY__QUERY_PLANNING=False, also for any workers, or call "
            "dask.config.set({'array.query-planning': False})."
        )
