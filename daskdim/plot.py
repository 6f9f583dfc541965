"""Pictures of models and their results. Needs matplotlib, from the `plot` extra.

Lazy results are reduced chunk by chunk to the picture's resolution, and are never loaded whole.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any
from uuid import uuid4

import dask
import dask.array as da
import numpy as np
import xarray as xr

from daskdim.kernels.rows import Array
from daskdim.models import arguments
from daskdim.models.distance import Distance
from daskdim.models.projection import Projection
from daskdim.models.variables import Data, variables_of

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.cm import ScalarMappable
    from matplotlib.colors import BoundaryNorm, CenteredNorm, ListedColormap, LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError(
        "daskdim.plot needs matplotlib. Install it, or daskdim's `plot` extra: pip install '.[plot]' in the checkout."
    ) from error

__all__ = ["density", "label_map", "loadings", "score_distributions", "score_map", "spectrum"]

Bounds = tuple[float, float]

_TILE_ROWS = 1 << 18
_LOG_SCORES, _SCORE_BINS = (-20.0, 20.0), 20_000  # scores are counted in steps of half a percent
_ACROSS = ("x", "lon", "longitude")


def spectrum(model: Projection | Distance, *, most: int | None = 50, ax: Axes | None = None) -> Axes:
    """Draw a model's eigenvalues, with the kept components or those up to the order filled in.

    For nnDIM, a line marks the level 1 of Gaussian directions. Structure lies well above it.

    Args:
        model: A projection, or a distance with a quadratic metric.
        most: How many eigenvalues to show, or None for all that are positive.
        ax: Where to draw. By default, a new figure.
    """
    _require(model, (Projection, Distance), "model")
    values = model.eigenvalues.to_numpy()[: arguments.count("most", most, None)]
    values, ax = values[values > 0], _axes(ax)
    count = model.n_components if isinstance(model, Projection) else model.order
    ax.plot(values, "o-", color="C0", markerfacecolor="white", markersize=4, linewidth=1)
    label = f"{count} kept" if isinstance(model, Projection) else f"order {count}"
    ax.plot(values[:count], "o", color="C0", markersize=4, label=label)
    informative = model.report.get("method") == "nndim"
    if informative:
        ax.axhline(1, color="0.4", linestyle="--", linewidth=1, label="Gaussian level")
    ax.set(xlabel="component", ylabel="information × variance" if informative else "variance", yscale="log")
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
    values = _select_components(values, components)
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
            _draw_lines(figure.add_subplot(rows[row, :]), _text(title), array)
            continue
        # One scale for a row, so that its components can be compared, which a few cells cannot stretch.
        sizes = np.abs(array.to_numpy())
        norm = CenteredNorm(halfrange=np.quantile(sizes[sizes > 0], 0.99) if (sizes > 0).any() else 1)
        panels = [figure.add_subplot(rows[row, column]) for column in range(len(numbers))]
        for panel, number, field in zip(panels, numbers, array):
            mesh = _draw_map(panel, _on_grid(field), cmap="RdBu_r", norm=norm)
            panel.set(title=_text(f"{title} component {number}".strip()), facecolor="0.7")  # white means 0
        _colorbar(panels[-1], mesh, "loading", extend="both")
    if plain:
        _draw_bars(figure.add_subplot(rows[-1, :]), plain, numbers)
    return figure


def density(
    coordinates: xr.DataArray,
    components: Sequence[int] = (0, 1),
    *,
    bins: int = 300,
    extent: tuple[Bounds, Bounds] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw two components against each other, coloured by the number of samples in each pixel.

    Every sample counts, and a lone one stays visible. Lazy input is computed twice, or once with `extent`.

    Args:
        coordinates: From `project` or `Projection.transform`, of any size.
        components: The component to draw across, and the one to draw up.
        bins: The pixels along each side.
        extent: `((left, right), (bottom, top))`. By default, the range of the samples.
        ax: Where to draw. By default, a new figure.
    """
    _require(coordinates, (xr.DataArray,), "coordinates")
    bins = arguments.count("bins", bins)
    pair = _select_components(coordinates, components).transpose(..., "component")
    if pair.sizes["component"] != 2:
        raise ValueError(f"components={components!r} must name two components, such as (0, 1).")
    points = _lazy(pair).rechunk({-1: -1})
    box = _range_of(points) if extent is None else np.array(extent, float)
    if box.shape != (2, 2) or not np.isfinite(box).all() or (box[:, 0] >= box[:, 1]).any():
        raise ValueError(f"extent={extent!r} must be ((left, right), (bottom, top)), each finite and rising.")
    counts = _histogram(points, box, bins).compute()
    ax = _axes(ax)
    image = ax.imshow(
        np.ma.masked_equal(counts.T, 0),
        norm=LogNorm(1, max(counts.max(), 10)),
        origin="lower",
        extent=tuple(box.ravel()),
        aspect="auto",
        interpolation="antialiased",
    )
    ax.set(xlabel=f"component {components[0]}", ylabel=f"component {components[1]}")
    _colorbar(ax, image, "samples")
    return ax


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
    # The lowest scores can be all but 0, and would take up most of the scale.
    low, high = np.quantile(positive, [0.02, 1]) if positive.size else (1, 10)
    ax = _axes(ax)
    mesh = _draw_map(ax, grid.clip(min=low), cmap="magma", norm=LogNorm(low, high))
    _colorbar(ax, mesh, "score")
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
    palette = plt.get_cmap("tab10" if count <= 10 else "tab20" if count <= 20 else "turbo")
    colours = ListedColormap(
        ["0.85", "tab:red"] if flags else palette(np.arange(count) if count <= 20 else np.linspace(0, 1, count))
    )
    ax = _axes(ax)
    mesh = _draw_map(ax, grid, cmap=colours, norm=BoundaryNorm(np.arange(count + 1) - 0.5, count))
    _colorbar(ax, mesh, "outlier" if flags else "cluster", ticks=range(0, count, -(-count // 20)))
    return ax


def score_distributions(
    model: Distance, data: Data, orders: Iterable[int] | None = None, *, tail: bool = False, ax: Axes | None = None
) -> Axes:
    """Draw the distribution of the samples' scores at several orders, from one reading of the data.

    Args:
        model: A distance with a quadratic metric. The curves are of minimal variance if it is, else simplicial.
        data: The samples to score, of any size.
        orders: By default the model's own, and up to five from 1 to the highest.
        tail: Show the share above each score on a logarithmic axis, instead of the share below it.
        ax: Where to draw. By default, a new figure.
    """
    _require(model, (Distance,), "model")
    metric: Any = "minimal_variance" if model.metric == "minimal_variance" else "simplicial"
    if orders is None:
        highest = int(model.efficiencies()["order"].max())
        orders = sorted({*np.geomspace(1, highest, 5).round().astype(int).tolist(), model.order or 1})
    histograms = {}
    for order in orders:
        scores = _lazy(model.with_order(order, metric).score(data)).astype(float)
        logs = da.log10(scores.clip(*np.power(10, _LOG_SCORES)))
        histograms[order] = _histogram(logs[..., None], np.array([_LOG_SCORES]), _SCORE_BINS)
    (histograms,) = dask.compute(histograms)
    if not any(counts.any() for counts in histograms.values()):
        raise ValueError("There are no scores to draw. Pass at least one order, and samples that are not masked.")
    edges, ax = np.logspace(*_LOG_SCORES, _SCORE_BINS + 1), _axes(ax)
    for order, counts in histograms.items():
        below = np.concatenate([[0], np.cumsum(counts)]) / counts.sum()
        shown = slice(np.searchsorted(below, 0.001) - 1, np.searchsorted(below, 1) + 1)
        ax.plot(edges[shown], (1 - below if tail else below)[shown], label=f"order {order}")
    ax.set(xscale="log", xlabel="score", ylabel=f"share of samples {'above' if tail else 'below'}")
    if tail:
        ax.set_yscale("log", nonpositive="mask")
    ax.legend()
    return ax


def _require(value: Any, types: tuple[type, ...], name: str) -> None:
    if not isinstance(value, types):
        raise TypeError(f"`{name}` must be a {' or '.join(t.__name__ for t in types)}, not {type(value).__name__}.")


def _select_components(values: Any, components: Iterable[int] | None) -> Any:
    _require(values, (xr.DataArray, xr.Dataset), "model")
    if "component" not in values.dims:
        raise ValueError(f"The dimension 'component' is missing from {tuple(values.dims)}. Pass a projection's result.")
    present = values["component"].to_numpy().tolist()
    chosen = present[:3] if components is None else np.ravel(components if np.isscalar(components) else [*components])
    if not len(chosen) or not set(chosen) <= set(present):
        raise ValueError(f"components={components!r} must be among those present: {present[0]} to {present[-1]}.")
    return values.assign_coords(component=present).sel(component=chosen)


def _lazy(array: xr.DataArray) -> da.Array:
    """In chunks, so that neither a large array nor an unread file is handled whole."""
    return (array.variable if array.chunks else array.variable.chunk("auto", name=f"daskdim-input-{uuid4().hex}")).data


def _reduce_points(points: da.Array, of_tile: Callable[[Array], Array], merge: np.ufunc, start: Array) -> da.Array:
    """Tree-reduce the finite points (*samples, axis), of which `of_tile` sees a bounded (axis, n) at a time."""
    sample_axes = tuple(range(points.ndim - 1))
    parts = points.map_blocks(
        partial(_reduce_block, of_tile, merge, start),
        chunks=(*((1,) * count for count in points.numblocks[:-1]), (start.size,)),
        meta=np.empty((0,) * points.ndim, start.dtype),
        name=f"daskdim-picture-{uuid4().hex}",
    )
    return da.reduction(parts, merge.reduce, merge.reduce, sample_axes, dtype=start.dtype, split_every=8)


def _reduce_block(of_tile: Callable[[Array], Array], merge: np.ufunc, total: Array, block: Array) -> Array:
    points = block.reshape(-1, block.shape[-1])
    for first in range(0, len(points), _TILE_ROWS):
        tile = np.ascontiguousarray(points[first : first + _TILE_ROWS].T, float)
        total = merge(total, of_tile(tile.compress(np.isfinite(tile).all(axis=0), axis=1)))
    return total.reshape((1,) * (block.ndim - 1) + (-1,))


def _range_of(points: da.Array) -> Array:
    """(low, high) for each of two axes, with a margin."""
    extremes = _reduce_points(points, _extremes, np.maximum, np.full(4, -np.inf)).compute()
    low, high = -extremes[:2], extremes[2:]
    if not np.isfinite(extremes).all():
        raise ValueError("There is nothing to draw: every sample is masked.")
    margin = np.where(high > low, 0.02 * (high - low), 0.5)
    return np.column_stack([low - margin, high + margin])


def _extremes(tile: Array) -> Array:
    return np.concatenate([-tile.min(axis=1, initial=np.inf), tile.max(axis=1, initial=-np.inf)])


def _histogram(points: da.Array, box: Array, bins: int) -> da.Array:
    shape = (bins,) * len(box)
    counts = _reduce_points(points, partial(_count, box, shape), np.add, np.broadcast_to(0, bins ** len(box)))
    return counts.reshape(shape)


def _count(box: Array, shape: tuple[int, ...], tile: Array) -> Array:
    """As `numpy.histogramdd`, but by arithmetic, which is several times faster than its search."""
    low, high = box[:, :1], box[:, 1:]
    inside = tile.compress(((low <= tile) & (tile <= high)).all(axis=0), axis=1)
    cells = np.minimum(((inside - low) * (shape[0] / (high - low))).astype(np.intp), shape[0] - 1)
    return np.bincount(np.ravel_multi_index(tuple(cells), shape), minlength=np.prod(shape))


def _squeezed(array: xr.DataArray, keep: Hashable) -> xr.DataArray:
    return array.squeeze([dim for dim, size in array.sizes.items() if size == 1 and dim != keep]).transpose(keep, ...)


def _grid_and_steps(array: xr.DataArray, name: str, pixels: int) -> tuple[xr.DataArray, dict[Hashable, int]]:
    """The array ready for a map, and how many samples along each dimension share a pixel."""
    _require(array, (xr.DataArray,), name)
    pixels = arguments.count("pixels", pixels)
    array = array.squeeze() if array.ndim > 2 else array
    if array.ndim != 2 or array.size == 0:
        raise ValueError(
            f"A map needs two dimensions, and `{name}` has {dict(array.sizes)}. Select or reduce along the others."
        )
    grid = _on_grid(array.copy(deep=False, data=_lazy(array)))
    return grid, {dim: -(-size // pixels) for dim, size in grid.sizes.items()}


def _is_scale(array: xr.DataArray, dim: Hashable) -> bool:
    """Whether the dimension's labels are numbers or times that can be an axis."""
    return dim in array.coords and array[dim].dtype.kind in "iufM" and bool(array[dim].notnull().all())


def _on_grid(array: xr.DataArray) -> xr.DataArray:
    """As (up, across), with monotonic coordinates: its own, or else row and column numbers."""
    if str(array.dims[0]).lower() in _ACROSS:
        array = array.T
    scales = {dim: array[dim].variable for dim in array.dims if _is_scale(array, dim)}
    # Rows without coordinates count downwards, as in an image.
    facts = {"downwards": array.dims[0] not in scales or array[array.dims[0]].attrs.get("positive") == "down"}
    coords = {dim: scales.get(dim, np.arange(size)) for dim, size in array.sizes.items()}
    grid = xr.DataArray(array.data, coords, array.dims, attrs=facts)
    for dim, index in grid.indexes.items():
        if not (index.is_monotonic_increasing or index.is_monotonic_decreasing):
            grid = grid.sortby(dim)
    return grid


def _draw_map(ax: Axes, grid: xr.DataArray, **style: Any) -> ScalarMappable:
    up, across = (grid[dim] for dim in grid.dims)
    mesh = ax.pcolormesh(across.to_numpy(), up.to_numpy(), grid.to_numpy(), shading="nearest", rasterized=True, **style)
    ax.set(xlabel=_axis_label(across), ylabel=_axis_label(up))
    ax.yaxis.set_inverted(grid.attrs["downwards"])
    if "M" not in (up.dtype.kind, across.dtype.kind):
        ax.locator_params(axis="x", nbins=4)  # projected coordinates have many digits
        height, width = (abs(float(axis[-1]) - float(axis[0])) for axis in (up, across))
        if width / 4 < height < 4 * width:  # most likely in one unit
            ax.set_aspect("equal")
    return mesh


def _draw_lines(ax: Axes, title: str, array: xr.DataArray) -> None:
    dim = array.dims[1]
    array = array.sortby(dim) if _is_scale(array, dim) else array
    along = array[dim].to_numpy() if _is_scale(array, dim) else np.arange(array.sizes[dim])
    for line in array:
        ax.plot(
            along, line.to_numpy(), ".-" if len(along) <= 50 else "-", label=f"component {line['component'].item()}"
        )
    if dim in array.coords and not _is_scale(array, dim):
        _name_ticks(ax, array[dim].to_numpy())
    _finish_loadings(ax, title=title, xlabel=_axis_label(array[dim]))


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
    ax.set_xticks(places, [_text(names[place]) for place in places], rotation=45, ha="right")


def _colorbar(ax: Axes, colours: ScalarMappable, label: str, **options: Any) -> None:
    """Beside the axes and as tall as they are, whatever their aspect."""
    ax.figure.colorbar(colours, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label=label, **options)


def _axes(ax: Axes | None) -> Axes:
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _axis_label(coordinate: xr.DataArray) -> str:
    units = coordinate.attrs.get("units")
    return _text(f"{coordinate.name} [{units}]" if units else coordinate.name)


def _text(value: Any) -> str:
    """A user's name or label, which matplotlib would read as a formula between dollar signs."""
    return str(value).replace("$", r"\$") if plt.rcParams["text.parse_math"] else str(value)
