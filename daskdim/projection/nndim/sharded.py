"""The information sums from every row, on a cluster none of whose workers could hold an index of them all.

The rows are shuffled into shards of cells, which stay on the workers, in memory or spilled. Each round of
queries then meets every shard twice: for its neighbours, and for their share in its sums.
"""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
from dask.delayed import Delayed

from daskdim.blocks.execution import progress_bar, task, tree
from daskdim.core.rows import Array, Rows, spans
from daskdim.core.standardiser import Standardiser
from daskdim.neighbours.cells import AUDIT_ROWS, Audit, CellIndex, Cells
from daskdim.neighbours.exact import Neighbours
from daskdim.neighbours.probing import Probes
from daskdim.neighbours.shards import Answers, Shard, shard_of_cells, with_answers
from daskdim.projection.nndim.information import Edges, EdgeSum, InformationSum, distance_floor
from daskdim.projection.nndim.plan import Plan, fit_cells
from daskdim.survey.survey import Survey

# Of a thread's memory. A worker that spills has a quarter of its limit left before it is killed, and a shard that is
# made, read back or sent takes three times its size.
SHARD_SHARE = 1 / 16
ROUND_BATCHES = 4  # that meet a shard together, so that a spilled one is read back less often. Each takes some 100 MB.


def sum_with_shards(survey: Survey, plan: Plan) -> tuple[InformationSum, dict[str, Any]]:
    runner, cells = survey.blocks.runner, fit_cells(survey, plan)
    sample = survey.standardiser.encode_rows(survey.sample, np.float32)
    shards = runner.client.persist(_shuffled(survey, plan, cells, sample))
    audited = sample.take(slice(AUDIT_ROWS))
    audits = runner.reduce("shards", _chained, [[task("audit", partial(_audit, audited, plan.k), s) for s in shards]])
    audit, sizes = Audit.merge([own for own, _ in audits]), [size for _, size in audits]
    reach, recall = audit.calibrate(cells, plan.recall, plan.queries)
    floor = distance_floor(audit.distances[:, -1], survey.spectrum.trace)
    search = _Search(plan, shards, np.cumsum([0, *sizes]), reach, floor)

    # Only a few rounds are in the scheduler at once. Given all, it would start them all, and fill the disks.
    batches, running, total = list(search.batches()), deque[Any](), list[InformationSum]()
    rounds = [batches[span] for span in spans(0, len(batches), ROUND_BATCHES)]
    with progress_bar("neighbours", "round", runner.progress, len(rounds)) as bar:
        for own in rounds:
            running.append(runner.client.compute(search.sum_of(own)))
            while running and (len(running) > runner.threads // ROUND_BATCHES or own is rounds[-1]):
                total = [InformationSum.merge([*total, running.popleft().result()])]
                bar.update()
    return total[0], {"recall": recall, "shards": len(shards)}


def _shuffled(survey: Survey, plan: Plan, cells: Cells, sample: Rows) -> list[Delayed]:
    """Tasks that make the shards: each block is cut into a piece for each shard, and those are joined."""
    runner, width = survey.blocks.runner, survey.standardiser.width
    size, threads = survey.n_rows * (4 * width + 24), runner.threads  # with a position, a weight and two indices
    count = threads * math.ceil(size / (SHARD_SHARE * runner.memory_per_thread() * threads))
    sampled = np.bincount(cells.homes(sample.values), minlength=len(cells))
    used, shard_of = np.unique(shard_of_cells(cells, sampled, count), return_inverse=True)
    runner.require_memory(
        3 * size * np.bincount(shard_of, sampled).max() / len(sample),
        f"The largest of {len(used):,} shards of an index of all {survey.n_rows:,} rows",
        "Leave `queries` at 'auto', which needs the same memory for any number of rows.",
    )
    cut = survey.usable.map("cut", _cut, survey.standardiser, cells, shard_of)
    shared = runner.share("shard-input", cells)
    return [
        task("shard", partial(_join, plan), shared, *(task("piece", itemgetter(shard), each) for each in cut))
        for shard in range(len(used))
    ]


def _cut(standardiser: Standardiser, cells: Cells, shard_of: Array, rows: Rows) -> list[tuple[Rows, Array]]:
    rows = standardiser.encode_rows(rows, np.float32)
    homes = cells.homes(rows.values)
    order = np.argsort(shard_of[homes], kind="stable")
    ends = np.bincount(shard_of[homes], minlength=shard_of.max() + 1).cumsum()
    return [(rows.take(own), homes[own]) for own in np.split(order, ends[:-1])]


def _join(plan: Plan, cells: Cells, *pieces: tuple[Rows, Array]) -> Shard:
    rows, homes = Rows.concatenate([rows for rows, _ in pieces]), np.concatenate([homes for _, homes in pieces])
    by_cell = np.argsort(homes[rows.ascending_order()], kind="stable").astype(np.int32)
    return Shard(CellIndex.of(cells, rows, plan.k, homes, plan.window), by_cell)


def _audit(queries: Rows, k: int, shard: Shard) -> list[tuple[Audit, int]]:
    return [(shard.index.audit(queries, k, k), len(shard.by_cell))]


def _chained(parts: Sequence[list[Any]]) -> list[Any]:
    return [item for part in parts for item in part]


@dataclass(frozen=True, eq=False)
class _Search:
    """The `shards` on the workers, whose rows are numbered from `first_rows`, and how they are searched."""

    plan: Plan
    shards: list[Delayed]
    first_rows: Array
    reach: float
    floor: float

    def batches(self) -> Iterator[tuple[int, slice]]:
        """Spans of each shard's rows. The shards take turns, so that their workers do."""
        sizes = np.diff(self.first_rows)
        for span in spans(0, sizes.max(), self.plan.batch):
            yield from ((int(home), span) for home in np.flatnonzero(sizes > span.start))

    def sum_of(self, batches: Sequence[tuple[int, slice]]) -> Delayed:
        """The tasks of one round."""
        placed, k = list(zip(self.first_rows.tolist(), self.shards)), self.plan.k
        asks = [
            (partial(Shard.ask, span=span, k=k, reach=self.reach, first_row=placed[home][0]), home)
            for home, span in batches
        ]
        asked = [task("neighbours", ask, self.shards[home]) for ask, home in asks]
        probes = [task("probes", itemgetter(0), each) for each in asked]
        homes = [home for home, _ in batches]
        answers = [
            task("answers", partial(_answer, first, [home != number for home in homes]), shard, *probes)
            for number, (first, shard) in enumerate(placed)
        ]
        edges = [
            task(
                "edges",
                partial(_edges, self.plan, self.floor),
                own,
                *(task("piece", itemgetter(batch), each) for each in answers),
            )
            for batch, own in enumerate(asked)
        ]
        sums = [task("information", partial(_add_up, first), shard, *edges) for first, shard in placed]
        return task("information-total", _total, tree("information", EdgeSum.merge_each, sums), *edges)


def _answer(first_row: int, are_guests: list[bool], shard: Shard, *batches: Probes) -> list[Answers | None]:
    """A batch of the shard's own rows has searched it already."""
    return [shard.answer(probes, first_row) if is_guest else None for probes, is_guest in zip(batches, are_guests)]


def _edges(plan: Plan, floor: float, asked: tuple[Probes, Neighbours], *answers: Answers | None) -> Edges:
    queries, found = asked[0].queries, with_answers(asked[1], list(filter(None, answers)))
    return Edges.of(queries.values, queries.weights_or_ones(), found.distances, found.targets, plan.estimator, floor)


def _add_up(first_row: int, shard: Shard, *batches: Edges) -> list[EdgeSum]:
    rows, sums = shard.index.rows.values, []
    for edges in batches:
        targets = edges.targets.ravel()
        own = np.flatnonzero((targets >= first_row) & (targets < first_row + len(rows)))
        sums.append(edges.add_up(rows, own, targets[own] - first_row))
    return sums


def _total(sums: list[EdgeSum], *batches: Edges) -> InformationSum:
    return InformationSum.merge(list(map(Edges.total, batches, sums, strict=True)))
