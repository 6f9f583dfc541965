"""The information sums from a uniform sample of query rows, whose neighbours come from every block."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskdim.blocks.execution import in_threads, on_one_core
from daskdim.core.rows import Array, Rows, draw, spans
from daskdim.core.standardiser import Standardiser
from daskdim.neighbours.cells import Cells
from daskdim.neighbours.exact import ExactIndex, Neighbours
from daskdim.neighbours.probing import Probes, Winners, merge_neighbours
from daskdim.projection.nndim.information import (
    Edges,
    EdgeSum,
    InformationSum,
    distance_floor,
    informative_axes,
    overlap,
)
from daskdim.projection.nndim.plan import PROBES, RECALL, Plan, fit_cells
from daskdim.survey.survey import Survey

MOST_PROBES = 8 * PROBES
AGREEMENT = 0.9  # of the two halves; their sum is then about four times as close to the truth
SEPARATION = 1.5  # eigenvalues this far apart mark axes that the halves ought to agree on
LEADING = 3
TILE_EDGES = 1 << 16  # summed at once, so that their temporaries stay in the cache


def sum_with_probes(survey: Survey, plan: Plan) -> tuple[InformationSum, dict[str, Any]]:
    survey.blocks.runner.require_memory(
        plan.queries
        * (100 * plan.k + 40 * survey.standardiser.width * (1 if plan.estimator == "robust" else plan.k / 2)),
        f"The search for {plan.k - 1:,} neighbours of {plan.queries:,} rows",
        "Lower `queries` or `n_neighbors`.",
    )
    cells = None if plan.search == "exact" else fit_cells(survey, plan)
    pool, asked, floor = survey.sample, 0, None
    halves: list[list[InformationSum]] = [[], []]
    while True:
        asking = pool.take(slice(asked, plan.queries))
        queries = survey.standardiser.encode_rows(asking, plan.precision)
        if cells is None:
            found, winners, recall = _find_exactly(survey, plan, queries), None, 1.0
        else:
            found, winners, recall = _find_in_cells(survey, plan, cells, asking)
        floor = floor or distance_floor(found.distances[:, -1], survey.spectrum.trace)
        for half, total in zip(halves, _add_up(survey, plan, queries, found, winners, floor)):
            half.append(total)
        sums = [InformationSum.merge(half) for half in halves]
        agreement, settled = _agreement(survey, sums)
        asked, most = plan.queries, min(MOST_PROBES, survey.n_rows)
        if settled or not plan.may_grow or asked >= most:
            return InformationSum.merge(sums), {"queries": asked, "recall": recall, "agreement": agreement}
        plan = replace(plan, queries=min(2 * asked, most))
        if plan.queries > len(pool):
            merge = partial(draw, size=most, seed=plan.seed)
            pool = survey.blocks.reduce("sample", partial(_draw_usable, merge), merge, survey.standardiser)


def _draw_usable(choose: Callable[[Sequence[Rows]], Rows], standardiser: Standardiser, rows: Rows) -> Rows:
    return choose([rows.take(np.isin(rows.positions, standardiser.encode_rows(rows, np.float32).positions))])


def _find_exactly(survey: Survey, plan: Plan, queries: Rows) -> Neighbours:
    return survey.usable.reduce(
        "neighbours", partial(_search_exactly, plan), merge_neighbours, survey.standardiser, queries
    )


def _find_in_cells(survey: Survey, plan: Plan, cells: Cells, asking: Rows) -> tuple[Neighbours, Winners | None, float]:
    """One pass for the neighbours of the rows `asking`. Also gives the winners, if they hold all, and the recall."""
    standardiser, origin, scale = survey.standardiser.postponed(asking.values.dtype)
    sample, queries = (standardiser.encode_rows(rows, np.float32) for rows in (survey.sample, asking))
    cells = replace(cells, origin=origin, scale=scale)
    # After a product on all cores, the threads of BLAS would spin on them through the start of the pass.
    probes, recall = on_one_core(Probes.of, cells, sample, queries, plan.k, survey.n_rows, RECALL, plan.window)
    winners = Winners(len(queries), plan.k, standardiser.width)
    elsewhere = survey.usable.reduce("neighbours", _search_cells, _merge_given, standardiser, probes, winners)
    if elsewhere is None:
        return winners.best, winners, recall
    # Blocks that were kept in memory are searched here, whatever the scheduler.
    return merge_neighbours([elsewhere, winners.best]) if winners.is_on else elsewhere, None, recall


def _search_exactly(plan: Plan, standardiser: Standardiser, queries: Rows, rows: Rows) -> Neighbours:
    rows = standardiser.encode_rows(rows, float)
    return ExactIndex(rows, plan.window).search(queries, plan.k).by_position(rows)


def _search_cells(standardiser: Standardiser, probes: Probes, winners: Winners, rows: Rows) -> Neighbours | None:
    return probes.search_in(standardiser.encode_rows(rows, np.float32), winners)


def _merge_given(parts: Sequence[Neighbours | None]) -> Neighbours | None:
    given = [part for part in parts if part is not None]
    return merge_neighbours(given) if given else None


def _add_up(
    survey: Survey, plan: Plan, queries: Rows, found: Neighbours, winners: Winners | None, floor: float
) -> list[InformationSum]:
    """The sums for each half of the queries: from the rows that were kept, or else from one more pass."""
    weights, middle = queries.weights_or_ones(), len(queries) // 2

    def edges_of(span: slice, targets: Array) -> Edges:
        return Edges.of(queries.values[span], weights[span], found.distances[span], targets, plan.estimator, floor)

    if winners is None:
        halves = [edges_of(half, found.targets[half]) for half in (slice(middle), slice(middle, None))]
        sums = survey.usable.reduce("information", _add_up_block, _merge_halves, survey.standardiser, halves)
        return in_threads(Edges.total, halves, sums)

    def from_winners(span: slice) -> InformationSum:
        rows = winners.coordinates(span)
        return edges_of(span, np.arange(len(rows)).reshape(-1, plan.k)).total_over(rows)

    step = max(1, TILE_EDGES // plan.k)
    return [
        InformationSum.merge(in_threads(from_winners, spans(start, stop, step)))
        for start, stop in ((0, middle), (middle, len(queries)))
    ]


def _add_up_block(standardiser: Standardiser, halves: list[Edges], rows: Rows) -> list[EdgeSum]:
    order = np.argsort(rows.positions, kind="stable")
    positions = np.append(rows.positions[order], -2)
    sums = []
    for edges in halves:
        targets = edges.targets.ravel()
        inside = np.flatnonzero((targets >= positions[0]) & (targets <= positions.max()))
        slots = np.searchsorted(positions[:-1], targets[inside])
        held = positions[slots] == targets[inside]
        needed, ends = np.unique(slots[held], return_inverse=True)
        values = standardiser.encode_rows(rows.take(order[needed]), edges.queries.dtype).values
        sums.append(edges.add_up(values, inside[held], ends))
    return sums


def _merge_halves(parts: Sequence[list[EdgeSum]]) -> list[EdgeSum]:
    return [EdgeSum.merge(half) for half in zip(*parts)]


def _agreement(survey: Survey, halves: list[InformationSum]) -> tuple[float, bool]:
    """The overlap of the halves' leading axes, and whether they agree on all that stand clear of the rest."""
    if min(half.weight for half in halves) <= 0:
        return 0.0, False
    (first_values, first), (second_values, second) = in_threads(
        lambda half: informative_axes(half.estimate(survey.n_varying), survey.spectrum, survey.n_varying), halves
    )
    values = np.sqrt(first_values * second_values)
    clear = [
        count for count in range(1, min(LEADING + 1, len(values))) if values[count - 1] > SEPARATION * values[count]
    ]
    agreement = min(overlap(first[:, :count], second[:, :count]) for count in clear or [min(2, len(values))])
    return agreement, agreement >= AGREEMENT or not clear
