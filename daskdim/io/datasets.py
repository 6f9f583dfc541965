"""Datasets to and from a place."""

from __future__ import annotations

from typing import Any

import xarray as xr

from daskdim.io.locations import Location

_MEANING = ("dtype", "units", "calendar", "_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


def open_dataset(place: Location, **options: Any) -> xr.Dataset:
    if not place.is_netcdf:
        return xr.open_dataset(place.url, engine="zarr", storage_options=place.storage_options, **options)
    if place.is_local:
        return xr.open_dataset(place.path, engine="netcdf4", **options)
    return xr.open_dataset(place.fs.open(place.path), **options)  # h5netcdf reads by ranges, also on workers


def write_dataset(dataset: xr.Dataset, place: Location, **options: Any) -> Any:
    """With `compute=False`, the Dask task that writes the lazy variables, or None where nothing is left to do."""
    if not place.is_netcdf:  # in format 2, consolidated metadata is standard, so neither writing nor reading warns
        options |= {"zarr_format": 2, "consolidated": True, "storage_options": place.storage_options}
        return dataset.to_zarr(place.url, **options)
    if place.is_local:
        return dataset.to_netcdf(place.path, engine="netcdf4", **options)
    place.fs.pipe_file(place.path, bytes(dataset.compute().to_netcdf(engine="netcdf4")))
    return None


def portable(dataset: xr.Dataset) -> xr.Dataset:
    """Without the codecs and layout of the file that it came from, which another format would refuse."""
    dataset = dataset.copy()
    for variable in dataset.variables.values():
        numeric = variable.dtype.kind not in "OTSU" or "calendar" in variable.encoding
        variable.encoding = {key: value for key, value in variable.encoding.items() if numeric and key in _MEANING}
    return dataset
