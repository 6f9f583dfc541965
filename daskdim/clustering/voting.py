"""Smoothed labels: each sample divides one vote among the clusters, and takes the label that wins in its window.

Scores could be summed in place of votes, but then one odd sample would decide for all its neighbours.
"""

from dataclasses import dataclass

import numpy as np

from daskdim.clustering.partition import Partition
from daskdim.core.rows import Array, Sized
from daskdim.core.windows import box_sums

VOTE = 255  # parts of a vote, in one byte. Whole numbers add up exactly, so rounding cannot decide a close count
HIGHEST = float(np.finfo(np.float32).max)  # a wild sample's score is cut to this, so that it still has one vote


def log_odds(scores: Array, variance: float) -> Array:
    """Each cluster's log-likelihood less the highest, for `scores` (clusters, ...) of Gaussians of a `variance`."""
    with np.errstate(over="ignore"):
        return (scores - scores.min(axis=0)) * (-0.5 / variance)


def votes_of(odds: Array) -> Array:
    """Each sample's vote in whole parts, of which its likeliest cluster has at least one."""
    shares = np.exp(np.maximum(odds, -VOTE), dtype=np.float32)
    shares *= VOTE / shares.sum(axis=0)
    return np.maximum(np.rint(shares), odds == 0).astype(np.uint8)


@dataclass(frozen=True, eq=False)
class Election(Sized):
    """Finds each sample's votes or scores (rows, clusters), and then from a patch of them its label or score."""

    partition: Partition
    variance: float
    reach: tuple[int, ...]

    def all_scores(self, coordinates: Array) -> Array:
        return np.fmin(self.partition.all_scores(coordinates), HIGHEST).astype(np.float32).T

    def votes(self, coordinates: Array) -> Array:
        return votes_of(log_odds(self.all_scores(coordinates).T, self.variance)).T

    def labels(self, votes: Array, origin: tuple[int, ...], core: tuple[slice, ...]) -> Array:
        """The winners in the core of a patch, and -1 for a sample that has no vote."""
        shape = votes[core].shape[:-1]
        labels, most, has_voted = np.zeros(shape, np.int32), np.full(shape, -1), np.zeros(shape, bool)
        for label in range(votes.shape[-1]):
            own = votes[..., label].astype(np.int32)
            # Between equal counts, the sample's own vote decides.
            count = box_sums(own, self.reach, origin)[core] * np.int64(VOTE + 1) + own[core]
            np.copyto(labels, label, where=count > most)
            np.maximum(most, count, out=most)
            has_voted |= own[core] > 0
        return np.where(has_voted, labels, -1)

    def own_scores(self, scores: Array, origin: tuple[int, ...], core: tuple[slice, ...]) -> Array:
        """Each sample's score under the label that wins, from a patch of `all_scores`, which is NaN in gaps."""
        votes = votes_of(log_odds(np.nan_to_num(np.moveaxis(scores, -1, 0)), self.variance))
        labels = self.labels(np.moveaxis(votes, 0, -1) * ~np.isnan(scores), origin, core)
        return np.take_along_axis(scores[core], labels[..., None], axis=-1)[..., 0]
