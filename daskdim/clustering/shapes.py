"""From a cluster's rows or moments to its own distance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from daskdim.clustering.partition import Cluster
from daskdim.core.axis_weights import QuadraticMetric, highest_order, metric_weights
from daskdim.core.moments import Moments
from daskdim.core.rows import Array
from daskdim.core.spectrum import EPSILON, descending_eigh

ClusterScaling = Literal["volume", "paper"]


def cluster_order(rank: int, rows_per_cluster: float) -> int:
    """The simplicial order for clustering: about how many axes a cluster may stretch along.

    It grows slowly with the rank, since near the rank a cluster gains most by being flat in
    some direction, and leaves each axis at least four rows.
    """
    return max(1, min(int(np.ceil(2 * np.sqrt(rank))), rank, int(rows_per_cluster / 4)))


@dataclass(frozen=True, eq=False)
class Spread:
    """`count` rows of total `weight`: their `mean` (d), `trace` and descending `eigenvalues` (m) along `axes` (d, m).

    Directions in which the rows do not vary may be left out.
    """

    count: int
    weight: float
    mean: Array
    trace: float
    eigenvalues: Array
    axes: Array

    @staticmethod
    def of_moments(moments: Moments) -> Spread:
        """Without axes where the moments hold only variances."""
        width = len(moments.mean)
        shaped = moments.scatter.ndim == 2 and moments.count > 1
        eigenvalues, axes = descending_eigh(moments.covariance) if shaped else (np.zeros(0), np.zeros((width, 0)))
        trace = float(moments.variance.sum()) if moments.count else 0.0
        return Spread(moments.count, moments.weight, moments.mean, trace, eigenvalues, axes)

    @staticmethod
    def of_rows(values: Array, weights: Array | None, *, shaped: bool) -> Spread:
        """Few rows in many dimensions are decomposed through their Gram matrix."""
        few = 1 < len(values) < 0.6 * values.shape[1] and values.shape[1] > 32
        moments = Moments.of(values, weights, cross=shaped and not few)
        if not (shaped and few):
            return Spread.of_moments(moments)
        shares = np.ones(len(values)) if weights is None else weights
        centred = (values - moments.mean) * np.sqrt(shares / moments.weight)[:, None]
        eigenvalues, mixtures = descending_eigh(centred @ centred.T)
        real = eigenvalues > _resolution(eigenvalues, values.shape[1])
        axes = centred.T @ (mixtures[:, real] / np.sqrt(eigenvalues[real]))
        trace = float(moments.variance.sum())
        return Spread(moments.count, moments.weight, moments.mean, trace, eigenvalues[real], axes)


@dataclass(frozen=True)
class Shaper:
    """Fits clusters' distances within data of `n_features` features, of which `rank` directions vary.

    The data's total variance is `trace`, and a variance up to `noise` is rounding.
    """

    metric: QuadraticMetric
    order: int
    scaling: ClusterScaling
    n_features: int
    rank: int
    trace: float
    noise: float

    @property
    def is_shaped(self) -> bool:
        """Whether the distance depends on a cluster's covariance."""
        return self.metric != "euclidean"

    def fit(self, spread: Spread) -> tuple[Cluster, float]:
        """The cluster, and the weighted sum of its rows' scores at unit volume."""
        eigenvalues = self.real_eigenvalues(spread)
        rank = len(eigenvalues)
        if rank == 0:
            # The paper's weights grow without bound as a cluster shrinks to a point. This one keeps just its rows.
            rest = 1e6 / self.trace if self.scaling == "paper" and self.is_shaped else 1.0
            return Cluster(spread.mean, spread.axes[:, :0], eigenvalues, rest), spread.weight * spread.trace
        padded = np.append(eigenvalues, np.zeros(self.n_features - rank))
        weights = metric_weights(padded, self.metric, min(self.order, highest_order(padded, self.metric))).values
        # With every direction taken, the last entry is no null direction's weight, and is never used.
        weights = np.append(weights[:rank], weights[-1])
        floored = np.where(weights > 0, weights, 0.1 / eigenvalues[0])
        logs = np.log(floored)
        unit = floored / np.exp((logs[:-1].sum() + (self.rank - rank) * logs[-1]) / self.rank)
        chosen = unit if self.scaling == "volume" else weights
        along = np.append(chosen[:-1], np.full(spread.axes.shape[1] - rank, chosen[-1]))
        return Cluster(spread.mean, spread.axes, along, float(chosen[-1])), spread.weight * (unit[:-1] @ eigenvalues)

    def real_eigenvalues(self, spread: Spread) -> Array:
        eigenvalues = spread.eigenvalues[: spread.count - 1]
        return eigenvalues[eigenvalues > max(self.noise, _resolution(eigenvalues, len(spread.mean)))]


def _resolution(eigenvalues: Array, width: int) -> float:
    """Smaller eigenvalues are lost in the rounding of the moments and their decomposition."""
    return 16 * max(width, 8) * EPSILON * eigenvalues.max(initial=0)
