"""The score above which a given share of rows lies."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.execution import Runner, new_key
from daskdim.blocks.source import KEPT_BYTES, Source
from daskdim.core.axis_weights import highest_order, order_with_efficiency
from daskdim.core.quadratic import leave_one_out
from daskdim.core.rows import Array, Rows, draw
from daskdim.core.spectrum import NoVarianceError, Spectrum
from daskdim.core.standardiser import RowMap, Standardiser
from daskdim.distance.detector import Detector, DistanceOptions, Facts
from daskdim.distance.metrics import fit_detector, scorer_of, scoring
from daskdim.distance.quadratic import Quadratic
from daskdim.distance.tail import Tail, tail_length
from daskdim.distance.watch import Watch, several_orders
from daskdim.survey.groups import groups_of
from daskdim.survey.route import take_survey
from daskdim.survey.survey import Survey
from daskdim.survey.wild import most_wild

Fences = Sequence[Callable[[Array], Array]]

FOLDS, MOST_FOLDS = 10, 40  # the usual number for cross-validation, and what n within 15% of p needs
RUNS = 3  # of consecutive rows in a fold, so that a fold is not just one season
FOLDED_ROWS = 5000  # with more rows than this, a formula corrects the fitted rows' scores well enough
# Between these many features for each row, Mahalanobis thresholds flagged from none to 2.5 times their share.
NEARLY_SINGULAR = (0.85, 2.5)
FURTHEST = 1000  # a share may be this many times smaller than the rows can show
SCALE_ROWS = 16_384  # put orders on one scale: 16 of them lie beyond the furthest quantile
SENT_BYTES = 1 << 23  # of scores that a graph may carry to a cluster: below the size at which Dask warns


def tail_of(scores: Any, source: Source, share: float, progress: bool | None, fences: Fences = ()) -> Tail:
    """What sets the threshold for the upper `share` of `scores`, a NumPy or Dask array on the source's grid.

    With `fences`, it reads the source too, and counts only the rows within them.
    """
    arrays = (*(source.arrays if fences else ()), scores[..., None])
    kernel = partial(_tail, tail_length(share, source.n_samples), fences)
    return Blocks.of([replace(source, arrays=arrays)], progress).reduce("threshold", kernel, Tail.merge)


def _tail(length: int, fences: Fences, rows: Rows) -> Tail:
    for is_within in fences:
        rows = rows.take(is_within(rows.values[:, :-1]))
    return Tail.of(rows.values[:, -1], length)


def fences_of(survey: Survey) -> Fences:
    """Those that keep wild rows out, if they are so many that they would take all flags, as a scene's margin does."""
    return survey.source.numbering.keeps if survey.report["rows_wild"] > most_wild(survey.n_rows) else ()


def kept(scores: Any, progress: bool | None) -> tuple[Any, Any]:
    """The scores, computed if they fit the budget, and an array like the given one that gives them without a read."""
    if not dask.is_dask_collection(scores):
        return scores, scores
    import dask.array as da

    runner = Runner(False, progress)
    if scores.nbytes > (KEPT_BYTES if runner.client is None else SENT_BYTES):
        return scores, scores
    values = runner.compute("score", scores)
    return values, da.from_array(values, scores.chunks, name=new_key("kept-scores"))


def order_scores_of_a_sample(source: Source, standardiser: Standardiser, watch: Watch, progress: bool | None) -> Array:
    """The scores (rows, orders) of a uniform sample of the usable rows. It is one pass."""
    score, merge = scoring(scorer_of(standardiser, watch.quadratic), source), partial(draw, size=SCALE_ROWS, seed=0)
    return Blocks.of([source], progress).reduce("orders", _drawn_scores, merge, score).values


def _drawn_scores(score: RowMap, rows: Rows) -> Rows:
    scores = rows.with_values(score(rows.values))
    return draw([scores.take(~np.isnan(scores.values[:, 0]))], SCALE_ROWS, 0)


def require_sound_threshold(options: DistanceOptions, facts: Facts, fitted: Survey, for_new_rows: bool) -> None:
    """Near a singular covariance, the thinnest axes are chance, and Mahalanobis scores are mostly theirs.

    With far more features than rows, a threshold holds again for new rows, but the fitted ones all score alike.
    """
    rank, n_rows = fitted.spectrum.rank, fitted.n_rows
    is_mahalanobis = options.name == "mahalanobis" or (options.order != "auto" and facts["order"] > 0.9 * rank)
    is_far_beyond = for_new_rows and fitted.n_varying > NEARLY_SINGULAR[1] * n_rows
    if is_mahalanobis and rank > NEARLY_SINGULAR[0] * (n_rows - 1) and not is_far_beyond:
        raise ValueError(
            f"With {n_rows:,} rows of {fitted.n_varying:,} features the covariance is singular or nearly singular, and "
            f"no threshold of the Mahalanobis distance, or of order {facts['order']:,}, holds. Use the default "
            f"metric='simplicial' with order='auto', or fit at least {int(1.2 * fitted.n_varying) + 2:,} rows."
        )


