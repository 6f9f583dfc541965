"""Draws a value for each feature, as bars, lines or maps: the loadings of components, or the centres of clusters."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib import pyplot as plt
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure

from daskdim.labelled.variables import Data, variables_of
from daskdim.plot.canvas import add_colorbar, axis_label, is_scale, plain_text
from daskdim.plot.maps import draw_map, on_grid

MAPS_IN_ROW = 4
MOST_MARKERS, MOST_TICKS, LEGEND_ROWS = 50, 30, 10  # beyond these, they run into each other
SATURATED = 0.01  # of a map's values lie beyond its colour scale, so that a few cells cannot stretch it


def draw_features(
    values: Data, dim: str, quantity: str, selection: str, colours: Sequence[Any] | None = None
) -> Figure:
    """One series for each step along `dim`: bars for plain variables, lines along one dimension, maps over two.

    `quantity` labels the values of a variable without a "quantity" attribute of its own, which are centred on 0.
    `selection` is code that gives such `values`, for the advice to select from them.
    """
    arrays = [values] if isinstance(values, xr.DataArray) else values.values()
    titles = ["" if name is None else str(name) for name in variables_of(values)]
    fields = [(title, _squeezed(array, keep=dim)) for title, array in zip(titles, arrays)]
    for _, array in fields:
        if array.ndim > 3:
            raise ValueError(
                f"Values over {array.dims[1:]} do not fit on a map. "
                f"Select first: pass {selection}.isel({{{array.dims[1]!r}: 0}})."
            )
    names = [f"{dim} {number}" for number in values[dim].to_numpy()]
    styles = [{"label": name, "color": None if colours is None else colours[at]} for at, name in enumerate(names)]
    plain = {title: array.to_numpy() for title, array in fields if array.ndim == 1}
    fields = [(title, array) for title, array in fields if array.ndim > 1]
    columns = min(len(names), MAPS_IN_ROW)
    heights = [1 if array.ndim == 2 else -(-len(names) // columns) for _, array in fields]
    width = 4.0 * columns if any(array.ndim == 3 for _, array in fields) else 7.0
    n_rows = sum(heights) + bool(plain)
    figure = plt.figure(figsize=(width + 1, 2.9 * n_rows), layout="constrained")
    cells = figure.add_gridspec(n_rows, columns)
    for row, (title, array) in zip(np.cumsum([0, *heights]), fields):
        if array.ndim == 2:
            _draw_lines(figure.add_subplot(cells[row, :]), title, array, styles, quantity)
        else:
            panels = [figure.add_subplot(cells[row + at // columns, at % columns]) for at in range(len(names))]
            _draw_maps(panels, [f"{title} {name}".strip() for name in names], array, quantity)
    if plain:
        _draw_bars(figure.add_subplot(cells[-1, :]), plain, styles, quantity)
    return figure


def _squeezed(array: xr.DataArray, keep: Hashable) -> xr.DataArray:
    return array.squeeze([dim for dim, size in array.sizes.items() if size == 1 and dim != keep]).transpose(keep, ...)


def _draw_maps(panels: Sequence[Axes], titles: Sequence[str], array: xr.DataArray, quantity: str) -> None:
    """On one scale, so that the maps can be compared."""
    style: dict[str, Any] = {"cmap": "viridis", "vmin": float(array.min()), "vmax": float(array.max())}
    if "quantity" not in array.attrs:
        sizes = np.abs(array.to_numpy())
        halfrange = np.quantile(sizes[sizes > 0], 1 - SATURATED) if (sizes > 0).any() else 1
        style = {"cmap": "RdBu_r", "norm": CenteredNorm(halfrange=halfrange)}
    for panel, title, field in zip(panels, titles, array):
        mesh = draw_map(panel, on_grid(field), **style)
        panel.set(title=plain_text(title), facecolor="0.7")  # white means 0
    add_colorbar(panels[:MAPS_IN_ROW][-1], mesh, plain_text(array.attrs.get("quantity", quantity)), extend="both")


def _draw_lines(ax: Axes, title: str, array: xr.DataArray, styles: Sequence[dict[str, Any]], quantity: str) -> None:
    dim = array.dims[1]
    array = array.sortby(dim) if is_scale(array, dim) else array
    along = array[dim].to_numpy() if is_scale(array, dim) else np.arange(array.sizes[dim])
    for line, style in zip(array.to_numpy(), styles):
        ax.plot(along, line, ".-" if len(along) <= MOST_MARKERS else "-", **style)
    if dim in array.coords and not is_scale(array, dim):
        _name_ticks(ax, array[dim].to_numpy())
    ax.set(title=plain_text(title), xlabel=axis_label(array[dim]))
    _finish(ax, array.attrs.get("quantity", quantity), with_zero="quantity" not in array.attrs)


def _draw_bars(ax: Axes, plain: dict[str, Any], styles: Sequence[dict[str, Any]], quantity: str) -> None:
    width = 0.8 / len(styles)
    for index, (style, heights) in enumerate(zip(styles, np.transpose(list(plain.values())))):
        ax.bar(np.arange(len(plain)) + (index + 0.5) * width - 0.4, heights, width, **style)
    _name_ticks(ax, list(plain))
    _finish(ax, quantity, with_zero=True)


def _finish(ax: Axes, quantity: str, *, with_zero: bool) -> None:
    if with_zero:
        ax.axhline(0, color="0.6", linewidth=0.8, zorder=0)
    ax.set_ylabel(plain_text(quantity))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), ncols=-(-len(ax.get_legend_handles_labels()[1]) // LEGEND_ROWS))


def _name_ticks(ax: Axes, names: Any) -> None:
    places = range(0, len(names), -(-len(names) // MOST_TICKS))
    ax.set_xticks(places, [plain_text(names[place]) for place in places], rotation=45, ha="right")
