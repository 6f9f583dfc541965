"""Clusters that each have their own quadratic distance, and which of them a row belongs to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskdim.core.rows import Array, Sized, State, by_column, take_rows, tiles

LABEL = np.int32
TIE = 1e-9  # values this close are equal on paper, and rounding, which depends on the chunks, must not part them


@dataclass(frozen=True, eq=False)
class Cluster(Sized):
    """Scores by `weights` (m) along orthonormal `axes` (d, m) from `mean` (d), and by `rest` along all others.

    Rows may have one more coordinate than `mean`: their distance from the span of the fitted data.
    """

    mean: Array
    axes: Array
    weights: Array
    rest: float

    def state(self) -> State:
        return {"mean": self.mean, "axes": self.axes, "weights": self.weights, "rest": self.rest}

    @staticmethod
    def from_state(state: State) -> Cluster:
        return Cluster(state["mean"], state["axes"], state["weights"], state["rest"])

    def __call__(self, coordinates: Array) -> Array:
        width = len(self.mean)
        mean, axes, weights = (
            self._in_float32 if coordinates.dtype == np.float32 else (self.mean, self.axes, self.weights)
        )
        inside = coordinates[:, :width]
        centred = by_column(np.subtract, inside, mean, np.empty_like(inside))
        turned = centred @ axes
        scores = np.zeros(len(coordinates), coordinates.dtype)
        if self.rest and len(weights) < width:
            if len(weights):
                centred -= turned @ axes.T
            scores += self.rest * np.vecdot(centred, centred)
        if coordinates.shape[1] > width:
            scores += self.rest * coordinates[:, width] ** 2
        return scores + np.square(turned, out=turned) @ weights

    @cached_property
    def _in_float32(self) -> tuple[Array, ...]:
        return tuple(array.astype(np.float32) for array in (self.mean, self.axes, self.weights))


@dataclass(frozen=True, eq=False)
class Partition(Sized):
    """Gives each row to the one of `clusters` under which it scores lowest; to the first of those that tie."""

    clusters: tuple[Cluster, ...]

    @property
    def means(self) -> Array:
        return np.array([cluster.mean for cluster in self.clusters])

    def labels(self, coordinates: Array) -> Array:
        labels = np.empty(len(coordinates), LABEL)
        for tile in tiles(*coordinates.shape, least=512):
            labels[tile] = self._labels(coordinates[tile])
        return labels

    def scores(self, coordinates: Array) -> Array:
        """Each row's score under its own cluster."""
        scores = np.empty(len(coordinates))
        for cluster, members in zip(self.clusters, members_of(self.labels(coordinates), len(self.clusters))):
            scores[members] = cluster(take_rows(coordinates, members).astype(float, copy=False))
        return scores

    def _labels(self, coordinates: Array) -> Array:
        """float32 decides where its rounding cannot matter, and float64 decides the close calls."""
        with np.errstate(all="ignore"):
            single = coordinates.astype(np.float32, copy=False)
            distances = np.sqrt(self._rough_scores(single))
            errors = 1e-5 * self._steepness * (np.sqrt(np.vecdot(single, single)) + self._reach) + 1e-15
            excluded = distances - errors > (distances + errors).min(axis=0)
        labels = excluded.argmin(axis=0)
        close = np.flatnonzero((excluded.sum(axis=0) < len(self.clusters) - 1) | ~np.isfinite(distances).all(axis=0))
        if len(close):
            exact = coordinates[close].astype(float)
            labels[close] = first_lowest(np.array([cluster(exact) for cluster in self.clusters]))
        return labels

    def _rough_scores(self, single: Array) -> Array:
        """Scores (clusters, rows) in float32: from one matrix product where every cluster has all its axes."""
        width = len(self.clusters[0].mean)
        if any(len(cluster.weights) < width for cluster in self.clusters):
            return np.array([cluster(single) for cluster in self.clusters])
        extended = np.ones((len(single), width + 1), np.float32)
        extended[:, :width] = single[:, :width]
        scores = np.empty((len(self.clusters), len(single)), np.float32)
        for tile in tiles(len(single), len(self._roots), least=256):
            turned = (self._roots @ extended[tile].T).reshape(len(scores), width, -1)
            np.einsum("cdn,cdn->cn", turned, turned, out=scores[:, tile])
        if single.shape[1] > width:
            scores += np.outer([cluster.rest for cluster in self.clusters], single[:, width] ** 2)
        return scores

    @cached_property
    def _roots(self) -> Array:
        """For each cluster in turn, the rows of R with score = |R (x, 1)|^2."""
        roots = [
            np.vstack([each.axes, -each.mean @ each.axes]).T * np.sqrt(each.weights)[:, None] for each in self.clusters
        ]
        return np.vstack(roots, dtype=np.float32)

    @cached_property
    def _steepness(self) -> Array:
        """The most that each cluster's distance changes for a unit step."""
        return np.sqrt([[each.weights.max(initial=each.rest)] for each in self.clusters]).astype(np.float32)

    @cached_property
    def _reach(self) -> Array:
        return np.linalg.norm(self.means, axis=1, keepdims=True).astype(np.float32)


def first_lowest(values: Array) -> Array:
    """As `argmin` along the first axis, but the first of the values that tie for the lowest."""
    lowest = values.min(axis=0)
    return np.argmax(values <= lowest + TIE * np.abs(lowest), axis=0)


def members_of(labels: Array, count: int) -> Iterator[Array]:
    """The indices of each cluster's rows."""
    order = np.argsort(labels.astype(np.min_scalar_type(count)), kind="stable")  # few bits: a radix sort
    return iter(np.split(order, np.bincount(labels, minlength=count).cumsum()[:-1]))
