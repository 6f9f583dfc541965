"""Checks of what is passed to be drawn."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr


def require_type(value: Any, types: tuple[type, ...], name: str) -> None:
    if not isinstance(value, types):
        raise TypeError(f"`{name}` must be a {' or '.join(t.__name__ for t in types)}, not {type(value).__name__}.")


def select_components(values: Any, components: Iterable[int] | None) -> Any:
    require_type(values, (xr.DataArray, xr.Dataset), "model")
    if "component" not in values.dims:
        raise ValueError(f"The dimension 'component' is missing from {tuple(values.dims)}. Pass a projection's result.")
    present = values["component"].to_numpy().tolist()
    chosen = present[:3] if components is None else np.ravel(components if np.isscalar(components) else [*components])
    if not len(chosen) or not set(chosen) <= set(present):
        raise ValueError(f"components={components!r} must be among those present: {present[0]} to {present[-1]}.")
    return values.assign_coords(component=present).sel(component=chosen)