def require_enough_rows(share: float, n_rows: int) -> None:
    if share * (n_rows + 1) * FURTHEST < 1:
        raise ValueError(
            f"{n_rows:,} rows cannot set a threshold for contamination={share:g}. "
            f"Fit at least {int(1 / share / FURTHEST):,} rows, or raise it to {1 / (n_rows + 1):.1g}."
        )
    if share * (n_rows + 1) < 1:
        warnings.warn(
            f"{n_rows:,} rows show no share below 1 in {n_rows + 1:,}, so the threshold for {share:g} is extrapolated "
            "from their highest scores.",
            stacklevel=3,
        )


def like_order(facts: Facts, spectrum: Spectrum) -> int:
    """The simplicial order with the leverage of a fit. Minimal variance is like one far above its own."""
    if facts["metric"] == "minimal_variance":
        return order_with_efficiency(spectrum.every_eigenvalue, facts["efficiency"])
    return int(facts.get("order", 0))


def as_seen_by(fitted: Survey, survey: Survey, standardiser: Standardiser) -> Survey:
    """The `survey`, with rows that its standardiser takes to the coordinates of a fit to some of them."""
    if fitted.blocks is survey.blocks or (survey.route != "wide" and survey.source.groups is None):
        return replace(survey, standardiser=fitted.standardiser if survey.route == "wide" else standardiser)
    # Another survey has other axes for wide data, and other means for groups.
    source = replace(fitted.source, numbering=survey.source.numbering)
    blocks, seed = Blocks.of([source], survey.options.progress), survey.options.seed
    merge = partial(draw, size=len(survey.sample), seed=seed)
    sample = blocks.reduce("sample", partial(_only_at, survey.sample.positions), merge)
    return replace(survey, source=source, blocks=blocks, sample=sample, standardiser=standardiser)


def _only_at(positions: Array, rows: Rows) -> Rows:
    return rows.take(np.isin(rows.positions, positions))


class NewRowScores:
    """What surveyed rows would score if they were new. A fitted row scores less, since it has drawn the fit to it.

    `scorer` was fitted to those of `fitted`, and each of its scores has one of the `orders`, or 0 for none.
    """

    def __init__(self, survey: Survey, fitted: Survey, scorer: Detector, orders: Array) -> None:
        self.as_they_are = scoring(scorer_of(survey.standardiser, scorer), survey.source)
        self._means: Any = scorer.mean_scores if isinstance(scorer, Quadratic) else 1.0
        self._orders: Any = orders
        self._share = 1 / fitted.n_rows
        # Each further group's mean is drawn towards the fitted rows, and away from new ones.
        self._for_groups = (fitted.n_rows + fitted.n_groups - 1) / max(1, fitted.n_rows - fitted.n_groups + 1)
        self._positions = fitted.sample.positions if len(fitted.sample) == fitted.n_rows else None

    def __call__(self, rows: Rows) -> Array:
        scores = self.as_they_are(rows.values).reshape(len(rows), len(self._orders))
        if self._orders.any():  # a fitted row is already not its own nearest neighbour
            inside = slice(None) if self._positions is None else np.isin(rows.positions, self._positions)
            with np.errstate(over="ignore"):
                scores[inside] = leave_one_out(scores[inside], self._means, self._share, self._orders)
        return scores * self._for_groups


def tail_for_new_rows(
    survey: Survey, fitted: Survey, options: DistanceOptions, scores: NewRowScores, watch: Watch | None, share: float
) -> tuple[Tail, str]:
    """The tail of the scores that rows like the `survey`'s will get from a model of `fitted`, and how it was found."""
    length = tail_length(share, survey.n_rows)
    if _needs_folds(survey):
        held_out = _held_out_scores(survey, fitted, options, watch)
        if not np.isnan(held_out).all():
            return _highest_tail(length, watch, held_out), "held-out folds"
    tail = survey.usable.reduce("threshold", partial(_new_rows_tail, length), Tail.merge, watch, scores)
    return tail, "leave-one-out scores"


def _new_rows_tail(length: int, watch: Watch | None, scores: NewRowScores, rows: Rows) -> Tail:
    return _highest_tail(length, watch, scores(rows))


def _highest_tail(length: int, watch: Watch | None, scores: Array) -> Tail:
    with np.errstate(over="ignore"):
        return Tail.of(scores[:, 0] if watch is None else watch.highest(scores), length)


