"""The features of a fit: what they are called, how new data is matched to them, and how values get labels."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from daskdim.blocks.apply import apply
from daskdim.core.rows import Array, State
from daskdim.core.standardiser import RowMap
from daskdim.labelled.groups import Grouping
from daskdim.labelled.matching import labels_of, locate, require_same_order
from daskdim.labelled.results import storable
from daskdim.labelled.samples import Samples, grid_mapping_of, grid_mappings
from daskdim.labelled.variables import Data, Variables, decoded, describe, require_numeric, variables_of


@dataclass(frozen=True)
class Field:
    """The features that one variable gives: one for each point of its feature `dims`."""

    name: Hashable
    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    units: str = ""


@dataclass(frozen=True, eq=False)
class Layout:
    """The `fields` in the order of the rows' columns, and the `coords` along their dimensions."""

    fields: tuple[Field, ...]
    coords: xr.Dataset
    is_dataset: bool
    grid_mapping: str
    grouping: Grouping | None = None

    @staticmethod
    def of(data: Data, variables: Variables, samples: Sequence[Hashable]) -> Layout:
        fields = []
        for name, variable in variables.items():
            dims = tuple(dim for dim in variable.dims if dim not in samples)
            units = str(variable.attrs.get("units", ""))
            fields.append(Field(name, dims, tuple(variable.sizes[dim] for dim in dims), units))
        used = {dim for field in fields for dim in field.dims}
        others = [name for name, coord in data.coords.items() if not coord.dims or not used.issuperset(coord.dims)]
        coords = data.coords.to_dataset().drop_vars(others).drop_encoding().compute()
        mapping = grid_mapping_of(list(variables.values()))
        coords = coords.assign_coords({name: crs.compute() for name, crs in grid_mappings(data, mapping).items()})
        return Layout(tuple(fields), coords, isinstance(data, xr.Dataset), mapping)

    def state(self) -> State:
        fields = [
            {"name": each.name, "dims": each.dims, "shape": each.shape, "units": each.units} for each in self.fields
        ]
        return {
            "fields": fields,
            "coords": self.coords,
            "is_dataset": self.is_dataset,
            "grid_mapping": self.grid_mapping,
            "grouping": self.grouping and self.grouping.state(),
        }

    @staticmethod
    def from_state(state: State) -> Layout:
        fields = tuple(Field(each["name"], each["dims"], each["shape"], each["units"]) for each in state["fields"])
        grouping = Grouping.from_state(state["grouping"]) if state.get("grouping") else None
        return Layout(fields, state["coords"], state["is_dataset"], state["grid_mapping"], grouping)

    @property
    def sizes(self) -> dict[Hashable, int]:
        return {dim: size for field in self.fields for dim, size in zip(field.dims, field.shape)}

    def match(self, data: Data, counted: Sequence[Hashable] | None = None) -> Samples:
        """Find these features in `data`. All its other dimensions are samples."""
        variables, sizes = self._find_variables(data), self.sizes
        for field, variable in zip(self.fields, variables):
            require_numeric(field.name, variable)
            if lacking := [dim for dim in field.dims if dim not in variable.dims]:
                raise ValueError(
                    f"The feature dimension {lacking[0]!r} is missing from {describe(field.name)}, which has "
                    f"{variable.dims}. Rename its dimension to match, and keep all of it when you select."
                )
            if extra := [dim for dim in variable.dims if dim in sizes and dim not in field.dims]:
                raise ValueError(f"In the fit, {describe(field.name)} did not have the feature dimension {extra[0]!r}.")
        places = {dim: locate(dim, labels_of(self.coords, dim), size, data, "the data") for dim, size in sizes.items()}
        require_same_order(self.coords, data)
        moves = {dim: place for dim, place in places.items() if place is not None}
        ready = [decoded(each.isel(moves, missing_dims="ignore") if moves else each) for each in variables]
        return Samples.of(data, ready, [field.dims for field in self.fields], grid_mapping_of(variables), counted)

    def _label(self, values: Any, dims: Sequence[Hashable], coords: Any, mapping: str, *, units: bool) -> Data:
        """`values` (*dims, features) in the form of the fitted data, with its `units` if they have them."""
        if clash := [field.name for field in self.fields if field.name in dims]:
            raise ValueError(f"The result needs the name {clash[0]!r} for a dimension. Rename that variable and refit.")
        # A projection of a projection has components on both sides.
        renamed = {dim: f"input_{dim}" for dim in dims if dim in self.sizes}
        own = self.coords.rename({old: new for old, new in renamed.items() if old in self.coords.sizes})
        attrs = {"grid_mapping": mapping} if mapping in coords else {}
        arrays = {
            field.name: xr.Variable(
                (*dims, *(renamed.get(dim, dim) for dim in field.dims)),
                values[..., span].reshape((*values.shape[:-1], *field.shape)),
                attrs | ({"units": field.units} if units and field.units else {}),
            )
            for field, span in self.spans()
        }
        labelled = xr.Dataset(arrays, coords)
        labelled = labelled.assign_coords(own.drop_vars([name for name in own.coords if not own[name].dims]).coords)
        return labelled if self.is_dataset else labelled[self.fields[0].name]

    def label_features(self, values: Array, dims: Sequence[str], *, units: bool) -> Data:
        """A model's own `values` (*dims, features), numbered from 0 along `dims`, with the fitted data's CRS."""
        mappings = {name: coord for name, coord in self.coords.variables.items() if not coord.dims}
        coords = {dim: range(size) for dim, size in zip(dims, values.shape)}
        return self._label(values, dims, mappings | coords, self.grid_mapping, units=units)

    def label_samples(self, name: str, samples: Samples, row_map: RowMap, *, units: bool = False) -> Data:
        """The results of a map that gives a value for each feature, in the form of the fitted data."""
        own = [name for name, coord in self.coords.variables.items() if coord.dims]
        coords = samples.coords(without=[*own, *self.sizes, *(field.name for field in self.fields)])
        values = apply(name, samples.source, row_map)
        return storable(self._label(values, samples.dims, coords, samples.grid_mapping, units=units))

    def label_square(self, matrix: Array, columns: Array, name: str) -> xr.DataArray:
        """A matrix over the features marked in `columns`, as one over all of them with NaN between."""
        full = np.full((len(columns), len(columns)), np.nan)
        full[np.ix_(columns, columns)] = matrix
        names = self.feature_names()
        return xr.DataArray(full, {"feature": names, "other_feature": names}, ("feature", "other_feature"), name)

    def feature_names(self) -> Array:
        """Such as "red", or "salt[z=10, y=3]"."""
        names = []
        for field in self.fields:
            axes = [labels_of(self.coords, dim) for dim in field.dims]
            for index in np.ndindex(field.shape):
                at = ", ".join(
                    f"{dim}={i if axis is None else axis[i]}" for dim, axis, i in zip(field.dims, axes, index)
                )
                names.append(at if field.name is None else f"{field.name}[{at}]" if at else str(field.name))
        return np.array(names, object)

    def spans(self) -> Iterator[tuple[Field, slice]]:
        """Each field with its columns."""
        start = 0
        for field in self.fields:
            yield field, slice(start, start := start + math.prod(field.shape))

    def __str__(self) -> str:
        def text(field: Field) -> str:
            sizes = ", ".join(f"{dim}: {size}" for dim, size in zip(field.dims, field.shape))
            return ("" if field.name is None else str(field.name)) + (f"({sizes})" if sizes else "")

        return ", ".join([*map(text, self.fields[:8]), *["..."] * (len(self.fields) > 8)])

    def _find_variables(self, data: Data) -> list[xr.Variable]:
        present = variables_of(data)
        names = [field.name for field in self.fields]
        if len(names) == len(present) == 1 and None in (*names, *present):
            return list(present.values())
        present = {str(name): variable for name, variable in present.items()} | present  # saved as text, if unusual
        if absent := [name for name in names if name not in present]:
            fix = "Pass one DataArray." if absent == [None] else "Supply it, or rename the one that stands for it."
            raise ValueError(
                f"The model needs {describe(absent[0])}, and the data has {tuple(variables_of(data))}. {fix}"
            )
        return [present[name] for name in names]
