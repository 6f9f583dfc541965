"""Standardisation, and the principal axes of the standardised covariance."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from daskdim.core.moments import Moments
from daskdim.core.rows import Array, Sized, State

EPSILON = float(np.finfo(float).eps)
CONSTANT_UNIT = 0.01  # a constant that doubles is then an outlier at any order, and its rounding is not
POWER_ITERATIONS = 3  # Halko, Martinsson and Tropp (2011) find that one or two usually do


class NoVarianceError(ValueError):
    """The rows do not differ."""


@dataclass(frozen=True, eq=False)
class Scaling(Sized):
    """How features are scaled: their `weights`, and the relative `rounding` of the types they came in."""

    standardize: bool
    weights: Array
    rounding: Array

    def state(self) -> State:
        return {"standardize": self.standardize, "weights": self.weights, "rounding": self.rounding}

    @staticmethod
    def from_state(state: State) -> Scaling:
        return Scaling(state["standardize"], state["weights"], state["rounding"])

    def take(self, features: Array) -> Scaling:
        return Scaling(self.standardize, self.weights[features], self.rounding[features])

    def varying(self, mean: Array, variance: Array) -> Array:
        """Which features differ by more than a step of their type."""
        if not np.isfinite(variance).all():
            raise ValueError("The squares of the values overflow. Mask their fill value, or rescale them.")
        return np.sqrt(variance) > self.rounding * np.abs(mean) / 2

    def factors(self, mean: Array, variance: Array) -> Array:
        """What each centred feature is multiplied by."""
        varying = self.varying(mean, variance)
        if not self.standardize:
            return np.sqrt(self.weights)
        # A constant has no deviation to be divided by. A share of its level serves in any unit.
        stand_in = np.where(np.abs(mean) > 1e-300, CONSTANT_UNIT * np.abs(mean), 1)
        return np.sqrt(self.weights) / np.where(varying, np.sqrt(variance), stand_in)

    def noise(self, mean: Array, variance: Array) -> Array:
        """The variance that rounding adds to each scaled feature: at most twice all that it has."""
        rounding = (self.rounding * mean) ** 2 + self.rounding**2 * variance
        return (np.sqrt(np.minimum(rounding, 2 * variance)) * self.factors(mean, variance)) ** 2

    def count_varying(self, mean: Array, variance: Array) -> int:
        count = int(np.count_nonzero(self.varying(mean, variance)))
        if count == 0:
            raise NoVarianceError(
                "The data has no variance: all usable rows are identical, to the precision of their type. "
                "Check that `dims` names the dimensions along which the samples differ."
            )
        return count


@dataclass(frozen=True, eq=False)
class Spectrum(Sized):
    """Descending `eigenvalues` (d), exactly 0 outside the range, and their `axes` (d, d) as columns.

    The d coordinates stand for `n_features` features. Where the last coordinate is the length of a
    residual, its eigenvalue stands for `repeats` directions.
    """

    eigenvalues: Array
    axes: Array
    n_features: int
    repeats: int = 1

    @staticmethod
    def of(moments: Moments, scaling: Scaling) -> Spectrum:
        """The spectrum of the scaled covariance."""
        variance = moments.variance
        scaling.count_varying(moments.mean, variance)
        scale = scaling.factors(moments.mean, variance)
        eigenvalues, axes = descending_eigh(moments.covariance * scale * scale[:, None])
        noise = scaling.noise(moments.mean, variance) @ axes**2
        eigenvalues = without_noise(eigenvalues, noise, len(scale), moments.count)
        order = np.argsort(-eigenvalues, kind="stable")
        return Spectrum(eigenvalues[order], axes[:, order], len(scale))

    def state(self) -> State:
        return {
            "eigenvalues": self.eigenvalues,
            "axes": self.axes,
            "n_features": self.n_features,
            "repeats": self.repeats,
        }

    @staticmethod
    def from_state(state: State) -> Spectrum:
        return Spectrum(state["eigenvalues"], state["axes"], state["n_features"], state["repeats"])

    @property
    def every_eigenvalue(self) -> Array:
        """One eigenvalue for each feature."""
        repeated = np.append(self.eigenvalues, np.full(self.repeats - 1, self.eigenvalues[-1]))
        return np.append(repeated, np.zeros(max(0, self.n_features - len(repeated))))

    @property
    def rank(self) -> int:
        return int(np.count_nonzero(self.eigenvalues))

    @property
    def unit(self) -> float:
        """A power of two near a typical row's length. Rows divided by it can be squared in float32."""
        return float(2.0 ** np.round(np.log2(self.trace) / 2))

    def in_units(self) -> Spectrum:
        return replace(self, eigenvalues=self.eigenvalues / self.unit**2)

    @property
    def trace(self) -> float:
        return float(self.every_eigenvalue.sum())


def descending_eigh(matrix: Array) -> tuple[Array, Array]:
    values, vectors = np.linalg.eigh(matrix)
    return values[::-1].copy(), vectors[:, ::-1].copy()


def without_noise(eigenvalues: Array, noise: Array | float, n_features: int, n_rows: int) -> Array:
    """Set to zero what rounding, of the input or in the decomposition, could have caused."""
    crowding = max(1.0, n_features / n_rows)  # the noise of p features falls into n directions
    real = (eigenvalues > noise * crowding) & (eigenvalues > max(n_features, 8) * EPSILON * eigenvalues.max())
    real[n_rows - 1 :] = False
    if not real.any():
        raise NoVarianceError(
            "The data has no variance beyond the rounding of its type. "
            "Store it in float64, or subtract its offset before storing it."
        )
    return np.where(real, eigenvalues, 0.0)


def range_of(multiply: Callable[[Array], Array], product: Array) -> tuple[Array, Array]:
    """Subspace iteration from a matrix's `product` with noise: an orthonormal Q, and the product with Q."""
    for _ in range(POWER_ITERATIONS):
        basis = np.linalg.qr(product)[0]
        product = multiply(basis)
    return basis, product


def leading_eigh(multiply: Callable[[Array], Array], size: int, count: int, seed: int) -> tuple[Array, Array]:
    """About the `count` largest eigenvalues of a symmetric matrix, and their axes, from products with it."""
    basis, product = range_of(multiply, multiply(np.random.default_rng(seed).standard_normal((size, count))))
    eigenvalues, rotation = descending_eigh(basis.T @ product)
    return eigenvalues, basis @ rotation
