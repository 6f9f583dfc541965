"""Pictures of results over two dimensions."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, ListedColormap, LogNorm

from daskdim.core import arguments
from daskdim.plot.binning import chunked
from daskdim.plot.canvas import add_colorbar, axis_label, cluster_colours, given_or_new, is_scale, require_type

_ACROSS = ("x", "lon", "longitude")
DARKEST = 0.02  # this share of the scores has the lowest colour: some are all but 0, and would take up the scale


def score_map(scores: xr.DataArray, *, pixels: int = 400, ax: Axes | None = None) -> Axes:
    """Draw scores over two dimensions, on a logarithmic colour scale.

    Args:
        scores: From `score`, of any size.
        pixels: The most cells along a side. Beyond it, each shows the highest score of a block of
            samples, so that no outlier is lost.
        ax: Where to draw. By default, a new figure.
    """
    grid, steps = _grid_and_steps(scores, "scores", pixels)
    if max(steps.values()) > 1:
        # With -inf for the masks, no block is all NaN, which NumPy would warn about.
        grid = grid.fillna(-np.inf).coarsen(steps, boundary="pad").reduce(np.nanmax)
    grid = grid.compute()
    grid = grid.where(np.isfinite(grid))
    positive = grid.to_numpy()[grid.to_numpy() > 0]
    low, high = np.quantile(positive, [DARKEST, 1]) if positive.size else (1, 10)
    ax = given_or_new(ax)
    mesh = draw_map(ax, grid.clip(min=low), cmap="magma", norm=LogNorm(low, high))
    add_colorbar(ax, mesh, "score")
    return ax


def label_map(labels: xr.DataArray, *, pixels: int = 400, ax: Axes | None = None) -> Axes:
    """Draw cluster labels or outlier flags over two dimensions. The label -1 is left blank.

    Args:
        labels: From `cluster`, `Clustering.predict` or `Distance.flag`, of any size.
        pixels: The most cells along a side. Beyond it, labels are taken at even steps, and a block of
            flags shows whether any is set.
        ax: Where to draw. By default, a new figure.
    """
    grid, steps = _grid_and_steps(labels, "labels", pixels)
    flags = grid.dtype == bool
    if flags:
        grid = grid.astype(np.float32).coarsen(steps, boundary="pad").reduce(np.nanmax)
    else:
        grid = grid.isel({dim: slice(None, None, step) for dim, step in steps.items()})
    grid = grid.compute()
    grid = grid.where(grid >= 0)
    if (grid % 1 > 0).any():
        raise ValueError("`labels` must be whole numbers or booleans. Draw other values with score_map.")
    count = 2 if flags else int(grid.max().fillna(0)) + 1
    colours = ListedColormap(["0.85", "tab:red"] if flags else cluster_colours(count))
    ax = given_or_new(ax)
    mesh = draw_map(ax, grid, cmap=colours, norm=BoundaryNorm(np.arange(count + 1) - 0.5, count))
    add_colorbar(ax, mesh, "outlier" if flags else "cluster", ticks=range(0, count, -(-count // 20)))
    return ax


def on_grid(array: xr.DataArray) -> xr.DataArray:
    """As (up, across), with monotonic coordinates: its own, or else row and column numbers."""
    if str(array.dims[0]).lower() in _ACROSS:
        array = array.T
    scales = {dim: array[dim].variable for dim in array.dims if is_scale(array, dim)}
    # Rows without coordinates count downwards, as in an image.
    facts = {"downwards": array.dims[0] not in scales or array[array.dims[0]].attrs.get("positive") == "down"}
    coords = {dim: scales.get(dim, np.arange(size)) for dim, size in array.sizes.items()}
    grid = xr.DataArray(array.data, coords, array.dims, attrs=facts)
    for dim, index in grid.indexes.items():
        if not (index.is_monotonic_increasing or index.is_monotonic_decreasing):
            grid = grid.sortby(dim)
    return grid


def draw_map(ax: Axes, grid: xr.DataArray, **style: Any) -> ScalarMappable:
    up, across = (grid[dim] for dim in grid.dims)
    mesh = ax.pcolormesh(across.to_numpy(), up.to_numpy(), grid.to_numpy(), shading="nearest", rasterized=True, **style)
    ax.set(xlabel=axis_label(across), ylabel=axis_label(up))
    ax.yaxis.set_inverted(grid.attrs["downwards"])
    if "M" not in (up.dtype.kind, across.dtype.kind):
        ax.locator_params(axis="x", nbins=4)  # projected coordinates have many digits
        height, width = (abs(float(axis[-1]) - float(axis[0])) for axis in (up, across))
        if width / 4 < height < 4 * width:  # most likely in one unit
            ax.set_aspect("equal")
    return mesh


def _grid_and_steps(array: xr.DataArray, name: str, pixels: int) -> tuple[xr.DataArray, dict[Hashable, int]]:
    """The array ready for a map, and how many samples along each dimension share a pixel."""
    require_type(array, (xr.DataArray,), name)
    pixels = arguments.count("pixels", pixels)
    array = array.squeeze() if array.ndim > 2 else array
    if array.ndim != 2 or array.size == 0:
        raise ValueError(
            f"A map needs two dimensions, and `{name}` has {dict(array.sizes)}. Select or reduce along the others."
        )
    grid = on_grid(array.copy(deep=False, data=chunked(array)))
    return grid, {dim: -(-size // pixels) for dim, size in grid.sizes.items()}
