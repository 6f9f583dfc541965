"""A function of each row as a lazy Dask array, in the input's sample chunks and in bounded memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.graph_manipulation import clone

from daskdim.kernels.frame import RowMap
from daskdim.kernels.rows import Array
from daskdim.passes.chunked import SLAB_BYTES, Grid, is_scattered, require_classic_arrays, sample_chunks, whole_rows
from daskdim.passes.execution import on_one_core, share
from daskdim.passes.source import Numbering, Source, as_table, split, windows_of


def apply_lazily(name: str, source: Source, row_map: RowMap) -> da.Array:
    require_classic_arrays()
    chunks, model = sample_chunks(source), share("model", row_map)

    def mapped(method: Callable[[RowMap, Array], Array], arrays: Sequence[da.Array], dtype: Any) -> da.Array:
        axes = tuple(range(len(chunks)))
        own = sample_chunks(Source(tuple(arrays), arrays[0].shape[: len(chunks)], source.numbering))
        new_axes = dict(enumerate(row_map.shape, start=-len(row_map.shape)))
        inputs = [
            item for index, array in enumerate(arrays) for item in (whole_rows(array, own), (*axes, len(axes) + index))
        ]
        return da.blockwise(
            _BlockMap(method, len(chunks), dtype),
            (*axes, *new_axes),
            *(model, None, *inputs),
            new_axes=new_axes,
            concatenate=True,
            align_arrays=False,
            name=f"daskdim-{name}-{uuid4().hex}",
            meta=np.empty((0,) * (len(axes) + len(new_axes)), row_map.dtype),
        )

    if not any(is_scattered(array, chunks) for array in source.arrays):
        return mapped(RowMap.__call__, source.arrays, source.dtype)
    if row_map.frame.basis is not None:
        sums = [_partial_sums(part, chunks, model, row_map) for part in source.transposed()]
        return mapped(RowMap.from_sums, [sum(sums[1:], sums[0])], float)
    # The rows must be whole, and cannot all be held: each slab of them reads the chunks for itself.
    slabs = split(chunks, max(1, SLAB_BYTES // (source.n_features * source.dtype.itemsize)))
    results = np.empty([len(axis) for axis in slabs] + [1] * len(row_map.shape), object)
    for index, window in enumerate(windows_of(slabs)):
        results.flat[index : index + 1] = _boxed(
            mapped(RowMap.__call__, [clone(array[window]) for array in source.arrays], source.dtype)
        )
    return da.block(results.tolist()).rechunk((*chunks, *row_map.shape))


def _boxed(array: da.Array) -> Array:
    box = np.empty(1, object)
    box[0] = array
    return box


@dataclass(frozen=True)
class _BlockMap:
    method: Callable[[RowMap, Array], Array]
    ndim: int
    dtype: Any

    def __call__(self, row_map: RowMap, *pieces: Array) -> Array:
        results = on_one_core(self.method, row_map, as_table(pieces, self.ndim, self.dtype))
        return results.reshape((*pieces[0].shape[: self.ndim], *row_map.shape))


@dataclass(frozen=True)
class _BlockSums:
    """A chunk's share in the coordinates. Its leading axes are features, which `numbering` identifies."""

    grid: Grid
    numbering: Numbering
    dtype: Any

    def __call__(self, piece: Array, row_map: RowMap, block_id: Sequence[int] = ()) -> Array:
        ndim = len(self.grid.chunks)
        features = self.numbering.positions(self.grid.window(block_id))
        sums = on_one_core(row_map.frame.partial_sums, as_table([piece], ndim, self.dtype).T, features)
        return sums.reshape((1,) * ndim + piece.shape[ndim:-1] + sums.shape[-1:])


def _partial_sums(features: Source, chunks: Sequence[tuple[int, ...]], model: Delayed, row_map: RowMap) -> da.Array:
    """One array's share in the coordinates of each row, added up over its feature chunks."""
    array, ndim = features.arrays[0], len(features.shape)
    width = row_map.frame.width - row_map.frame.residual + 3
    shares = da.map_blocks(
        _BlockSums(Grid(array.chunks[:ndim]), features.numbering, features.dtype),
        array[..., None],
        model,
        name="daskdim-partial-sums",
        chunks=(*((1,) * count for count in array.numblocks[:ndim]), *array.chunks[ndim:], (width,)),
        meta=np.empty((0,) * (array.ndim + 1)),
    )
    return shares.sum(axis=tuple(range(ndim))).rechunk((*chunks, width))