def _needs_folds(survey: Survey) -> bool:
    """Whether a row's own part in the fit lowers its score in ways that only a fit without it shows."""
    few_rows = survey.n_rows <= min(FOLDED_ROWS, 50 * survey.n_varying**1.5)
    return survey.n_rows >= 7 and (few_rows or survey.moments is None)


def _held_out_scores(survey: Survey, fitted: Survey, options: DistanceOptions, watch: Watch | None) -> Array:
    """Each row's scores (rows, orders) under a fit without it, corrected to a fit of all the fitted rows.

    A fit without one fold has fewer rows, and so scores higher. Leaving out a second fold shows by
    how much. The reciprocal is extrapolated, as that is linear in n for the Mahalanobis distance.
    """
    source, positions, is_fitted = _rows_to_fold(survey, fitted)
    n_rows, n_fitted = len(positions), fitted.n_rows
    # A fold must be small beside |n - p|, since scores change fastest where the covariance turns singular.
    count = min(n_rows, int(np.clip(6 * n_fitted / max(1, abs(n_fitted - fitted.n_varying)), FOLDS, MOST_FOLDS)))

    # Folds are a few runs of rows. Were they scattered, a time step's neighbours would stand in for it.
    runs = min(n_rows, RUNS * count)
    folds = np.arange(n_rows) * runs // n_rows % count
    scaling = replace(fitted.options.scaling, weights=fitted.options.scaling.weights * fitted.features.columns)
    settings = replace(fitted.options, scaling=scaling, progress=False, trims_wild=False)

    def scores(fold: int, also_without: int) -> Array:
        others = is_fitted & (folds != fold) & (folds != also_without % count)
        try:
            smaller = take_survey(source.only(positions[others]), settings)
        except NoVarianceError:
            return np.full((np.count_nonzero(folds == fold), 1 if watch is None else len(watch.orders)), np.nan)
        blocks = Blocks.of([smaller.source.only(positions[folds == fold])], False)
        return blocks.reduce("held-out", _scores, np.concatenate, _refit(smaller, options, watch))

    held_out = [scores(fold, fold) for fold in range(count)]
    twice = range(0, count, 3)
    once, again = (np.concatenate(parts) for parts in zip(*((held_out[i], scores(i, i + count // 2)) for i in twice)))
    return np.concatenate(held_out) / [_inflation(*pair) for pair in zip(once.T, again.T)]


def _rows_to_fold(survey: Survey, fitted: Survey) -> tuple[Source, Array, Array]:
    """A source of the surveyed rows, in memory if they fit, their ascending positions, and which were fitted."""
    if survey.moments is not None:
        rows = survey.sample.take(survey.sample.ascending_order())
        is_fitted = np.isin(rows.positions, fitted.sample.positions)
        lookup = groups_of(survey.source)
        groups = None if lookup is None else lookup(rows.positions)
        return Source.of(rows.values, rows.weights, groups), np.arange(len(rows)), is_fitted
    source = replace(survey.source, numbering=replace(survey.source.numbering, keeps=()))  # the positions say it all
    positions, among = (
        np.sort(each.usable.reduce("positions", _positions, np.concatenate)) for each in (survey, fitted)
    )
    if not source.is_local and source.bytes_to_keep <= KEPT_BYTES:
        weights = None if source.weights is None else np.asarray(source.weights)
        source = replace(source, arrays=tuple(map(np.asarray, source.arrays)), weights=weights)
    return source, positions, np.isin(positions, among)


def _refit(smaller: Survey, options: DistanceOptions, watch: Watch | None) -> RowMap:
    if options.order != "auto":
        options = replace(
            options, order=min(options.order, highest_order(smaller.spectrum.every_eigenvalue, options.name))
        )
    scorer, _ = fit_detector(options, smaller)
    if watch is not None and isinstance(scorer, Quadratic):
        scorer = several_orders(scorer, watch.orders)
    return scoring(scorer_of(smaller.model_standardiser(), scorer))


def _inflation(without_one: Array, without_two: Array) -> float:
    """The factor by which leaving a fold out raises scores, from the same rows' scores without one and two."""
    pairs = np.array([without_one, without_two])
    pairs = pairs[:, ((pairs > 0) & (pairs < 1e150)).all(axis=0)]
    # The median ratio, over the higher half of the rows, which is where a threshold lies.
    pairs = pairs[:, pairs.prod(axis=0) >= np.median(pairs.prod(axis=0))] if pairs.size else np.ones((2, 1))
    ratio = float(np.median(pairs[0] / pairs[1]))
    return 2 - ratio if ratio < 1 else 1 / ratio  # beyond n = p, Mahalanobis scores grow as a power of n


def _positions(rows: Rows) -> Array:
    return rows.positions


def _scores(scorer: RowMap, rows: Rows) -> Array:
    return scorer(rows.values).reshape(len(rows), *scorer.shape or (1,))
