"""The highest scores of an archive, in bounded memory, and the threshold that they set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Sized

EXACT_COUNT = 1 << 20  # longer tails are counted in bins of relative width 2 ** -16
SPARE = 24  # scores kept beyond the threshold's rank, to see a tie whole and to extrapolate from
EXACT_TIE = 1e-9  # scores this near are those of identical rows, to float64's rounding
ROUNDED_TIE = 2e-5  # and so are scores this near, to float32's, where some of them are equal
BIN_BITS = 18  # a float32 without this many bits is one of 8,192 bins, each 3% wide or less


@dataclass(frozen=True, eq=False)
class Tail(Sized):
    """Descending distinct `values` and their `counts`, which hold the `length` highest scores.

    All scores are counted in a `histogram`, and none is below `lowest`.
    """

    values: Array
    counts: Array
    length: int
    histogram: Array
    lowest: float

    @staticmethod
    def of(scores: Array, length: int) -> Tail:
        scores = scores[~np.isnan(scores)]
        top = (scores[scores >= np.partition(scores, -length)[-length]] if length < len(scores) else scores).astype(
            float
        )
        if length > EXACT_COUNT:
            top = ((top.view(np.int64) + (1 << 35)) >> 36 << 36).view(float)
        values, counts = np.unique(top, return_counts=True)
        with np.errstate(over="ignore"):
            bins = np.abs(scores, dtype=np.float32).view(np.int32) >> BIN_BITS
        histogram = np.bincount(bins, minlength=1 << (31 - BIN_BITS))
        return Tail(values[::-1], counts[::-1], length, histogram, float(scores.min(initial=np.inf)))

    @staticmethod
    def merge(parts: Sequence[Tail]) -> Tail:
        values, slots = np.unique(np.concatenate([part.values for part in parts]), return_inverse=True)
        counts = np.bincount(slots, np.concatenate([part.counts for part in parts])).astype(np.int64)[::-1]
        kept = np.searchsorted(counts.cumsum(), parts[0].length) + 1
        histogram, lowest = np.sum([part.histogram for part in parts], axis=0), min(part.lowest for part in parts)
        return Tail(values[::-1][:kept], counts[:kept], parts[0].length, histogram, lowest)

    @property
    def total(self) -> int:
        return int(self.histogram.sum())

    @property
    def median(self) -> float:
        """To a fraction of a percent."""
        running = self.histogram.cumsum()
        middle = int(np.searchsorted(running, self.total / 2))
        within = 1 - (running[middle] - self.total / 2) / self.histogram[middle]
        return float(
            np.nan_to_num(np.array(int((middle + within) * 2**BIN_BITS), np.int32).view(np.float32), nan=np.inf)
        )

    def threshold(self, share: float, *, new_rows: bool) -> float:
        """The level that this share of the scored rows exceeds, or of new rows that are scored alike."""
        if self.total == 0:
            raise ValueError("None of the samples has a score, so they cannot set a threshold.")
        if self.total > 1 and self.values[0] <= self.lowest * (1 + ROUNDED_TIE):
            raise ValueError(
                f"All {self.total:,} samples have the same score, so they cannot set a threshold. The Mahalanobis "
                "distance gives that with no more samples than features: use the default metric and order."
            )
        rank = share * (self.total + 1) if new_rows else np.floor(share * self.total + 0.5) + 0.5
        return self._beyond_highest(rank) if new_rows and rank < 1 else self._beside_ties(rank)

    def _at_rank(self, rank: float) -> float:
        """The score that is `rank`-th from the top, counted from 1; between two of them for a fraction."""
        rank = min(max(rank, 1), self.total)
        upper, lower = self.values[np.searchsorted(self.counts.cumsum(), [np.floor(rank), np.ceil(rank)])]
        return float(lower if upper == lower or upper == np.inf else upper + (lower - upper) * (rank % 1))

    def _beside_ties(self, rank: float) -> float:
        """The score at `rank`, or a level just beside it where rows tie there, so that they all get one flag."""
        level = self._at_rank(rank)
        tied = np.flatnonzero(np.isclose(self.values, level, rtol=ROUNDED_TIE, atol=0))
        if not (self.counts[tied] > 1).any():
            tied = np.flatnonzero(np.isclose(self.values, level, rtol=EXACT_TIE, atol=0))
        if self.counts[tied].sum() < 2 and level < np.inf:
            return level
        without, with_them = self.counts[: tied[0]].sum(), self.counts[: tied[-1] + 1].sum()
        # A tie that holds most of the wanted rows is flagged, however large, unless it is the bulk of the data.
        is_wanted = with_them - rank <= rank - without or (without < rank / 2 and with_them <= self.total / 2)
        if is_wanted or level == np.inf:
            edge, below = min(self.values[tied[-1]], np.finfo(np.float32).max), self.values[tied[-1] + 1 :][:1]
            return float(max([edge * (1 - ROUNDED_TIE), *(edge + below) / 2]))
        edge, above = self.values[tied[0]], self.values[: tied[0]][-1:]
        return float(min([edge * (1 + ROUNDED_TIE), *(edge + above) / 2]))

    def _beyond_highest(self, rank: float) -> float:
        """The level for a share that is too small to show in the rows, if their scores have an exponential tail.

        A new score exceeds the k + 1-th highest by y with the chance (k + 1) / (n + 1) * (1 + y / excess) ** -k,
        where `excess` is the sum by which the k highest exceed it. Squared Gaussian distances have such a tail.
        """
        count = min(SPARE, self.total // 4 + 2, self.total)
        top = np.nan_to_num([self._at_rank(place + 1) for place in range(count)])
        excess = float(np.sum(top - top[-1]))
        return max(top[0] * (1 + ROUNDED_TIE), top[-1] + excess * ((count / rank) ** (1 / (count - 1)) - 1))


def tail_length(share: float, n_rows: int) -> int:
    return int(share * (n_rows + 1)) + SPARE
