"""Fits a distance, and the threshold that holds for new rows."""

from __future__ import annotations

import warnings
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from daskdim.kernels.frame import RowMap
from daskdim.kernels.quadratic import Quadratic
from daskdim.kernels.spectrum import NoVarianceError
from daskdim.kernels.tail import Tail, tail_length
from daskdim.kernels.weights import Order, order_with_efficiency
from daskdim.models import arguments
from daskdim.models.distance import Distance
from daskdim.models.fitting import FitOptions, Problem
from daskdim.models.metrics import Metric, MetricName, Scorer, scoring
from daskdim.models.variables import Data, Names
from daskdim.passes.route import take_survey
from daskdim.passes.source import Source
from daskdim.passes.survey import Needs, Survey
from daskdim.passes.thresholds import FOLDED_ROWS, held_out_scores, highest_scores, needs_folds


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
    **options: Unpack[FitOptions],
) -> Distance:
    """Fit a distance from the data, which stays sound where features are redundant or constant.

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
        **options: The arguments of every fit; see `FitOptions`.
    """
    settings = Metric(metric, order, delta, n_simplices, n_neighbors, max_reference).checked()
    share = None if contamination is None else arguments.between("contamination", contamination, 0, 1)
    problem = Problem.of(data, dims, options)
    highest = min(problem.source.n_features, problem.source.n_samples - 1)
    if settings.order != "auto" and settings.order > highest:
        raise ValueError(f"order={order} is out of range: choose 1 to {highest}, and at most the data's rank.")
    survey = problem.survey(Needs(max(settings.sample_size, 0 if share is None else FOLDED_ROWS)))
    scorer, facts = settings.fit(survey, problem.settings.seed)
    report, threshold = facts | survey.report, None
    frame = survey.model_frame()
    if share is not None:
        threshold, origin = _threshold(problem, survey, settings, scorer, facts, share)
        report |= {"contamination": share, "threshold_from": origin}
    moments = survey.moments if settings.is_quadratic else None
    scaling = None if moments is None else problem.settings.scaling.take(frame.columns)
    return Distance(problem.layout, frame, report, settings, scorer, scaling, moments, threshold)


def _threshold(
    problem: Problem, survey: Survey, metric: Metric, scorer: Scorer, facts: dict[str, Any], share: float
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
        scores = held_out_scores(problem.source, survey, lambda part: _refit(problem, survey, metric, part))
        if not np.isnan(scores).all():
            return Tail.of(scores, tail_length(share, n_rows)).threshold(share, new_rows=True), "held-out folds"
    tail = highest_scores(survey.usable, scoring(survey.frame, scorer, problem.source.dtype), share, n_rows)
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


def _refit(problem: Problem, survey: Survey, metric: Metric, part: Source) -> RowMap | None:
    """The same fit on some of the rows, or None if those show no variance."""
    scaling = replace(problem.settings.scaling, weights=problem.settings.scaling.weights * survey.features.columns)
    missing: Any = "mean" if survey.features.fill else "omit"
    settings = replace(problem.settings, scaling=scaling, missing=missing, progress=False)
    try:
        smaller = take_survey(part, settings, Needs(metric.sample_size))
    except NoVarianceError:
        return None
    scorer, _ = metric.within_rank(smaller.spectrum).fit(smaller, settings.seed)
    return scoring(smaller.model_frame(), scorer, float)
