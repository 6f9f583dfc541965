"""Exact neighbours by brute force, with NumPy alone, and what all searches have in common."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from daskdim.core.rows import Array, Rows, Sized, tiles

EXACT_ROWS = 10_000  # up to this many rows, brute force is the default search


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
    """Rows that can be searched. A query is never its own neighbour: one at the same position."""

    @property
    def rows(self) -> Rows: ...

    def search(self, queries: Rows, k: int) -> Neighbours: ...


@dataclass(frozen=True, eq=False)
class ExactIndex(Sized):
    """Compares each query with every row. Ties go to the row with the lower position."""

    rows: Rows

    def search(self, queries: Rows, k: int) -> Neighbours:
        found = Neighbours.none(len(queries), k, np.dtype(float))
        if len(self.rows) == 0:
            return found
        rows, asked = np.asarray(self.rows.values, float), np.asarray(queries.values, float)
        lengths = np.vecdot(rows, rows)
        targets = np.column_stack([rows, lengths]).T.copy()
        last = min(k, len(rows) - 1)  # one to spare, as the query may be among the rows
        for tile in tiles(len(asked), len(rows), elements=1 << 19, least=32):
            ranks = np.column_stack([-2 * asked[tile], np.ones(tile.stop - tile.start)]) @ targets
            # The product only shortlists. Its rounding must not decide anything, so allow for it.
            limit = np.partition(ranks, last, axis=1)[:, last]
            limit += 1e-9 * (np.abs(limit) + np.vecdot(asked[tile], asked[tile]))
            query, row = np.divmod(np.flatnonzero(ranks <= limit[:, None]), len(rows))
            query += tile.start
            other = queries.positions[query] != self.rows.positions[row]
            query, row = query[other], row[other]
            distances = squared_distances(asked, query, rows, row)
            order = np.lexsort((self.rows.positions[row], _rounded(distances), query))
            place = np.arange(len(query)) - np.searchsorted(query, query)
            slots, best = (query[place < k], place[place < k]), order[place < k]
            found.distances[slots], found.targets[slots] = _rounded(distances[best]), row[best]
        return found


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
