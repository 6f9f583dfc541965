"""Fits a distance, and the threshold that holds for new rows."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from daskdim.blocks.execution import Runner, active_client, on_one_core
from daskdim.blocks.source import KEPT_BYTES
from daskdim.core import arguments
from daskdim.core.axis_weights import Order
from daskdim.distance import thresholds
from daskdim.distance.detector import Detector, DistanceOptions, Facts
from daskdim.distance.metrics import MetricName, detector_for, fit_detector, scorer_of
from daskdim.distance.model import Distance
from daskdim.distance.neighbour_scores import NeighbourScore
from daskdim.distance.quadratic import Quadratic
from daskdim.distance.surroundings import Patches
from daskdim.distance.watch import Watch
from daskdim.labelled.variables import Data, Names
from daskdim.labelled.windows import Widths, Window
from daskdim.model.fitting import By, FeatureWeights, FitInput, Trim
from daskdim.projection.repeats import with_rows_once, with_slices_once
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
    return _fit(_with_small_scene_held(locals()), for_new_rows=True)[0]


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
    model, scores = _fit_and_score(locals())
    model._say_what_was_left_out()
    return model._flagged(scores)


def fit_for_own_rows(data: Data, dims: Names | None = None, **options: Any) -> Distance:
    """The model behind `outliers`, from the same arguments: its threshold flags that share of these very samples."""
    chosen = inspect.signature(outliers).bind(data, dims, **options)
    chosen.apply_defaults()
    return _fit_and_score(chosen.arguments)[0]


def _fit_and_score(chosen: Mapping[str, Any]) -> tuple[Distance, xr.DataArray]:
    share = arguments.between("contamination", chosen["contamination"], 0, 1)
    held = _with_small_scene_held(chosen)
    model, fences = _fit(held, for_new_rows=False)
    samples = model._samples(held["data"])
    scores = model._scores(samples, for_flags=True)
    values, scores.data = thresholds.kept(scores.data, chosen["progress"])
    tail = thresholds.tail_of(scores.data if fences else values, samples.source, share, chosen["progress"], fences)
    if held is not chosen and not (given := model._samples(chosen["data"])).source.is_local:
        from daskdim.blocks.chunked import sample_chunks  # loads dask.array

        scores = scores.chunk(dict(zip(given.dims, sample_chunks(given.source))))
    return model._with_tail(tail, share, "given rows"), scores


def _with_small_scene_held(chosen: Mapping[str, Any]) -> Mapping[str, Any]:
    """A background takes three readings, so a scene that fits the budget is read once, into memory."""
    data = chosen["data"]
    if chosen["background"] is None or not isinstance(data, Data) or data.nbytes > KEPT_BYTES or active_client():
        return chosen
    return {**chosen, "data": data.compute()}


def _fit(chosen: Mapping[str, Any], *, for_new_rows: bool) -> tuple[Distance, thresholds.Fences]:
    """From the arguments of `fit_distance` by name.

    Unless it is `for_new_rows`, the caller sets any threshold, from the rows within the fences.
    """
    given = FitInput.of(chosen["data"], chosen["dims"], chosen)
    names = ("metric", "order", "delta", "n_simplices", "n_neighbors", "max_reference")
    options = DistanceOptions(*(chosen[name] for name in names))
    detector_for(options)  # an unknown name is the first thing to report
    window, share = Window.of("background", chosen["background"], given.samples), chosen["contamination"]
    share = None if share is None else arguments.between("contamination", share, 0, 1)
    job = _Job(given, options.checked(), share, for_new_rows, detects=share is not None or window is not None)
    seeks_neighbours = window is None and detector_for(options) is NeighbourScore
    survey = job.survey_without_copies() if seeks_neighbours else job.survey(given)
    return job.plain(survey) if window is None else job.with_background(survey, window), thresholds.fences_of(survey)


@dataclass(frozen=True, eq=False)
class _Job:
    """A checked request for a distance. One that `detects` may trim its baseline, and watch several orders."""

    given: FitInput
    options: DistanceOptions
    share: float | None
    for_new_rows: bool
    detects: bool

    @property
    def sample_size(self) -> int:
        trims = self.detects or self.given.trim not in ("auto", 0)
        return max(
            _rows_needed(self.given, self.options), trims * trimming.rows_to_sample(self.given.source.n_features)
        )

    def survey(self, given: FitInput) -> Survey:
        return given.survey(by_share=False, sample_size=self.sample_size)

    def survey_without_copies(self) -> Survey:
        """In an enlarged image, a pixel's nearest neighbours would all be its own copies."""
        given = self.given
        survey = first = self.survey(given)
        for thinned in with_slices_once, with_rows_once:
            if (fewer := thinned(given, survey)) is not None:
                given, survey = fewer, self.survey(fewer)
        if survey is first:
            return survey
        left_out = {key: first.report[key] for key in ("rows_masked", "rows_omitted", "rows_trimmed", "rows_wild")}
        return replace(survey, report=survey.report | left_out | {"rows_repeated": first.n_rows - survey.n_rows})

    def plain(self, survey: Survey) -> Distance:
        """Each sample is scored on its own."""
        fitted, detector, facts, watch = self._baseline(survey)
        standardiser = fitted.model_standardiser()
        # Detection's own trimming belongs to its threshold. An update has none, and so goes on from all rows.
        moments = (survey if self.given.trim == "auto" else fitted).moments if isinstance(detector, Quadratic) else None
        scaling = None if moments is None else self.given.options.scaling.take(standardiser.columns)
        model = Distance(
            self.given.layout, standardiser, facts | fitted.report, self.options, detector, scaling, moments
        )
        if self.share is None:
            return model
        survey = thresholds.as_seen_by(fitted, survey, standardiser)
        orders = np.array([thresholds.like_order(facts, fitted.spectrum)]) if watch is None else watch.orders
        as_new = thresholds.NewRowScores(survey, fitted, detector if watch is None else watch.quadratic, orders)
        few = survey.sample.take(slice(thresholds.SCALE_ROWS))
        if not self.for_new_rows:
            return replace(model, _watch=watch and watch.calibrated(as_new.as_they_are(few.values), fitted.n_rows))
        thresholds.require_enough_rows(self.share, survey.n_rows)
        watch = watch and watch.calibrated(as_new(few))
        tail, origin = thresholds.tail_for_new_rows(survey, fitted, self.options, as_new, watch, self.share)
        return replace(model, _watch=watch)._with_tail(tail, self.share, origin)

    def with_background(self, archive: Survey, window: Window) -> Distance:
        """The detector is fitted to the residuals in some patches of the archive."""
        patches = Patches.of(archive, window.reach(self.given.samples))
        survey = patches.survey(self.sample_size)
        fitted, detector, facts, watch = self._baseline(survey)
        several = scorer_of(fitted.model_standardiser(), detector if watch is None else watch.quadratic)
        background, ratios = patches.calibrated(survey, several)
        report: Facts = facts | archive.report | {"background": window.widths, "baseline_rows": fitted.n_rows}
        if self.given.trim not in ("auto", 0):
            report["rows_trimmed"] += round(archive.n_rows * (1 - fitted.n_rows / survey.n_rows))
        model = Distance(self.given.layout, patches.features, report, self.options, detector, None, None)
        model = replace(model, _watch=watch and watch.calibrated(ratios), _window=window, _background=background)
        if self.share is None or not self.for_new_rows:
            return model
        # A ratio of two scores needs no correction: the fit lowers both alike.
        thresholds.require_enough_rows(self.share, archive.n_rows)
        scores = model._scores(replace(self.given.samples, source=archive.source), for_flags=True).data
        progress, fences = self.given.options.progress, thresholds.fences_of(archive)
        tail = thresholds.tail_of(scores, self.given.source, self.share, progress, fences)
        return model._with_tail(tail, self.share, "fitted rows")

    def _baseline(self, survey: Survey) -> tuple[Survey, Detector, Facts, Watch | None]:
        """The survey of the rows that are not trimmed, the detector fitted to them, and the orders to watch."""
        options, is_automatic = self.options, self.detects and self.options.is_automatic
        fitted = survey
        if self.given.trim == "auto":
            fitted = on_one_core(trimming.trimmed_for_detection, survey, options.name) if is_automatic else survey
        elif self.given.trim:
            own_metric = (options.name, options.order) if detector_for(options) is Quadratic else ()
            fitted = trimming.trimmed(survey, self.given.trim, *own_metric)
        detector, facts = fit_detector(options, fitted)
        if self.share is not None:
            thresholds.require_sound_threshold(options, facts, fitted, self.for_new_rows)
        if not (is_automatic and isinstance(detector, Quadratic)):
            return fitted, detector, facts, None
        return (
            fitted,
            detector,
            facts,
            Watch.around(detector, thresholds.like_order(facts, fitted.spectrum), fitted.n_rows),
        )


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
