"""The groups of `by=`: what tells them apart in the fit, and how other data's samples are given theirs."""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from daskdim.core.rows import Array, State
from daskdim.labelled.matching import labels_of, locate
from daskdim.labelled.variables import Data

By = str | xr.DataArray | None

_CODES = "daskdim_codes"


@dataclass(frozen=True, eq=False)
class Grouping:
    """Groups with these `labels`, read from the coordinate `name`.

    Where the fit was given an array that no coordinate stands for, such as a map of land cover, `fitted` holds
    its codes with their coordinates, for data on the same grid.
    """

    name: str
    labels: Array
    fitted: xr.Dataset | None = None

    @staticmethod
    def of(by: str | xr.DataArray, data: Data, dims: Sequence[Hashable]) -> Grouping:
        """`by` as a fit of `data` along the sample `dims` takes it."""
        if not isinstance(by, str | xr.DataArray):
            raise TypeError(f"`by` takes a coordinate's name, such as 'time.month', or a DataArray, not {by!r}.")
        values = _lookup(data, by) if isinstance(by, str) else by
        if values is None:
            hint = " Its times must be decoded." if str(by).partition(".")[0] in data.coords else ""
            raise ValueError(f"by={by!r} is not a coordinate of the data, which has {tuple(data.coords)}.{hint}")
        if not values.dims or not set(values.dims) <= set(dims):
            raise ValueError(f"`by` lies along {values.dims}. It must lie along sample dimensions: {tuple(dims)}.")
        codes, labels = pd.factorize(_aligned(values, data).to_numpy().ravel(), sort=True)
        if len(labels) == 0:
            raise ValueError("`by` has no value but missing ones, so no sample has a group.")
        name = by if isinstance(by, str) else _name_for(values, data)
        if name is not None:
            return Grouping(name, np.asarray(labels))
        codes = codes.astype(np.min_scalar_type(-len(labels))).reshape([data.sizes[dim] for dim in values.dims])
        coords = {dim: index for dim in values.dims if (index := labels_of(data, dim)) is not None}
        fitted = xr.Dataset(coords=coords | {_CODES: (values.dims, codes)}).drop_encoding()
        return Grouping(str(values.name or "group"), np.asarray(labels), fitted)

    def state(self) -> State:
        return {"name": self.name, "labels": self.labels, "fitted": self.fitted}

    @staticmethod
    def from_state(state: State) -> Grouping:
        return Grouping(state["name"], state["labels"], state["fitted"])

    @property
    def dim(self) -> str:
        """The name of a dimension along the groups, such as "month"."""
        return self.name.rpartition(".")[2]

    def codes(self, data: Data, dims: Sequence[Hashable]) -> Array:
        """Each sample's group, or -1 for none, with one axis for each of `dims`, of length 1 where it is the same."""
        values = _lookup(data, self.name)
        is_other = values is None or (self.fitted is not None and self.name not in data.coords)
        codes = self._fitted_codes(data) if is_other else self._codes_of(values)
        if not set(codes.dims) <= set(dims):
            raise ValueError(f"The groups of {self.name!r} lie along {codes.dims}, and the samples along {dims}.")
        return codes.set_dims(dims).to_numpy()

    def _codes_of(self, values: xr.DataArray | None) -> xr.Variable:
        assert values is not None
        flat = values.to_numpy().ravel()
        codes = pd.Index(self.labels).get_indexer(flat)
        if len(unseen := pd.unique(flat[(codes < 0) & pd.notna(flat)])):
            raise ValueError(self.refusal(unseen))
        return xr.Variable(values.dims, codes.astype(np.min_scalar_type(-len(self.labels))).reshape(values.shape))

    def _fitted_codes(self, data: Data) -> xr.Variable:
        advice = f"The model's groups come from {self.name!r}, which the data lacks. Give it that coordinate."
        if self.fitted is None:
            raise ValueError(advice)
        codes = self.fitted[_CODES]
        try:
            points = {dim: data[dim].to_numpy() for dim in codes.dims if dim not in data.dims}  # as after `isel`
            return _aligned(codes.sel(points), data)
        except (KeyError, ValueError) as error:
            raise ValueError(advice) from error

    def refusal(self, unseen: Array) -> str:
        return (
            f"The fit saw no sample with {self.name} = {', '.join(map(str, unseen[:5]))}, so it has no mean for "
            "that group. Fit on data that has it, or leave those samples out."
        )


def _lookup(data: Data, name: str) -> xr.DataArray | None:
    with suppress(KeyError, AttributeError, TypeError):  # the last two from the dates of what holds none
        return data[name]
    return None


def _aligned(values: xr.DataArray, data: Data) -> xr.Variable:
    places = {dim: locate(dim, labels_of(data, dim), data.sizes[dim], values, "`by`") for dim in values.dims}
    return values.variable.to_base_variable().isel({dim: at for dim, at in places.items() if at is not None})


def _name_for(values: xr.DataArray, data: Data) -> str | None:
    """The coordinate that equals these values, as "time.season" does `time.dt.season`."""
    for name in (str(values.name), *(f"{coord}.{values.name}" for coord in data.coords)):
        is_coordinate = name.partition(".")[0] in data.coords
        if is_coordinate and (found := _lookup(data, name)) is not None and found.variable.equals(values.variable):
            return name
    return None
