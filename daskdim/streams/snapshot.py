"""One look at a zarr store that another process appends to."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from daskdim.blocks.execution import new_key
from daskdim.io.locations import Location

BATCH_BYTES = 1 << 28
BATCH_CHUNKS = 1024


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The first `length` steps, which every array has, as undecoded `data` of which nothing is read yet.

    `fills` holds, for each variable along `dim`, the value that an unwritten chunk reads as.
    """

    place: Location
    data: xr.Dataset
    dim: Hashable
    fills: Mapping[Hashable, Any]

    @staticmethod
    def of(place: Location, dim: Hashable, features: list[Hashable]) -> Snapshot:
        # xr.open_zarr would refuse the unequal lengths of an append under way, and read every label.
        store = xr.backends.ZarrStore.open_group(
            place.url, mode="r", consolidated=False, storage_options=place.storage_options
        )
        variables, attrs = store.load()
        lengths = [variable.sizes[dim] for variable in variables.values() if dim in variable.dims]
        if not lengths:
            known = tuple(dict.fromkeys(each for variable in variables.values() for each in variable.dims))
            raise ValueError(f"{place} has no dimension {dim!r} to follow. It has {known}.")
        common = {dim: slice(min(lengths))}
        cut = {name: variable.isel(common, missing_dims="ignore") for name, variable in variables.items()}
        listed = [attrs, *(variable.attrs for variable in cut.values())]
        named = {name for each in listed for name in str(each.get("coordinates", "")).split()}
        labels = {name: variable for name, variable in cut.items() if name in named or name in variable.dims}
        measured = {name: variable for name, variable in cut.items() if name not in labels}
        if measured.keys() >= set(features):  # otherwise the model says what it lacks
            measured = {name: each for name, each in measured.items() if name in features or not each.dims}
        data = xr.Dataset(measured, xr.Coordinates(labels, indexes={}), attrs)
        fills = {
            name: _fill_of(store.zarr_group[name]) for name, variable in data.variables.items() if dim in variable.dims
        }
        return Snapshot(place, data, dim, fills)

    @property
    def length(self) -> int:
        return self.data.sizes.get(self.dim, 0)

    def announced(self, attribute: str) -> int | None:
        """The steps that the producer declares complete. xarray's append removes the attribute for a while."""
        count = self.data.attrs.get(attribute)
        if count is not None and (isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 0):
            raise ValueError(f"The attribute {attribute!r} of {self.place} must be a number of steps, not {count!r}.")
        return None if count is None else min(int(count), self.length)

    def batch_end(self, start: int, *, shortest: bool) -> int:
        """Where a batch of bounded size ends, at the edge of a stored chunk."""
        growing = [self.data.variables[name] for name in self.fills]
        widest = max(growing, key=lambda variable: variable.nbytes)
        stored = widest.encoding["preferred_chunks"]
        across = math.prod(-(-size // stored[dim]) for dim, size in widest.sizes.items() if dim != self.dim)
        unit = stored[self.dim]
        unit_bytes = unit * sum(variable.nbytes for variable in growing) / self.length
        count = 1 if shortest else max(1, int(min(BATCH_BYTES / unit_bytes, BATCH_CHUNKS / across)))
        return (start // unit + count) * unit

    def steps(self, start: int, stop: int) -> xr.Dataset:
        """These steps as Dask arrays in the stored chunks."""
        part = self.data.isel({self.dim: slice(start, stop)})
        for name in self.fills:
            variable = part.variables[name]
            chunks = dict(variable.encoding["preferred_chunks"])
            unit = chunks[self.dim]
            chunks[self.dim] = tuple(np.diff([start, *range((start // unit + 1) * unit, stop, unit), stop]).tolist())
            # A name of its own, as a cluster may still hold an earlier reading of the same steps.
            variable.data = variable.chunk(chunks, name=new_key("steps")).data
        return part

    def decode(self, part: xr.Dataset, *, times: bool) -> xr.Dataset:
        """`part` for a model. The labels along `dim` stay as they are stored, and so are copied exactly."""
        stored = {name: name in self.fills and name in part.coords for name in part.variables}
        timed: Any = {name: times and not as_stored for name, as_stored in stored.items()}
        masked: Any = {name: not as_stored for name, as_stored in stored.items()}
        return xr.decode_cf(part, mask_and_scale=masked, decode_times=timed, decode_timedelta=timed)


def _fill_of(array: Any) -> Any:
    return np.zeros((), array.dtype)[()] if array.fill_value is None else array.fill_value
