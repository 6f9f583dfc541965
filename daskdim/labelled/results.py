"""Makes the variables of a result fit to be written as they are."""

from __future__ import annotations

import math
from typing import TypeVar

import xarray as xr

Labelled = TypeVar("Labelled", bound=xr.Dataset | xr.DataArray)

MOST_STORED_CHUNKS = 10_000
_STORAGE_LAYOUT = ("chunks", "shards", "preferred_chunks", "chunksizes")


def as_coordinate(variable: xr.Variable) -> xr.Variable:
    """Without what would not hold for the result: its old chunks, and bounds that stay behind."""
    variable = variable.copy(deep=False)
    for key in (*_STORAGE_LAYOUT, "bounds"):
        variable.encoding.pop(key, None)
    if "_FillValue" in variable.encoding:  # xarray reads both, but refuses to write them if they differ
        variable.encoding.pop("missing_value", None)
    variable.attrs.pop("bounds", None)
    return variable


def storable(result: Labelled) -> Labelled:
    """A new result, with its lazy coordinates in its own chunks, and those such that zarr can store them."""
    arrays = [result] if isinstance(result, xr.DataArray) else list(result.values())
    if arrays[0].chunks is not None:
        chunks = {dim: axis for array in arrays for dim, axis in array.variable.chunksizes.items()}
        for variable in (*(array.variable for array in arrays), *result.coords.variables.values()):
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
