"""What xarray's decoder cannot do, done block by block: missing intervals, scales by band, and foreign arrays."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from xarray.core import indexing

from daskdim.core.rows import Array

Interval = tuple[Any, Any]

SINGLE_PRECISION = 2.5e-7  # two steps of float32, which a number may have gone through
_HUGE_FILL, _PRINTED_PRECISION = 1e30, 1e-5  # such fills are often copied to six digits, as in -3.40282e+38


@dataclass(frozen=True, eq=False)
class Packing:
    """value = count * `scale` + `offset`. Each is one number, or broadcasts along the bands."""

    scale: Array
    offset: Array

    def unpack(self, interval: Interval) -> Interval:
        first, second = (end * self.scale.astype(float) + self.offset for end in interval)
        return np.minimum(first, second), np.maximum(first, second)

    def pack(self, interval: Interval) -> Interval:
        scale = self.scale.astype(float)
        return Packing(1 / scale, -self.offset / scale).unpack(interval)


def is_exact(fill: Any) -> bool:
    """Whether the number is the same in any precision."""
    return bool(abs(fill) < 2**24 and fill % 0.25 == 0)


def near(value: Any, slack: float, dtype: Any = float) -> Interval:
    """The numbers within `slack` of a value, and those that it becomes in another precision."""
    value = np.asarray(value, float)
    relative = np.where(np.abs(value) > _HUGE_FILL, _PRINTED_PRECISION, SINGLE_PRECISION)
    if np.dtype(dtype).kind != "f":
        relative = 0 * relative
    elif np.dtype(dtype).itemsize == 2:
        relative = np.maximum(relative, float(np.finfo(dtype).eps) / 2)
    slack = np.maximum(slack, relative * np.abs(np.where(np.isfinite(value), value, 0)))
    with np.errstate(over="ignore"):
        return value - slack, value + slack


def without(values: Array, intervals: list[Interval]) -> Array:
    for low, high in intervals:
        if np.size(low) == 1:
            values = values[(values < np.ravel(low)) | (values > np.ravel(high))]
    return values


def cleaned(
    variable: xr.Variable, missing: Sequence[Interval], packing: Packing | None, dtype: np.dtype[Any]
) -> xr.Variable:
    """The variable with NaN in the closed intervals `missing`, then times a scale and plus an offset, lazily.

    Each end, the scale and the offset is a number, or an array that broadcasts against the variable.
    """
    pairs = [(packing.scale, packing.offset) if packing else (1, 0), *missing]
    operands = [np.asarray(each, float) for pair in pairs for each in pair]
    if variable.chunks is None:
        return xr.Variable(variable.dims, indexing.LazilyIndexedArray(_Cleaned(variable, operands, dtype)))
    import dask.array as da

    def in_chunks(operand: Array) -> Any:
        chunks = tuple(axis if size > 1 else (1,) for size, axis in zip(operand.shape, variable.data.chunks))
        return da.from_array(operand, chunks) if operand.ndim else float(operand)

    meta = np.empty((0,) * variable.ndim, dtype)
    data = da.map_blocks(partial(_clean, dtype), variable.data, *map(in_chunks, operands), meta=meta, token="decode")
    return xr.Variable(variable.dims, data)


def plain(variable: xr.Variable) -> xr.Variable:
    """With NumPy's arrays in place of the nullable ones of pandas, pint's quantities, and chunks of other kinds."""
    if not isinstance(variable.dtype, np.dtype):
        if not pd.api.types.is_numeric_dtype(variable.dtype):
            return variable
        return xr.Variable(variable.dims, pd.array(variable.data).to_numpy(float, na_value=np.nan), variable.attrs)
    if variable.chunks is None and "pint" not in sys.modules:
        return variable
    empty = variable[(slice(0),) * variable.ndim].data if variable.chunks is None else variable.data
    if hasattr(empty, "magnitude"):
        bare = xr.Variable(variable.dims, variable.data.magnitude, variable.attrs, variable.encoding)
        bare.attrs["units"] = _symbol(empty.units)
        return plain(bare)
    if variable.chunks is not None:
        from dask.array.utils import meta_from_array

        if not isinstance(chunk := meta_from_array(variable.data), np.ndarray):
            data = variable.data.map_blocks(dense, meta=np.empty((0,) * variable.ndim, variable.dtype))
            units = {"units": _symbol(chunk.units)} if hasattr(chunk, "magnitude") else {}
            return xr.Variable(variable.dims, data, variable.attrs | units, variable.encoding)
    return variable


def _symbol(unit: Any) -> str:
    return f"{unit:~}" or "1"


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
