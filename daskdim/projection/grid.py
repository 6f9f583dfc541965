"""The sample dimensions as lines along which rows have an order, and the rows that lie along them."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from daskdim.core.rows import Array, Rows
from daskdim.labelled.samples import Samples
from daskdim.labelled.variables import time_dimension
from daskdim.labelled.windows import grid_axes


class Line(NamedTuple):
    """A sample dimension of this `length`, along which positions rise by `stride`."""

    dim: Hashable
    stride: int
    length: int

    def along(self, positions: Array) -> Array:
        """How far along the line these positions are."""
        return positions // self.stride % self.length

    def keys(self, positions: Array) -> Array:
        """The positions that these rows would have, were this line the last dimension."""
        places = positions // (self.stride * self.length) * self.stride + positions % self.stride
        return places * self.length + self.along(positions)

    def pairs(self, positions: Array, least: int, most: int) -> tuple[Array, Array]:
        """Indices of rows, and of the first row from `least` to `most` steps further along the same line."""
        keys = self.keys(positions)
        order = np.argsort(keys)
        keys = keys[order]
        later = np.searchsorted(keys, keys + least).clip(max=len(keys) - 1)
        lags = keys[later] - keys
        found = (least <= lags) & (lags <= most) & (keys % self.length + lags < self.length)
        return order[found], order[later[found]]


class Grid(NamedTuple):
    """The `lines` along which adjacent samples are neighbours, and the one of `time`. A table has neither."""

    lines: tuple[Line, ...] = ()
    time: Line | None = None


def lines_of(samples: Samples) -> list[Line]:
    """One for each sample dimension."""
    return list(map(Line, samples.dims, samples.source.numbering.strides, samples.source.shape, strict=True))


def grid_of(samples: Samples) -> Grid:
    lines, time = lines_of(samples), time_dimension(samples.data, samples.dims)
    try:
        axes = grid_axes("a projection", samples)
    except ValueError:  # only "mnf" cannot do without a grid, and it asks again
        axes = ()
    return Grid(tuple(lines[axis] for axis in axes), next((line for line in lines if line.dim == time), None))


def slots_of(wanted: Array, rows: Rows) -> Array:
    """The index in `rows` of each wanted position, or -1."""
    if not len(rows):
        return np.full(len(wanted), -1)
    order = rows.ascending_order()
    slots = np.searchsorted(rows.positions[order], wanted).clip(max=len(rows) - 1)
    slots = slots if isinstance(order, slice) else order[slots]
    return np.where(rows.positions[slots] == wanted, slots, -1)
