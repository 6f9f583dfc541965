"""Weighted means and covariances that merge without cancellation."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskdim.core.rows import Array, Sized, State, by_column, tiles

# float32 products err by 1e-7 of the features' squares. A direction with this share of them keeps about four digits.
LEAST_SHARE = 0.005


@dataclass(frozen=True, eq=False)
class Moments(Sized):
    """The `mean` (p) and centred `scatter` (p, p) of `count` rows; (p) where only variances are kept.

    A constant feature has exactly its value as mean and exactly zero scatter, also after merging.
    """

    count: int
    weight: float
    mean: Array
    scatter: Array

    @staticmethod
    def of(values: Array, weights: Array | None = None, *, cross: bool = True, quick: bool = False) -> Moments:
        """With `quick`, a large float32 block is multiplied in float32 if no direction's variance suffers."""
        count, width = values.shape
        if count == 0 or (weights is not None and not weights.any()):
            return Moments(count, 0.0, np.zeros(width), np.zeros((width, width) if cross else width))
        with np.errstate(over="ignore", invalid="ignore"):
            single = _in_float32(values, weights) if quick and cross else None
            return single or _about(_typical_values(values, weights), values, weights, cross)

    @staticmethod
    def merge(parts: Sequence[Moments]) -> Moments:
        with np.errstate(over="ignore", invalid="ignore"):  # reported once, when the features are scaled
            return reduce(Moments.__add__, parts)

    def state(self) -> State:
        return {"count": self.count, "weight": self.weight, "mean": self.mean, "scatter": self.scatter}

    @staticmethod
    def from_state(state: State) -> Moments:
        return Moments(state["count"], state["weight"], state["mean"], state["scatter"])

    def __add__(self, other: Moments) -> Moments:
        count, weight = self.count + other.count, self.weight + other.weight
        if self.weight == 0 or other.weight == 0:
            only = other if self.weight == 0 else self
            return Moments(count, weight, only.mean, only.scatter)
        gap, share = other.mean - self.mean, other.weight / weight
        scatter = _square(gap * np.sqrt(self.weight * share), self.scatter.ndim == 2)
        scatter += self.scatter
        scatter += other.scatter
        return Moments(count, weight, self.mean + share * gap, scatter)

    def faded(self, factor: float) -> Moments:
        """The same rows with every weight multiplied by `factor`."""
        return Moments(self.count, self.weight * factor, self.mean, self.scatter * factor)

    @property
    def covariance(self) -> Array:
        return self.scatter / self.weight

    @property
    def variance(self) -> Array:
        return np.maximum(self.scatter if self.scatter.ndim == 1 else self.scatter.diagonal(), 0) / self.weight


def _about(origin: Array, values: Array, weights: Array | None, cross: bool) -> Moments:
    """From products about an `origin` near the mean. Each tile's are taken in its type, and added in float64."""
    count, width = values.shape
    total, scatter = np.zeros(width), np.zeros((width, width) if cross else width)
    # Long tiles keep the threads from waiting for the GIL, but a sum in float32 loses digits beyond 4,096 rows.
    narrowest = 128 if origin.dtype == np.float32 else 16
    parts = list(tiles(count, max(width, narrowest), least=min(8 * width, 4096) if cross else 1))
    buffer = np.empty_like(values[parts[0]], origin.dtype)  # a Dask worker's allocator would map each tile anew
    for tile in parts:
        centred = by_column(np.subtract, values[tile], origin, buffer[: tile.stop - tile.start])
        roots = np.ones(len(centred), origin.dtype)
        if weights is not None:
            roots[:] = np.sqrt(weights[tile])
            centred *= roots[:, None]
        total += np.dot(roots, centred)  # `@` holds the GIL for so small a result
        scatter += centred.T @ centred if cross else np.einsum("ij,ij->j", centred, centred)
    weight = float(count if weights is None else weights.sum())
    shift = total / weight
    scatter -= weight * _square(shift, cross)
    return Moments(count, weight, origin + shift, scatter)


