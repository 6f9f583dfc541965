"""The information sums from one index of all rows, which is built on a worker and stays there."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from daskdim.blocks.execution import SURELY_FITS, Runner, task, tree
from daskdim.blocks.memory import allowed_memory
from daskdim.core.rows import Array, Rows, Sized, draw_order, spans
from daskdim.core.standardiser import Standardiser
from daskdim.neighbours.exact import ExactIndex, Index, Neighbours, recall
from daskdim.projection.nndim.information import Edges, InformationSum, distance_floor
from daskdim.projection.nndim.plan import SAMPLE_ROWS, Plan, fit_cells
from daskdim.survey.survey import Survey

if TYPE_CHECKING:
    from daskdim.neighbours.cells import Cells

FEWEST_BATCHES = 4  # so that small jobs use several cores


@dataclass(frozen=True, eq=False)
class _Indexed(Sized):
    """An index, the rows that ask (a uniform sample first), and the recall that was measured."""

    index: Index
    asking: Array
    recall: float

    def search(self, span: slice, k: int) -> tuple[Rows, Neighbours]:
        queries = self.index.rows.take(self.asking[span])
        return queries, self.index.search(queries, k)


def _index_bytes(n_rows: float, width: int) -> float:
    """Three copies of the float32 rows while the index is built, and their positions, cells and orders."""
    return n_rows * (12 * width + 64)


def require_index_memory(
    runner: Runner, n_rows: int, width: int, share: float = 1.0, *, may_shard: bool = True
) -> None:
    """Refuse an index that would not fit, even if only `share` of the rows were unmasked."""
    if not (may_shard and runner.client is not None):
        runner.require_memory(
            _index_bytes(n_rows * share, width),
            f"An index of all {n_rows:,} rows" + (f", even if only {share:.0%} are unmasked," if share < 1 else ""),
            "Leave `queries` and `neighbors` at 'auto', which need the same memory for any number of rows. "
            "On a Dask cluster, the 'cells' search spreads its index over the workers.",
        )


def _needs_shards(runner: Runner, n_rows: int, width: int) -> bool:
    size = _index_bytes(n_rows, width)
    return runner.client is not None and size >= SURELY_FITS and size > allowed_memory(runner.client)


def sum_with_index(survey: Survey, plan: Plan) -> tuple[InformationSum, dict[str, Any]]:
    blocks, width = survey.usable, survey.standardiser.width * (2 if plan.search == "exact" else 1)
    if plan.search == "cells" and _needs_shards(blocks.runner, survey.n_rows, width):
        from daskdim.projection.nndim.sharded import sum_with_shards  # loads numba

        return sum_with_shards(survey, plan)
    require_index_memory(blocks.runner, survey.n_rows, width, may_shard=False)
    cells = fit_cells(survey, plan) if plan.search == "cells" else None
    parts = blocks.map("encode", partial(_encode, plan), survey.standardiser, cells)
    indexed = task("index", partial(_build, plan), *parts)

    # The first queries are a uniform sample, and so set the distance floor that all sums need.
    sampled, step = min(plan.queries, SAMPLE_ROWS), plan.batch
    early = [
        task("neighbours", partial(_Indexed.search, span=span, k=plan.k), indexed)
        for span in spans(0, sampled, min(step, -(-sampled // FEWEST_BATCHES)))
    ]
    floor = task("floor", partial(_floor, survey.spectrum.trace), *early)
    sums = [task("information", partial(_add_up, plan), indexed, floor, found) for found in early]
    sums += [
        task("information", partial(_search_and_add_up, plan, span), indexed, floor)
        for span in spans(sampled, plan.queries, step)
    ]
    total = tree("information", InformationSum.merge, sums)
    return blocks.runner.compute("neighbours", task("information-report", _with_report, total, indexed))


def _encode(
    plan: Plan, standardiser: Standardiser, cells: Cells | None, rows: Rows
) -> tuple[Rows, Cells | None, Array | None]:
    rows = standardiser.encode_rows(rows, plan.precision)
    return rows, cells, None if cells is None else cells.homes(rows.values)


def _build(plan: Plan, *parts: tuple[Rows, Cells | None, Any]) -> _Indexed:
    rows, cells = Rows.concatenate([part[0] for part in parts]), parts[0][1]
    index: Index = ExactIndex(rows, plan.window)
    measured, groups = 1.0, np.zeros(len(rows), int)
    if cells is not None:
        from daskdim.neighbours.cells import CellIndex

        homes = np.concatenate([part[2] for part in parts])
        index, measured = CellIndex.of(cells, rows, plan.k, homes, plan.window).calibrated(
            _first_drawn(rows, plan), plan.k, plan.k, plan.recall, plan.queries
        )
        groups = homes[rows.ascending_order()]
    elif plan.search == "pynndescent":
        from daskdim.neighbours.descent import DescentIndex

        index, audit = DescentIndex.of(rows, plan.k, plan.seed, plan.window), _first_drawn(rows, plan)
        measured = recall(index.search(audit, plan.k), ExactIndex(rows, plan.window).search(audit, plan.k))
    asking = draw_order(index.rows.positions, plan.queries, plan.seed)
    later = asking[SAMPLE_ROWS:]
    later[:] = later[np.argsort(groups[later] * len(rows) + later)]  # a batch of queries then visits few cells
    return _Indexed(index, asking, measured)


def _first_drawn(rows: Rows, plan: Plan) -> Rows:
    return rows.take(draw_order(rows.positions, 512, plan.seed))


def _floor(trace: float, *searches: tuple[Rows, Neighbours]) -> float:
    return distance_floor(np.concatenate([found.distances[:, -1] for _, found in searches]), trace)


def _add_up(plan: Plan, indexed: _Indexed, floor: float, search: tuple[Rows, Neighbours]) -> InformationSum:
    queries, found = search
    edges = Edges.of(queries.values, queries.weights_or_ones(), found.distances, found.targets, plan.estimator, floor)
    return edges.total_over(indexed.index.rows.values)


def _search_and_add_up(plan: Plan, span: slice, indexed: _Indexed, floor: float) -> InformationSum:
    return _add_up(plan, indexed, floor, indexed.search(span, plan.k))


def _with_report(total: InformationSum, indexed: _Indexed) -> tuple[InformationSum, dict[str, Any]]:
    return total, {"recall": indexed.recall}
