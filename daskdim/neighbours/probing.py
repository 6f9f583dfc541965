"""A fixed set of queries that meets the rows of an archive block by block."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskdim.core.compiling import read_only
from daskdim.core.rows import Array, Rows, Sized, tiles
from daskdim.neighbours.cells import CellIndex, Cells, Lists, Shortlists
from daskdim.neighbours.compiled import copy_rows, merge_lists, take_in
from daskdim.neighbours.exact import NO_WINDOW, Neighbours, TimeWindow

NEIGHBOUR_BYTES = 1 << 29  # the most that `Winners` spends: enough for the 224 bands of a spectrometer


@dataclass(frozen=True, eq=False)
class Probes(Sized):
    """Queries, the cells that they visit, and the squared distances `bounds` beyond which they do not look."""

    cells: Cells
    queries: Rows
    visits: Lists
    bounds: Array
    k: int
    window: TimeWindow = NO_WINDOW

    @staticmethod
    def of(
        cells: Cells, sample: Rows, queries: Rows, k: int, n_rows: int, wanted: float, window: TimeWindow
    ) -> tuple[Probes, float]:
        """Plan the search of `n_rows` from a `sample` of them. Also gives the recall on that sample."""
        from scipy.special import bdtrc

        # Few of a query's k nearest are in the sample, so its next one there almost surely lies beyond them.
        share = len(sample) / n_rows
        beyond = int(np.clip(np.argmax(bdtrc(np.arange(k + 1), k, share) < 0.003) + 1, 2, k))
        index, recall = CellIndex.of(cells, sample, k, window=window).calibrated(
            sample, beyond, max(1, round(k * share)), wanted, len(queries) / share
        )
        homes, best = index.search_homes(queries, beyond)
        visits = index.cells.visits(queries.values, homes, best.bounds, at_home=True)
        if share < 1 / 16:  # tighter bounds repay a search of the sample only over many rows
            best = index.scan(queries, visits, Shortlists.within(best.bounds, beyond))
        return Probes(index.cells, queries, visits, best.bounds, k, window), recall

    def search_in(self, rows: Rows, winners: Winners) -> Neighbours | None:
        """The candidates among `rows`, by position, unless the `winners` take them."""
        index = CellIndex.of(self.cells, rows, self.k, window=self.window)
        bounds = np.minimum(self.bounds, winners.best.distances[:, -1]) if winners.is_on else self.bounds
        best = index.scan(self.queries, self.visits, Shortlists.within(bounds, self.k))
        if not winners.is_on:
            return best.found().by_position(index.rows)
        winners.take(best, index)
        return None


class Winners:
    """Each query's `best` neighbours so far, and their coordinates, which all threads of one process share.

    It tightens the bounds of later searches, and spares a pass that would fetch those rows. A copy that is
    sent to another process is switched off, and there the blocks give their candidates to be merged.
    """

    def __init__(self, count: int = 0, k: int = 0, width: int = 0) -> None:
        self.is_on = 0 < 4 * count * k * (width + 4) <= NEIGHBOUR_BYTES
        count *= self.is_on
        self.best = Neighbours.none(count, k, np.dtype(np.float32))
        self._slots = np.arange(count * k, dtype=np.uint32).reshape(count, k)
        self._rows = np.zeros((count * k, width), np.float32)
        # Threads that finish their blocks together follow each other through the queries, and do not queue.
        self._sections = [(span, threading.Lock()) for span in tiles(count, k, elements=1 << 17)]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Winners, ()

    def take(self, found: Shortlists, index: CellIndex) -> None:
        """Take in a block's candidates."""
        rows, positions, origin, scale = (
            read_only(np.asarray(each))
            for each in (index.rows.values, index.rows.positions, index.cells.origin, index.cells.scale)
        )
        for span, lock in self._sections:
            lists = self.best.distances[span], self.best.targets[span], self._slots[span]
            with lock:
                copy_rows(rows, origin, scale, take_in(*lists, found.keys[span], positions), self._rows)

    def coordinates(self, queries: slice) -> Array:
        """Those of these queries' neighbours, in the order of `best`, which does not depend on the threads' timing."""
        return self._rows.take(self._slots[queries].ravel(), axis=0)


def merge_neighbours(parts: Sequence[Neighbours]) -> Neighbours:
    """The nearest among the same queries' neighbours in different blocks, whose targets are positions."""

    def merge(first: Neighbours, second: Neighbours) -> Neighbours:
        lists = first.distances, first.targets, second.distances, second.targets
        return Neighbours(*merge_lists(*map(read_only, lists)))

    return reduce(merge, parts)
