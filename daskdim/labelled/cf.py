"""What the attributes of CF and GDAL say that a variable is: a time, a latitude, a band, or a CRS."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskdim.core.rows import Array

Data = xr.Dataset | xr.DataArray

BAND_NAMES = {"band", "bands", "channel", "channels", "wavelength"}
_LEVEL_NAMES = {"level", "lev", "plev", "pressure_level", "isobaricinhpa", "depth", "height"}
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_TIME_UNITS = re.compile(
    r"\s*((nano|micro|milli)?sec(ond)?s?|[num]?s|min(ute)?s?|h(ou)?rs?|h|days?|d|weeks?|months?|(common_)?years?)"
    r"\s+since\s+-?(\d+-\d|\d{4})",
    re.IGNORECASE,
)


def cf_attribute(variable: xr.Variable, key: str) -> str:
    """A CF attribute, which xarray moves to the encoding when it acts on it."""
    value = variable.attrs.get(key, variable.encoding.get(key))
    return "" if value is None else str(value)


def all_variables(data: Data) -> Mapping[Hashable, xr.Variable]:
    """The coordinates, and a Dataset's variables."""
    return data.variables if isinstance(data, xr.Dataset) else data.coords.variables


def counts_time(variable: xr.Variable) -> bool:
    """Whether these are dates that are still numbers, such as "days since 2000-01-01"."""
    return bool(_TIME_UNITS.match(str(variable.attrs.get("units", ""))))


def is_time(variable: xr.Variable) -> bool:
    """Whether a coordinate holds dates or durations: by its type, or by its attributes."""
    if variable.dtype.kind in "Mm" or isinstance(variable.dtype, pd.PeriodDtype) or counts_time(variable):
        return True
    if cf_attribute(variable, "axis") == "T" or cf_attribute(variable, "standard_name") == "time":
        return True
    is_object = variable.dtype == object and variable.size > 0
    return is_object and hasattr(variable[(0,) * variable.ndim].to_numpy().item(), "year")


def is_latitude(name: Hashable, variable: xr.Variable) -> bool:
    return _is_angle(name, variable, ("lat", "latitude"), "north")


def is_longitude(name: Hashable, variable: xr.Variable) -> bool:
    return _is_angle(name, variable, ("lon", "longitude"), "east")


def _is_angle(name: Hashable, variable: xr.Variable, names: tuple[str, str], towards: str) -> bool:
    units = cf_attribute(variable, "units").lower()
    return variable.dtype.kind in "iuf" and (
        str(name).lower() in names
        or cf_attribute(variable, "standard_name").removeprefix("grid_") == names[1]
        or bool(re.fullmatch(f"degrees?[ _]?({towards}|{towards[0]})", units))
    )


def is_band_or_level(name: Hashable, variable: xr.Variable) -> bool:
    """Whether a coordinate is spectral or vertical, and so says what was measured and not when or where."""
    is_vertical = cf_attribute(variable, "axis") == "Z" or "positive" in variable.attrs
    text = str(name).lower()
    return is_vertical or text in BAND_NAMES | _LEVEL_NAMES or text.endswith(("wavelength", "frequency"))


def band_positions(variable: xr.Variable, coords: Mapping[Hashable, xr.Variable], count: int) -> xr.Variable | None:
    """Where each band stands in an attribute that lists `count` bands, or None if that cannot be told.

    Selecting bands leaves such a list as it was, so GDAL's band numbers, from 1, are followed where they remain.
    """
    fitting = [dim for dim, size in variable.sizes.items() if size == count]
    named = [name for name in (*variable.dims, *coords) if str(name).lower() in ("band", "bands")]
    if not named and len(fitting) != 1:
        return None
    dim = (named or fitting)[0]
    labels = coords.get(dim)
    if labels is not None and labels.dtype.kind in "iu" and set(labels.dims) <= set(variable.dims) and labels.ndim < 2:
        positions = labels.to_numpy().astype(int) - 1
        if ((positions >= 0) & (positions < count)).all():
            return xr.Variable(labels.dims, positions)
    return xr.Variable((dim,), np.arange(count)) if dim in fitting else None


