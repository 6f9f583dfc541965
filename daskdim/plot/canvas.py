"""What the pictures share: axes, colours, labels and checks."""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

from daskdim.core.rows import Array


def given_or_new(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def add_colorbar(ax: Axes, colours: ScalarMappable, label: str, **options: Any) -> None:
    """Beside the axes and as tall as they are, whatever their aspect."""
    ax.figure.colorbar(colours, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label=label, **options)


def cluster_colours(count: int) -> Array:
    """A colour (count, 4) for each cluster, the same in every picture."""
    palette = plt.get_cmap("tab10" if count <= 10 else "tab20" if count <= 20 else "turbo")
    return np.asarray(palette(np.arange(count) if count <= 20 else np.linspace(0, 1, count)))


def is_scale(array: xr.DataArray, dim: Hashable) -> bool:
    """Whether the dimension's labels are numbers or times that can be an axis."""
    return dim in array.coords and array[dim].dtype.kind in "iufM" and bool(array[dim].notnull().all())


def axis_label(coordinate: xr.DataArray) -> str:
    units = coordinate.attrs.get("units")
    return plain_text(f"{coordinate.name} [{units}]" if units else coordinate.name)


def plain_text(value: Any) -> str:
    """A user's name or label, which matplotlib would read as a formula between dollar signs."""
    return str(value).replace("$", r"\$") if plt.rcParams["text.parse_math"] else str(value)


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
