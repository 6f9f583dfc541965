"""Dask arrays, however they are chunked, as blocks of whole rows of bounded size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from tempfile import TemporaryDirectory
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from daskdim.blocks.execution import Runner, new_key
from daskdim.blocks.source import BLOCK_ELEMENTS, NARROWEST, Numbering, Source, as_table, join, largest_block, split
from daskdim.core.rows import Array, Rows

SLAB_BYTES = 1 << 28  # the most that is read at once to complete some rows
FEWEST_BLOCKS = 16  # small chunks are joined, but not so far that workers would idle


@dataclass(frozen=True)
class Grid:
    """Finds the window of a block from its index."""

    chunks: tuple[tuple[int, ...], ...]

    def window(self, block_id: Sequence[int]) -> tuple[slice, ...]:
        return tuple(slice(edges[index], edges[index + 1]) for edges, index in zip(self._edges, block_id))

    @cached_property
    def _edges(self) -> list[list[int]]:
        return [list(itertools.accumulate(axis, initial=0)) for axis in self.chunks]


@dataclass(frozen=True)
class _RowMaker:
    grid: Grid
    numbering: Numbering
    dtype: np.dtype[Any]
    weighted: bool

    def __call__(self, *pieces: Array, block_id: Sequence[int] = ()) -> Rows:
        values = as_table(pieces[:-1] if self.weighted else pieces, len(self.grid.chunks), self.dtype)
        return self.numbering.rows(self.grid.window(block_id), values, pieces[-1] if self.weighted else None)


def blocks_of(source: Source, runner: Runner) -> tuple[list[Delayed], list[TemporaryDirectory[str]]]:
    """Tasks that give the source's rows, and the temporary stores that they read, if any."""
    require_classic_arrays()
    ndim, width = len(source.shape), max(source.n_features, NARROWEST)
    chunks = sample_chunks(source)
    if largest_block(chunks) * width > 2 * BLOCK_ELEMENTS:
        chunks = split(chunks, max(1, BLOCK_ELEMENTS // width))
    chunks = join(chunks, min(BLOCK_ELEMENTS // width, source.n_samples // FEWEST_BLOCKS))
    arrays, scratch = list(source.arrays), []
    for index, array in enumerate(arrays):
        if runner.client is None and is_scattered(array, chunks):  # a cluster's workers spill for themselves
            scratch.append(TemporaryDirectory(prefix="daskdim-", dir=dask.config.get("temporary-directory", None)))
            arrays[index] = _staged(array, [max(axis) for axis in chunks], scratch[-1].name, runner)
            chunks = list(arrays[index].chunks[:ndim])
    if source.weights is not None:
        arrays.append(da.broadcast_to(da.asarray(source.weights), source.shape))
    maker = _RowMaker(Grid(tuple(chunks)), source.numbering, source.dtype, source.weights is not None)
    rows = da.map_blocks(
        maker,
        *(whole_rows(array, chunks) for array in arrays),
        name=new_key("rows"),
        chunks=(*chunks, (1,)),
        meta=np.empty((0,) * (ndim + 1), object),
    )
    return list(rows.to_delayed().ravel()), scratch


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


def _staged(array: da.Array, block: list[int], folder: str, runner: Runner) -> da.Array:
    """Copy the array once to an uncompressed store whose pieces suit both its chunks and the blocks."""
    import zarr

    ndim = len(block)
    spans = [min(-(-max(own) // size) * size, sum(own)) for own, size in zip(array.chunks, block)]
    groups = [max(axis) for axis in join(array.chunks[ndim:], BLOCK_ELEMENTS // math.prod(spans))]
    store: Any = zarr.create_array(
        folder,
        shape=array.shape,
        chunks=(*block, *groups),
        dtype=array.dtype,
        compressors=None,
        config={"write_empty_chunks": True},
    )
    writes = da.store(array.rechunk((*spans, *groups)), store, lock=False, compute=False)
    runner.compute("rechunk", writes)
    return da.from_zarr(store, chunks=(*block, *array.shape[ndim:]))


def require_classic_arrays() -> None:
    if da.array_expr_enabled():
        raise ValueError("daskdim needs Dask's default arrays. Unset the Dask option 'array.query-planning'.")
