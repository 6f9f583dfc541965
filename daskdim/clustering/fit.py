"""Fits clusters."""

from __future__ import annotations

import xarray as xr

from daskdim.clustering.model import Clustering
from daskdim.clustering.passes import ClusterOptions, find_clusters, within_range
from daskdim.clustering.shapes import ClusterScaling
from daskdim.core import arguments
from daskdim.core.axis_weights import Order, QuadraticMetric
from daskdim.distance.metrics import DistanceOptions
from daskdim.labelled.variables import Data, Names
from daskdim.model.fitting import By, FeatureWeights, FitInput, Trim
from daskdim.survey.gaps import Missing


def fit_clusters(
    data: Data,
    dims: Names | None = None,
    *,
    n_clusters: int,
    metric: QuadraticMetric = "simplicial",
    order: Order = "auto",
    scaling: ClusterScaling = "volume",
    n_init: int = 10,
    max_iter: int = 300,
    tol: float = 1e-3,
    feature_dims: Names | None = None,
    variables: Names | None = None,
    standardize: bool = True,
    missing: Missing = "auto",
    trim: Trim = "auto",
    by: By = None,
    sample_weights: xr.DataArray | None = None,
    feature_weights: FeatureWeights = None,
    random_state: int = 0,
    progress: bool | None = None,
) -> Clustering:
    """Fit K-means in which each cluster has its own distance, and so its own shape.

    The arguments from `feature_dims` on are those of every fit: see `FitOptions`.

    Args:
        data: A Dataset or DataArray, backed by Dask or NumPy.
        dims: The sample dimensions. All others, and the variables, make up the features.
        n_clusters: How many clusters to find.
        metric: "simplicial", "minimal_variance", "mahalanobis" or "euclidean" (plain K-means).
        order: From 1 (round clusters) to the rank (any ellipsoid), for the first two metrics. "auto" is
            twice the root of the rank, less for few rows; for minimal variance it is 4.
        scaling: "volume" gives every cluster's distance the same unit volume. Under "paper" every
            cluster has the same mean score, and the widest can swallow the others.
        n_init: How many starts to try on the sample.
        max_iter: The most iterations on the sample, and again the most passes over the archive.
        tol: The passes end once one changes the mean score by less than this share. With 0 they go on
            until no row changes cluster, as a fit always does where the sample holds every row.
    """
    given = FitInput.of(data, dims, locals())
    settings = DistanceOptions(arguments.choice("metric", metric, QuadraticMetric), order).checked()
    options = ClusterOptions(
        arguments.count("n_clusters", n_clusters),
        metric,
        settings.order,
        arguments.choice("scaling", scaling, ClusterScaling),
        arguments.count("n_init", n_init),
        arguments.count("max_iter", max_iter),
        0.0 if tol == 0 else arguments.between("tol", tol, 0, 1),
    )
    source = given.source
    if n_clusters > source.n_samples:
        raise ValueError(
            f"n_clusters={n_clusters}, but the data has only {source.n_samples:,} samples. "
            "Choose fewer clusters, and check that `dims` names the samples."
        )
    survey = within_range(given.survey(sample_size=options.sample_size(source.n_features), is_chaotic=True))
    partition, facts = find_clusters(survey, options, float(source.rounding.max()), given.options.seed)
    report = {"n_clusters": options.n_clusters, "metric": metric, "scaling": scaling, "n_init": options.n_init}
    return Clustering(given.layout, survey.model_standardiser(), report | facts | survey.report, partition)


def cluster(
    data: Data,
    dims: Names | None = None,
    *,
    n_clusters: int,
    metric: QuadraticMetric = "simplicial",
    order: Order = "auto",
    scaling: ClusterScaling = "volume",
    n_init: int = 10,
    max_iter: int = 300,
    tol: float = 1e-3,
    feature_dims: Names | None = None,
    variables: Names | None = None,
    standardize: bool = True,
    missing: Missing = "auto",
    trim: Trim = "auto",
    by: By = None,
    sample_weights: xr.DataArray | None = None,
    feature_weights: FeatureWeights = None,
    random_state: int = 0,
    progress: bool | None = None,
) -> xr.DataArray:
    """Fit clusters and give each sample's label, lazily. The arguments are those of `fit_clusters`."""
    model = fit_clusters(**locals())
    model._say_what_was_left_out()
    return model.predict(data)
