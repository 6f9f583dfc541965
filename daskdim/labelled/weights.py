"""Sample and feature weights, aligned by label."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

import dask
import numpy as np
import xarray as xr

from daskdim.core.rows import Array
from daskdim.labelled.cf import all_variables, cf_attribute, crs_coordinates, grid_mapping_of, is_latitude
from daskdim.labelled.cleaning import SINGLE_PRECISION
from daskdim.labelled.decoding import RANGES, SCALES, decoded, without_attributes
from daskdim.labelled.layout import Layout
from daskdim.labelled.matching import labels_of, locate
from daskdim.labelled.samples import Samples
from daskdim.labelled.stale import is_stored
from daskdim.labelled.variables import Data, Names, require_numeric, select

_ROUNDING = 1e-6  # cos(90 degrees) is -4e-8 in float32


def sample_weights_of(weights: xr.DataArray | None, samples: Samples) -> Any:
    """An array that broadcasts against the samples. It stays lazy only where they are lazy too."""
    if weights is None:
        return None
    aligned = _aligned("sample_weights", weights, samples.data, samples.dims, "feature_weights")
    if aligned.chunks is None or samples.source.is_local:
        return _checked(aligned.to_numpy(), "sample_weights")
    return aligned.data.map_blocks(_checked, "sample_weights", meta=np.empty((0,) * aligned.ndim))


def feature_weights_of(weights: xr.DataArray | Mapping[Any, Any] | None, data: Data, layout: Layout) -> Array:
    """One weight for each feature, from one array for all variables or a mapping with one for some."""
    names = [field.name for field in layout.fields]
    if isinstance(weights, Mapping) and (unknown := [name for name in weights if name not in names]):
        raise ValueError(f"feature_weights names {unknown[0]!r}, but the fitted variables are {tuple(names)}.")
    parts = []
    for field in layout.fields:
        own = weights.get(field.name) if isinstance(weights, Mapping) else weights
        if own is weights and isinstance(own, xr.DataArray) and _concerns_others(own, field.dims, layout):
            own = None
        if own is None or isinstance(own, Real):
            own = xr.DataArray(1.0 if own is None else own)
        aligned = _aligned("feature_weights", own, data, field.dims, "sample_weights")
        parts.append(np.broadcast_to(_checked(aligned.to_numpy(), "feature_weights"), field.shape).ravel())
    joined = np.concatenate(parts)
    if not joined.any():
        raise ValueError("feature_weights has no positive value, so no feature is left.")
    return joined


def area_weights(
    data: Data, dims: Names | None = None, feature_dims: Names | None = None, variables: Names | None = None
) -> dict[str, xr.DataArray]:
    """cos(latitude) as the argument of a fit: `sample_weights` or `feature_weights`, whichever role latitude has."""
    samples, used, _ = select(data, dims, feature_dims, variables)
    latitude = _latitude(data, list(used.values()))
    degrees = decoded(latitude.variable).to_numpy().astype(float)
    if cf_attribute(latitude.variable, "units").startswith("rad"):
        degrees = np.rad2deg(degrees)
    if (np.abs(degrees) > 90.001).any():  # with room for rounding
        raise ValueError(f"The latitude {latitude.name!r} goes beyond 90 degrees, so it gives no area weights.")
    weights = xr.DataArray(np.cos(np.deg2rad(degrees)).clip(0), latitude.coords, latitude.dims)
    if set(weights.dims) <= set(samples):
        return {"sample_weights": weights}
    if set(weights.dims).isdisjoint(samples):
        return {"feature_weights": weights}
    raise ValueError(f"The latitude {latitude.name!r} lies along samples and features at once: {latitude.dims}.")


def _latitude(data: Data, used: Sequence[xr.Variable]) -> xr.DataArray:
    """A dimension's own comes first: on a grid with a rotated pole, that one sets the cells' areas."""
    dims = {dim for variable in used for dim in variable.dims}
    along = {name: each for name, each in all_variables(data).items() if each.dims and set(each.dims) <= dims}
    found = [name for name, each in along.items() if is_latitude(name, each)]
    named, mappings = crs_coordinates(data, grid_mapping_of(used))
    if "y" in along and named and mappings[named].attrs.get("grid_mapping_name") == "latitude_longitude":
        found.append("y")
    if not found:
        raise ValueError(
            f"Area weights need a latitude, and none of {tuple(data.coords)} is one. "
            "Call it 'lat', or give it the units 'degrees_north'."
        )
    return data[min(found, key=lambda name: (name not in dims, name not in data.coords))]


def _concerns_others(weights: xr.DataArray, dims: Sequence[Hashable], layout: Layout) -> bool:
    """Whether the weights lie along other variables' features alone, as depth weights do for a surface field."""
    along = set(weights.dims) & set(layout.sizes)
    return bool(along) and along.isdisjoint(dims)


