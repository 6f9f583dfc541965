"""Weighted means and covariances that merge without cancellation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from daskdim.kernels.rows import Array, Sized, by_column, tiles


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
    def of(values: Array, weights: Array | None = None, *, cross: bool = True) -> Moments:
        count, width = values.shape
        scatter, total = np.zeros((width, width) if cross else width), np.zeros(width)
        weight = float(count if weights is None else weights.sum())
        if weight == 0:
            return Moments(count, 0.0, total, scatter)
        origin = _typical_values(values, weights)
        with np.errstate(over="ignore", invalid="ignore"):
            for tile in tiles(count, width, least=min(8 * width, 4096) if cross else 1):
                centred = values[tile].astype(float)
                by_column(np.subtract, centred, origin, centred)
                roots = np.ones(len(centred))
                if weights is not None:
                    roots = np.sqrt(weights[tile])
                    centred *= roots[:, None]
                total += np.dot(roots, centred)  # `@` holds the GIL for so small a result
                scatter += centred.T @ centred if cross else np.einsum("ij,ij->j", centred, centred)
            shift = total / weight
            scatter -= weight * _square(shift, cross)
        return Moments(count, weight, origin + shift, scatter)

    @staticmethod
    def merge(parts: Sequence[Moments]) -> Moments:
        with np.errstate(over="ignore", invalid="ignore"):  # reported once, when the features are scaled
            return reduce(Moments.__add__, parts)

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
