"""A fixed set of queries that meets the rows of an archive block by block."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskdim.kernels.rows import Array, Rows, Sized, tiles
from daskdim.kernels.search.cells import CellIndex, Cells, Lists, Shortlists
from daskdim.kernels.search.compiled import keep_rows, merge_lists, read_only
from daskdim.kernels.search.exact import Neighbours

KEPT_BYTES = 200 * 2**20  # the most memory that `Winners` spends on rows


@dataclass(frozen=True, eq=False)
class Probes(Sized):
    """Queries, the cells that they visit, and the squared distances `bounds` beyond which they do not look."""

    cells: Cells
    queries: Rows
    visits: Lists
    bounds: Array
    k: int

    @staticmethod
    def of(cells: Cells, sample: Rows, queries: Rows, k: int, n_rows: int, wanted: float) -> tuple[Probes, float]:
        """Plan the search of `n_rows` from a `sample` of them. Also gives the recall on that sample."""
        from scipy.special import bdtrc

        # Few of a query's k nearest are in the sample, so its next one there almost surely lies beyond them.
        share = len(sample) / n_rows
        beyond = int(np.clip(np.argmax(bdtrc(np.arange(k + 1), k, share) < 0.003) + 1, 2, k))
        index, recall = CellIndex.of(cells, sample, k).calibrated(
            sample, beyond, max(1, round(k * share)), wanted, len(queries) / share
        )
        homes, best = index.search_homes(queries, beyond)
        visits = index.cells.visits(queries.values, homes, best.bounds, at_home=True)
        if share < 1 / 32:  # tighter bounds repay a search of the sample only over many blocks
            best = index.scan(queries, visits, Shortlists.within(best.bounds, beyond))
        return Probes(index.cells, queries, visits, best.bounds, k), recall

    def search_in(self, rows: Rows, winners: Winners) -> Neighbours:
        """The candidates among `rows`, by position."""
        index = CellIndex.of(self.cells, rows, self.k)
        best = Shortlists.within(winners.tighten(self.bounds), self.k)
        found = index.scan(self.queries, self.visits, best).found()
        winners.offer(found, index)
        return found.by_position(index.rows)


class Winners:
    """A cache, within one process, of each query's best rows so far.

    It tightens the bounds of later searches, and spares a pass that would fetch those rows. No result
    depends on it: a copy that is sent to another process is switched off.
    """

    def __init__(self, count: int = 0, k: int = 0, width: int = 0) -> None:
        self._is_on = 0 < 4 * count * k * width <= KEPT_BYTES
        shape = (count, k) if self._is_on else (0, 0)
        self._best = Neighbours.none(*shape, np.dtype(np.float32))
        self._held, self._rows = np.full(shape, -1), np.zeros((*shape, width), np.float32)
        # Threads that finish their blocks together follow each other through the queries, and do not queue.
        self._sections = [(span, threading.Lock()) for span in tiles(shape[0], 1, elements=2048)]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Winners, ()

    def tighten(self, bounds: Array) -> Array:
        return np.minimum(bounds, self._best.distances[:, -1]) if self._is_on else bounds

    def offer(self, found: Neighbours, index: CellIndex) -> None:
        """Take in the coordinates of a block's candidates, whose targets are indices into its rows."""
        if not self._is_on:
            return
        located, best = found.by_position(index.rows), self._best
        source = index.rows.values, np.asarray(index.cells.origin), np.asarray(index.cells.scale)
        for span, lock in self._sections:
            with lock:
                merged = merge_neighbours([best.take(span), located.take(span)])
                best.distances[span], best.targets[span] = merged.distances, merged.targets
                inputs = merged.targets, located.targets[span], found.targets[span], *source
                keep_rows(self._held[span], self._rows[span].reshape(-1, len(source[1])), *map(read_only, inputs))

    def rows_of(self, found: Neighbours) -> tuple[Array, Array] | None:
        """Rows, and the index (q, k) of each of the neighbours `found` among them, if all are held."""
        if not (self._is_on and np.array_equal(found.targets, self._best.targets)):
            return None
        count, k = self._held.shape
        slots = np.empty((count, k), int)
        np.put_along_axis(slots, np.argsort(found.targets, axis=1), np.argsort(self._held, axis=1), axis=1)
        return self._rows.reshape(count * k, -1), slots + k * np.arange(count)[:, None]


def merge_neighbours(parts: Sequence[Neighbours]) -> Neighbours:
    """The nearest among the same queries' neighbours in different blocks, whose targets are positions."""

    def merge(first: Neighbours, second: Neighbours) -> Neighbours:
        lists = first.distances, first.targets, second.distances, second.targets
        return Neighbours(*merge_lists(*map(read_only, lists)))

    return reduce(merge, parts)