def _aligned(argument: str, weights: Any, data: Data, dims: Sequence[Hashable], other: str) -> xr.Variable:
    if not isinstance(weights, xr.DataArray):
        raise TypeError(f"{argument} must be a DataArray, so that it can be aligned, not {type(weights).__name__}.")
    require_numeric(argument, weights.variable)
    own = [dim for dim in weights.dims if dim in dims]
    stray = [dim for dim in weights.dims if dim not in dims]
    advice = stray and (
        f"{argument} varies along the dimension {stray[0]!r}, which is not among {tuple(dims)}. Use {other} for "
        "the other kind of dimension, and a mapping of feature_weights where variables' dimensions differ."
    )
    if advice and ((dims and not own) or not set(stray) <= set(data.dims)):
        raise ValueError(advice.replace("varies", "lies", 1))
    places = {dim: locate(dim, labels_of(data, dim), data.sizes[dim], weights, argument) for dim in own}
    variable = weights.variable.to_base_variable()
    if variable.dtype.kind == "f" and not is_stored(variable):  # computed from data whose units they do not have
        variable = without_attributes(variable, (*SCALES, *RANGES))
    variable = decoded(variable, weights.coords.variables)
    variable = variable.isel({dim: at for dim, at in places.items() if at is not None})
    if advice:  # as after `broadcast_like`
        once = partial(_once, axes=tuple(range(-len(stray), 0)), advice=advice)
        variable = xr.apply_ufunc(once, variable, input_core_dims=[stray], dask="allowed")
    return variable.set_dims(dims)


def _once(weights: Any, axes: tuple[int, ...], advice: str) -> Any:
    """Weights without the `axes` that they are repeated along. NaN, as over a gap, says nothing."""
    if dask.is_dask_collection(weights):
        import dask.array as da

        reduce = partial(da.reduction, weights.astype(float), axis=axes, dtype=float)
        least, most = (reduce(extreme.reduce, extreme.reduce) for extreme in (np.fmin, np.fmax))
        return da.map_blocks(_agreed, least, most, advice, meta=np.empty((0,) * most.ndim))
    return _agreed(np.fmin.reduce(weights, axes), np.fmax.reduce(weights, axes), advice)


def _agreed(least: Array, most: Array, advice: str) -> Array:
    if not np.allclose(least, most, rtol=SINGLE_PRECISION, atol=0, equal_nan=True):
        raise ValueError(advice)
    return most


def _checked(weights: Array, argument: str) -> Array:
    """NaN, as over a mask, counts as 0. So does what rounding leaves of cos(90 degrees) below 0."""
    weights = np.where(np.isnan(weights), 0.0, weights).astype(float)
    if np.isinf(weights).any() or (weights < -_ROUNDING * weights.max(initial=1.0)).any():
        raise ValueError(f"{argument} must be finite and not negative. For cos(latitude), convert to radians first.")
    return np.maximum(weights, 0)
