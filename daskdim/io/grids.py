"""A result as GDAL sees one: rows and columns with a place on Earth, and everything else as bands."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr

from daskdim.labelled import cf
from daskdim.labelled.variables import time_dimension

Grid = tuple[Hashable, Hashable]  # the dimensions of the rows and of the columns

UNEVENNESS = 0.05  # of a cell; Gaussian latitudes and float32 coordinates stay within it


def grid_dims(result: xr.Dataset) -> Grid | None:
    """The dimensions that are marked as Y and X, or else the last two that could be."""
    shared = [dim for dim in result.sizes if all(dim in array.dims for array in result.values())]
    marked = {_axis_of(result, dim): dim for dim in shared}
    if "Y" in marked and "X" in marked:
        return marked["Y"], marked["X"]
    possible = [
        dim
        for dim in next(iter(result.values())).dims
        if dim in shared and dim != "component" and time_dimension(result, [dim]) is None
        if not cf.is_band_or_level(dim, result[dim].variable)
    ]
    return (possible[-2], possible[-1]) if len(possible) > 1 else None


def for_gdal(result: xr.Dataset) -> xr.Dataset:
    """GDAL takes a NetCDF variable's last two dimensions for the grid, and places it only if CF marks them."""
    if (grid := grid_dims(result)) is None:
        return result
    result = result.transpose(..., *grid).copy()
    for dim in grid:
        if dim in result.coords and (axis := _axis_of(result, dim)):
            result.variables[dim].attrs.setdefault("axis", axis)
    for name in result.data_vars:  # GDAL reads no `nodata` attribute here, and would draw -1 as a class
        if {"nodata", "grid_mapping"} <= (variable := result.variables[name]).attrs.keys():
            variable.encoding["_FillValue"] = variable.attrs["nodata"]
    return result


def georeference(result: xr.Dataset, grid: Grid) -> dict[str, Any]:
    """rasterio's arguments. The coordinates decide, as a stored transform is stale once a raster is cut or thinned."""
    from affine import Affine

    name, mappings = cf.crs_coordinates(result, cf.grid_mapping_of(array.variable for array in result.values()))
    mapping = mappings.get(name, xr.Variable((), 0))
    described = xr.DataArray(0, {"spatial_ref": mapping}).rio
    crs, text = described.crs, mapping.attrs.get("GeoTransform")
    if points := described.get_gcps():
        return {"crs": crs, "gcps": points}
    stored = Affine.from_gdal(*map(float, text.split())) if text else None
    if stored and {"xc", "yc"} <= set(result.coords) and min(result["xc"].shape) > 1:  # rioxarray's rotated grid
        corners = (result[name].transpose(*grid)[:2, :2].to_numpy() for name in ("xc", "yc"))
        rows = [
            (right - first, below - first, 2 * first - (right + below) / 2) for (first, right), (below, _) in corners
        ]
        return {"crs": crs, "transform": Affine(*rows[0], *rows[1])}
    if not all(dim in result.coords and result[dim].dtype.kind in "iuf" for dim in grid):
        return {"crs": crs, "transform": stored}
    y, x = (result[dim] for dim in grid)
    if crs is None and cf.is_latitude(y.name, y.variable) and cf.is_longitude(x.name, x.variable):
        crs = "EPSG:4326"
    width, height = _step(x, stored.a if stored else None), _step(y, stored.e if stored else None)
    left, top = float(x[0]) - width / 2, float(y[0]) - height / 2
    if stored and "crs_wkt" not in mapping.attrs and (width, height) == (stored.a, stored.e):
        cells = np.array([(left - stored.c) / width, (top - stored.f) / height])
        if np.allclose(cells % 1, 0.5):  # stackstac labels a cell by its corner, and says so only in its transform
            left, top = float(x[0]), float(y[0])
    return {"crs": crs, "transform": Affine(width, 0, left, 0, height, top)}


def _axis_of(result: xr.Dataset, dim: Hashable) -> str | None:
    labels = result[dim].variable
    words = {str(dim).lower(), cf.cf_attribute(labels, "axis").lower(), cf.cf_attribute(labels, "standard_name")}
    for letter, is_angle in (("y", cf.is_latitude), ("x", cf.is_longitude)):
        if words & {letter, f"projection_{letter}_coordinate"} or is_angle(dim, labels):
            return letter.upper()
    return None


def _step(coordinate: xr.DataArray, stored: float | None) -> float:
    centres = coordinate.to_numpy().astype(float)
    counts = np.arange(len(centres))
    measured = (centres[-1] - centres[0]) / counts[-1] if len(centres) > 1 else None
    for step in (stored, measured):  # the stored one is free of rounding
        if step and np.abs(centres[0] + step * counts - centres).max() <= UNEVENNESS * abs(step):
            return float(step)
    raise ValueError(
        f"A GeoTIFF needs evenly spaced cells, and {coordinate.name!r} has no single step. "
        "Sort or regrid the result, or write it as NetCDF."
    )
