"""A function of each row as a lazy Dask array, in the input's sample chunks and in bounded memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed

from daskdim.blocks.chunked import (
    SLAB_BYTES,
    Grid,
    is_scattered,
    require_classic_arrays,
    sample_chunks,
    whole_rows,
)
from daskdim.blocks.execution import active_client, new_key, on_one_core, share
from daskdim.blocks.source import Numbering, Source, as_table, split, windows_of
from daskdim.core.rows import Array
from daskdim.core.standardiser import RowMap


def apply_lazily(name: str, source: Source, row_map: RowMap) -> da.Array:
    require_classic_arrays()
    chunks, model = sample_chunks(source), share("model", row_map)
    axes = tuple(range(len(chunks)))
    new_axes = dict(enumerate(row_map.shape, start=-len(row_map.shape)))

    def mapped(function: Callable[..., Array], inputs: Sequence[tuple[Any, tuple[int, ...] | None]]) -> da.Array:
        return da.blockwise(
            function,
            (*axes, *new_axes),
            *(model, None, *(item for pair in inputs for item in pair)),
            new_axes=new_axes,
            align_arrays=False,
            name=new_key(name),
            meta=np.empty((0,) * (len(axes) + len(new_axes)), row_map.dtype),
        )

    def indices(pieces: Sequence[tuple[int, ...]]) -> list[tuple[da.Array, tuple[int, ...]]]:
        return [(da.arange(size, chunks=(pieces[axis],)), (axis,)) for axis, size in enumerate(source.shape)]

    scattered = any(is_scattered(array, chunks) for array in source.arrays)
    if scattered and row_map.standardiser.basis is not None:
        sums = [_partial_sums(part, chunks, model, row_map) for part in source.transposed()]
        totals = (sum(sums[1:], sums[0]), (*axes, len(axes)))
        reread = share("source", _SlabMap(source, None if active_client() else "synchronous"))
        return mapped(_from_sums, [(reread, None), totals, *indices(chunks)])
    if scattered and active_client() is None:  # a cluster's workers spill for themselves
        slabs = split(chunks, _slab_rows(source))
        return mapped(_SlabMap(source, "synchronous"), indices(slabs)).rechunk((*chunks, *row_map.shape))
    inputs = [(whole_rows(array, chunks), (*axes, len(axes) + index)) for index, array in enumerate(source.arrays)]
    return mapped(partial(_on_only_chunks, source.dtype, len(axes)), inputs)


def _on_pieces(dtype: Any, ndim: int, row_map: RowMap, *pieces: Array) -> Array:
    results = on_one_core(row_map, as_table(pieces, ndim, dtype))
    return results.reshape((*pieces[0].shape[:ndim], *row_map.shape))


def _on_only_chunks(dtype: Any, ndim: int, row_map: RowMap, *along_features: list[Array]) -> Array:
    """Each array has one chunk along its features. Asked to concatenate those, Dask would copy it."""
    return _on_pieces(dtype, ndim, row_map, *(chunk for (chunk,) in along_features))


@dataclass(frozen=True, eq=False)
class _SlabMap:
    """Reads a slab of whole rows by itself. In one graph, Dask would keep every chunk for the next slab."""

    source: Source
    scheduler: str | None

    def __call__(self, row_map: RowMap, *indices: Array) -> Array:
        window = tuple(slice(each[0], each[-1] + 1) if len(each) else slice(0) for each in indices)
        pieces = dask.compute(*(array[window] for array in self.source.arrays), scheduler=self.scheduler)
        return _on_pieces(self.source.dtype, len(window), row_map, *pieces)


def _from_sums(row_map: RowMap, reread: _SlabMap, sums: list[Array], *indices: Array) -> Array:
    """A block's results from its total of `partial_sums`. Slabs with a gap to estimate are read again, whole."""
    shape, table = sums[0].shape[:-1], sums[0].reshape(-1, sums[0].shape[-1])
    results = on_one_core(row_map.from_sums, table).reshape((*shape, *row_map.shape))
    unfinished = row_map.standardiser.needs_estimate(table).reshape(shape)
    for window in windows_of(split([(size,) for size in shape], _slab_rows(reread.source))):
        if unfinished[window].any():
            results[window] = reread(row_map, *(each[span] for each, span in zip(indices, window)))
    return results


def _slab_rows(source: Source) -> int:
    return max(1, SLAB_BYTES // (source.n_features * source.dtype.itemsize))


@dataclass(frozen=True)
class _BlockSums:
    """A chunk's share in the coordinates. Its leading axes are features, which `numbering` identifies."""

    grid: Grid
    numbering: Numbering
    dtype: Any

    def __call__(self, piece: Array, row_map: RowMap, block_id: Sequence[int] = ()) -> Array:
        ndim = len(self.grid.chunks)
        features = self.numbering.positions(self.grid.window(block_id))
        sums = on_one_core(row_map.standardiser.partial_sums, as_table([piece], ndim, self.dtype).T, features)
        return sums.reshape((1,) * ndim + piece.shape[ndim:-1] + sums.shape[-1:])


def _partial_sums(features: Source, chunks: Sequence[tuple[int, ...]], model: Delayed, row_map: RowMap) -> da.Array:
    """One array's share in the coordinates of each row, added up over its feature chunks."""
    array, ndim = features.arrays[0], len(features.shape)
    width = row_map.standardiser.width - row_map.standardiser.residual + 3
    shares = da.map_blocks(
        _BlockSums(Grid(array.chunks[:ndim]), features.numbering, features.dtype),
        array[..., None],
        model,
        name=new_key("partial-sums"),
        chunks=(*((1,) * count for count in array.numblocks[:ndim]), *array.chunks[ndim:], (width,)),
        meta=np.empty((0,) * (array.ndim + 1)),
    )
    return shares.sum(axis=tuple(range(ndim))).rechunk((*chunks, width))
