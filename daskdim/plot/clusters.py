"""Pictures of fitted clusters: their centres, and how their number was chosen."""

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from daskdim.clustering.model import Clustering
from daskdim.labelled.variables import Data
from daskdim.plot.canvas import cluster_colours, given_or_new, require_type
from daskdim.plot.features import draw_features


def centers(model: Clustering | Data) -> Figure:
    """Draw the clusters' centres, in the colours of `label_map`.

    Along one feature dimension they are lines, in the data's units. Plain variables give bars, and two feature
    dimensions give maps. Those show the departure from the overall mean, divided by the model's `scale`.

    Args:
        model: Fitted clusters, or a selection from their `centers`, which is drawn as it is.
    """
    require_type(model, (Clustering, xr.DataArray, xr.Dataset), "model")
    values = model.centers if isinstance(model, Clustering) else model
    if "cluster" not in values.dims:
        raise ValueError(f"The dimension 'cluster' is missing from {tuple(values.dims)}. Pass a model or its centers.")
    if isinstance(values, xr.Dataset):
        values = xr.Dataset({name: _as_drawn(array, model) for name, array in values.items()})
    else:
        values = _as_drawn(values, model)
    numbers = values["cluster"].to_numpy()
    quantity = "(centre − mean) / scale" if isinstance(model, Clustering) else "centre"
    return draw_features(values, "cluster", quantity, "model.centers", cluster_colours(numbers.max() + 1)[numbers])


def _as_drawn(array: xr.DataArray, model: Clustering | Data) -> xr.DataArray:
    """Variables share the axis of the bars, and maps of one field all look alike, so both show departures."""
    if not isinstance(model, Clustering) or array.isel(cluster=0).squeeze().ndim == 1:
        return array.assign_attrs(quantity=f"centre [{array.attrs['units']}]" if "units" in array.attrs else "centre")
    overall = model._per_feature(model._standardiser.mean)  # `mean` would be each group's
    mean, scale = (each[array.name] if isinstance(each, xr.Dataset) else each for each in (overall, model.scale))
    return (array - mean) / scale


def criterion(model: Clustering, *, ax: Axes | None = None) -> Axes:
    """Draw the criterion of `n_clusters="auto"` for each count tried, and how well the starts agreed.

    One sharp peak with an agreement near 1 means distinct clusters. On a flat curve, other counts do as well.

    Args:
        model: Clusters that were fitted with `n_clusters="auto"`.
        ax: Where to draw. By default, a new figure.
    """
    require_type(model, (Clustering,), "model")
    report = model.report
    if "criterion" not in report:
        raise ValueError("This model was given its number of clusters. Fit it with n_clusters='auto'.")
    ax = given_or_new(ax)
    ax.plot(report["counts_tried"], report["criterion"], "o-", markersize=4, label="silhouette × modularity")
    ax.plot(report["counts_tried"], report["start_agreement"], ".:", color="0.5", label="agreement of the starts")
    ax.axvline(model.n_clusters, color="C3", linewidth=1, label=f"{model.n_clusters} chosen")
    ax.set(xlabel="clusters", ylim=(0, 1.05))
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax
