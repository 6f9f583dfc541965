"""Leaves the highest scorers out of a fit, so that outliers do not hide in the baseline that they helped to set.

Scoring and refitting take turns on the survey's sample, as in the concentration steps of Rousseeuw and
Van Driessen (1999). The constants were chosen on the sets in docs/evidence-distances.md.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from daskdim.core.axis_weights import Order, highest_order, metric_weights
from daskdim.core.moments import Moments
from daskdim.core.quadratic import QuadraticForm
from daskdim.core.rows import Array, Rows, Sized
from daskdim.core.spectrum import NoVarianceError, Scaling, Spectrum
from daskdim.core.standardiser import RowMap
from daskdim.survey.route import survey_only
from daskdim.survey.survey import Survey

ROUNDS = 2  # of refitting before the last cut; more changed the mean average precision by under 0.005
ROUND_ROWS = 4096  # the rounds only have to tell the highest scorers from the rest
ROWS_PER_FEATURE = 4  # with fewer, a row scores high just because it was left out, and the rounds confirm anything
SAMPLED_PER_FEATURE = 32  # a covariance from so many rows gives Mahalanobis scores within 3% of the true ones
SAMPLE_ROWS = (16_384, 32_768)  # the least and the most
QUICK_FEATURES = 128  # with fewer, scoring the sample takes no time that anyone notices
DEVIATIONS = 2.5  # a fit for detection leaves out rows that are this many deviations further out than the median
MOST_TRIMMED = 0.15  # but no more than this share of them
ARCHIVE_SHARE = 0.2  # of a feature's whole variance stays in its scale, so that a rare value does not become vast
START_SHARE = 0.05  # the same, in the scales that the rounds start from


def rows_to_sample(n_features: int) -> int:
    """How many rows the survey must draw for the functions below."""
    return int(np.clip(2 * SAMPLED_PER_FEATURE * n_features, *SAMPLE_ROWS))


def trimmed(survey: Survey, share: float, metric: str = "simplicial", order: Order = "auto") -> Survey:
    """The survey of all rows but the `share` that score highest under a quadratic `metric`. It is one more pass."""
    keep = _concentrated(survey, partial(_above_share, share), metric, order)
    return survey_only(survey, keep)


def trimmed_for_detection(survey: Survey, metric: str) -> Survey:
    """The survey with the mean, scale and spectrum of its ordinary sampled rows. No data is read.

    Its `sample` and `n_rows` are those rows, and its `blocks` still hold all.
    """
    per_feature = ROWS_PER_FEATURE if len(survey.sample) == survey.n_rows else SAMPLED_PER_FEATURE
    if survey.route != "tall" or len(survey.sample) < per_feature * survey.n_varying:
        return survey
    ordinary = survey.sample.take(_concentrated(survey, _above_ordinary, metric, "auto")(survey.sample.values))
    left_out = round(survey.n_rows * (1 - len(ordinary) / len(survey.sample)))
    counts = {
        "rows_used": survey.n_rows - left_out,
        "rows_trimmed": survey.report["rows_trimmed"] + left_out,
        "baseline_rows": len(ordinary),
    }
    refitted = _refitted(survey, ordinary) if left_out else survey
    return survey if refitted is survey else replace(refitted, report=survey.report | counts)


@dataclass(frozen=True, eq=False)
class _Below(Sized):
    """Marks the rows whose `score` is at most `cut`, and those that have none."""

    score: RowMap
    cut: float

    def __call__(self, values: Array) -> Array:
        return ~(self.score(values) > self.cut)


def _concentrated(survey: Survey, cut_of: Callable[[Array], float], metric: str, order: Order) -> _Below:
    """The rule that keeps the low scorers, under a fit to the low scorers."""
    fitted, few = survey, survey.sample.take(slice(max(ROUND_ROWS, 2 * ROWS_PER_FEATURE * survey.n_varying)))
    if survey.route == "tall" and len(few) >= ROWS_PER_FEATURE * survey.n_varying:
        scores = _robust_lengths(survey, few)
        for _ in range(ROUNDS):
            fitted = _refitted(survey, few.take(scores <= cut_of(scores)))
            scores = _scorer(fitted, metric, order)(few.values)
    score = _scorer(fitted, metric, order)
    return _Below(score, cut_of(score(survey.sample.values)))


def _robust_lengths(survey: Survey, rows: Rows) -> Array:
    """Squared distances from the median, in scales that a crowd of outliers cannot widen, to start from."""
    scaled = survey.standardiser.encode_rows(rows, float).values
    squares = np.square(scaled - np.median(scaled, axis=0))
    variances = np.quantile(squares, 0.68, axis=0) + START_SHARE * survey.variances  # 68% lie within one deviation
    return squares @ np.divide(1, variances, out=np.zeros(len(variances)), where=survey.variances > 0)


def _scorer(survey: Survey, metric: str, order: Order) -> RowMap:
    eigenvalues = survey.spectrum.every_eigenvalue
    order = order if order == "auto" else min(order, highest_order(eigenvalues, metric))
    weights = np.resize(metric_weights(eigenvalues, metric, order).values, len(survey.spectrum.eigenvalues))
    # The automatic order weighs all thin axes alike, so float32 ranks well enough.
    is_quick = metric == "simplicial" and order == "auto" and len(weights) >= QUICK_FEATURES and survey.route == "tall"
    precision = survey.source.dtype if is_quick and 1e-20 < eigenvalues[0] < 1e20 else float
    return RowMap(survey.standardiser, QuadraticForm(survey.spectrum.axes, weights), float, precision)


def _above_share(share: float, scores: Array) -> float:
    """Halfway between two scores, so that rounding moves no row across. Rows that tie there are all kept."""
    ordered = np.sort(scores[~np.isnan(scores)])
    last = ordered[max(0, len(ordered) - 1 - round(share * len(ordered)))]
    above = ordered[ordered > last * (1 + 1e-9)]
    return float((last + above[0]) / 2) if len(above) else np.inf


def _above_ordinary(scores: Array) -> float:
    """The deviation is taken below the median distance, where outliers cannot widen it."""
    low, median = np.sqrt(np.nanquantile(scores, [0.16, 0.5]))
    return max(float(median + DEVIATIONS * (median - low)) ** 2, _above_share(MOST_TRIMMED, scores))


def _refitted(survey: Survey, rows: Rows) -> Survey:
    """A tall survey as fitted to these sampled rows, or unchanged if they are all alike."""
    assert survey.moments is not None
    whole, scaling = survey.standardiser, survey.options.scaling
    drawing = replace(whole, draw_seed=survey.options.seed + 1)  # rows on their estimates would thin the thin axes
    scaled = drawing.encode_rows(rows, float)
    own = Moments.of(scaled.values, scaled.weights)
    scatter = own.scatter / whole.scale / whole.scale[:, None]
    moments = Moments(own.count, own.weight, whole.mean + own.mean / whole.scale, scatter)
    scale, variance = whole.scale, survey.moments.variance
    if scaling.standardize:
        kept = np.divide(moments.variance, variance, out=np.ones(len(scale)), where=variance > 0)
        scale = scale * np.sqrt((1 + ARCHIVE_SHARE) / (kept + ARCHIVE_SHARE))
    fixed = Scaling(False, np.nan_to_num(whole.spread(scale**2)), scaling.rounding)
    try:
        spectrum = Spectrum.of(moments, fixed.take(whole.columns))
    except NoVarianceError:
        return survey
    standardiser, features = (replace(each, mean=moments.mean, scale=scale) for each in (whole, survey.features))
    fitted = replace(survey, standardiser=standardiser, features=features, spectrum=spectrum, moments=moments)
    return replace(fitted, options=replace(survey.options, scaling=fixed), n_rows=len(rows), sample=rows)
