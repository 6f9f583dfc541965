"""The score above which a given share of rows lies."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import KEPT_BYTES, Source
from daskdim.core.rows import Array, Rows
from daskdim.core.standardiser import RowMap
from daskdim.distance.tail import Tail, tail_length
from daskdim.survey.survey import Survey

FOLDS, MOST_FOLDS, RUNS = 10, 40, 3
FOLDED_ROWS = 5000  # with more rows than this, a formula corrects the fitted rows' scores well enough


def highest_scores(blocks: Blocks, scorer: RowMap, share: float, most_rows: int) -> Tail:
    """One pass that keeps the scores needed for the upper `share`."""
    return blocks.reduce("threshold", partial(_tail, tail_length(share, most_rows)), Tail.merge, scorer)


def _tail(length: int, scorer: RowMap, rows: Rows) -> Tail:
    return Tail.of(scorer(rows.values), length)


def needs_folds(survey: Survey) -> bool:
    """Whether a row's own part in the fit lowers its score in ways that only a fit without it shows."""
    few_rows = survey.n_rows <= min(FOLDED_ROWS, 50 * survey.n_varying**1.5)
    return survey.n_rows >= 7 and (few_rows or survey.moments is None)


def held_out_scores(source: Source, survey: Survey, refit: Callable[[Source], RowMap | None]) -> Array:
    """Each row's score under a fit without it, corrected to a fit of all n rows.

    A fit without one fold has fewer rows, and so scores higher. Leaving out a second fold shows by
    how much. The reciprocal is extrapolated, as that is linear in n for the Mahalanobis distance.
    """
    if survey.moments is not None:
        rows = survey.sample.take(survey.sample.ascending_order())
        source, positions = Source.of(rows.values, rows.weights), np.arange(len(rows))
    else:
        positions = np.sort(survey.blocks.reduce("positions", _positions, np.concatenate))
        if not source.is_local and source.bytes_to_keep <= KEPT_BYTES:
            weights = None if source.weights is None else np.asarray(source.weights)
            source = replace(source, arrays=tuple(map(np.asarray, source.arrays)), weights=weights)
    n_rows = len(positions)
    # A fold must be small beside |n - p|, since scores change fastest where the covariance turns singular.
    count = min(n_rows, int(np.clip(6 * n_rows / max(1, abs(n_rows - survey.n_varying)), FOLDS, MOST_FOLDS)))

    # Folds are a few runs of rows. Were they scattered, a time step's neighbours would stand in for it.
    runs = min(n_rows, RUNS * count)
    folds = np.arange(n_rows) * runs // n_rows % count

    def scores(fold: int, also_without: int) -> Array:
        scorer = refit(source.only(positions[(folds != fold) & (folds != also_without % count)]))
        if scorer is None:
            return np.full(np.count_nonzero(folds == fold), np.nan)
        blocks = Blocks.of([source.only(positions[folds == fold])], False)
        return blocks.reduce("held-out", _scores, np.concatenate, scorer)

    held_out = [scores(fold, fold) for fold in range(count)]
    pairs = np.concatenate([[held_out[fold], scores(fold, fold + count // 2)] for fold in range(0, count, 3)], axis=1)
    pairs = pairs[:, (pairs > 0).all(axis=0)]
    # The median ratio, over the higher half of the rows, which is where a threshold lies.
    pairs = pairs[:, pairs.prod(axis=0) >= np.median(pairs.prod(axis=0))] if pairs.size else np.ones((2, 1))
    step = 1 - float(np.median(pairs[0] / pairs[1]))
    return np.concatenate(held_out) / max(1 + step, 0.5)


def _positions(rows: Rows) -> Array:
    return rows.positions


def _scores(scorer: RowMap, rows: Rows) -> Array:
    return scorer(rows.values)
