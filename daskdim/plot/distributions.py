"""Pictures of how samples are distributed: in two components, and in their scores."""

from collections.abc import Iterable, Sequence
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from daskdim.core import arguments
from daskdim.distance.model import Distance
from daskdim.labelled.variables import Data
from daskdim.plot.binning import chunked, histogram, range_of
from daskdim.plot.canvas import add_colorbar, given_or_new, require_type, select_components

Bounds = tuple[float, float]

_LOG_SCORES, _SCORE_BINS = (-20.0, 20.0), 20_000  # scores are counted in steps of half a percent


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
    require_type(coordinates, (xr.DataArray,), "coordinates")
    bins = arguments.count("bins", bins)
    pair = select_components(coordinates, components).transpose(..., "component")
    if pair.sizes["component"] != 2:
        raise ValueError(f"components={components!r} must name two components, such as (0, 1).")
    points = chunked(pair).rechunk({-1: -1})
    box = range_of(points) if extent is None else np.array(extent, float)
    if box.shape != (2, 2) or not np.isfinite(box).all() or (box[:, 0] >= box[:, 1]).any():
        raise ValueError(f"extent={extent!r} must be ((left, right), (bottom, top)), each finite and rising.")
    counts = histogram(points, box, bins).compute()
    ax = given_or_new(ax)
    image = ax.imshow(
        np.ma.masked_equal(counts.T, 0),
        norm=LogNorm(1, max(counts.max(), 10)),
        origin="lower",
        extent=tuple(box.ravel()),
        aspect="auto",
        interpolation="antialiased",
    )
    ax.set(xlabel=f"component {components[0]}", ylabel=f"component {components[1]}")
    add_colorbar(ax, image, "samples")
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
    require_type(model, (Distance,), "model")
    metric: Any = "minimal_variance" if model.metric == "minimal_variance" else "simplicial"
    if orders is None:
        highest = int(model.efficiencies()["order"].max())
        orders = sorted({*np.geomspace(1, highest, 5).round().astype(int).tolist(), model.order or 1})
    histograms = {}
    for order in orders:
        scores = chunked(model.with_order(order, metric).score(data)).astype(float)
        logs = da.log10(scores.clip(*np.power(10, _LOG_SCORES)))
        histograms[order] = histogram(logs[..., None], np.array([_LOG_SCORES]), _SCORE_BINS)
    (histograms,) = dask.compute(histograms)
    if not any(counts.any() for counts in histograms.values()):
        raise ValueError("There are no scores to draw. Pass at least one order, and samples that are not masked.")
    edges, ax = np.logspace(*_LOG_SCORES, _SCORE_BINS + 1), given_or_new(ax)
    for order, counts in histograms.items():
        below = np.concatenate([[0], np.cumsum(counts)]) / counts.sum()
        shown = slice(np.searchsorted(below, 0.001) - 1, np.searchsorted(below, 1) + 1)
        ax.plot(edges[shown], (1 - below if tail else below)[shown], label=f"order {order}")
    ax.set(xscale="log", xlabel="score", ylabel=f"share of samples {'above' if tail else 'below'}")
    if tail:
        ax.set_yscale("log", nonpositive="mask")
    ax.legend()
    return ax