def _in_float32(values: Array, weights: Array | None) -> Moments | None:
    """The moments from float32 products, or None where those are not worth it or not sound."""
    count, width = values.shape
    if values.dtype != np.float32 or width < 16 or count < 16 * width:
        return None
    # A few rows give the origin. They also show most nearly dependent features, and so spare the attempt.
    few = values[:: count // max(4 * width, 256)]
    if (few[1:] == few[:-1]).mean(axis=0).max() > 0.05:  # the roundings of equal terms add up, and do not cancel
        return None
    step = 2.0 ** np.floor(np.log2(few.std(axis=0, dtype=float) / 16))  # so that counts stay short, and exact
    origin = (np.round(few.mean(axis=0, dtype=float) / step) * step).astype(np.float32)
    if not _is_sound(_about(origin, few, None, True), origin, LEAST_SHARE / 8):
        return None
    moments = _about(origin, values, weights, True)
    return moments if _is_sound(moments, origin, LEAST_SHARE) else None


def _is_sound(moments: Moments, origin: Array, share: float) -> bool:
    """Whether float32 products about `origin` leave every direction its digits."""
    squares = moments.weight * (moments.variance + (moments.mean - origin) ** 2)
    return is_above(moments.scatter, squares, share)


def is_above(scatter: Array, squares: Array, share: float) -> bool:
    """Whether the `squares` are within float32's range, and no direction of `scatter` has under this share of them."""
    if not ((squares > 1e-15) & (squares < 1e35)).all() or not np.isfinite(scatter).all():
        return False
    try:
        np.linalg.cholesky(scatter - np.diag(share * squares))
    except np.linalg.LinAlgError:
        return False
    return True


def _square(vector: Array, cross: bool) -> Array:
    return np.outer(vector, vector) if cross else vector * vector


def _typical_values(values: Array, weights: Array | None) -> Array:
    """Medians of a few rows: near the mean, and exactly the value of a constant feature."""
    shares = np.arange(0.5, 15) / 15
    if weights is None:
        picks = (shares * len(values)).astype(int)
    else:
        running = np.cumsum(weights)
        picks = np.searchsorted(running, shares * running[-1])
    return np.sort(values[picks], axis=0)[7].astype(float)


@dataclass(frozen=True, eq=False)
class GroupedMoments(Sized):
    """The `weights` (g) and `means` (g, p) of groups, and the `scatter` of `count` rows about their own group's."""

    count: int
    weights: Array
    means: Array
    scatter: Array

    @staticmethod
    def single(moments: Moments, group: int = 0, n_groups: int = 1) -> GroupedMoments:
        """Of rows that are all in one group."""
        weights, means = np.zeros(n_groups), np.zeros((n_groups, len(moments.mean)))
        weights[group], means[group] = moments.weight, moments.mean
        return GroupedMoments(moments.count, weights, means, moments.scatter)

    @staticmethod
    def of(values: Array, weights: Array | None, groups: Array, n_groups: int, *, cross: bool) -> GroupedMoments:
        total = GroupedMoments.single(Moments.of(values[:0], cross=cross), 0, n_groups)
        for tile in tiles(*values.shape, least=8 * max(n_groups, min(values.shape[1], 512))):
            shares = np.ones(tile.stop - tile.start) if weights is None else weights[tile]
            total += _by_group(values[tile], shares, groups[tile], n_groups, cross)
        return total

    def __add__(self, other: GroupedMoments) -> GroupedMoments:
        weights = self.weights + other.weights
        shares = np.divide(other.weights, weights, out=np.zeros_like(weights), where=weights > 0)
        with np.errstate(over="ignore", invalid="ignore"):  # reported once, when the features are scaled
            gaps = np.where(((self.weights > 0) & (other.weights > 0))[:, None], other.means - self.means, 0)
            between = gaps * np.sqrt(self.weights * shares)[:, None]
            scatter = between.T @ between if self.scatter.ndim == 2 else np.einsum("gj,gj->j", between, between)
            scatter += self.scatter
            scatter += other.scatter
            means = np.where(self.weights[:, None] > 0, self.means + shares[:, None] * gaps, other.means)
        return GroupedMoments(self.count + other.count, weights, means, scatter)

    @property
    def between(self) -> Moments:
        """The moments of the groups' means, without products."""
        return Moments.of(self.means[self.weights > 0], self.weights[self.weights > 0], cross=False)

    @property
    def within(self) -> Moments:
        """The moments of the rows, were each group moved to the mean of all."""
        mean = self.means[0] if len(self.weights) == 1 else self.between.mean
        return Moments(self.count, float(self.weights.sum()), mean, self.scatter)


def _by_group(values: Array, weights: Array, groups: Array, n_groups: int, cross: bool) -> GroupedMoments:
    from scipy.sparse import csc_array

    if (groups == groups[0]).all():
        return GroupedMoments.single(Moments.of(values, weights, cross=cross), groups[0], n_groups)
    # About one of its own rows, a feature that is constant in a group is exactly 0 there.
    origins = np.zeros((n_groups, values.shape[1]))
    present, first = np.unique(groups, return_index=True)
    origins[present] = values[first]
    members = csc_array((weights, groups, np.arange(len(groups) + 1)), (n_groups, len(groups)))
    totals = members.sum(axis=1)
    with np.errstate(over="ignore", invalid="ignore"):
        steps = values - origins[groups]
        shifts = members @ steps / np.where(totals > 0, totals, 1)[:, None]
        steps -= shifts[groups]
    return GroupedMoments(len(values), totals, origins + shifts, Moments.of(steps, weights, cross=cross).scatter)
