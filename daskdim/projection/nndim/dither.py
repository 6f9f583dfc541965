"""Spreads coarsely rounded features over their steps before neighbours are sought.

Where neighbours are closer than a feature's step, as in a large 8-bit image, they all share its value.
That looks like a razor-thin cluster, and pure noise would lead the projection.
"""

from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Rows, Sized, scramble
from daskdim.core.standardiser import Standardiser
from daskdim.neighbours.exact import ExactIndex

FEWEST_DITHERED_ROWS = 2500  # with fewer, neighbours are further apart than the steps of a measurement
FEWEST_LEVELS = 8  # a feature with fewer is taken to be discrete by nature
HEAP_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Dither(Sized):
    """Adds uniform noise, one of the `steps` wide, to the `features`, except in the rows `heaps`.

    The noise depends on the row's position and the feature's entry in `seeds`, and so not on chunks.
    Heaps of copies, such as saturated pixels, stay copies, which the estimate disregards.
    """

    features: Array
    steps: Array
    seeds: Array
    heaps: Array

    @staticmethod
    def of(sample: Rows, standardiser: Standardiser, n_rows: int, k: int, seed: int) -> Dither | None:
        """From a uniform `sample` of raw rows, for a search of `k` neighbours. None if no feature needs it."""
        # Too few rows to fill the lattice are not misled by it, and noise would only do harm.
        if n_rows < FEWEST_DITHERED_ROWS or len(standardiser.mean) > max(8, np.log(n_rows) / np.log(3.5)):
            return None
        features = np.flatnonzero(standardiser.columns)
        steps = np.array([_step(sample.values[:2048, feature]) for feature in features])
        # The more features, the more the others blur one's lattice.
        blur = min(1, (len(features) / 10) ** 2)
        if not steps.any():
            return None
        coarse = steps * standardiser.scale > blur * _neighbour_step(standardiser.encode_rows(sample, float), n_rows, k)
        if not coarse.any():
            return None
        features, steps = features[coarse], steps[coarse]
        values = sample.values[:, features]
        rows, counts = np.unique(values, axis=0, return_counts=True)
        ranks = np.argsort(np.argsort(np.nansum(values * np.arange(len(values))[:, None], axis=0)))  # not by order
        return Dither(features, steps, (seed << 20) + ranks.astype(object), rows[counts > HEAP_SHARE * len(values)])

    def __call__(self, rows: Rows) -> Rows:
        values, spread = rows.values.copy(), np.ones(len(rows), bool)
        for heap in self.heaps:
            spread &= (values[:, self.features] != heap).any(axis=1)
        for feature, step, seed in zip(self.features, self.steps, self.seeds):
            values[:, feature] += (scramble(rows.positions, seed) / 2.0**64 - 0.5) * step * spread
        return rows.with_values(values)


def _step(values: Array) -> float:
    """The usual gap between the levels of a rounded measurement, or 0 for any other feature."""
    values = values[np.isfinite(values)]
    levels, counts = np.unique(values, return_counts=True)
    if not FEWEST_LEVELS <= len(levels) <= 0.9 * len(values):
        return 0.0
    # Gaps count by the rows on their emptier side, so that neither sparse tails nor a heap decide.
    gaps = np.diff(levels.astype(float))
    step = float(np.median(gaps.repeat(np.minimum(counts[1:], counts[:-1]))))
    return step if step <= values.std(dtype=float) else 0.0


def _neighbour_step(sample: Rows, n_rows: int, k: int) -> float:
    """How far a row of the archive typically is from its k-th neighbour along one feature."""
    width = sample.values.shape[1]
    rank = max(min(k, 8), round(k * len(sample) / n_rows))
    squares = ExactIndex(sample).search(sample.take(slice(64)), rank).distances[:, -1]
    apart = squares[squares > 0]
    shrink = (k * len(sample) / (rank * n_rows)) ** (1 / width)
    return float(np.sqrt(np.median(apart) / width) * shrink) if len(apart) else 0.0
