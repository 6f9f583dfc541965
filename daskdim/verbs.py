"""One-line jobs: each fits a model and applies it to the same data."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import xarray as xr

from daskdim.models import arguments
from daskdim.models.clustering import Clustering, fit_clusters
from daskdim.models.distance import Distance
from daskdim.models.distance_fit import fit_distance
from daskdim.models.projection import Projection, fit_projection
from daskdim.models.variables import Data, Names

Arguments = ParamSpec("Arguments")
Fitted = TypeVar("Fitted")


def _verb(
    name: str,
    fit: Callable[Concatenate[Data, Arguments], Fitted],
    apply: Callable[[Fitted, Data], xr.DataArray],
    summary: str,
) -> Callable[Concatenate[Data, Arguments], xr.DataArray]:
    """A function with the arguments of `fit`, so that they are declared and documented once."""

    def verb(data: Data, *args: Arguments.args, **kwargs: Arguments.kwargs) -> xr.DataArray:
        return apply(fit(data, *args, **kwargs), data)

    verb.__name__ = verb.__qualname__ = name
    verb.__doc__ = f"{summary}\n\n    {(fit.__doc__ or '').partition(chr(10) * 2)[2].lstrip()}"
    vars(verb)["__signature__"] = inspect.signature(fit).replace(return_annotation="xr.DataArray")
    return verb


project = _verb(
    "project", fit_projection, Projection.transform, "Fit a projection and give each sample's coordinates, lazily."
)
score = _verb("score", fit_distance, Distance.score, "Fit a distance and give each sample's score, lazily.")
cluster = _verb("cluster", fit_clusters, Clustering.predict, "Fit clusters and give each sample's label, lazily.")


def outliers(data: Data, dims: Names | None = None, *, contamination: float = 0.01, **options: Any) -> xr.Dataset:
    """Fit a distance and flag the samples that score highest: a lazy Dataset of `score` and `outlier`.

    Args:
        data: A Dataset or DataArray, backed by Dask or NumPy.
        dims: The sample dimensions. All others, and the variables, make up the features.
        contamination: The share of these samples to flag. Samples that tie at the threshold are not flagged.
        **options: The other arguments of `fit_distance`.
    """
    arguments.between("contamination", contamination, 0, 1)
    model = fit_distance(data, dims, **options)
    return model.with_threshold(data, contamination, progress=options.get("progress")).outliers(data)
