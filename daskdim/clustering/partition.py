"""Clusters that each have their own quadratic distance, and which of them a row belongs to."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from daskdim.clustering.screening import ROUNDING, UNDERFLOW, Screen
from daskdim.core.quadratic import QuadraticForm
from daskdim.core.rows import Array, Sized, State, by_column, take_rows, tiles

LABEL = np.int32
TIE = 1e-9  # values this close are equal on paper, and rounding, which depends on the chunks, must not part them
# Measured: a screen saves time from this many coordinates, and repays its making from so many rows for each.
SCREEN_WIDTH, SCREEN_ROWS = 18, 256
SCREEN_ELEMENTS = 1 << 25  # the most that the clusters' matrices may hold while a screen is made from them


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
        inside = coordinates[:, :width]
        centred = by_column(np.subtract, inside, self.mean.astype(inside.dtype), np.empty_like(inside))
        scores = self.form(centred) if len(self.weights) else np.zeros(len(centred), centred.dtype)
        if self.rest and len(self.weights) < width:
            if len(self.weights):
                axes = self.axes.astype(centred.dtype, copy=False)
                centred -= centred @ axes @ axes.T
            scores += self.rest * np.vecdot(centred, centred)
        if coordinates.shape[1] > width:
            scores += self.rest * coordinates[:, width] ** 2
        return scores

    @cached_property
    def form(self) -> QuadraticForm:
        return QuadraticForm(self.axes, self.weights)

    @property
    def matrix(self) -> Array:
        return self.axes * (self.weights - self.rest) @ self.axes.T + self.rest * np.eye(len(self.mean))


@dataclass(frozen=True, eq=False)
class Partition(Sized):
    """Gives each row to the one of `clusters` under which it scores lowest; to the first of those that tie."""

    clusters: tuple[Cluster, ...]
    screen: Screen | None = None

    @property
    def means(self) -> Array:
        return np.array([cluster.mean for cluster in self.clusters])

    def for_rows(self, n_rows: int) -> Partition:
        """The same partition, with a screen if that labels so many rows sooner."""
        width = len(self.clusters[0].mean)
        pays = width >= SCREEN_WIDTH and n_rows >= SCREEN_ROWS * width
        return self._screened if pays and len(self.clusters) * width**2 <= SCREEN_ELEMENTS else self

    def labels(self, coordinates: Array) -> Array:
        """Bounds settle most rows, float32 scores nearly all others, and float64 scores the close calls."""
        labels = np.empty(len(coordinates), LABEL)
        with np.errstate(all="ignore"):
            for tile in tiles(*coordinates.shape, least=512):
                rows = coordinates[tile]
                unsettled: Array | slice = slice(None)
                if self.screen is not None:
                    labels[tile], unsettled = self.screen.labels(rows.astype(np.float32, copy=False))
                if len(rows := take_rows(rows, unsettled)):
                    labels[tile][unsettled] = self._labels_by_scores(rows)
        return labels

    def scores(self, coordinates: Array, labels: Array | None = None) -> Array:
        """Each row's score under its own cluster, or under that of its label."""
        labels = self.labels(coordinates) if labels is None else labels
        scores = np.empty(len(coordinates))
        for cluster, members in zip(self.clusters, members_of(labels, len(self.clusters))):
            scores[members] = cluster(take_rows(coordinates, members).astype(float, copy=False))
        return scores

    def all_scores(self, coordinates: Array) -> Array:
        """Scores (clusters, rows) in the rows' precision: from one product where every cluster has all its axes."""
        width = len(self.clusters[0].mean)
        if any(len(cluster.weights) < width for cluster in self.clusters):
            return np.array([cluster(coordinates) for cluster in self.clusters])
        roots = self._float32_roots if coordinates.dtype == np.float32 else self._roots
        extended = np.ones((len(coordinates), width + 1), roots.dtype)
        extended[:, :width] = coordinates[:, :width]
        scores = np.empty((len(self.clusters), len(coordinates)), roots.dtype)
        for tile in tiles(len(coordinates), len(roots), least=256):
            turned = (roots @ extended[tile].T).reshape(len(scores), width, -1)
            np.einsum("cdn,cdn->cn", turned, turned, out=scores[:, tile])
        if coordinates.shape[1] > width:
            scores += np.outer([cluster.rest for cluster in self.clusters], coordinates[:, width] ** 2)
        return scores

    def _labels_by_scores(self, coordinates: Array) -> Array:
        single = coordinates.astype(np.float32, copy=False)
        distances = np.sqrt(self.all_scores(single))
        errors = ROUNDING * self._steepness * (np.sqrt(np.vecdot(single, single)) + self._lengths) + UNDERFLOW**0.5
        excluded = distances - errors > (distances + errors).min(axis=0)
        labels = excluded.argmin(axis=0)
        close = np.flatnonzero((excluded.sum(axis=0) < len(self.clusters) - 1) | ~np.isfinite(distances).all(axis=0))
        if len(close):
            exact = coordinates[close].astype(float)
            labels[close] = first_lowest(np.array([cluster(exact) for cluster in self.clusters]))
        return labels

    @cached_property
    def _screened(self) -> Partition:
        matrices, rests = np.array([each.matrix for each in self.clusters]), [each.rest for each in self.clusters]
        with np.errstate(over="ignore"):  # beyond float32's range, the screen settles nothing
            return Partition(self.clusters, Screen.of(matrices, self.means, rests))

    @cached_property
    def _roots(self) -> Array:
        """For each cluster in turn, the rows of R with score = |R (x, 1)|^2."""
        return np.vstack([np.column_stack([each.form.root.T, -each.mean @ each.form.root]) for each in self.clusters])

    @cached_property
    def _float32_roots(self) -> Array:
        return self._roots.astype(np.float32)

    @cached_property
    def _steepness(self) -> Array:
        """The most that each cluster's distance changes for a unit step."""
        return np.sqrt([[each.weights.max(initial=each.rest)] for each in self.clusters]).astype(np.float32)

    @cached_property
    def _lengths(self) -> Array:
        return np.linalg.norm(self.means, axis=1, keepdims=True).astype(np.float32)


def first_lowest(values: Array) -> Array:
    """As `argmin` along the first axis, but the first of the values that tie for the lowest."""
    lowest = values.min(axis=0)
    return np.argmax(values <= lowest + TIE * np.abs(lowest), axis=0)


def members_of(labels: Array, count: int) -> Iterator[Array]:
    """The indices of each cluster's rows."""
    order = np.argsort(labels.astype(np.min_scalar_type(count)), kind="stable")  # few bits: a radix sort
    return iter(np.split(order, np.bincount(labels, minlength=count).cumsum()[:-1]))
