"""Makes the variables of a result fit to be written as they are: as zarr of either format, or as NetCDF."""

import json
import math
from typing import Any

import numpy as np
import xarray as xr

from daskdim.labelled.matching import as_text

MOST_STORED_CHUNKS = 10_000  # beyond this many files, uneven chunks are not worth keeping
# GDAL's name and CF's. With _FillValue, xarray would read the labels back as floats.
NO_LABEL = {"nodata": -1, "valid_min": 0}
_MEANING = ("dtype", "units", "calendar", "_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")


def writable(variable: xr.Variable) -> xr.Variable:
    """Without the codecs and chunks of the file that it came from, and with attributes that every format holds."""
    variable = variable.copy(deep=False)
    is_numeric = variable.dtype.kind not in "OTSU" or "calendar" in variable.encoding
    encoding = {key: variable.encoding[key] for key in _MEANING if is_numeric and key in variable.encoding}
    if np.dtype(encoding.get("dtype", float)).kind not in "iuf":  # such as zarr's own dates
        del encoding["dtype"]
    if variable.dtype == np.float16:  # which NetCDF lacks
        encoding["dtype"] = np.dtype(np.float32)
    if "_FillValue" in encoding:  # xarray reads both, but refuses to write them if they differ
        encoding.pop("missing_value", None)
    variable.encoding = encoding
    variable.attrs = {key: _as_attribute(value) for key, value in variable.attrs.items() if value is not None}
    return variable


def as_coordinate(variable: xr.Variable) -> xr.Variable:
    """A coordinate of the data as one of a result, whose bounds stay behind."""
    variable = writable(variable)
    variable.attrs.pop("bounds", None)
    variable.attrs.pop("climatology", None)
    if variable.dtype == object and variable.chunks is None and not isinstance(variable, xr.IndexVariable):
        values = variable.to_numpy()
        if any(item is None or isinstance(item, dict | set | list | tuple) for item in values.flat):  # from STAC
            variable.data = np.vectorize(as_text, otypes=[object])(values)
    return variable


def storable[Labelled: xr.Dataset | xr.DataArray](result: Labelled) -> Labelled:
    """A new result with its lazy coordinates in its own chunks, such that zarr stores every one of them."""
    arrays = [array.variable for array in ([result] if isinstance(result, xr.DataArray) else result.values())]
    coords = list(result.coords.variables.values())
    # zarr omits a chunk of zeros, and where there is no fill value other readers then give whatever is in memory.
    for variable in (*(array for array in arrays if array.dtype.kind != "f"), *coords):
        variable.encoding["write_empty_chunks"] = True
    if arrays[0].chunks is not None:
        chunks = {dim: axis for array in arrays for dim, axis in array.chunksizes.items()}
        for variable in (*arrays, *coords):
            if variable.chunks is not None:
                _fit_chunks(variable, [chunks[dim] for dim in variable.dims])
    return result


def _fit_chunks(variable: xr.Variable, own: list[tuple[int, ...]]) -> None:
    """Uneven chunks, as from monthly files, stay if a common divisor makes a stored chunk that is not tiny."""
    is_even = [len(set(axis[:-1])) <= 1 and axis[-1] <= axis[0] for axis in own]
    stored = [max(1, axis[0] if even else math.gcd(*axis)) for axis, even in zip(own, is_even)]
    if not all(is_even) and variable.size / math.prod(stored) > MOST_STORED_CHUNKS:
        variable.data = variable.data.rechunk(tuple(map(max, own)))
        return
    variable.data = variable.data.rechunk(tuple(own))
    if not all(is_even):
        variable.encoding["chunks"] = tuple(stored)


def _as_attribute(value: Any) -> Any:
    """NetCDF holds text, numbers and flat lists of either. zarr's JSON can hold more, which becomes text."""
    items = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, np.ndarray) and value.ndim < 2 and value.dtype.kind in "iufU":
        return value
    are_numbers = all(isinstance(item, int | float | np.number) and not isinstance(item, bool) for item in items)
    if are_numbers or all(isinstance(item, str) for item in items):
        return value
    value = value.tolist() if isinstance(value, np.ndarray | np.generic) else value
    return json.dumps(value, default=str) if isinstance(value, dict | list | tuple | bool) else as_text(value)
