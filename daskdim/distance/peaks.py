"""The highest-scoring samples of an archive, in bounded memory, and the peaks that they form on its grid."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Rows, Sized, take_rows
from daskdim.distance.tail import Tail

# A peak reaches down to this share of its height above the median. In distance, not its square, that is about half.
FOOT = 1 / 3


@dataclass(frozen=True, eq=False)
class Highest(Sized):
    """The `count` highest of all `scores`, descending, and their `rows`. A tie goes to the earlier position."""

    rows: Rows
    scores: Array
    count: int
    tail: Tail

    @staticmethod
    def of(rows: Rows, scores: Array, count: int) -> Highest:
        return Highest._among(rows, scores, count, Tail.of(scores, 1))

    @staticmethod
    def merge(parts: Sequence[Highest]) -> Highest:
        rows, scores = Rows.concatenate([part.rows for part in parts]), np.concatenate([part.scores for part in parts])
        return Highest._among(rows, scores, parts[0].count, Tail.merge([part.tail for part in parts]))

    @staticmethod
    def _among(rows: Rows, scores: Array, count: int, tail: Tail) -> Highest:
        known = np.flatnonzero(~np.isnan(scores))
        if len(known) > count:
            known = known[scores[known] >= np.partition(scores[known], -count)[-count]]
        order = known[np.lexsort((rows.positions[known], -scores[known]))[:count]]
        return Highest(Rows(take_rows(rows.values, order), rows.positions[order]), scores[order], count, tail)

    @property
    def is_whole(self) -> bool:
        return len(self.scores) == self.tail.total

    def peaks(self, n: int, lines: Sequence[tuple[int, int]]) -> tuple[list[int], list[int]]:
        """The indices of up to `n` summits, highest first, and how many samples each one's peak holds.

        A sample is a summit unless adjacent samples above its foot lead to a higher one. `lines` holds the
        stride and the size of each axis along which samples are adjacent.
        """
        if not len(self.scores):
            return [], []
        median = min(self.tail.median, np.finfo(float).max)
        feet = np.minimum(self.scores, median + FOOT * (self.scores.astype(float) - median)).tolist()
        adjacent, scores, climbed = self._adjacent(lines), self.scores.tolist(), np.full(len(self.scores), -1)
        summits, sizes = [], []
        for start in range(len(scores)):
            if climbed[start] >= 0:
                continue
            climbed[start], peak, is_summit = start, [start], True
            for index in peak:
                for other in adjacent[index].tolist():
                    if other < 0 or scores[other] < feet[start] or climbed[other] == start:
                        continue
                    if climbed[other] >= 0:  # it was reached from higher up
                        is_summit = False
                    else:
                        climbed[other] = start
                        peak.append(other)
            if is_summit:
                summits.append(start)
                sizes.append(len(peak))
                if len(summits) == n:
                    break
        return summits, sizes

    def _adjacent(self, lines: Sequence[tuple[int, int]]) -> Array:
        """For each row, the indices of those that touch it, also at a corner, and -1 where there is none."""
        positions, (strides, sizes) = self.rows.positions, np.array(lines, int).reshape(-1, 2).T
        order, places = np.argsort(positions), positions[:, None] // strides % sizes
        steps = [step for step in itertools.product((-1, 0, 1), repeat=len(lines)) if any(step)]
        adjacent = np.empty((len(positions), len(steps)), np.int32)
        for column, step in enumerate(steps):
            wanted = positions + step @ strides
            found = order.take(np.searchsorted(positions[order], wanted), mode="clip")
            inside = ((places + step >= 0) & (places + step < sizes)).all(axis=1)
            adjacent[:, column] = np.where(inside & (positions[found] == wanted), found, -1)
        return adjacent
