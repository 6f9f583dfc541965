"""Datasets to and from zarr and NetCDF."""

from typing import Any

import xarray as xr

from daskdim.io.locations import Location
from daskdim.labelled.results import writable

UNDECODED: dict[str, Any] = dict.fromkeys(("mask_and_scale", "decode_times", "decode_timedelta"), False)


def open_zarr(location: Location, **options: Any) -> xr.Dataset:
    options["zarr_format"] = location.stored_format()  # or zarr asks for absent keys, which some servers forbid
    # Given an engine's name in place of its class, xarray imports every installed backend.
    return xr.open_dataset(location.zarr_store(read_only=True), engine=xr.backends.ZarrBackendEntrypoint, **options)


def open_netcdf(location: Location, *, whole: bool = False, **options: Any) -> xr.Dataset:
    """A file at a URL that is needed `whole` is fetched in one request."""
    if location.is_local or whole:
        file = location.path if location.is_local else location.fs.cat_file(location.path)
        return xr.open_dataset(file, engine=xr.backends.NetCDF4BackendEntrypoint, **options)
    return xr.open_dataset(location.fs.open(location.path), **options)  # h5netcdf reads by ranges, also on workers


def write_dataset(dataset: xr.Dataset, location: Location, *, netcdf: bool = False, **options: Any) -> Any:
    """With `compute=False`, gives the Dask task that writes the lazy variables, or None where nothing is left to do."""
    if not netcdf:
        version = location.zarr_format()
        # Under a null fill value, other readers take an absent chunk for uninitialised memory.
        options = {"zarr_format": version, "consolidated": version == 2, "write_empty_chunks": True} | options
        return dataset.to_zarr(location.zarr_store(), **options)
    if location.is_local:
        return dataset.to_netcdf(location.path, engine="netcdf4", **options)
    location.fs.pipe_file(location.path, bytes(dataset.compute().to_netcdf(engine="netcdf4")))
    return None


def portable(dataset: xr.Dataset) -> xr.Dataset:
    """Without the codecs and layout of the file that it came from, which another format would refuse."""
    dataset = dataset.copy()
    for variable in dataset.variables.values():
        cleaned = writable(variable)
        variable.attrs, variable.encoding = cleaned.attrs, cleaned.encoding
    return dataset
