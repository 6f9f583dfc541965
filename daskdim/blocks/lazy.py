"""A function of each row as a lazy Dask array, in the input's sample chunks and in bounded memory."""

from __future__ import annotations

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
from daskdim.blocks.source import Numbering, Source, as_table, split
from daskdim.core.rows import Array
from daskdim.core.standardiser import RowMap


def apply_lazily(name: str, source: Source, row_map: RowMap) -> da.Array:
    require_classic_arrays()
    chunks, model = sample_chunks(source), share("model", row_map)
    axes = tuple(range(len(chunks)))
    new_axes = dict(enumerate(row_map.shape, start=-len(row_map.shape)))

    def mapped(function: Callable[..., Array], inputs: Sequence[tuple[da.Array, tuple[int, ...]]]) -> da.Array:
        return da.blockwise(
            function,
            (*axes, *new_axes),
            *(model, None, *(item for pair in inputs for item in pair)),
            new_axes=new_axes,
            align_arrays=False,
            name=new_key(name),
            meta=np.empty((0,) * (len(axes) + len(new_axes)), row_map.dtype),
        )

    def by_block(method: Callable[[RowMap, Array], Array], arrays: Sequence[da.Array], dtype: Any) -> da.Array:
        inputs = [(whole_rows(array, chunks), (*axes, len(axes) + index)) for index, array in enumerate(arrays)]
        return mapped(partial(_on_only_chunks, _BlockMap(method, len(axes), dtype)), inputs)

    scattered = any(is_scattered(array, chunks) for array in source.arrays)
    if scattered and row_map.standardiser.basis is not None:
        sums = [_partial_sums(part, chunks, model, row_map) for part in source.transposed()]
        return by_block(RowMap.from_sums, [sum(sums[1:], sums[0])], float)
    if scattered and active_client() is None:  # a cluster's workers spill for themselves
        slabs = split(chunks, max(1, SLAB_BYTES // (source.n_features * source.dtype.itemsize)))
        indices = [(da.arange(size, chunks=(slabs[axis],)), (axis,)) for axis, size in enumerate(source.shape)]
        return mapped(_SlabMap(source), indices).rechunk((*chunks, *row_map.shape))
    return by_block(RowMap.__call__, source.arrays, source.dtype)


def _on_only_chunks(function: Callable[..., Array], row_map: RowMap, *along_features: list[Array]) -> Array:
    """Each array has one chunk along its features. Asked to concatenate those, Dask would copy it."""
    return function(row_map, *(chunk for (chunk,) in along_features))


@dataclass(frozen=True)
class _BlockMap:
    method: Callable[[RowMap, Array], Array]
    ndim: int
    dtype: Any

    def __call__(self, row_map: RowMap, *pieces: Array) -> Array:
        results = on_one_core(self.method, row_map, as_table(pieces, self.ndim, self.dtype))
        return results.reshape((*pieces[0].shape[: self.ndim], *row_map.shape))


@dataclass(frozen=True, eq=False)
class _SlabMap:
    """Reads a slab of whole rows by itself. In one graph, Dask would keep every chunk for the next slab."""

    source: Source

    def __call__(self, row_map: RowMap, *indices: Array) -> Array:
        window = tuple(slice(each[0], each[-1] + 1) if len(each) else slice(0) for each in indices)
        pieces = dask.compute(*(array[window] for array in self.source.arrays), scheduler="synchronous")
        return _BlockMap(RowMap.__call__, len(window), self.source.dtype)(row_map, *pieces)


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
