"""Exact neighbours by brute force, with NumPy alone, and what all searches have in common."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from daskdim.core.rows import Array, Rows, Sized, tiles

EXACT_ROWS = 10_000  # up to this many rows, brute force is the default search
FOLD = 8  # the k-th lowest of the minima of so many ranks bounds the k-th lowest rank, at a third of the cost


class TimeWindow(NamedTuple):
    """Rows that are not each other's neighbours: those of one place, at most `steps` apart in time.

    Time is a sample dimension of this `length`, along which positions rise by `stride`.
    """

    stride: int
    length: int
    steps: int

    @property
    def size(self) -> int:
        """The most rows that one query may not have as neighbours, itself included."""
        return 2 * self.steps + 1

    def holds(self, first: Array, second: Array) -> Array:
        """Whether the rows at these positions are within the window."""
        gap, span = np.abs(first - second), self.stride * self.length
        return (gap <= self.steps * self.stride) & (gap % self.stride == 0) & (first // span == second // span)


NO_WINDOW = TimeWindow(1, 1, 0)  # a row is never its own neighbour


@dataclass(frozen=True, eq=False)
class Neighbours(Sized):
    """Ascending squared `distances` (q, k) to the rows `targets`; infinity and -1 where there is none."""

    distances: Array
    targets: Array

    @staticmethod
    def none(count: int, k: int, dtype: np.dtype) -> Neighbours:
        return Neighbours(np.full((count, k), np.inf, dtype), np.full((count, k), -1))

    def by_position(self, rows: Rows) -> Neighbours:
        """With the targets' positions in the archive in place of their indices in `rows`."""
        return Neighbours(self.distances, np.append(rows.positions, -1)[self.targets])


class Index(Protocol):
    """Rows that can be searched. A query's neighbour is never at its own position, or in its time window."""

    @property
    def rows(self) -> Rows: ...

    def search(self, queries: Rows, k: int) -> Neighbours: ...


@dataclass(frozen=True, eq=False)
class ExactIndex(Sized):
    """Compares each query with every row. Ties go to the row with the lower position."""

    rows: Rows
    window: TimeWindow = NO_WINDOW

    def search(self, queries: Rows, k: int) -> Neighbours:
        found = Neighbours.none(len(queries), k, np.dtype(float))
        if len(self.rows) == 0:
            return found
        rows, asked = np.asarray(self.rows.values, float), np.asarray(queries.values, float)
        targets = np.column_stack([rows, np.vecdot(rows, rows)]).T.copy()
        by_position = np.argsort(self.rows.positions, kind="stable")
        for tile in tiles(len(asked), len(rows), elements=1 << 19, least=32):
            ranks = np.column_stack([-2 * asked[tile], np.ones(tile.stop - tile.start)]) @ targets
            ranks[self._in_window(queries.positions[tile], by_position)] = np.nan  # sorts last, and is never near
            # The product only shortlists. Its rounding must not decide anything, so allow for it.
            limit = _above_kth_lowest(ranks, k)
            limit += 1e-9 * (np.abs(limit) + np.vecdot(asked[tile], asked[tile]))
            query, row = np.divmod(np.flatnonzero(ranks <= limit[:, None]), len(rows))
            query += tile.start
            distances = squared_distances(asked, query, rows, row)
            order = np.lexsort((self.rows.positions[row], _rounded(distances), query))
            place = np.arange(len(query)) - np.searchsorted(query, query)
            slots, best = (query[place < k], place[place < k]), order[place < k]
            found.distances[slots], found.targets[slots] = _rounded(distances[best]), row[best]
        return found

    def _in_window(self, asking: Array, by_position: Array) -> tuple[Array, Array]:
        """The pairs (query, row) that may not be neighbours, for the queries at the positions `asking`."""
        stride, _, steps = self.window
        wanted = asking[:, None] + stride * np.arange(-steps, steps + 1)
        rows = by_position.take(np.searchsorted(self.rows.positions, wanted, sorter=by_position), mode="clip")
        is_in = self.window.holds(asking[:, None], self.rows.positions[rows])
        return np.nonzero(is_in)[0], rows[is_in]


def _above_kth_lowest(ranks: Array, k: int) -> Array:
    """For each line, a value that k of its ranks do not exceed, and few more. Infinity if it has too few."""
    count, groups = len(ranks), ranks.shape[1] // FOLD
    if groups > 4 * k:
        ranks = np.fmin.reduce(ranks[:, : FOLD * groups].reshape(count, FOLD, groups), axis=1)
    last = min(k, ranks.shape[1]) - 1
    return np.fmin(np.partition(ranks, last, axis=1)[:, last], np.inf)


def squared_distances(first: Array, first_index: Array, second: Array, second_index: Array) -> Array:
    """Between pairs of rows, from their differences."""
    distances = np.empty(len(first_index), first.dtype)
    for tile in tiles(len(distances), first.shape[1]):
        steps = first.take(first_index[tile], axis=0) - second.take(second_index[tile], axis=0)
        distances[tile] = np.vecdot(steps, steps)
    return distances


def _rounded(distances: Array) -> Array:
    """To 34 bits, so that distances which are equal on paper tie, whatever the standardisation rounded."""
    bits = distances.view(np.int64)
    return ((bits + (1 << 17)) >> 18 << 18).view(float)


def recall(found: Neighbours, truth: Neighbours) -> float:
    """The share of the neighbours found that are as near as the true k-th one."""
    return float(np.mean(found.distances <= truth.distances[:, -1:] * (1 + 1e-5) + 1e-10))


def first_of_copies(rows: Rows, keep: int, origin: Array | float = 0.0, scale: Array | float = 1.0) -> Array:
    """Marks all rows but the surplus where more than `keep` are equal to five digits of the rows' unit.

    No query needs more copies than it has neighbours, and a heap of them defeats any index.
    """
    mixers = np.random.default_rng(0).integers(1 << 62, size=rows.values.shape[1]) | 1
    keys = np.empty(len(rows), np.int64)
    for tile in tiles(*rows.values.shape):
        values = (rows.values[tile].astype(float) - origin) * scale
        unit = np.exp2(np.ceil(np.log2(np.abs(values).max(axis=1, keepdims=True) + 1e-300)))
        keys[tile] = np.rint(values * (2**16 / unit)).astype(np.int64) @ mixers + unit.view(np.int64)[:, 0]
    order = np.lexsort((rows.positions, keys))
    kept = np.empty(len(rows), bool)
    kept[order] = np.arange(len(rows)) - np.searchsorted(keys[order], keys[order]) < keep
    return kept
