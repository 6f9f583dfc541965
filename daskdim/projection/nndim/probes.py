"""The information sums from a uniform sample of query rows, whose neighbours come from every block."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from typing import Any

import numpy as np
from dask.delayed import Delayed

from daskdim.blocks.execution import in_threads, on_one_core, task
from daskdim.core.rows import Array, Rows, draw, spans, surely_enough, thin
from daskdim.core.standardiser import Standardiser
from daskdim.neighbours.exact import ExactIndex, Neighbours
from daskdim.neighbours.probing import Probes, SampleIndex, Winners, merge_neighbours
from daskdim.projection.nndim.information import (
    Edges,
    EdgeSum,
    InformationSum,
    distance_floor,
    informative_axes,
    overlap,
)
from daskdim.projection.nndim.plan import PROBES, Plan, fit_cells
from daskdim.survey.survey import Survey

MOST_PROBES = 8 * PROBES  # three doublings, each of which is another pass
AGREEMENT = 0.9  # of the two halves; their sum is then about four times as close to the truth
SEPARATION = 1.5  # eigenvalues this far apart mark axes that the halves ought to agree on
LEADING = 3  # axes that are compared: as many as a colour composite shows
TILE_EDGES = 1 << 16  # summed at once, so that their temporaries stay in the cache
WINNERS_BYTES = 1 << 29  # the most for the neighbours' coordinates: enough for the 224 bands of a spectrometer


@dataclass(frozen=True, eq=False)
class _Found:
    """The probes' `neighbours`, by position.

    Their coordinates are in this process' `winners`, or in the results `held` on the workers, or only in the archive.
    """

    neighbours: Neighbours
    winners: Winners | None = None
    held: Sequence[Delayed] = ()


def sum_with_probes(survey: Survey, plan: Plan) -> tuple[InformationSum, dict[str, Any]]:
    """The sum and a report. Where the plan may grow, the probes double until their two halves agree."""
    groups = 1 if plan.estimator == "robust" else plan.k / 2
    survey.blocks.runner.require_memory(
        plan.queries * (100 * plan.k + 40 * survey.standardiser.width * groups),  # bytes of lists and sums, measured
        f"The search for {plan.k - 1:,} neighbours of {plan.queries:,} rows",
        "Lower `queries` or `n_neighbors`.",
    )
    find, recall = (
        (partial(_find_exactly, survey, plan), 1.0) if plan.search == "exact" else _cells_search(survey, plan)
    )
    pool, asked, wanted, floor = survey.sample, 0, plan.queries, 0.0
    # Where rows were thinned, their number is known only roughly.
    most = min(MOST_PROBES, survey.n_rows if plan.candidates == survey.n_rows else plan.candidates // 2)
    halves: list[InformationSum] = []
    while True:
        asking = pool.take(slice(asked, wanted))
        found = find(asking)
        floor = floor or distance_floor(found.neighbours.distances[:, -1], survey.spectrum.trace)
        sums = _add_up(survey, plan, survey.standardiser.encode_rows(asking, plan.precision), found, floor)
        del found  # before another round finds as much again
        halves = [InformationSum.merge(pair) for pair in zip(halves, sums)] or sums
        agreement, settled = _agreement(survey, plan, halves)
        asked = wanted
        if settled or not plan.may_grow or asked >= most:
            return InformationSum.merge(halves), {"queries": asked, "recall": recall, "agreement": agreement}
        wanted = min(2 * asked, most)
        if wanted > len(pool):
            pool = _larger_sample(survey, most, plan.seed)


def _larger_sample(survey: Survey, size: int, seed: int) -> Rows:
    """One pass for the usable rows with the lowest hashes. A block gives only those that can be among them."""
    kernel = partial(_usable_among, surely_enough(size) / survey.n_rows, seed)
    return draw([survey.blocks.reduce("sample", kernel, Rows.concatenate, survey.standardiser)], size, seed)


def _usable_among(share: float, seed: int, standardiser: Standardiser, rows: Rows) -> Rows:
    rows = thin(share, seed, rows)
    return rows.take(np.isin(rows.positions, standardiser.encode_rows(rows, np.float32).positions))


def _find_exactly(survey: Survey, plan: Plan, asking: Rows) -> _Found:
    shared = survey.standardiser, survey.standardiser.encode_rows(asking, float)
    return _Found(survey.usable.reduce("neighbours", partial(_search_exactly, plan), merge_neighbours, *shared))


def _search_exactly(plan: Plan, standardiser: Standardiser, queries: Rows, rows: Rows) -> Neighbours:
    rows = standardiser.encode_rows(rows, float)
    return ExactIndex(rows, plan.window).search(queries, plan.k).by_position(rows)


def _cells_search(survey: Survey, plan: Plan) -> tuple[Callable[[Rows], _Found], float]:
    """A function that finds some rows' neighbours in one pass, and its recall. All rounds share one calibration."""
    standardiser, origin, scale = survey.standardiser.postponed(survey.sample.values.dtype)
    # After a product on all cores, the threads of BLAS would spin on them through the start of the pass.
    cells = replace(on_one_core(fit_cells, survey, plan), origin=origin, scale=scale)
    sample = on_one_core(standardiser.encode_rows, survey.sample, np.float32)
    index = on_one_core(SampleIndex.of, cells, sample, plan.candidates, plan.queries, plan.k, plan.recall, plan.window)

    def find(asking: Rows) -> _Found:
        probes = on_one_core(index.probes, standardiser.encode_rows(asking, np.float32))
        search = _search_in_threads if survey.usable.runner.shares_memory else _search_in_runs
        return search(survey, standardiser, probes)

    return find, index.recall


