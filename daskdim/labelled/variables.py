"""Which variables and dimensions of labelled data are the features, and which the samples."""

import math
import re
from collections.abc import Hashable, Iterable, Mapping
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskdim.labelled import cf, stale
from daskdim.labelled.cf import Data, cf_attribute, is_grid_mapping
from daskdim.labelled.decoding import decoded
from daskdim.labelled.stale import is_stored

Names = str | Iterable[Hashable]
Variables = dict[Hashable, xr.Variable]

_FLAG_KEYS = ("flag_values", "flag_masks", "flag_meanings")
_ANCILLARY_NAMES = (" standard_error", " number_of_observations", " detection_minimum")  # CF's modifiers
_UNDECLARED_FLAGS = 2  # a flag's values may hold a fill and a zero that it does not list
_TIME_NAMES = {"time", "t", "date", "valid_time", "step"}
_MADE_UP_NAME = re.compile(r".*-[0-9a-f]{32}|__xarray_dataarray_variable__")  # by Dask, and by xarray's writers


def variables_of(data: Data) -> Variables:
    """The data variables by name. An unnamed DataArray is called None."""
    if isinstance(data, xr.DataArray):
        return {None if _MADE_UP_NAME.fullmatch(str(data.name)) else data.name: data.variable}
    if isinstance(data, xr.Dataset):
        return {name: data.variables[name] for name in data.data_vars}
    if isinstance(data, xr.DataTree):
        filled = [node.path for node in data.subtree if node.data_vars]
        advice = f"Pass one node, as tree[{next(iter(filled), '/')!r}].to_dataset(). Those with data are {filled[:8]}."
    elif isinstance(data, list | tuple | dict) and any(isinstance(each, Data) for each in _items(data)):
        advice = (
            "Join the arrays first: as more features with xr.Dataset({'first': a, 'second': b}), "
            "or as more samples with xr.concat(arrays, 'time')."
        )
    else:
        advice = "Wrap a table as xr.DataArray(table, dims=('sample', 'feature')), or use DataFrame.to_xarray()."
    raise TypeError(f"Expected an xarray Dataset or DataArray, not {type(data).__name__}. {advice}")


def _items(collection: Any) -> Iterable[Any]:
    return collection.values() if isinstance(collection, dict) else collection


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


def _is_real(dtype: Any) -> bool:
    return getattr(dtype, "kind", "O") in "iuf"


def _not_measurements(variables: Variables, data: Data) -> dict[Hashable, str]:
    everything = [*variables.values(), *data.coords.variables.values()]
    bounds = {cf_attribute(variable, key) for variable in everything for key in ("bounds", "climatology")}
    bounds |= {f"{name}_{ending}" for name in (*data.dims, *data.coords) for ending in ("bnds", "bounds")}
    mappings = {name for variable in everything for name in cf.named_mappings(variable)}
    reasons: dict[Hashable, str] = {}
    for name, variable in variables.items():
        if name in bounds:
            reasons[name] = "cell bounds"
        elif name in mappings or (variable.ndim == 0 and is_grid_mapping(variable)):
            reasons[name] = "grid mapping"
        elif not _is_real(variable.dtype):
            reasons[name] = f"type {variable.dtype}"
        elif cf.counts_time(variable):
            reasons[name] = "undecoded time"
        elif _is_flag(variable):
            reasons[name] = "flag"
    return reasons | _companions({name: each for name, each in variables.items() if name not in reasons})


def _companions(variables: Variables) -> dict[Hashable, str]:
    """The variables that only describe others. One that was computed from another inherits what that one names."""
    reasons: dict[Hashable, str] = {}
    for key, reason in (
        ("ancillary_variables", "ancillary variable"),
        ("cell_measures", "cell measure"),
        ("coordinates", "coordinate"),
    ):
        named = {name: _names_in(each, key) for name, each in variables.items()}
        for name, others in named.items():
            reasons |= {other: reason for other in others if other in named and name not in named[other]}
    for name, variable in variables.items():
        standard_name = cf_attribute(variable, "standard_name")
        if standard_name.endswith(_ANCILLARY_NAMES):
            reasons[name] = "ancillary variable"
        elif standard_name == "cell_area" and is_stored(variable):  # a product with it inherits the name
            reasons[name] = "cell measure"
    return reasons if len(reasons) < len(variables) else {}


def _names_in(variable: xr.Variable, key: str) -> list[str]:
    """A coordinate that xarray has recognised is among the variables only where the user has put it there."""
    text = variable.attrs.get(key, "") if key == "coordinates" else cf_attribute(variable, key)
    return re.findall(r"[^\s,'\[\]]+", re.sub(r"\w+:", " ", str(text)))


def _is_flag(variable: xr.Variable) -> bool:
    """A measurement inherits the attributes of a flag that it was masked with, so the values have to fit them."""
    attrs = variable.attrs
    if attrs.keys().isdisjoint(_FLAG_KEYS) and not cf_attribute(variable, "standard_name").endswith("_flag"):
        return False
    values = np.unique(stale.probe(decoded(variable)))
    if (values % 1).any():
        return False
    if len(masks := cf.numbers(attrs.get("flag_masks"))):
        return is_stored(variable) or bool(np.abs(values).max(initial=0) < 2 * np.abs(masks).max())
    if len(listed := cf.numbers(attrs.get("flag_values"))):
        return len(np.setdiff1d(values, listed)) <= max(_UNDECLARED_FLAGS, len(listed))
    return is_stored(variable) or len(values) <= stale.MOST_CODES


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
        labels = data.coords.variables.get(dim)
        if (labels is not None and cf.is_time(labels)) or str(dim).lower() in _TIME_NAMES:
            return dim
    return None
