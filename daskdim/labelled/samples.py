"""The samples of labelled data: as a source of rows, and as the grid that results go back onto."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from daskdim.blocks.apply import apply
from daskdim.blocks.source import BLOCK_ELEMENTS, Numbering, Source, strides_of
from daskdim.core.rows import Array
from daskdim.core.standardiser import RowMap
from daskdim.labelled.cf import Data, crs_attributes, crs_coordinates
from daskdim.labelled.results import NO_LABEL, as_coordinate, storable


@dataclass(frozen=True, eq=False)
class Samples:
    """A `source` over the sample `dims` of `data`."""

    data: Data
    dims: tuple[Hashable, ...]
    source: Source
    grid_mapping: str

    @staticmethod
    def of(
        data: Data,
        variables: Sequence[xr.Variable],
        feature_dims: Sequence[Sequence[Hashable]],
        grid_mapping: str,
        counted: Sequence[Hashable] | None = None,
    ) -> Samples:
        """Rows stay in the order in which they are stored, and are numbered along the dimensions `counted`."""
        own = [[dim for dim in variable.dims if dim not in other] for variable, other in zip(variables, feature_dims)]
        dims = tuple(dict.fromkeys(dim for each in sorted(own, key=len, reverse=True) for dim in each))
        sizes = {dim: data.sizes[dim] for dim in dims}
        counted = counted or dims
        strides = dict(zip(counted, strides_of([sizes[dim] for dim in counted])))
        chunks = next((variable.chunksizes for variable in variables if variable.chunks is not None), None)
        arrays = tuple(
            _as_array(variable, sizes | {dim: variable.sizes[dim] for dim in other}, chunks)
            for variable, other in zip(variables, feature_dims)
        )
        source = Source(arrays, tuple(sizes.values()), Numbering(tuple(strides[dim] for dim in dims)))
        return Samples(data, dims, source, grid_mapping)

    def map(self, name: str, row_map: RowMap, extra: Mapping[str, Array] | None = None) -> xr.DataArray:
        """The map's results on the samples' grid, with the labels `extra` for its own axis."""
        return self.label(name, apply(name, self.source, row_map), extra)

    def label(self, name: str, values: Any, extra: Mapping[str, Array] | None = None) -> xr.DataArray:
        """`values` (*dims, *extra) as a result. Signed integers are labels, of which -1 is declared missing."""
        extra = extra or {}
        if clash := {name, *extra} & set(self.dims):
            raise ValueError(f"The result needs the name {clash.pop()!r}. Rename that dimension of the data.")
        coords, attrs = self.grid(without=(name, *extra))
        attrs |= NO_LABEL if values.dtype.kind == "i" else {}
        result = xr.DataArray(values, coords, (*self.dims, *extra), name, attrs)
        return storable(result.assign_coords(extra) if extra else result)

    def coords(self, without: Sequence[Hashable] = ()) -> xr.Coordinates:
        return self.grid(without)[0]

    def grid(self, without: Sequence[Hashable] = ()) -> tuple[xr.Coordinates, dict[str, Any]]:
        """The coordinates that depend on sample dimensions alone, with the CRS, and the attributes that name it."""
        mapping, mappings = crs_coordinates(self.data, self.grid_mapping)
        kept = {
            name: as_coordinate(variable)
            for name, variable in (dict(self.data.coords.variables) | mappings).items()
            if set(variable.dims) <= set(self.dims) and name not in without
        }
        indexes: dict[Hashable, xr.Index] = {}
        for index, coords in self.data.xindexes.group_by_index():
            if kept.keys() >= coords.keys():  # a raster's one index of x and y cannot stand for y alone
                indexes |= dict.fromkeys(coords, index)
        attrs = {"grid_mapping": mapping} if mapping in kept else {}
        return xr.Coordinates(kept, indexes), attrs | crs_attributes(self.data)


def _as_array(variable: xr.Variable, sizes: Mapping[Hashable, int], chunks: Mapping[Any, Any] | None) -> Any:
    """The variable along `sizes`: a Dask array where any variable has `chunks`, or one that can be sliced."""
    if chunks is None:
        sliceable = _Sliceable(variable, tuple(sizes), tuple(sizes.values()))
        return sliceable[()] if variable.size <= BLOCK_ELEMENTS else sliceable
    if variable.chunks is None:
        variable = variable.to_base_variable().chunk({dim: chunks.get(dim, -1) for dim in variable.dims})
    return variable.set_dims(sizes).data


@dataclass(frozen=True, eq=False)
class _Sliceable:
    """Reads windows of a variable, which may be a file's and larger than memory, along `dims`."""

    variable: xr.Variable
    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.variable.dtype

    def transpose(self, axes: Sequence[int]) -> _Sliceable:
        return replace(self, dims=tuple(self.dims[a] for a in axes), shape=tuple(self.shape[a] for a in axes))

    def __getitem__(self, window: tuple[slice, ...]) -> Array:
        piece = self.variable.isel(dict(zip(self.dims, window)), missing_dims="ignore") if window else self.variable
        if piece.dims == self.dims:
            return piece.to_numpy()
        shape = np.broadcast_to(0, self.shape)[window].shape
        return xr.Variable(piece.dims, piece.to_numpy()).set_dims(dict(zip(self.dims, shape))).data
