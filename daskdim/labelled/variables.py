"""Which variables and dimensions of labelled data are the features, and which the samples."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Hashable, Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

Data = xr.Dataset | xr.DataArray
Names = str | Iterable[Hashable]
Variables = dict[Hashable, xr.Variable]

_PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
_TIME_NAMES = {"time", "t", "date", "valid_time", "step"}
_MADE_UP_NAME = re.compile(r".*-[0-9a-f]{32}|__xarray_dataarray_variable__")  # by Dask, and by xarray's writers


def variables_of(data: Data) -> Variables:
    """The data variables by name. An unnamed DataArray is called None."""
    if isinstance(data, xr.DataArray):
        return {None if _MADE_UP_NAME.fullmatch(str(data.name)) else data.name: data.variable}
    if isinstance(data, xr.Dataset):
        return {name: data.variables[name] for name in data.data_vars}
    raise TypeError(
        f"Expected an xarray Dataset or DataArray, not {type(data).__name__}. "
        "Wrap a table as xr.DataArray(table, dims=('sample', 'feature')), or use DataFrame.to_xarray()."
    )


def describe(name: Hashable) -> str:
    return "the array" if name is None else f"variable {name!r}"


def select(
    data: Data, dims: Names | None, feature_dims: Names | None, wanted: Names | None
) -> tuple[tuple[Hashable, ...], Variables, dict[str, str]]:
    """The sample dimensions, the variables that make up the features, and why others were skipped."""
    variables = variables_of(data)
    if (dims is None) == (feature_dims is None):
        raise TypeError(
            "Give exactly one of `dims` (the sample dimensions) and `feature_dims`. "
            f"The data has the dimensions {tuple(data.dims)}."
        )
    given = _dimensions(data, "dims", dims) if dims is not None else _dimensions(data, "feature_dims", feature_dims)
    explicit = wanted is not None or isinstance(data, xr.DataArray)
    if wanted is not None:
        variables = {name: variables[name] for name in _known("variables", wanted, "variable", variables)}
    skipped = {} if explicit else _not_measurements(variables, data)
    samples = given
    if dims is None:
        candidates = [variable for name, variable in variables.items() if name not in skipped]
        candidates = [variable for variable in candidates if set(given) & set(variable.dims)] or candidates
        others = [{dim: size for dim, size in each.sizes.items() if dim not in given} for each in candidates]
        samples = tuple(max(others, key=lambda sizes: (math.prod(sizes.values()), len(sizes)), default=()))
    if not samples:
        raise ValueError(f"No dimension is left for the samples. Name at least one of {tuple(data.dims)} in `dims`.")
    for name, variable in variables.items():
        if explicit:
            require_numeric(name, variable)
        if lacking := [dim for dim in samples if dim not in variable.dims]:
            if explicit:
                raise ValueError(
                    f"{describe(name).capitalize()} lacks the sample dimension {lacking[0]!r}. Leave it out."
                )
            skipped.setdefault(name, f"lacks the dimension {lacking[0]!r}")
    kept = {name: variable for name, variable in variables.items() if name not in skipped}
    reasons = {str(name): reason for name, reason in skipped.items()}
    if not kept:
        raise ValueError(f"No numeric variable has all the sample dimensions {samples}. Skipped: {reasons}.")
    return samples, kept, reasons


def require_numeric(name: Hashable, variable: xr.Variable) -> None:
    if not (_is_real(variable.dtype) or pd.api.types.is_bool_dtype(variable.dtype)):
        raise TypeError(f"The type of {describe(name)} is {variable.dtype}. Features must be real numbers.")


def decoded(variable: xr.Variable) -> xr.Variable:
    """The variable with NaN for its fill values and its packing undone, lazily."""
    if not isinstance(variable.dtype, np.dtype):  # a nullable type of pandas
        return xr.Variable(variable.dims, pd.array(variable.data).to_numpy(float, na_value=np.nan))
    attrs = {key: variable.attrs[key] for key in _PACKING if variable.attrs.get(key) is not None}
    if np.all(attrs.get("scale_factor", 1) == 1) and np.all(attrs.get("add_offset", 0) == 0):  # as from a GeoTIFF
        attrs = {key: value for key, value in attrs.items() if key not in ("scale_factor", "add_offset")}
    if isinstance(variable.attrs.get("nodata"), Number):  # as odc and GDAL-based readers mark it
        attrs.setdefault("missing_value", variable.attrs["nodata"])
    if not attrs:
        return variable
    packed = variable.to_base_variable().copy(deep=False)
    packed.attrs, packed.encoding = attrs, {}
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        return xr.decode_cf(xr.Dataset({"daskdim values": packed})).variables["daskdim values"]


def cf_attribute(variable: xr.Variable, key: str) -> str:
    """A CF attribute, which xarray moves to the encoding when it acts on it."""
    return str(variable.attrs.get(key) or variable.encoding.get(key) or "")


def is_grid_mapping(variable: xr.Variable) -> bool:
    return not variable.attrs.keys().isdisjoint(("grid_mapping_name", "crs_wkt", "spatial_ref"))


def _is_real(dtype: Any) -> bool:
    return getattr(dtype, "kind", "O") in "iuf"


def _not_measurements(variables: Variables, data: Data) -> dict[Hashable, str]:
    everything = [*variables.values(), *data.coords.variables.values()]
    bounds = {cf_attribute(variable, key) for variable in everything for key in ("bounds", "climatology")}
    bounds |= {f"{name}_{ending}" for name in (*data.dims, *data.coords) for ending in ("bnds", "bounds")}
    mappings = {cf_attribute(variable, "grid_mapping") for variable in everything}
    reasons: dict[Hashable, str] = {}
    for name, variable in variables.items():
        if name in bounds:
            reasons[name] = "cell bounds"
        elif name in mappings or (variable.ndim == 0 and is_grid_mapping(variable)):
            reasons[name] = "grid mapping"
        elif any(str(key).startswith("flag_") for key in variable.attrs) or cf_attribute(
            variable, "standard_name"
        ).endswith("_flag"):
            reasons[name] = "flag"
        elif not _is_real(variable.dtype):
            reasons[name] = f"type {variable.dtype}"
        elif " since " in str(variable.attrs.get("units")):
            reasons[name] = "undecoded time"
    return reasons


def _dimensions(data: Data, argument: str, names: Any) -> tuple[Hashable, ...]:
    if isinstance(names, Number):
        raise TypeError(
            f"`{argument}` takes names of dimensions, such as {tuple(data.dims)}. "
            f"For {names} output dimensions, pass n_components={names}."
        )
    if isinstance(names, set | frozenset):  # no order of its own
        _known(argument, names, "dimension", data.sizes)
        names = [dim for dim in data.dims if dim in names]
    return _known(argument, names, "dimension", data.sizes)


def _known(argument: str, names: Any, kind: str, available: Mapping[Any, Any]) -> tuple[Hashable, ...]:
    names = (names,) if isinstance(names, str) or not isinstance(names, Iterable) else tuple(names)
    for name in names:
        if name not in available:
            raise ValueError(f"`{argument}` names the unknown {kind} {name!r}. The data has {tuple(available)}.")
    if len(set(names)) < len(names):
        raise ValueError(f"`{argument}` names a {kind} twice: {names}.")
    return names


def time_dimension(data: Data, dims: Iterable[Hashable]) -> Hashable | None:
    """The first of `dims` that is time: by its labels' type, by their CF attributes, or by its name."""
    for dim in dims:
        labels = data.coords.variables.get(dim, xr.Variable((), 0))
        is_dated = labels.dtype.kind in "Mm" or isinstance(data.indexes.get(dim), xr.CFTimeIndex | pd.PeriodIndex)
        is_declared = cf_attribute(labels, "axis") == "T" or cf_attribute(labels, "standard_name") == "time"
        if is_dated or is_declared or " since " in cf_attribute(labels, "units") or str(dim).lower() in _TIME_NAMES:
            return dim
    return None
