"""The highest scores of an archive, in bounded memory, and the threshold that they set."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Sized

EXACT_COUNT = 1 << 20  # longer tails are counted in bins of relative width 2 ** -16


@dataclass(frozen=True, eq=False)
class Tail(Sized):
    """Descending distinct `values` and their `counts`, which hold the `length` highest of `total` scores."""

    values: Array
    counts: Array
    length: int
    total: int

    @staticmethod
    def of(scores: Array, length: int) -> Tail:
        scores = scores[~np.isnan(scores)].astype(float)
        top = np.partition(scores, -length)[-length:] if length < len(scores) else scores
        if length > EXACT_COUNT:
            top = ((top.view(np.int64) + (1 << 35)) >> 36 << 36).view(float)
        values, counts = np.unique(top, return_counts=True)
        return Tail(values[::-1], counts[::-1], length, len(scores))

    @staticmethod
    def merge(parts: Sequence[Tail]) -> Tail:
        values, slots = np.unique(np.concatenate([part.values for part in parts]), return_inverse=True)
        counts = np.bincount(slots, np.concatenate([part.counts for part in parts])).astype(np.int64)[::-1]
        kept = np.searchsorted(counts.cumsum(), parts[0].length) + 1
        return Tail(values[::-1][:kept], counts[:kept], parts[0].length, sum(part.total for part in parts))

    def at_rank(self, rank: float) -> float:
        """The score that is `rank`-th from the top, counted from 1; between two of them for a fraction."""
        rank = min(max(rank, 1), self.total)
        upper, lower = self.values[np.searchsorted(self.counts.cumsum(), [np.floor(rank), np.ceil(rank)])]
        return float(lower if upper == lower else upper + (lower - upper) * (rank % 1))

    def threshold(self, share: float, *, new_rows: bool) -> float:
        """The level that this share of the scored rows exceeds, or of new rows that are scored alike."""
        return self.at_rank(share * (self.total + 1) if new_rows else np.floor(share * self.total + 0.5) + 0.5)


def tail_length(share: float, n_rows: int) -> int:
    return int(share * (n_rows + 1)) + 3