def numbers(value: Any) -> Array:
    """An attribute as floats, also where it is text, as GDAL gives it."""
    found = np.ravel(() if value is None else value)
    if found.dtype.kind not in "biuf":
        found = np.array([float(each) for item in found for each in _NUMBER.findall(str(item)) or ["nan"]])
    return found if found.dtype.kind == "f" else found.astype(float)


def listed(value: Any) -> Array | None:
    """An attribute's entries, if it has one for each of several bands."""
    return np.array(value, object) if isinstance(value, tuple | list | np.ndarray) and np.size(value) > 1 else None


def is_grid_mapping(variable: xr.Variable) -> bool:
    return not variable.attrs.keys().isdisjoint(("grid_mapping_name", "crs_wkt", "spatial_ref"))


def named_mappings(variable: xr.Variable) -> dict[str, list[str]]:
    """The grid mappings that a variable names, with their coordinates in the form "utm: x y wgs84: lat lon"."""
    first, *rest = re.split(r"(\S+):(?:\s|$)", cf_attribute(variable, "grid_mapping"))
    if rest:
        return {name: coords.split() for name, coords in zip(rest[::2], rest[1::2])}
    return {first.strip(): []} if first.strip() else {}


def grid_mapping_of(variables: Iterable[xr.Variable]) -> str:
    """The name of the CRS that the variables' own dimensions are in, or else of the first that they name."""
    for variable in variables:
        if named := named_mappings(variable):
            return max(named, key=lambda name: not set(named[name]).isdisjoint(variable.dims))
    return ""


def crs_coordinates(data: Data, named: str) -> tuple[str, dict[Hashable, xr.Variable]]:
    """The name of the data's CRS, or "", and the scalar coordinates that hold that one and any others."""
    found = {
        name: xr.Variable((), 0, each.attrs) if each.dims else each  # joining files repeats it along time
        for name, each in all_variables(data).items()
        if name == named or (is_grid_mapping(each) and (not each.dims or "grid_mapping_name" in each.attrs))
        if name not in each.dims and each.ndim < 2
    }
    for name in ("spatial_ref", "crs"):  # xproj keeps it in an index alone
        is_bare = name in data.coords and not data.coords.variables[name].attrs
        if is_bare and hasattr(crs := getattr(data.xindexes.get(name), "crs", None), "to_wkt"):
            found[name] = _as_grid_mapping({"crs": crs.to_wkt()})  # type: ignore[union-attr]
    if not found and (attrs := crs_attributes(data)):
        return "spatial_ref", {"spatial_ref": _as_grid_mapping(attrs)}
    if named not in found:  # arithmetic drops the name with the encoding
        named = str(next(iter(found))) if len(found) == 1 else ""
    return named, found


def crs_attributes(data: Data) -> dict[str, Any]:
    """`crs` and `transform` as stackstac and older readers of rasters keep them, in a form that can be written."""
    for attrs in (data.attrs, *(variable.attrs for variable in all_variables(data).values())):
        if (crs := attrs.get("crs")) is not None and str(crs):
            text = f"EPSG:{crs}" if isinstance(crs, int | np.integer) else str(crs)
            given = attrs.get("transform")
            transform = numbers(tuple(given) if np.iterable(given) and not isinstance(given, str) else given)
            return {"crs": text} | ({"transform": transform[:6].tolist()} if len(transform) in (6, 9) else {})
    return {}


def _as_grid_mapping(attrs: Mapping[str, Any]) -> xr.Variable:
    """Under GDAL's names, which rioxarray reads too."""
    own = {"spatial_ref": attrs["crs"]}
    if "transform" in attrs:
        own["GeoTransform"] = " ".join(repr(attrs["transform"][index]) for index in (2, 0, 1, 5, 3, 4))
    return xr.Variable((), 0, own)
