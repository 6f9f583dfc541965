"""Pictures of a model itself: its eigenvalues and its loadings."""

from collections.abc import Iterable

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from daskdim.core import arguments
from daskdim.distance.model import Distance
from daskdim.labelled.variables import Data
from daskdim.plot.canvas import given_or_new, require_type, select_components
from daskdim.plot.features import draw_features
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
    return draw_features(select_components(values, components), "component", "loading", "model.components")
