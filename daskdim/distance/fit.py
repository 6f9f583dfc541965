"""Fits a distance, and the threshold that holds for new rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from daskdim.blocks.execution import Runner, on_one_core
from daskdim.core import arguments
from daskdim.core.axis_weights import Order
from daskdim.distance import thresholds
from daskdim.distance.detector import DistanceOptions
from daskdim.distance.metrics import MetricName, detector_for, fit_detector
from daskdim.distance.model import Distance
from daskdim.distance.quadratic import Quadratic
from daskdim.distance.surroundings import Patches
from daskdim.distance.watch import Watch
from daskdim.labelled.variables import Data, Names
from daskdim.labelled.windows import Widths, Window
from daskdim.model.fitting import By, FeatureWeights, FitInput, Trim
from daskdim.survey import trimming
from daskdim.survey.gaps import Missing
from daskdim.survey.survey import LARGEST_SQUARE, SKETCH_RANK, WIDE, Survey


def fit_distance(
    data: Data,
    dims: Names | None = None,
    *,
    metric: MetricName = "simplicial",
    order: Order = "auto",
    delta: float = 2,
    n_simplices: int = 10_000,
    contamination: float | None = None,
    background: Widths = None,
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
            With a threshold, "auto" also watches other orders, so that no direction is a blind spot.
        delta: The power of the simplices' volumes. Any but 2 is computed from sampled simplices.
        n_simplices: How many simplices to sample where `delta` is not 2.
        contamination: Sets `threshold` so that this share of new samples from the same source is flagged.
            With the automatic order and `trim="auto"`, it also keeps the highest scorers out of the baseline.
        background: A window's width in samples, or a mapping from sample dimensions to widths. Each sample is
            scored against the centre and spread of the window around it, without the window's inner half.
        n_neighbors: The neighbours that "knn" and "slof" look at.
        max_reference: The most rows that "knn" and "slof" keep. Beyond it they keep a uniform sample.
    """
    return _fit(locals(), for_new_rows=True)


def score(
    data: Data,
    dims: Names | None = None,
    *,
    metric: MetricName = "simplicial",
    order: Order = "auto",
    delta: float = 2,
    n_simplices: int = 10_000,
    contamination: float | None = None,
    background: Widths = None,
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
    background: Widths = None,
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

    `contamination` is the share of these samples to flag. Samples that tie all get the same flag.
    The other arguments are those of `fit_distance`.
    """
    chosen = dict(locals())
    share = arguments.between("contamination", contamination, 0, 1)
    model = _fit(chosen, for_new_rows=False)
    model._say_what_was_left_out()
    scores = model._scores(model._samples(data), watching=True)
    values, scores.data = thresholds.kept(scores.data, progress)
    tail = thresholds.tail_of(values, model._samples(data).source, share, progress)
    return model._with_tail(tail, share, "given rows")._flagged(scores)


def _fit(chosen: Mapping[str, Any], *, for_new_rows: bool) -> Distance:
    """From the arguments of `fit_distance` by name. Unless it is `for_new_rows`, the caller sets any threshold."""
    given = FitInput.of(chosen["data"], chosen["dims"], chosen)
    names = ("metric", "order", "delta", "n_simplices", "n_neighbors", "max_reference")
    options = DistanceOptions(*(chosen[name] for name in names))
    detector_for(options)
    options, window = options.checked(), Window.of("background", chosen["background"], given.samples)
    share = chosen["contamination"]
    share = None if share is None else arguments.between("contamination", share, 0, 1)
    trim, detects = given.trim, share is not None or window is not None

    sample_size = _rows_needed(given, options)
    if detects or trim not in ("auto", 0):
        sample_size = max(sample_size, trimming.rows_to_sample(given.source.n_features))
    archive = survey = given.survey(by_share=False, sample_size=sample_size)
    if window is not None:
        patches = Patches.of(archive, window.reach(given.samples))
        survey = patches.survey(sample_size)
    fitted = on_one_core(_trimmed, survey, options, trim, detects)
    scorer, facts = fit_detector(options, fitted)
    if share is not None:
        thresholds.require_sound_threshold(options, facts, fitted, for_new_rows)

    order, watch = thresholds.like_order(facts, fitted.spectrum), None
    if detects and options.is_automatic and isinstance(scorer, Quadratic):
        watch = Watch.around(scorer, order, fitted.n_rows)
    several = scorer if watch is None else watch.quadratic
    if window is not None:
        background, ratios = patches.calibrated(fitted.model_standardiser(), several)
        report = facts | archive.report | {"background": window.widths, "baseline_rows": fitted.n_rows}
        watch = watch and watch.calibrated(ratios)
        model = Distance(given.layout, archive.features, report, options, scorer, None, None, watch, window, background)
        if share is None or not for_new_rows:
            return model
        thresholds.require_enough_rows(share, archive.n_rows)
        scores = model._scores(model._samples(chosen["data"]), watching=True).data
        tail = thresholds.tail_of(scores, given.source, share, given.options.progress)
        return model._with_tail(tail, share, "fitted rows")

    standardiser = fitted.model_standardiser()
    if share is not None:
        survey = thresholds.as_seen_by(fitted, survey, standardiser)
        as_new = thresholds.NewRowScores(survey, fitted, several, np.array([order]) if watch is None else watch.orders)
    if watch is not None and for_new_rows:
        watch = watch.calibrated(as_new(survey.sample))
    elif watch is not None:
        watch = watch.calibrated(as_new.as_they_are(survey.sample.values), fitted.n_rows)
    # Detection's own trimming belongs to its threshold. An update has none, and so goes on from all rows.
    moments = (survey if trim == "auto" else fitted).moments if isinstance(scorer, Quadratic) else None
    scaling = None if moments is None else given.options.scaling.take(fitted.features.columns)
    model = Distance(given.layout, standardiser, facts | fitted.report, options, scorer, scaling, moments, watch)
    if share is None or not for_new_rows:
        return model
    thresholds.require_enough_rows(share, survey.n_rows)
    tail, origin = thresholds.tail_for_new_rows(survey, fitted, options, as_new, watch, share)
    return model._with_tail(tail, share, origin)


def _rows_needed(given: FitInput, options: DistanceOptions) -> int:
    """The sample that the detector needs. A job that is too large is refused here, before any data is read."""
    source = given.source
    n_rows, width = source.n_samples, int(np.count_nonzero(given.options.scaling.weights))
    if options.order != "auto" and options.order > (highest := min(source.n_features, n_rows - 1)):
        raise ValueError(f"order={options.order} is out of range: choose 1 to {highest}, and at most the data's rank.")
    require_memory, directions = Runner(source.is_local).require_memory, min(n_rows, width)
    directions = directions if directions <= LARGEST_SQUARE else SKETCH_RANK
    if width > max(WIDE, directions):
        require_memory(
            2 * 8 * directions * width,  # a third copy is made, but a mask may well spare a third of the features
            f"A distance of {n_rows:,} samples with {width:,} features",
            "Project the data first, with a small n_components, or coarsen it.",
        )
    return detector_for(options).plan(options, n_rows, directions, require_memory)


def _trimmed(survey: Survey, options: DistanceOptions, trim: Any, detects: bool) -> Survey:
    """The survey of the rows that make the baseline."""
    if trim == "auto":
        return trimming.trimmed_for_detection(survey, options.name) if detects and options.is_automatic else survey
    if detector_for(options) is Quadratic:
        return trimming.trimmed(survey, trim, options.name, options.order) if trim else survey
    return trimming.trimmed(survey, trim) if trim else survey
