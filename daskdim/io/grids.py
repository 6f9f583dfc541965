"""A result as GDAL sees one: rows and columns with a place on Earth, and everything else as bands."""

from __future__ import annotations

from collections.abc import Hashable

import xarray as xr

from daskdim.labelled.variables import time_dimension

# What marks the dimension of each axis: its name, or CF's `axis`, `standard_name` or `units`, in lower case.
LATITUDE = {"lat", "latitude", "degrees_north", "degree_north", "degrees_n", "degree_n"}
LONGITUDE = {"lon", "longitude", "degrees_east", "degree_east", "degrees_e", "degree_e"}
_ROWS = LATITUDE | {"y", "projection_y_coordinate", "grid_latitude"}
_COLUMNS = LONGITUDE | {"x", "projection_x_coordinate", "grid_longitude"}
_NEITHER = {"component", "band", "z"}


def marks(result: xr.Dataset, dim: Hashable) -> set[str]:
    attrs = result[dim].attrs
    return {str(word).lower() for word in (dim, *(attrs.get(key) for key in ("axis", "standard_name", "units")))}


def grid_dims(result: xr.Dataset) -> tuple[Hashable, Hashable] | None:
    """The dimensions of the rows and the columns. Where nothing marks them, the last two that could be."""
    arrays = list(result.data_vars.values())
    shared = [dim for dim in arrays[0].dims if all(dim in array.dims for array in arrays)]
    rows, columns = ([dim for dim in shared if marks(result, dim) & words] for words in (_ROWS, _COLUMNS))
    if rows and columns and rows[0] != columns[0]:
        return rows[0], columns[0]
    possible = [dim for dim in shared if not marks(result, dim) & _NEITHER and time_dimension(result, [dim]) is None]
    return (possible[-2], possible[-1]) if len(possible) > 1 else None


def for_gdal(result: xr.Dataset) -> xr.Dataset:
    """GDAL takes a NetCDF variable's last two dimensions for the grid, and places it only if CF marks them."""
    if (grid := grid_dims(result)) is None:
        return result
    result = result.transpose(..., *grid).copy()
    for dim, axis, words in zip(grid, "YX", (_ROWS, _COLUMNS)):
        if dim in result.coords and marks(result, dim) & words:
            result.variables[dim].attrs.setdefault("axis", axis)
    return result
