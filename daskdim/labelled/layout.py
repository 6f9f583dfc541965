"""The features of a fit: what they are called, how new data is matched to them, and how values get labels."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from xarray.indexes import PandasMultiIndex

from daskdim.blocks.apply import apply
from daskdim.core.rows import Array, State
from daskdim.core.standardiser import RowMap
from daskdim.labelled import cf
from daskdim.labelled.cleaning import plain
from daskdim.labelled.fields import Bands, Field, description_of, require_same_descriptions
from daskdim.labelled.groups import Grouping
from daskdim.labelled.matching import Place, are_numbered, labels_of, locate_features, require_same_features
from daskdim.labelled.results import as_coordinate, storable
from daskdim.labelled.samples import Samples
from daskdim.labelled.variables import Data, Variables, describe, require_numeric, variables_of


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
        fields = tuple(Field.of(name, variable, data, samples) for name, variable in variables.items())
        mapping, mappings = cf.crs_coordinates(data, cf.grid_mapping_of(variables.values()))
        coords = _feature_coords(data, {dim for field in fields for dim in field.dims}, mappings)
        return Layout(fields, coords, isinstance(data, xr.Dataset), mapping)

    def state(self) -> State:
        return {
            "fields": [field.state() for field in self.fields],
            "coords": self.coords,
            "is_dataset": self.is_dataset,
            "grid_mapping": self.grid_mapping,
            "grouping": self.grouping and self.grouping.state(),
        }

    @staticmethod
    def from_state(state: State) -> Layout:
        fields = tuple(map(Field.from_state, state["fields"]))
        grouping = Grouping.from_state(state["grouping"]) if state.get("grouping") else None
        return Layout(fields, state["coords"], state["is_dataset"], state["grid_mapping"], grouping)

    @property
    def sizes(self) -> dict[Hashable, int]:
        return {dim: size for field in self.fields for dim, size in zip(field.dims, field.shape)}

    def require_known_scales(self) -> None:
        """Only a fit that standardises gives the same result whether or not a scale has been applied."""
        for field in self.fields:
            field.require_known_scale()

    def match(self, data: Data, counted: Sequence[Hashable] | None = None) -> Samples:
        """Find these features in `data`. All its other dimensions are samples."""
        variables = self._find_variables(data)
        bands = [Bands.of(variable, data.coords.variables) for variable in variables]
        places = self._find_places(bands, data)
        ready = [field.read(each, own, data, places) for field, each, own in zip(self.fields, variables, bands)]
        return Samples.of(data, ready, [field.dims for field in self.fields], cf.grid_mapping_of(variables), counted)

    def _label(self, values: Any, dims: Sequence[Hashable], coords: Any, attrs: dict[str, Any], *, units: bool) -> Data:
        """`values` (*dims, features) in the form of the fitted data, with its `units` if they have them."""
        if clash := [field.name for field in self.fields if field.name in dims]:
            raise ValueError(f"The result needs the name {clash[0]!r} for a dimension. Rename that variable and refit.")
        # A projection of a projection has components on both sides.
        renamed = {dim: f"input_{dim}" for dim in dims if dim in self.sizes}
        own = self.coords.rename({old: new for old, new in renamed.items() if old in self.coords.sizes})
        arrays = {}
        for field, span in self.spans():
            part = values[..., span].reshape((*values.shape[:-1], *field.shape))
            arrays[field.name] = xr.Variable(
                (*dims, *(renamed.get(dim, dim) for dim in field.dims)),
                part + field.origin.astype(float) if units and field.origin is not None else part,
                attrs | ({"units": field.units} if units and field.units else {}),
            )
        labelled = xr.Dataset(arrays, coords)
        labelled = labelled.assign_coords(own.drop_vars([name for name in own.coords if not own[name].dims]).coords)
        return storable(labelled if self.is_dataset else labelled[self.fields[0].name])

    def label_features(self, values: Array, dims: Sequence[str], *, units: bool) -> Data:
        """A model's own `values` (*dims, features), numbered from 0 along `dims`, with the fitted data's CRS."""
        mappings = cf.crs_coordinates(self.coords, self.grid_mapping)[1]
        attrs = {"grid_mapping": self.grid_mapping} if self.grid_mapping in mappings else {}
        coords = {dim: range(size) for dim, size in zip(dims, values.shape)}
        return self._label(values, dims, mappings | coords, attrs, units=units)

    def label_samples(self, name: str, samples: Samples, row_map: RowMap, *, units: bool = False) -> Data:
        """The results of a map that gives a value for each feature, in the form of the fitted data."""
        own = [name for name, coord in self.coords.variables.items() if coord.dims]
        coords, attrs = samples.grid(without=[*own, *self.sizes, *(field.name for field in self.fields)])
        values = apply(name, samples.source, row_map)
        return self._label(values, samples.dims, coords, attrs, units=units)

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
            present = {names[0]: next(iter(present.values()))}
        present = {str(name): variable for name, variable in present.items()} | present  # saved as text, if unusual
        if absent := [name for name in names if name not in present]:
            fix = "Pass one DataArray." if absent == [None] else "Supply it, or rename the one that stands for it."
            raise ValueError(
                f"The model needs {describe(absent[0])}, and the data has {tuple(variables_of(data))}. {fix}"
            )
        variables, sizes = [present[name] for name in names], self.sizes
        for field, variable in zip(self.fields, variables):
            require_numeric(field.name, variable)
            if lacking := [dim for dim in field.dims if dim not in variable.dims]:
                raise ValueError(
                    f"The feature dimension {lacking[0]!r} is missing from {describe(field.name)}, which has "
                    f"{variable.dims}. Rename its dimension to match, and keep all of it when you select."
                )
            if extra := [dim for dim in variable.dims if dim in sizes and dim not in field.dims]:
                raise ValueError(f"In the fit, {describe(field.name)} did not have the feature dimension {extra[0]!r}.")
        if any(fitted := [field.description for field in self.fields]):
            given = [description_of(name, variable) for name, variable in zip(names, variables)]
            require_same_descriptions(fitted, given, "among the variables")
        return [plain(variable) for variable in variables]

    def _find_places(self, bands: Sequence[Bands | None], data: Data) -> dict[Hashable, Place]:
        """Along each feature dimension, where the data has the fit's features."""
        places: dict[Hashable, Place] = {}
        for field, given in zip(self.fields, bands):
            if field.bands and field.bands.are_in_order(given):
                places[field.bands.dim] = None
        for dim, size in self.sizes.items():
            if dim not in places or not are_numbered(self.coords, data, dim):
                places[dim] = locate_features(self.coords, dim, size, data)
        require_same_features(self.coords, data, places)
        return places


def _feature_coords(data: Data, dims: set[Hashable], mappings: Mapping[Hashable, xr.Variable]) -> xr.Dataset:
    """The coordinates along `dims`, a single level or band, and the CRS: in memory, with pandas' indexes alone."""
    kept = {
        name: as_coordinate(each if isinstance(each, xr.IndexVariable) else plain(each).compute())
        for name, each in (dict(data.coords.variables) | dict(mappings)).items()
        if (dims.issuperset(each.dims) if each.dims else name in mappings or cf.is_band_or_level(name, each))
    }
    stacked = {name: index for name, index in data.xindexes.items() if isinstance(index, PandasMultiIndex)}
    stacked = {name: index for name, index in stacked.items() if name in kept}
    levels = xr.Coordinates({name: kept.pop(name) for name in stacked}, stacked)
    coords = xr.Dataset(coords=levels).assign_coords(kept)
    return coords.drop_encoding()
