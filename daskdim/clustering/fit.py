"""Fits clusters."""

from typing import Literal

import xarray as xr

from daskdim.clustering.model import Clustering
from daskdim.clustering.passes import find_clusters, sample_size
from daskdim.clustering.shapes import ClusterOptions, ClusterScaling
from daskdim.clustering.smoothing import find_smooth_clusters
from daskdim.core import arguments
from daskdim.core.axis_weights import Order, QuadraticMetric
from daskdim.labelled.variables import Data, Names
from daskdim.labelled.windows import Widths, Window
from daskdim.model.fitting import By, FeatureWeights, FitInput, Trim
from daskdim.projection.grid import grid_of
from daskdim.projection.persistence import Persistence
from daskdim.survey.gaps import Missing


def fit_clusters(
    data: Data,
    dims: Names | None = None,
    *,
    n_clusters: int | Literal["auto"],
    smooth: Widths = None,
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
        n_clusters: How many clusters to find. "auto" chooses from 2 to 30, and the report has its criterion.
        smooth: A window's width in samples, or a mapping from sample dimensions to widths. The samples in a
            window then vote on the label at its centre, which gives a map without speckle.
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
    options = ClusterOptions(
        arguments.count("n_clusters", n_clusters, "auto"),
        arguments.choice("metric", metric, QuadraticMetric),
        arguments.count("order", order, "auto"),
        arguments.choice("scaling", scaling, ClusterScaling),
        arguments.count("n_init", n_init),
        arguments.count("max_iter", max_iter),
        0.0 if tol == 0 else arguments.between("tol", tol, 0, 1),
    )
    if options.order != "auto" and metric in ("mahalanobis", "euclidean"):
        raise ValueError(f"metric={metric!r} has no order. Leave it at 'auto'.")
    source = given.source
    if options.n_clusters != "auto" and options.n_clusters > source.n_samples:
        raise ValueError(
            f"n_clusters={n_clusters}, but the data has only {source.n_samples:,} samples. "
            "Choose fewer clusters, and check that `dims` names the samples."
        )
    window = Window.of("smooth", smooth, given.samples)
    size = sample_size(options, source.n_features)
    survey = given.survey(sample_size=size, residual=window is None, is_chaotic=True, draws_gaps=True)
    if window is None:
        # In a short, persistent series, a cluster's own shape would fit any era better than a regime that returns.
        share = Persistence.of(survey, grid_of(given.samples).time).independent_share(survey.spectrum.eigenvalues)
        standardiser, partition, report = find_clusters(survey, options, share * survey.n_rows)
        return Clustering(given.layout, standardiser, report | survey.report, partition)
    standardiser, partition, report, smoothing = find_smooth_clusters(survey, options, window, given.samples)
    return Clustering(given.layout, standardiser, report | survey.report, partition, smoothing)


def cluster(
    data: Data,
    dims: Names | None = None,
    *,
    n_clusters: int | Literal["auto"],
    smooth: Widths = None,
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
