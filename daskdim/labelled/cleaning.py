"""What xarray's decoder cannot do, done block by block: missing intervals, and scales that differ by band."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.core import indexing

from daskdim.core.rows import Array

Interval = tuple[Any, Any]


def cleaned(
    variable: xr.Variable, missing: Sequence[Interval], packing: tuple[Array, Array] | None, dtype: np.dtype[Any]
) -> xr.Variable:
    """The variable with NaN in the closed intervals `missing`, then times a scale and plus an offset, lazily.

    Each end, the scale and the offset is a number, or an array that broadcasts against the variable.
    """
    operands = [np.asarray(each, float) for pair in (packing or (1, 0), *missing) for each in pair]
    if variable.chunks is None:
        return xr.Variable(variable.dims, indexing.LazilyIndexedArray(_Cleaned(variable, operands, dtype)))
    import dask.array as da

    def in_chunks(operand: Array) -> Any:
        chunks = tuple(axis if size > 1 else (1,) for size, axis in zip(operand.shape, variable.data.chunks))
        return da.from_array(operand, chunks) if operand.ndim else float(operand)

    meta = np.empty((0,) * variable.ndim, dtype)
    data = da.map_blocks(partial(_clean, dtype), variable.data, *map(in_chunks, operands), meta=meta, token="decode")
    return xr.Variable(variable.dims, data)


def dense(block: Any) -> Array:
    """A block of any kind that xarray knows as a NumPy array, with NaN for a mask."""
    return block if type(block) is np.ndarray else xr.Variable(tuple(map(str, range(block.ndim))), block).to_numpy()


def _clean(dtype: np.dtype[Any], block: Any, scale: Any, offset: Any, *ends: Any) -> Array:
    """A block in which nothing is missing costs a look at its least or greatest value, and no copy."""
    block = dense(block)
    values = block.astype(dtype, copy=False)
    if block.size == 0:
        return values
    extreme = cache(lambda function: function.reduce(block, axis=None))
    for low, high in zip(ends[::2], ends[1::2]):
        low, high = np.asarray(low), np.asarray(high)  # a Python float would be compared in the block's precision
        may_hold = high >= extreme(np.fmin) if (low < 0).any() else low <= extreme(np.fmax)
        if may_hold.any() and (found := (block >= low) & (block <= high)).any():
            values = np.where(found, np.nan, values)
    if np.any(scale != 1) or np.any(offset != 0):
        values = values * np.asarray(scale, dtype)
        values += np.asarray(offset, dtype)
    return values


class _Cleaned(xr.backends.BackendArray):
    """Reads no more than it is asked for, in the way that xarray documents for its backends."""

    def __init__(self, variable: xr.Variable, operands: list[Array], dtype: np.dtype[Any]) -> None:
        self.variable, self.operands, self.shape, self.dtype = variable, operands, variable.shape, dtype

    def __getitem__(self, key: Any) -> Array:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.BASIC, self._read)

    def _read(self, key: tuple[Any, ...]) -> Array:
        def part(operand: Array) -> Array:
            whole = [slice(None) if isinstance(at, slice) else 0 for at in key]
            return operand[tuple(at if size > 1 else other for size, at, other in zip(operand.shape, key, whole))]

        is_whole = all(isinstance(at, slice) and len(range(size)[at]) == size for at, size in zip(key, self.shape))
        block = (self.variable if is_whole else self.variable[key]).to_numpy()
        return _clean(self.dtype, block, *map(part, self.operands))