def _bytes_of_coordinates(probes: Probes) -> int:
    return probes.k * probes.queries.values.nbytes


def _search_in_threads(survey: Survey, standardiser: Standardiser, probes: Probes) -> _Found:
    """All of this process' threads improve one set of winners."""
    winners = Winners(probes, keep=_bytes_of_coordinates(probes) <= WINNERS_BYTES)

    def search(rows: Rows) -> None:
        winners.search(standardiser.encode_rows(rows, np.float32))

    survey.usable.reduce("neighbours", search, lambda _: None, release=True)
    return _Found(winners.best(), winners if winners.keep else None)


def _search_in_runs(survey: Survey, standardiser: Standardiser, probes: Probes) -> _Found:
    """Each task has winners of its own for a run of blocks. With one run for each thread, the workers hold them."""
    runner, later = survey.usable.runner, survey.usable.runs()
    first = list(islice(later, 2))
    keep = runner.client is not None and len(first) == 1 and len(first[0]) <= runner.threads
    keep = keep and _bytes_of_coordinates(probes) <= min(WINNERS_BYTES, runner.memory_per_thread() / 3)
    shared = [runner.share("neighbours-input", value) for value in (standardiser, probes)]
    batches = (
        [task("neighbours", partial(_search_run, keep), *shared, run) for run in runs] for runs in chain(first, later)
    )
    held = runner.client.persist(next(batches)) if keep else []
    lists = ([task("lists", itemgetter(0), each) for each in batch] for batch in ([held] if keep else batches))
    return _Found(runner.reduce("neighbours", merge_neighbours, lists), held=held)


def _search_run(
    keep: bool, standardiser: Standardiser, probes: Probes, run: Iterable[Rows]
) -> tuple[Neighbours, Rows | None]:
    winners = Winners(probes, keep=keep)
    for rows in run:
        winners.search(standardiser.encode_rows(rows, np.float32))
        del rows  # before the next are read
    return winners.best(), winners.rows() if keep else None


def _add_up(survey: Survey, plan: Plan, queries: Rows, found: _Found, floor: float) -> list[InformationSum]:
    """The sums for each half of the queries: from the coordinates that were kept, or else from one more pass."""
    weights, distances, winners = queries.weights_or_ones(), found.neighbours.distances, found.winners
    middle, runner = len(queries) // 2, survey.usable.runner
    halves = slice(0, middle), slice(middle, len(queries))

    def edges_of(span: slice, targets: Array) -> Edges:
        return Edges.of(queries.values[span], weights[span], distances[span], targets, plan.estimator, floor)

    if winners is not None:

        def add_up_tile(span: slice) -> InformationSum:
            rows = winners.coordinates(span)
            return edges_of(span, np.arange(len(rows)).reshape(-1, plan.k)).total_over(rows)

        step = max(1, TILE_EDGES // plan.k)
        return [InformationSum.merge(in_threads(add_up_tile, spans(half.start, half.stop, step))) for half in halves]
    edges = [edges_of(half, found.neighbours.targets[half]) for half in halves]
    if found.held:
        shared = runner.share("information-input", edges)
        parts = [task("information", _add_up_held, shared, each) for each in found.held]
        sums = runner.reduce("information", EdgeSum.merge_each, [parts])
    else:
        sums = survey.usable.reduce_in_runs(
            "information", _add_up_block, EdgeSum.merge_each, survey.standardiser, edges
        )
    return in_threads(Edges.total, edges, sums)


def _add_up_held(halves: list[Edges], held: tuple[Neighbours, Rows]) -> list[EdgeSum]:
    rows = held[1]
    return [edges.add_up(rows.values, *edges.ending_in(rows.positions)) for edges in halves]


def _add_up_block(standardiser: Standardiser, halves: list[Edges], rows: Rows) -> list[EdgeSum]:
    precision, shift = halves[0].queries.dtype, None
    if precision == np.float32:  # most rows are no neighbours, and need not be standardised
        standardiser, origin, scale = standardiser.postponed(rows.values.dtype)
        shift = origin, scale
    rows = standardiser.encode_rows(rows, precision)
    return [edges.add_up(rows.values, *edges.ending_in(rows.positions), shift) for edges in halves]


def _agreement(survey: Survey, plan: Plan, halves: list[InformationSum]) -> tuple[float, bool]:
    """The overlap of the halves' leading axes, and whether they agree on all that stand clear of the rest."""
    if min(half.weight for half in halves) <= 0:
        return 0.0, False
    (first_values, first), (second_values, second) = in_threads(
        lambda half: informative_axes(half.estimate(plan.dimensions), survey.spectrum, plan.dimensions), halves
    )
    values = np.sqrt(first_values * second_values)[: plan.dimensions]
    clear = [
        count for count in range(1, min(LEADING + 1, len(values))) if values[count - 1] > SEPARATION * values[count]
    ]
    agreement = min(overlap(first[:, :count], second[:, :count]) for count in clear or [min(2, len(values))])
    return agreement, agreement >= AGREEMENT or not clear
