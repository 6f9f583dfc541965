"""Fills a sample's gaps with their expected values given its other features, under a Gaussian model."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from daskdim.core.rows import Array, Sized, State, scramble, tiles, zero_gaps
from daskdim.core.spectrum import descending_eigh

ROWS_PER_DIRECTION = 4  # a regression on more directions than this allows adds over a third to its error
RIDGE = 1e-9  # of a feature's variance: keeps exact relations between features, and seven digits in the solves
MOST_FACTORS = 16  # of wide data; each costs as much as a component, to store and to apply
TOLERANCE = 5e-3  # of the factors' values, below the noise that no estimate recovers


@dataclass(frozen=True, eq=False)
class CovarianceImputer(Sized):
    """From the features' `mean` (p) and `covariance` (p, p), which rest on at least `count` rows for each."""

    mean: Array
    covariance: Array
    count: int

    def state(self) -> State:
        return {"mean": self.mean, "covariance": self.covariance, "count": self.count}

    def __call__(self, values: Array, positions: Array | None = None, seed: int = 0) -> Array:
        """The rows, filled. With their `positions`, each gap is drawn at random about its expected value."""
        return self._solve(values, np.empty(0, np.uint64) if positions is None else scramble(positions, seed))[0]

    def uncertainty(self, values: Array, weights: Array) -> Array:
        """The weighted mean of the covariances (p, p) of the rows' gaps, which the filled values lack."""
        spread = self._solve(values, np.empty(0, np.uint64), weights / weights.sum())[1]
        return spread * np.outer(self._deviations, self._deviations)

    @property
    def unexplained(self) -> Array:
        """Each feature's variance, given all the others."""
        return self._deviations**2 / self.precision.diagonal()

    def _solve(self, values: Array, hashes: Array, shares: Array | None = None) -> tuple[Array, Array]:
        from daskdim.core.conditioning import count_gaps, fill_gaps  # loads numba

        filled, shares = np.array(values, order="C"), np.empty(0) if shares is None else shares
        spread = np.zeros(self.covariance.shape if len(shares) else (0, 0))
        gaussian = np.array(self.mean), self._deviations, self.precision
        for tile in tiles(*filled.shape, least=1024):
            counts = count_gaps(filled[tile])
            rows = tile.start + np.argsort(counts, kind="stable")[np.count_nonzero(counts == 0) :]
            if len(rows):
                fill_gaps(filled, rows, int(counts.max()), *gaussian, hashes, shares, spread)
        return filled, spread

    @cached_property
    def _deviations(self) -> Array:
        return np.sqrt(np.maximum(self.covariance.diagonal(), 0))

    @cached_property
    def precision(self) -> Array:
        """The inverse correlation matrix. Directions beyond those that the rows can resolve share one variance."""
        varying = self._deviations > 0
        deviations = self._deviations[varying]
        variances, axes = descending_eigh(self.covariance[np.ix_(varying, varying)] / deviations / deviations[:, None])
        resolved = max(1, self.count // ROWS_PER_DIRECTION)
        if resolved < len(variances):
            variances[resolved:] = variances[resolved:].mean()
        precision = np.eye(len(varying))
        precision[np.ix_(varying, varying)] = axes / (np.maximum(variances, 0) + RIDGE) @ axes.T
        return precision


@dataclass(frozen=True, eq=False)
class FactorImputer(Sized):
    """For too many features for a covariance: probabilistic PCA (Tipping and Bishop, 1999).

    (row - `mean`) * `scale` is `loadings` (p, r), whose columns are orthogonal, times standard normal factors,
    plus noise of variance 1.
    """

    mean: Array
    scale: Array
    loadings: Array

    @staticmethod
    def of(mean: Array, scale: Array, axes: Array, variances: Array, trace: float) -> FactorImputer:
        """From the leading principal `axes` and `variances` of the scaled features, whose total variance is `trace`."""
        noise = max((trace - variances.sum()) / max(1, len(mean) - len(variances)), RIDGE * trace / len(mean))
        loadings = axes * np.sqrt(np.maximum(variances / noise - 1, 0))
        return FactorImputer(mean, scale / np.sqrt(noise), loadings.astype(np.float32))

    def state(self) -> State:
        return {"mean": self.mean, "scale": self.scale, "loadings": self.loadings}

    def __call__(self, values: Array, positions: Array | None = None, seed: int = 0) -> Array:
        """The rows, filled. Among so many features, expected values form no false structure, so none are drawn."""
        known = np.isfinite(values)
        with np.errstate(over="ignore", invalid="ignore"):
            scaled = values - self.mean
            scaled *= self.scale
            expected = self.expected(zero_gaps(scaled, known), known, values.dtype)
            expected /= self.scale
            expected += self.mean
            return zero_gaps(expected.astype(values.dtype), ~known) + zero_gaps(values.copy(), known)

    @property
    def unexplained(self) -> Array:
        """Each feature's variance, given all the others."""
        return 1 / self.scale**2

    def with_uncertainty(self, values: Array, weights: Array) -> tuple[Array, Array]:
        """The filled rows, and the variance (p) that the filled values lack: that which the factors leave."""
        known = np.isfinite(values)
        scaled = np.where(known, (values - self.mean) * self.scale, 0)
        expected, seen = self.expected(scaled, known), weights @ known
        noise = weights @ np.square((scaled - expected) * known) / np.where(seen > 0, seen, 1)
        filled = np.where(known, values, expected / self.scale + self.mean)
        return filled, noise * (1 - seen / weights.sum()) / self.scale**2

    def expected(self, scaled: Array, known: Array, precision: DTypeLike = float) -> Array:
        """The common part of scaled rows, from the values `known`. The others must be 0."""
        loadings = self.loadings.astype(precision, copy=False)
        strengths = self._strengths.astype(precision)
        unit = np.sqrt(np.vecdot(scaled, scaled))[:, None] + 1e-300  # so that no square leaves float32's range
        rows = np.divide(scaled, unit, out=np.empty(scaled.shape, precision))
        return _factors(rows, known.astype(precision), loadings, strengths) @ loadings.T * unit

    @cached_property
    def _strengths(self) -> Array:
        return np.einsum("ij,ij->j", self.loadings, self.loadings)


Imputer = CovarianceImputer | FactorImputer


def imputer_from_state(state: State) -> Imputer:
    if "covariance" in state:
        return CovarianceImputer(state["mean"], state["covariance"], state["count"])
    return FactorImputer(state["mean"], state["scale"], state["loadings"])


def factor_count(n_rows: int, rank: int) -> int:
    return max(1, min(MOST_FACTORS, n_rows // ROWS_PER_DIRECTION, rank))


def _factors(scaled: Array, known: Array, loadings: Array, strengths: Array) -> Array:
    """Solves (I + W' diag(known) W) z = W' x for every row at once, by conjugate gradients.

    Scattered gaps leave that matrix nearly diagonal, so a few steps do. Each row stops by itself, and so its
    result does not depend on the other rows of its block.
    """
    diagonal = 1 + known.mean(axis=1, keepdims=True) * strengths
    residual = scaled @ loadings
    factors, direction = np.zeros_like(residual), residual / diagonal
    size = np.vecdot(residual, direction)
    enough = TOLERANCE**2 * size
    for _ in range(2 * loadings.shape[1]):
        active = size > enough
        if not active.any():
            break
        common = direction @ loadings.T
        common *= known
        image = direction + common @ loadings
        step = np.divide(size, np.vecdot(direction, image), out=np.zeros_like(size), where=active)[:, None]
        factors += step * direction
        residual -= step * image
        size, before = np.vecdot(residual, residual / diagonal), size
        direction = (
            residual / diagonal + np.divide(size, before, out=np.zeros_like(size), where=active)[:, None] * direction
        )
    return factors
