"""Windows over sample dimensions: the user's widths, and which dimensions form a grid."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from daskdim.core import arguments
from daskdim.core.rows import State
from daskdim.labelled.matching import labels_of
from daskdim.labelled.samples import Samples
from daskdim.labelled.variables import time_dimension

Widths = int | Mapping[Any, int] | None

LEAST_WIDTH = 3  # a sample and one on either side
# Neighbours along these are no more alike than any two.
_COLLECTIONS = {"member", "ensemble", "realization", "realisation", "number", "model", "run", "station", "site"}
# A lone dimension of whole numbers is a table's rows, unless its name says that it runs through space or time.
_LINES = {"x", "y", "z", "lat", "latitude", "lon", "longitude", "depth", "height", "level", "distance"}
_LINES |= {"frame", "second", "minute", "hour", "day", "week", "month", "year"}


@dataclass(frozen=True)
class Window:
    """The argument `name` of a fit over the sample `dims`: how far it `reaches` to either side along some of them."""

    name: str
    dims: tuple[str, ...]
    reaches: dict[str, int]

    @staticmethod
    def of(name: str, widths: Widths, samples: Samples) -> Window | None:
        """One width applies along every dimension of the grid. An even width acts as the next odd one."""
        if widths is None:
            return None
        if not isinstance(widths, Mapping):
            width = arguments.count(name, widths, None, least=LEAST_WIDTH)
            fix = f" If the rows' order matters, name the dimension: {name}={{{samples.dims[0]!r}: {width}}}."
            widths = {samples.dims[axis]: width for axis in grid_axes(f"{name}={width}", samples, fix)}
        if not widths:
            raise ValueError(f"{name} names no dimension. Give a width for some of {samples.dims}, or None.")
        reaches = {}
        for dim, width in widths.items():
            if dim not in samples.dims:
                kind = "a feature dimension" if dim in samples.data.dims else "no dimension of the data"
                raise ValueError(
                    f"{name} names {dim!r}, which is {kind}. A window lies along sample dimensions: "
                    f"choose among {samples.dims}, or change `dims`."
                )
            reaches[str(dim)] = arguments.count(f"{name}[{dim!r}]", width, least=LEAST_WIDTH) // 2
            _require_order(name, samples, dim)
        return Window(name, tuple(map(str, samples.dims)), reaches)

    @property
    def widths(self) -> dict[str, int]:
        return {dim: 2 * reach + 1 for dim, reach in self.reaches.items()}

    def reach(self, samples: Samples) -> tuple[int, ...]:
        """Along each of the samples' axes. Selecting one step of a dimension only shortens the window."""
        dims = [str(dim) for dim in samples.dims]
        absent = [dim for dim in self.reaches if dim not in dims and dim not in samples.data.coords]
        if absent and (unknown := [dim for dim in dims if dim not in self.dims]):
            raise ValueError(
                f"The model's {self.name} lies along {absent[0]!r}, and the data's samples along {samples.dims}. "
                f"Rename the dimension that stands for it, such as {unknown[0]!r}, or unstack the grid."
            )
        for dim in samples.dims:
            if str(dim) in self.reaches:
                _require_order(self.name, samples, dim)
        return tuple(self.reaches.get(dim, 0) for dim in dims)

    def state(self) -> State:
        return {"name": self.name, "dims": list(self.dims), "reaches": [self.reaches.get(dim, 0) for dim in self.dims]}

    @staticmethod
    def from_state(state: State) -> Window:
        reaches = {dim: reach for dim, reach in zip(state["dims"], state["reaches"]) if reach}
        return Window(state["name"], tuple(state["dims"]), reaches)


def grid_axes(what: str, samples: Samples, fix: str = "") -> tuple[int, ...]:
    """The samples' axes along which adjacent samples are neighbours. If there is none, `what` is refused."""
    axes = tuple(axis for axis, dim in enumerate(samples.dims) if _is_line(samples, dim))
    if not axes:
        raise ValueError(
            f"{what} needs a grid, in space or time, and the samples along {samples.dims} are the rows of a table. "
            f"Give the grid's dimensions as `dims`, unstacked, or label a series with its times.{fix}"
        )
    for axis in axes:
        _require_order(what, samples, samples.dims[axis])
    return axes


def _is_line(samples: Samples, dim: Hashable) -> bool:
    index, name = labels_of(samples.data, dim), str(dim).lower()
    if isinstance(index, pd.MultiIndex):
        return False
    if time_dimension(samples.data, [dim]) is not None or name in _LINES:
        return True
    kind = "i" if index is None else index.dtype.kind
    return name not in _COLLECTIONS and (kind == "f" or (kind in "iu" and len(samples.dims) > 1))


def _require_order(what: str, samples: Samples, dim: Hashable) -> None:
    """Shuffled labels mean that adjacent samples are no neighbours. One jump, as in longitude, is allowed."""
    index = labels_of(samples.data, dim)
    if index is None or isinstance(index, pd.MultiIndex) or index.inferred_type in ("string", "mixed", "categorical"):
        return
    if index.is_monotonic_increasing or index.is_monotonic_decreasing:
        return
    labels = index.to_numpy()
    if min(np.count_nonzero(labels[1:] > labels[:-1]), np.count_nonzero(labels[1:] < labels[:-1])) > 1:
        raise ValueError(f"{what} needs the samples in order, and {dim!r} is not. Sort it first: .sortby({dim!r}).")
