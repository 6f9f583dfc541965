"""The groups of `by=`: their moments, and rows centred on their own group's mean.

Centring takes off a group's offset from the mean of all rows. So values keep their level, and with it their rounding.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from daskdim.blocks.execution import new_key, share
from daskdim.blocks.source import Source
from daskdim.core.rows import Array, Rows, Sized


@dataclass(frozen=True, eq=False)
class GroupLookup(Sized):
    """Gives the group at each position, from `codes` that broadcast to a grid with these `strides`."""

    codes: Array
    strides: tuple[int, ...]

    def __call__(self, positions: Array) -> Array:
        index = (positions // stride % size if size > 1 else 0 for stride, size in zip(self.strides, self.codes.shape))
        return np.broadcast_to(self.codes[tuple(index)], positions.shape)


def groups_of(source: Source) -> GroupLookup | None:
    return None if source.groups is None else GroupLookup(source.groups, source.numbering.strides)


@dataclass(frozen=True, eq=False)
class Centring(Sized):
    """Takes the `offsets` (groups, features) off rows."""

    lookup: GroupLookup
    offsets: Array

    def __call__(self, rows: Rows) -> Rows:
        return rows.with_values(rows.values - _table(self.offsets, rows.values.dtype)[self.lookup(rows.positions)])


def centred(source: Source, offsets: Array, refusals: Mapping[int, str] | None = None) -> Source:
    """The source with the `offsets` (groups, features) taken off its arrays, lazily. A sample of no group is NaN.

    Reading a value of a group in `refusals` raises that message. Its masked samples pass.
    """
    assert source.groups is not None
    tables = np.split(_table(offsets, source.dtype), np.cumsum(source.widths)[:-1], axis=1)
    arrays = []
    for array, table in zip(source.arrays, tables):
        subtract = _Subtraction(
            source.groups, table.reshape((len(table), *array.shape[len(source.shape) :])), refusals or {}
        )
        arrays.append(
            _Centred(array, subtract, tuple(range(len(array.shape)))) if source.is_local else _lazily(array, subtract)
        )
    return replace(source, arrays=tuple(arrays))


def _table(offsets: Array, dtype: np.dtype[Any]) -> Array:
    """With a last row for the code -1."""
    return np.vstack([np.nan_to_num(offsets), np.full(offsets.shape[1], np.nan)], dtype=dtype)


@dataclass(frozen=True, eq=False)
class _Subtraction(Sized):
    """Takes `table` (groups, *feature axes) off a window of an array (*sample axes, *feature axes)."""

    codes: Array
    table: Array
    refusals: Mapping[int, str]

    def __call__(self, piece: Array, window: Sequence[slice]) -> Array:
        codes = self.codes[tuple(span if size > 1 else slice(None) for span, size in zip(window, self.codes.shape))]
        for group, message in self.refusals.items():
            if np.isfinite(piece[np.broadcast_to(codes == group, piece.shape[: codes.ndim])]).any():
                raise ValueError(message)
        return piece - self.table[(slice(None), *window[self.codes.ndim :])][codes]


@dataclass(frozen=True, eq=False)
class _Centred:
    """A local array, with its `axes` in this order, whose windows are centred as they are read."""

    array: Any
    subtract: _Subtraction
    axes: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape[axis] for axis in self.axes)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.result_type(self.array.dtype, self.subtract.table.dtype)

    def transpose(self, axes: Sequence[int]) -> _Centred:
        return replace(self, axes=tuple(self.axes[axis] for axis in axes))

    def __getitem__(self, window: tuple[slice, ...]) -> Array:
        spans = dict(zip(self.axes, window))
        own = tuple(spans.get(axis, slice(None)) for axis in range(len(self.axes)))
        return self.subtract(self.array[own], own).transpose(self.axes)


def _lazily(array: Any, subtract: _Subtraction) -> Any:
    from daskdim.blocks.chunked import Grid  # loads dask.array

    meta = np.empty((0,) * array.ndim, np.result_type(array.dtype, subtract.table.dtype))
    inputs = share("groups", subtract), share("grid", Grid(array.chunks).window)
    return array.map_blocks(_subtract_in_block, *inputs, name=new_key("centre"), meta=meta)


def _subtract_in_block(
    piece: Array, subtract: _Subtraction, window_of: Callable[..., Sequence[slice]], block_id: Sequence[int] = ()
) -> Array:
    return subtract(piece, window_of(block_id))
