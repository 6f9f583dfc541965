"""One index of cells, cut into shards that each hold the rows of some adjacent cells.

A row is known by its number among all shards' rows, one shard after another.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from daskdim.core.rows import Array, Sized
from daskdim.neighbours.cells import CellIndex, Cells, Lists, Shortlists
from daskdim.neighbours.exact import Neighbours
from daskdim.neighbours.probing import Probes, merge_neighbours


def shard_of_cells(cells: Cells, sizes: Array, count: int) -> Array:
    """Each cell's shard, of `count` with about equal total `sizes`. The centres are halved along their widest axis."""
    shards = np.zeros(len(cells), np.int32)

    def divide(own: Array, first: int, count: int) -> None:
        shards[own] = first
        if count > 1 and len(own) > 1:
            centres, lower = cells.centres[own], count // 2
            own = own[np.argsort(centres[:, centres.var(axis=0).argmax()], kind="stable")]
            cut = np.abs(np.cumsum(sizes[own])[:-1] - sizes[own].sum() * lower / count).argmin() + 1
            divide(own[:cut], first, lower)
            divide(own[cut:], first + lower, count - lower)

    divide(np.arange(len(cells)), 0, count)
    return shards


@dataclass(frozen=True, eq=False)
class Answers(Sized):
    """The `neighbours` that one shard has for some of the probes, those at the indices `probes`."""

    probes: Array
    neighbours: Neighbours


@dataclass(frozen=True, eq=False)
class Shard(Sized):
    """The `index` of some cells' rows, and those rows' indices `by_cell`: such a span of queries visits few cells."""

    index: CellIndex
    by_cell: Array

    def ask(self, span: slice, k: int, reach: float, first_row: int) -> tuple[Probes, Neighbours]:
        """Search for a span of the shard's own rows. Also gives them as probes, to look for nearer rows elsewhere."""
        queries, cells = self.index.rows.take(self.by_cell[span]), replace(self.index.cells, reach=reach)
        homes, best = self.index.search_homes(queries, k)
        visits = cells.visits(queries.values, homes, best.bounds, at_home=False)
        best = self.index.scan(queries, visits, best)
        return Probes(cells, queries, visits, best.bounds, k), _numbered(best, first_row)

    def answer(self, probes: Probes, first_row: int) -> Answers:
        """The rows that are within the bounds of another shard's probes."""
        entries, starts = probes.visits.entries, probes.visits.starts
        is_here = np.diff(self.index.members.starts) > 0
        visitors = np.concatenate([entries[:0], *(entries[starts[c] : starts[c + 1]] for c in np.flatnonzero(is_here))])
        is_asking = np.bincount(visitors, minlength=len(probes.queries)) > 0
        asking, numbers = np.flatnonzero(is_asking), np.cumsum(is_asking, dtype=np.int32) - 1
        visits = Lists(numbers[visitors], np.append(0, np.cumsum(np.diff(starts) * is_here)))
        best = self.index.scan(probes.queries.take(asking), visits, Shortlists.within(probes.bounds[asking], probes.k))
        has_any = best.has_any
        return Answers(asking[has_any], _numbered(replace(best, keys=best.keys[has_any]), first_row))


def _numbered(best: Shortlists, first_row: int) -> Neighbours:
    found = best.found()
    return Neighbours(found.distances, np.where(found.targets < 0, -1, found.targets + first_row))


def with_answers(own: Neighbours, answers: Sequence[Answers]) -> Neighbours:
    """The nearest among the probes' neighbours in their own shard and in the others."""
    distances, targets = own.distances.copy(), own.targets.copy()
    for each in answers:
        merged = merge_neighbours([Neighbours(distances[each.probes], targets[each.probes]), each.neighbours])
        distances[each.probes], targets[each.probes] = merged.distances, merged.targets
    return Neighbours(distances, targets)
