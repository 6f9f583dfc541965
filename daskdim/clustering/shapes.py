"""From a cluster's rows or moments to its own distance."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from daskdim.clustering.partition import Cluster
from daskdim.core.axis_weights import Order, QuadraticMetric, highest_order, metric_weights, resolve_order
from daskdim.core.moments import Moments
from daskdim.core.rows import Array
from daskdim.core.spectrum import EPSILON, Spectrum, descending_eigh

ClusterScaling = Literal["volume", "paper"]

ROWS_PER_AXIS = 4  # the automatic order leaves a cluster so many rows for each axis; chosen on the tuning tables
NULL_WEIGHT = 0.1  # over the largest eigenvalue, in place of a zero weight: the bound of the minimal-variance metric
POINT_WEIGHT = 1e6  # over the data's variance, for a cluster of equal rows under the paper's scaling
GRAM_SHARE, GRAM_WIDTH = (
    0.6,
    32,
)  # with fewer rows a coordinate, and more coordinates, the Gram matrix is quicker


@dataclass(frozen=True)
class ClusterOptions:
    """The arguments of `fit_clusters`."""

    n_clusters: int | Literal["auto"]
    metric: QuadraticMetric = "simplicial"
    order: Order = "auto"
    scaling: ClusterScaling = "volume"
    n_init: int = 10
    max_iter: int = 300
    tol: float = 1e-3


def cluster_order(rank: int, rows_per_cluster: float) -> int:
    """The simplicial order for clustering: about how many axes a cluster may stretch along.

    It grows slowly with the rank, since near the rank a cluster gains most by being flat in
    some direction, and leaves each axis a few rows.
    """
    return max(1, min(int(np.ceil(2 * np.sqrt(rank))), rank, int(rows_per_cluster / ROWS_PER_AXIS)))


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
        few = 1 < len(values) < GRAM_SHARE * values.shape[1] and values.shape[1] > GRAM_WIDTH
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


@dataclass(frozen=True, eq=False)
class Shaper:
    """Fits `count` clusters' distances, of this `order`, within data of this `spectrum`.

    A variance up to `noise` is rounding.
    """

    options: ClusterOptions
    count: int
    order: int
    spectrum: Spectrum
    noise: float

    @staticmethod
    def of(options: ClusterOptions, count: int, spectrum: Spectrum, n_rows: float, noise: float) -> Shaper:
        eigenvalues = spectrum.every_eigenvalue
        order = {"euclidean": 1, "mahalanobis": int(np.count_nonzero(eigenvalues))}.get(options.metric, options.order)
        if options.metric == "simplicial" and order == "auto":
            order = cluster_order(spectrum.rank, n_rows / count)
        return Shaper(options, count, resolve_order(eigenvalues, options.metric, order), spectrum, noise)

    @property
    def is_shaped(self) -> bool:
        """Whether the distance depends on a cluster's covariance."""
        return self.options.metric != "euclidean"

    @cached_property
    def rank(self) -> int:
        """The number of directions in which the data varies."""
        return int(np.count_nonzero(self.spectrum.every_eigenvalue))

    def fit(self, spread: Spread) -> tuple[Cluster, float]:
        """The cluster, and the weighted sum of its rows' scores at unit volume."""
        eigenvalues = self.real_eigenvalues(spread)
        rank, metric, scaling = len(eigenvalues), self.options.metric, self.options.scaling
        if rank == 0:
            # The paper's weights grow without bound as a cluster shrinks to a point. This one keeps just its rows.
            rest = POINT_WEIGHT / self.spectrum.trace if scaling == "paper" and self.is_shaped else 1.0
            return Cluster(spread.mean, spread.axes[:, :0], eigenvalues, rest), spread.weight * spread.trace
        padded = np.append(eigenvalues, np.zeros(self.spectrum.n_features - rank))
        weights = metric_weights(padded, metric, min(self.order, highest_order(padded, metric))).values
        # With every direction taken, the last entry is no null direction's weight, and is never used.
        weights = np.append(weights[:rank], weights[-1])
        floored = np.where(weights > 0, weights, NULL_WEIGHT / eigenvalues[0])
        logs = np.log(floored)
        unit = floored / np.exp((logs[:-1].sum() + (self.rank - rank) * logs[-1]) / self.rank)
        chosen = unit if scaling == "volume" else weights
        along = np.append(chosen[:-1], np.full(spread.axes.shape[1] - rank, chosen[-1]))
        return Cluster(spread.mean, spread.axes, along, float(chosen[-1])), spread.weight * (unit[:-1] @ eigenvalues)

    def real_eigenvalues(self, spread: Spread) -> Array:
        eigenvalues = spread.eigenvalues[: spread.count - 1]
        return eigenvalues[eigenvalues > max(self.noise, _resolution(eigenvalues, len(spread.mean)))]


def _resolution(eigenvalues: Array, width: int) -> float:
    """Smaller eigenvalues are lost in the rounding of the moments and their decomposition."""
    return 16 * max(width, 8) * EPSILON * eigenvalues.max(initial=0)
