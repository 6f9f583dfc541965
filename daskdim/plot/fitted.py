"""Pictures of a model itself: its eigenvalues and its loadings."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from daskdim.core import arguments
from daskdim.core.rows import Array
from daskdim.distance.model import Distance
from daskdim.labelled.variables import Data, variables_of
from daskdim.plot.canvas import (
    add_colorbar,
    axis_label,
    given_or_new,
    is_scale,
    plain_text,
    require_type,
    select_components,
)
from daskdim.plot.maps import draw_map, on_grid
from daskdim.projection.method import solver_of
from daskdim.projection.model import Projection
from daskdim.projection.pca import north_errors


def spectrum(model: Projection | Distance, *, most: int | None = 50, ax: Axes | None = None) -> Axes:
    """Draw a model's eigenvalues, with the kept components or those up to the order filled in.

    A line marks a projection's `gaussian_level`, above which lies structure. For PCA, bars give North's errors.

    Args:
        model: A projection, or a distance with a quadratic metric.
        most: How many eigenvalues to show, or None for all that are positive.
        ax: Where to draw. By default, a new figure.
    """
    require_type(model, (Projection, Distance), "model")
    values = model.eigenvalues.to_numpy()[: arguments.count("most", most, None)]
    values, ax = values[values > 0], given_or_new(ax)
    count = model.n_components if isinstance(model, Projection) else model.order
    ax.plot(values, "o-", color="C0", markerfacecolor="white", markersize=4, linewidth=1)
    label = f"{count} kept" if isinstance(model, Projection) else f"order {count}"
    ax.plot(values[:count], "o", color="C0", markersize=4, label=label)
    measure = "variance"
    if isinstance(model, Projection) and not model._is_rotated:
        measure = solver_of(model.report["method"]).EIGENVALUE
        if model.report["method"] == "pca":
            errors = north_errors(values, model.report["rows_used"])
            ax.vlines(range(len(values)), values - errors, values + errors, color="C0", label="North's error")
        elif model._surrogates is not None:
            ax.axhline(model.gaussian_level, color="0.4", linestyle="--", linewidth=1, label="Gaussian level")
    ax.set(xlabel="component", ylabel=measure, yscale="log")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax


def loadings(model: Projection | Data, components: Iterable[int] | None = None) -> Figure:
    """Draw the loadings: bars for plain variables, lines along one feature dimension, maps over two.

    Args:
        model: A projection, or a selection from its `components`, such as one level of many.
        components: Which ones to draw. By default, the first three.
    """
    values = model.components if isinstance(model, Projection) else model
    values = select_components(values, components)
    numbers = values["component"].to_numpy()
    arrays = [values] if isinstance(values, xr.DataArray) else values.values()
    titles = ["" if name is None else str(name) for name in variables_of(values)]
    fields = [(title, _squeezed(array, keep="component")) for title, array in zip(titles, arrays)]
    for _, array in fields:
        if array.ndim > 3:
            raise ValueError(
                f"Loadings over {array.dims[1:]} do not fit on a map. Select first: "
                f"loadings(model.components.isel({{{array.dims[1]!r}: 0}}))."
            )
    plain = {title: array.to_numpy() for title, array in fields if array.ndim == 1}
    fields = [(title, array) for title, array in fields if array.ndim > 1]
    width = 4.0 * len(numbers) if any(array.ndim == 3 for _, array in fields) else 7.0
    n_rows = len(fields) + bool(plain)
    figure = plt.figure(figsize=(width + 1, 2.9 * n_rows), layout="constrained")
    rows = figure.add_gridspec(n_rows, len(numbers))
    for row, (title, array) in enumerate(fields):
        if array.ndim == 2:
            _draw_lines(figure.add_subplot(rows[row, :]), plain_text(title), array)
            continue
        # One scale for a row, so that its components can be compared, which a few cells cannot stretch.
        sizes = np.abs(array.to_numpy())
        norm = CenteredNorm(halfrange=np.quantile(sizes[sizes > 0], 0.99) if (sizes > 0).any() else 1)
        panels = [figure.add_subplot(rows[row, column]) for column in range(len(numbers))]
        for panel, number, field in zip(panels, numbers, array):
            mesh = draw_map(panel, on_grid(field), cmap="RdBu_r", norm=norm)
            panel.set(title=plain_text(f"{title} component {number}".strip()), facecolor="0.7")  # white means 0
        add_colorbar(panels[-1], mesh, "loading", extend="both")
    if plain:
        _draw_bars(figure.add_subplot(rows[-1, :]), plain, numbers)
    return figure


def _squeezed(array: xr.DataArray, keep: Hashable) -> xr.DataArray:
    return array.squeeze([dim for dim, size in array.sizes.items() if size == 1 and dim != keep]).transpose(keep, ...)


def _draw_lines(ax: Axes, title: str, array: xr.DataArray) -> None:
    dim = array.dims[1]
    array = array.sortby(dim) if is_scale(array, dim) else array
    along = array[dim].to_numpy() if is_scale(array, dim) else np.arange(array.sizes[dim])
    for line in array:
        ax.plot(
            along, line.to_numpy(), ".-" if len(along) <= 50 else "-", label=f"component {line['component'].item()}"
        )
    if dim in array.coords and not is_scale(array, dim):
        _name_ticks(ax, array[dim].to_numpy())
    _finish_loadings(ax, title=title, xlabel=axis_label(array[dim]))


def _draw_bars(ax: Axes, plain: dict[str, Array], numbers: Array) -> None:
    width = 0.8 / len(numbers)
    for index, (number, heights) in enumerate(zip(numbers, np.transpose(list(plain.values())))):
        ax.bar(np.arange(len(plain)) + (index + 0.5) * width - 0.4, heights, width, label=f"component {number}")
    _name_ticks(ax, list(plain))
    _finish_loadings(ax)


def _finish_loadings(ax: Axes, **texts: str) -> None:
    ax.axhline(0, color="0.6", linewidth=0.8, zorder=0)
    ax.set(ylabel="loading", **texts)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _name_ticks(ax: Axes, names: Any) -> None:
    places = range(0, len(names), -(-len(names) // 30))
    ax.set_xticks(places, [plain_text(names[place]) for place in places], rotation=45, ha="right")
