"""Smoothed labels: each sample divides one vote among the clusters, and takes the label that wins in its window.

Scores could be summed in place of votes, but then one odd sample would decide for all its neighbours.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskdim.clustering.partition import Partition
from daskdim.core.rows import Array, Sized, complete_rows, tiles
from daskdim.core.windows import box_sums

VOTE = 256  # parts of a vote. Whole numbers add up exactly, so rounding cannot decide a close count
FARTHEST = 1e15  # coordinates are cut to this, so that a wild sample has finite scores and still one vote


def bounded(coordinates: Array) -> Array:
    return np.clip(np.nan_to_num(coordinates), -FARTHEST, FARTHEST)


def log_odds(scores: Array, variance: float) -> Array:
    """Each cluster's log-likelihood less the highest, for `scores` (clusters, rows) of Gaussians of a `variance`."""
    return (scores - scores.min(axis=0)) * (-0.5 / variance)


def votes_of(odds: Array) -> Array:
    """Each row's vote, in whole parts."""
    shares = np.exp(np.maximum(odds, -VOTE).astype(np.float32))
    shares *= VOTE / shares.sum(axis=0)
    return np.rint(shares).astype(np.int32)


@dataclass(frozen=True, eq=False)
class Election(Sized):
    """Labels the samples of a patch from the votes within `reach`, or gives their scores under those labels."""

    partition: Partition
    variance: float
    reach: tuple[int, ...]

    def labels(self, patch: Array, origin: tuple[int, ...], core: tuple[slice, ...]) -> Array:
        """-1 where a sample has no coordinates. Such a sample has no vote either."""
        rows = patch.reshape(-1, patch.shape[-1])
        usable = complete_rows(rows)
        votes = np.empty((len(self.partition.clusters), len(rows)), np.int32)
        for tile in tiles(len(rows), 4 * len(votes)):
            known = np.where(usable[tile, None], rows[tile], 0).astype(float)
            votes[:, tile] = votes_of(log_odds(self.partition.all_scores(known), self.variance)) * usable[tile]
        labels, most = np.zeros(patch[core].shape[:-1], np.int32), np.full(patch[core].shape[:-1], -1)
        for label, own in enumerate(votes.reshape(-1, *patch.shape[:-1])):
            # Between equal counts, the sample's own vote decides.
            count = box_sums(own, self.reach, origin)[core] * np.int64(VOTE + 1) + own[core]
            np.copyto(labels, label, where=count > most)
            np.maximum(most, count, out=most)
        return np.where(usable.reshape(patch.shape[:-1])[core], labels, -1)

    def scores(self, patch: Array, origin: tuple[int, ...], core: tuple[slice, ...]) -> Array:
        labels = self.labels(patch, origin, core)
        scores = np.full(labels.shape, np.nan)
        scores[labels >= 0] = self.partition.scores(patch[core][labels >= 0], labels[labels >= 0])
        return scores
