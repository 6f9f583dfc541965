"""Fits a distance, and the threshold that holds for new rows."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from daskdim.blocks.source import Source
from daskdim.core import arguments
from daskdim.core.axis_weights import Order, order_with_efficiency
from daskdim.core.spectrum import NoVarianceError
from daskdim.core.standardiser import RowMap
from daskdim.distance.metrics import DistanceOptions, MetricName, Scorer, scoring
from daskdim.distance.model import Distance
from daskdim.distance.quadratic import Quadratic
from daskdim.distance.tail import Tail, tail_length
from daskdim.distance.thresholds import FOLDED_ROWS, held_out_scores, highest_scores, needs_folds
from daskdim.labelled.variables import Data, Names
from daskdim.model.fitting import By, FeatureWeights, FitInput, Trim
from daskdim.survey.gaps import Missing
from daskdim.survey.route import take_survey
from daskdim.survey.survey import Survey


def fit_distance(
    data: Data,
    dims: Names | None = None,
    *,
    metric: MetricName = "simplicial",
    order: Order = "auto",
    delta: float = 2,
    n_simplices: int = 10_000,
    contamination: float | None = None,
    n_neighbors: int = 10,
    max_reference: int = 1_000_000,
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
) -> Distance:
    """Fit a distance from the data, which stays sound where features are redundant or constant.

    The arguments from `feature_dims` on are those of every fit: see `FitOptions`.

    Args:
        data: A Dataset or DataArray, backed by Dask or NumPy.
        dims: The sample dimensions. All others, and the variables, make up the features.
        metric: "simplicial", "minimal_variance", "mahalanobis", "euclidean", "knn" or "slof".
        order: From 1 (Euclidean) to the rank (Mahalanobis), for the first two metrics. "auto" is one
            more than the number of axes that hold 90% of the variance; for minimal variance it is 4.
        delta: The power of the simplices' volumes. Any but 2 is computed from sampled simplices.
        n_simplices: How many simplices to sample where `delta` is not 2.
        contamination: Sets `threshold` so that this share of new samples from the same source is flagged.
        n_neighbors: The neighbours that "knn" and "slof" look at.
        max_reference: The most rows that "knn" and "slof" keep. Beyond it they keep a uniform sample.
    """
    given = FitInput.of(data, dims, locals())
    settings = DistanceOptions(metric, order, delta, n_simplices, n_neighbors, max_reference).checked()
    share = None if contamination is None else arguments.between("contamination", contamination, 0, 1)
    highest = min(given.source.n_features, given.source.n_samples - 1)
    if settings.order != "auto" and settings.order > highest:
        raise ValueError(f"order={order} is out of range: choose 1 to {highest}, and at most the data's rank.")
    survey = given.survey(sample_size=max(settings.sample_size, 0 if share is None else FOLDED_ROWS))
    scorer, facts = settings.fit(survey, given.options.seed)
    report, threshold = facts | survey.report, None
    standardiser = survey.model_standardiser()
    if share is not None:
        threshold, origin = _threshold(given, survey, settings, scorer, facts, share)
        report |= {"contamination": share, "threshold_from": origin}
    moments = survey.moments if settings.is_quadratic else None
    scaling = None if moments is None else given.options.scaling.take(standardiser.columns)
    return Distance(given.layout, standardiser, report, settings, scorer, scaling, moments, threshold)


def score(
    data: Data,
    dims: Names | None = None,
    *,
    metric: MetricName = "simplicial",
    order: Order = "auto",
    delta: float = 2,
    n_simplices: int = 10_000,
    contamination: float | None = None,
    n_neighbors: int = 10,
    max_reference: int = 1_000_000,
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
    """Fit a distance and give each sample's score, lazily. The arguments are those of `fit_distance`."""
    model = fit_distance(**locals())
    model._say_what_was_left_out()
    return model.score(data)


def outliers(
    data: Data,
    dims: Names | None = None,
    *,
    metric: MetricName = "simplicial",
    order: Order = "auto",
    delta: float = 2,
    n_simplices: int = 10_000,
    contamination: float = 0.01,
    n_neighbors: int = 10,
    max_reference: int = 1_000_000,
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
) -> xr.Dataset:
    """Fit a distance and flag the samples that score highest: a lazy Dataset of `score` and `outlier`.

    `contamination` is the share of these samples to flag. Samples that tie at the threshold are not flagged.
    The other arguments are those of `fit_distance`.
    """
    options = dict(locals())
    arguments.between("contamination", options.pop("contamination"), 0, 1)
    model = fit_distance(**options)
    model._say_what_was_left_out()
    return model.with_threshold(data, contamination, progress=progress).outliers(data)


def _threshold(
    given: FitInput, survey: Survey, metric: DistanceOptions, scorer: Scorer, facts: dict[str, Any], share: float
) -> tuple[float, str]:
    n_rows = survey.n_rows
    if share * (n_rows + 1) < 1:
        warnings.warn(
            f"{n_rows:,} rows cannot show a share of {share:g}. The threshold is their highest score, "
            f"which about 1 in {n_rows + 1:,} new rows exceeds.",
            stacklevel=3,
        )
    if needs_folds(survey):
        if abs(n_rows - survey.n_varying) < 0.1 * n_rows and facts.get("order", 0) > 0.9 * survey.spectrum.rank:
            warnings.warn(
                f"With {n_rows:,} rows of {survey.n_varying:,} features the covariance is nearly singular, and no "
                "threshold of this metric holds for new rows. Use metric='simplicial' with order='auto'.",
                stacklevel=3,
            )
        scores = held_out_scores(given.source, survey, lambda part: _refit(given, survey, metric, part))
        if not np.isnan(scores).all():
            return Tail.of(scores, tail_length(share, n_rows)).threshold(share, new_rows=True), "held-out folds"
    tail = highest_scores(survey.usable, scoring(survey.standardiser, scorer, given.source.dtype), share, n_rows)
    fitted = tail.threshold(share, new_rows=True)
    if metric.is_local:  # a fitted row is already not its own neighbour
        return fitted, "leave-one-out scores"
    # Leaving a row out turns a simplicial score s of order k into this, exactly, and keeps the rows' order.
    mean = float(scorer.weights @ scorer.spectrum.eigenvalues) if isinstance(scorer, Quadratic) else 1.0
    order = facts["order"]
    if metric.name == "minimal_variance":  # it can be as near to Mahalanobis as a far higher simplicial order
        order = order_with_efficiency(survey.spectrum.every_eigenvalue, facts["efficiency"])
    leverage = order * fitted / mean / (n_rows - 1)
    return fitted * n_rows / (n_rows - 1) / max(1 - leverage, 0.01), "leave-one-out scores"


def _refit(given: FitInput, survey: Survey, metric: DistanceOptions, part: Source) -> RowMap | None:
    """The same fit on some of the rows, or None if those show no variance."""
    scaling = replace(given.options.scaling, weights=given.options.scaling.weights * survey.features.columns)
    missing: Any = "mean" if survey.features.fill else "omit"
    settings = replace(given.options, scaling=scaling, missing=missing, progress=False, sample_size=metric.sample_size)
    try:
        smaller = take_survey(part, settings)
    except NoVarianceError:
        return None
    scorer, _ = metric.within_rank(smaller.spectrum).fit(smaller, settings.seed)
    return scoring(smaller.model_standardiser(), scorer, float)
