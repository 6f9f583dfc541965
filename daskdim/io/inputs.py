"""Opens what a command is given: a store, a file that an xarray backend reads, or a glob of them."""

import glob
import os
import re
import tempfile
from collections.abc import Hashable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import pandas as pd
import xarray as xr

from daskdim.io.datasets import open_netcdf, open_zarr
from daskdim.io.locations import Location
from daskdim.labelled.cf import cf_attribute, counts_time, is_grid_mapping
from daskdim.labelled.decoding import decode_dataset
from daskdim.labelled.variables import time_dimension

CHUNK_BYTES = 1 << 25  # of a raster; measured on 10,000 x 10,000 x 6, where larger ones cost memory and gain no time
STACKED = "file"  # the dimension along which files with the same coordinates are stacked
_SIDECARS = ("{stem}.hdr", "{name}.hdr", "{name}.aux.xml", "{name}.msk", "{stem}.tfw", "{stem}.prj")  # GDAL's
_BACKENDS = "For GeoTIFF and ENVI: pip install rioxarray. For GRIB: pip install cfgrib."


def files_of(location: Location) -> list[Location]:
    """What a name stands for: itself if it exists, and otherwise its matches as a glob, in natural order."""
    if location.is_store() or location.fs.exists(location.path):
        return [location]
    if location.has_query or not glob.has_magic(location.name):
        return []
    if location.is_local:
        pattern = location.name.replace(os.getcwd(), glob.escape(os.getcwd()), 1)  # which the user did not type
        matches = list(map(Location.of, glob.glob(pattern, recursive=True)))
    else:
        paths = location.fs.glob(location.path)
        matches = [replace(location, path=path, url=location.url.replace(location.path, path)) for path in paths]
    return sorted(matches, key=lambda match: re.sub(r"\d+", lambda digits: digits[0].zfill(20), match.name))


def open_input(location: Location, stack: ExitStack, engine: str | None = None) -> xr.Dataset:
    """The input as one lazy Dataset, open until `stack` ends. One file's times stay the stored numbers."""
    if not (files := files_of(location)):
        raise FileNotFoundError(f"There is no file or store at {location}.")
    parts = [stack.enter_context(_open(file, stack, engine, alone=len(files) == 1)) for file in files]
    return parts[0] if len(parts) == 1 else _combined(parts, files)


def with_dates(data: xr.Dataset) -> xr.Dataset:
    """`data` with dates for coordinates. Those that xarray cannot decode, such as months since a day, stay numbers."""
    for name, variable in data.coords.variables.items():
        if counts_time(variable):
            with suppress(ValueError, OverflowError):
                data = data.assign_coords({name: xr.coders.CFDatetimeCoder().decode(variable, name).load()})
    return data


def _open(file: Location, stack: ExitStack, engine: str | None, *, alone: bool) -> xr.Dataset:
    options: dict[str, Any] = {"decode_times": False, "decode_timedelta": False}
    if file.is_store():
        if not (data := open_zarr(file, chunks={}, **options)).variables:
            raise ValueError(
                f"{file} shows no arrays. Name a group inside it or, where the server cannot list files, "
                "have its metadata consolidated."
            )
        return data
    if file.fs.isdir(file.path) and engine is None:
        raise ValueError(f"{file} is not a zarr group. For the files in a folder, quote a glob such as '{file}/*.nc'.")
    if file.is_netcdf and engine is None:
        return open_netcdf(file, chunks="auto", **options)
    path, engines = _on_disk(file, stack), xr.backends.list_engines()
    # Each reads more names than it claims, such as .grb1, and ENVI's .bsq and .dat.
    unclaimed = "cfgrib" if file.ending.startswith((".grib", ".grb")) else "rasterio"
    engine = engine or next((name for name, backend in engines.items() if backend.guess_can_open(path)), unclaimed)
    if engine not in engines:
        raise ImportError(f"No installed backend opens {file}: {engine!r} is not among them. {_BACKENDS}")
    if engine == "cfgrib":
        options["indexpath"] = ""  # or it would leave a pickle beside the input, and trust one that it finds
    if engine != "rasterio":
        return xr.open_dataset(path, engine=engine, chunks="auto", **options)
    # Without a lock, each thread opens the file, which many files would do beyond the system's limit.
    return _in_raster_chunks(xr.open_dataset(path, engine=engine, lock=not alone, **options))


