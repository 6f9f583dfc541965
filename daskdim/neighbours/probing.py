"""A fixed set of queries, the probes, that meets the rows of an archive block by block."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskdim.core.compiling import read_only
from daskdim.core.rows import Array, Rows, Sized, tiles
from daskdim.neighbours.cells import CellIndex, Cells, Lists, Shortlists, distances_in
from daskdim.neighbours.compiled import NO_ROW, copy_rows, merge_lists, take_in
from daskdim.neighbours.exact import NO_WINDOW, Neighbours, TimeWindow

SHORT_RADIUS = 0.003  # the chance that a probe's radius leaves out one of its neighbours: small beside 1 - recall
SMALL_SAMPLE = 1 / 16  # of the archive. Below this, the tighter radii repay a full search of the sample.
SECTION_ENTRIES = 1 << 17  # of the winners' lists, under one lock: a few milliseconds of work


@dataclass(frozen=True, eq=False)
class Probes(Sized):
    """Queries, the cells that they visit, and the squared distances `bounds` beyond which they do not look."""

    cells: Cells
    queries: Rows
    visits: Lists
    bounds: Array
    k: int
    window: TimeWindow = NO_WINDOW


@dataclass(frozen=True, eq=False)
class SampleIndex:
    """Plans searches for `k` neighbours from the `index` of a uniform sample, which is this `share` of the archive.

    Few of a query's k nearest are in the sample, so its neighbour of the rank `beyond` there almost surely lies
    beyond them all, and sets its radius. `recall` was measured on the sample.
    """

    index: CellIndex
    k: int
    beyond: int
    share: float
    recall: float

    @staticmethod
    def of(
        cells: Cells, sample: Rows, n_rows: int, n_queries: int, k: int, wanted: float, window: TimeWindow
    ) -> SampleIndex:
        """For `n_queries` probes that should find the share `wanted` of their neighbours among `n_rows`."""
        from scipy.special import bdtrc

        share = len(sample) / n_rows
        beyond = int(np.clip(np.argmax(bdtrc(np.arange(k + 1), k, share) < SHORT_RADIUS) + 1, 2, k))
        index, recall = CellIndex.of(cells, sample, k, window=window).calibrated(
            sample, beyond, max(1, round(k * share)), wanted, n_queries / share
        )
        return SampleIndex(index, k, beyond, share, recall)

    def probes(self, queries: Rows) -> Probes:
        homes, best = self.index.search_homes(queries, self.beyond)
        visits = self.index.cells.visits(queries.values, homes, best.bounds, at_home=True)
        if self.share < SMALL_SAMPLE:
            best = self.index.scan(queries, visits, Shortlists.within(best.bounds, self.beyond))
        return Probes(self.index.cells, queries, visits, best.bounds, self.k, self.index.window)


class Winners:
    """Each probe's nearest rows so far, whose distances tighten the search of later blocks.

    If told to `keep` their coordinates, it spares a pass that would fetch them. The threads of one process may
    share it, and the outcome does not depend on the order of the blocks. Its locks keep it from being pickled.
    """

    def __init__(self, probes: Probes, *, keep: bool) -> None:
        (count, width), k = probes.queries.values.shape, probes.k
        self.probes, self.keep = probes, keep
        # As `take_in` has them. A neighbour's slot is its index in both `_targets` and `_rows`.
        self._lists = np.arange(count * k).reshape(count, k) | int(np.float32(np.inf).view(np.int32)) << 32
        self._targets = np.full(count * k, -1)
        self._rows = np.zeros((count * k * keep, width), np.float32)
        # Threads that finish their blocks together follow each other through the probes, and do not queue.
        self._sections = [(span, threading.Lock()) for span in tiles(count, k, elements=SECTION_ENTRIES)]

    def search(self, rows: Rows) -> None:
        """Take in the rows of a block that beat the winners so far."""
        probes = self.probes
        index = CellIndex.of(probes.cells, rows, probes.k, window=probes.window)
        bounds = np.minimum(probes.bounds, distances_in(self._lists[:, -1]))
        found = index.scan(probes.queries, probes.visits, Shortlists.within(bounds, probes.k))
        values, positions, origin, scale = (
            read_only(np.asarray(each))
            for each in (index.rows.values, index.rows.positions, index.cells.origin, index.cells.scale)
        )
        for span, lock in self._sections:
            with lock:
                moves = take_in(self._lists[span], self._targets, found.keys[span], positions)
                if self.keep:
                    copy_rows(values, origin, scale, moves, self._rows)

    def best(self) -> Neighbours:
        """The neighbours by position."""
        return Neighbours(distances_in(self._lists), self._targets[self._lists & NO_ROW])

    def coordinates(self, queries: slice) -> Array:
        """Those of these probes' neighbours, in the order of `best`."""
        return self._rows.take(self._lists[queries].ravel() & NO_ROW, axis=0)

    def rows(self) -> Rows:
        """The kept coordinates, without a copy: in no order, with repeats, and at position -1 where unused."""
        return Rows(self._rows, self._targets)


def merge_neighbours(parts: Sequence[Neighbours]) -> Neighbours:
    """The nearest among the same queries' neighbours in different blocks, whose targets are positions."""

    def merge(first: Neighbours, second: Neighbours) -> Neighbours:
        lists = first.distances, first.targets, second.distances, second.targets
        return Neighbours(*merge_lists(*map(read_only, lists)))

    return reduce(merge, parts)
