"""How components and standardised features relate: both ways between them, their variances, and varimax."""

from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Sized, State

VARIMAX_ROUNDS, VARIMAX_TOLERANCE = 1000, 1e-12  # as many rounds as xeofs allows, but to a finer gain than its 1e-8


@dataclass(frozen=True, eq=False)
class Loadings(Sized):
    """The `basis` (features, m) gives the components, which have these `variances`, and `patterns` give the way back.

    `covariances` are those of features with components. To save memory, `own_patterns` is None where the basis is
    orthonormal, and `own_covariances` is None where they follow from the patterns, as for uncorrelated components.
    """

    basis: Array
    variances: Array
    feature_variances: Array
    own_patterns: Array | None = None
    own_covariances: Array | None = None

    @property
    def patterns(self) -> Array:
        return self.basis if self.own_patterns is None else self.own_patterns

    @property
    def covariances(self) -> Array:
        return self.patterns * self.variances if self.own_covariances is None else self.own_covariances

    @property
    def explained(self) -> Array:
        """The share of the features' variance that each component rebuilds."""
        return self.variances * np.vecdot(self.patterns.T, self.patterns.T) / self.feature_variances.sum()

    @property
    def correlations(self) -> Array:
        """Of features with components; NaN for a constant feature."""
        deviations = np.sqrt(np.where(self.feature_variances > 0, self.feature_variances, np.nan))
        return (self.covariances / deviations[:, None] / np.sqrt(self.variances)).clip(-1, 1)

    def rotated(self) -> Loadings:
        """Uncorrelated components that rebuild the same, from varimax patterns of length 1, by descending variance."""
        variances, axes = np.linalg.eigh(self.basis.T @ self.covariances)
        scaled = self.patterns @ (axes * np.sqrt(variances))  # the patterns of whitened components
        turn = varimax(scaled)
        turn = turn[:, np.argsort(-np.linalg.norm(scaled @ turn, axis=0))]
        patterns = scaled @ turn
        lengths = np.linalg.norm(patterns, axis=0) * peak_signs(patterns)
        mixture = axes / np.sqrt(variances) @ turn * lengths
        covariances = None if self.own_covariances is None else self.own_covariances @ mixture
        return Loadings(self.basis @ mixture, lengths**2, self.feature_variances, patterns / lengths, covariances)

    def state(self) -> State:
        """Without the basis, which the model's standardiser holds."""
        return {
            "variances": self.variances,
            "feature_variances": self.feature_variances,
            "patterns": self.own_patterns,
            "covariances": self.own_covariances,
        }

    @staticmethod
    def from_state(state: State, basis: Array) -> Loadings:
        return Loadings(basis, state["variances"], state["feature_variances"], state["patterns"], state["covariances"])


def varimax(loadings: Array) -> Array:
    """The rotation that maximises the variance of the squared loadings, with each feature's scaled to length 1.

    That is Kaiser's (1958) criterion and normalisation.
    """
    lengths = np.linalg.norm(loadings, axis=1)
    counted = lengths > 1e-12 * lengths.max()  # a feature without loadings has no direction to normalise
    loadings = loadings[counted] / lengths[counted, None]
    turn, reached = np.eye(loadings.shape[1]), 0.0
    for _ in range(VARIMAX_ROUNDS):
        turned = loadings @ turn
        squares = turned**2
        left, gains, right = np.linalg.svd(loadings.T @ (turned * (squares - squares.mean(axis=0))))
        if gains.sum() <= reached * (1 + VARIMAX_TOLERANCE):
            break
        turn, reached = left @ right, gains.sum()
    return turn


def peak_signs(columns: Array) -> Array:
    """The sign of each column's largest entry: the first, of those that are equal but for rounding."""
    sizes = map(np.abs, columns.T)
    peaks = [np.argmax(size >= size.max() * (1 - 1e-9)) for size in sizes]
    return np.where(columns[peaks, np.arange(columns.shape[1])] < 0, -1.0, 1.0)
