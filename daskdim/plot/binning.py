"""Ranges and counts of lazy points, a chunk at a time."""

from collections.abc import Callable
from functools import partial
from uuid import uuid4

import dask.array as da
import numpy as np
import xarray as xr

from daskdim.core.rows import Array

_TILE_ROWS = 1 << 18  # a few megabytes of points, however large the chunk


def chunked(array: xr.DataArray) -> da.Array:
    """In chunks, so that neither a large array nor an unread file is handled whole."""
    return (array.variable if array.chunks else array.variable.chunk("auto", name=f"daskdim-input-{uuid4().hex}")).data


def range_of(points: da.Array) -> Array:
    """(low, high) for each of two axes, with a margin."""
    extremes = _reduce_points(points, _extremes, np.maximum, np.full(4, -np.inf)).compute()
    low, high = -extremes[:2], extremes[2:]
    if not np.isfinite(extremes).all():
        raise ValueError("There is nothing to draw: every sample is masked.")
    margin = np.where(high > low, 0.02 * (high - low), 0.5)
    return np.column_stack([low - margin, high + margin])


def histogram(points: da.Array, box: Array, bins: int) -> da.Array:
    shape = (bins,) * len(box)
    counts = _reduce_points(points, partial(_count, box, shape), np.add, np.broadcast_to(0, bins ** len(box)))
    return counts.reshape(shape)


def _reduce_points(points: da.Array, of_tile: Callable[[Array], Array], merge: np.ufunc, start: Array) -> da.Array:
    """Tree-reduce the finite points (*samples, axis), of which `of_tile` sees a bounded (axis, n) at a time."""
    sample_axes = tuple(range(points.ndim - 1))
    parts = points.map_blocks(
        partial(_reduce_block, of_tile, merge, start),
        chunks=(*((1,) * count for count in points.numblocks[:-1]), (start.size,)),
        meta=np.empty((0,) * points.ndim, start.dtype),
        name=f"daskdim-picture-{uuid4().hex}",
    )
    return da.reduction(parts, merge.reduce, merge.reduce, sample_axes, dtype=start.dtype, split_every=8)


def _reduce_block(of_tile: Callable[[Array], Array], merge: np.ufunc, total: Array, block: Array) -> Array:
    points = block.reshape(-1, block.shape[-1])
    for first in range(0, len(points), _TILE_ROWS):
        tile = np.ascontiguousarray(points[first : first + _TILE_ROWS].T, float)
        total = merge(total, of_tile(tile.compress(np.isfinite(tile).all(axis=0), axis=1)))
    return total.reshape((1,) * (block.ndim - 1) + (-1,))


def _extremes(tile: Array) -> Array:
    return np.concatenate([-tile.min(axis=1, initial=np.inf), tile.max(axis=1, initial=-np.inf)])


def _count(box: Array, shape: tuple[int, ...], tile: Array) -> Array:
    """As `numpy.histogramdd`, but by arithmetic, which is several times faster than its search."""
    low, high = box[:, :1], box[:, 1:]
    inside = tile.compress(((low <= tile) & (tile <= high)).all(axis=0), axis=1)
    cells = np.minimum(((inside - low) * (shape[0] / (high - low))).astype(np.intp), shape[0] - 1)
    return np.bincount(np.ravel_multi_index(tuple(cells), shape), minlength=np.prod(shape))