def _on_disk(file: Location, stack: ExitStack) -> str:
    """GDAL and ecCodes open paths. A fit reads its input more than once, so a copy also saves transfers."""
    if file.is_local:
        return file.name  # a link's, beside which its header lies
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="daskdim-"))
    names, copies = ({"name": name, "stem": os.path.splitext(name)[0]} for name in (file.path, f"input{file.ending}"))
    for pattern in ("{name}", *(() if file.has_query else _SIDECARS)):
        if file.fs.exists(pattern.format(**names)):
            file.fs.get_file(pattern.format(**names), f"{folder}/{pattern.format(**copies)}")
    return f"{folder}/{copies['name']}"


def _in_raster_chunks(data: xr.Dataset) -> xr.Dataset:
    """Whole tiles or strips with all bands, which a GeoTIFF mostly compresses together."""
    from dask.array.core import normalize_chunks

    array = max(data.data_vars.values(), key=lambda array: array.size)
    stored = tuple(array.encoding["preferred_chunks"][dim] for dim in array.dims)
    chunks = normalize_chunks((-1, "auto", "auto"), array.shape, CHUNK_BYTES, array.dtype, stored)
    chunked = data.chunk(dict(zip(array.dims, chunks)))
    chunked.set_close(data.close)
    return chunked


def _combined(parts: list[xr.Dataset], files: list[Location]) -> xr.Dataset:
    """Each file has its own packing and origin of time, so each is decoded before they are joined."""
    parts = [with_dates(decode_dataset(_without_bounds(part))) for part in parts]
    require_same_meaning(parts, files)
    moments = [part.variables["time"] for part in parts if "time" in part.coords and not part["time"].dims]
    if len(moments) == len(parts) and not moments[0].equals(moments[-1]):
        parts = [part.expand_dims("time") for part in parts]
    options: dict[str, Any] = {"coords": "different", "compat": "equals", "join": "exact", "combine_attrs": "override"}
    time = time_dimension(parts[0], parts[0].dims)
    try:
        if time is not None and time not in parts[0].coords:  # as in WRF's files, which only their names order
            whole: Any = xr.concat(parts, time, data_vars="different", **options)
        elif all(_same_place(part, parts[0]) for part in parts):
            whole = xr.concat(parts, pd.Index(_short_names(files), name=STACKED), data_vars="all", **options)
        else:
            whole = xr.combine_by_coords(parts, data_vars="different", **options)
    except (ValueError, TypeError) as error:
        raise ValueError(f"The {len(files)} files from {files[0]} on do not make one grid: {error}") from error
    for dim, index in whole.indexes.items():
        if not index.is_unique and all(part.indexes[dim].is_unique for part in parts if dim in part.indexes):
            raise ValueError(f"Several files hold {dim}={index[index.duplicated()][0]}. Leave out the repeats.")
    for coordinate in whole.coords.variables.values():  # the first file's unit of time may not hold the others' dates
        coordinate.encoding = {key: value for key, value in coordinate.encoding.items() if key == "calendar"}
    return whole


def _without_bounds(part: xr.Dataset) -> xr.Dataset:
    """No fit or result takes them, and comparing them between files would take as long as opening those."""
    named = [cf_attribute(coordinate, "bounds") for coordinate in part.coords.variables.values()]
    return part.drop_vars(named, errors="ignore")


def require_same_meaning(parts: list[xr.Dataset], files: Sequence[object]) -> None:
    """Joining keeps the first file's attributes, so the others' numbers would be read in its units and CRS."""
    first: dict[Hashable, tuple[str, object]] = {}
    for part, file in zip(parts, files):
        for name, variable in part.variables.items():
            kind = "CRS" if is_grid_mapping(variable) else "units"
            meaning = str(variable.attrs.get("crs_wkt" if kind == "CRS" else "units", ""))
            if not meaning or (counts_time(variable) and name not in part.coords):
                continue
            wanted, other = first.setdefault(name, (meaning, file))
            if meaning != wanted:
                raise ValueError(
                    f"{other} and {file} differ in the {kind} of {name!r}: {wanted[:40]!r} and {meaning[:40]!r}. "
                    "Convert them to the same."
                )


def _same_place(part: xr.Dataset, other: xr.Dataset) -> bool:
    """Whether the two hold the same variables at the same coordinates, as two dates or two bands of a scene do."""
    alike = set(part.data_vars) == set(other.data_vars) and part.sizes == other.sizes
    return alike and all(part.variables[dim].equals(other.variables.get(dim)) for dim in part.xindexes)


def _short_names(files: list[Location]) -> list[str]:
    """The words in which the paths differ, such as "B4", so that the bands of another scene get the same names."""
    words = [re.split(r"[\W_]+", file.name) for file in files]
    shared = set(words[0]).intersection(*words)
    names = ["_".join(word for word in each if word not in shared) for each in words]
    return names if len(set(names)) == len(names) else [file.name for file in files]
