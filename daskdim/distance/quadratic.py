"""Scores under a quadratic distance, and each feature's share in them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from daskdim.core.rows import TILE_ELEMENTS, Array, Sized, State
from daskdim.core.spectrum import Spectrum
from daskdim.core.standardiser import Standardiser

PANEL = 128


@dataclass(frozen=True, eq=False)
class Quadratic(Sized):
    """The sum of `weights` times the squared coordinates along the spectrum's axes."""

    spectrum: Spectrum
    weights: Array

    tile_elements: ClassVar[int] = TILE_ELEMENTS

    def __call__(self, coordinates: Array) -> Array:
        scores = np.zeros(len(coordinates), coordinates.dtype)
        for panel in self._float32_panels if coordinates.dtype == np.float32 else self._panels:
            turned = coordinates[:, -len(panel) :] @ panel
            scores += np.square(turned, out=turned) @ np.ones(panel.shape[1], turned.dtype)
        return np.fmin(scores, np.inf)  # only an overflow gives NaN

    def state(self) -> State:
        return {"spectrum": self.spectrum.state(), "weights": self.weights}

    @staticmethod
    def from_state(state: State) -> Quadratic:
        return Quadratic(Spectrum.from_state(state["spectrum"]), state["weights"])

    def precision(self, dtype: np.dtype) -> np.dtype:
        """float32 for float32 rows, unless its rounding along the major axes would show in the score."""
        eigenvalues = self.spectrum.eigenvalues
        mild = self.weights.max() * eigenvalues.sum() < 1e5 * (self.weights @ eigenvalues)
        return dtype if mild and 1e-20 < eigenvalues[0] < 1e20 else np.dtype(float)

    @cached_property
    def root(self) -> Array:
        """R with score = |x R|^2, so that no score is negative."""
        return self.spectrum.axes * np.sqrt(self.weights)

    @cached_property
    def _panels(self) -> list[Array]:
        """The columns of a root, in groups. A large one is made triangular, so that later groups need fewer rows."""
        if len(self.root) <= 2 * PANEL:
            return [self.root]
        lower = np.transpose(np.linalg.qr(self.root.T, mode="r"))
        return [lower[start:, start : start + PANEL].copy() for start in range(0, len(lower), PANEL)]

    @cached_property
    def _float32_panels(self) -> list[Array]:
        return [panel.astype(np.float32) for panel in self._panels]

    @cached_property
    def matrix(self) -> Array:
        return self.root @ self.root.T


@dataclass(frozen=True, eq=False)
class Contributions(Sized):
    """Shares of x'Ax in proportion to (Ax)_j^2 / A_jj: how far correcting feature j alone could lower it.

    A fault in one feature always gives that feature the largest share, by the Cauchy-Schwarz inequality.
    Among correlated features, neither x_j (Ax)_j nor the squares of sqrt(A) x do.
    """

    standardiser: Standardiser
    quadratic: Quadratic
    inverse_diagonal: Array

    @staticmethod
    def of(standardiser: Standardiser, quadratic: Quadratic) -> Contributions:
        weights = quadratic.weights
        if standardiser.basis is None:
            diagonal = quadratic.matrix.diagonal()
        else:
            diagonal = weights[-1] + np.einsum(
                "ji,ji,i->j", standardiser.basis, standardiser.basis, weights[:-1] - weights[-1]
            )
        scored = diagonal > 1e-20 * diagonal.max()  # the Mahalanobis distance ignores a constant feature
        return Contributions(standardiser, quadratic, np.divide(1, diagonal, out=np.zeros(len(diagonal)), where=scored))

    def __call__(self, scaled: Array) -> Array:
        """From standardised features."""
        basis, weights = self.standardiser.basis, self.quadratic.weights
        if basis is None:
            slopes = scaled @ self.quadratic.matrix
        else:
            slopes = (scaled @ basis * (weights[:-1] - weights[-1])) @ basis.T + weights[-1] * scaled
        gains = slopes**2 * self.inverse_diagonal
        scores, totals = np.maximum(np.vecdot(scaled, slopes), 0), gains.sum(axis=1)
        return self.standardiser.spread(gains * (scores / np.where(totals > 0, totals, 1))[:, None])
