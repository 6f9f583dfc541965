"""Splits a quadratic score among the features."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskdim.kernels.frame import Frame
from daskdim.kernels.quadratic import Quadratic
from daskdim.kernels.rows import Array, Sized


@dataclass(frozen=True, eq=False)
class Contributions(Sized):
    """Shares of x'Ax in proportion to (Ax)_j^2 / A_jj: how far correcting feature j alone could lower it.

    A fault in one feature always gives that feature the largest share, by the Cauchy-Schwarz inequality.
    Among correlated features, neither x_j (Ax)_j nor the squares of sqrt(A) x do.
    """

    frame: Frame
    quadratic: Quadratic
    inverse_diagonal: Array

    @staticmethod
    def of(frame: Frame, quadratic: Quadratic) -> Contributions:
        weights = quadratic.weights
        if frame.basis is None:
            diagonal = quadratic.matrix.diagonal()
        else:
            diagonal = weights[-1] + np.einsum("ji,ji,i->j", frame.basis, frame.basis, weights[:-1] - weights[-1])
        scored = diagonal > 1e-20 * diagonal.max()  # the Mahalanobis distance ignores a constant feature
        return Contributions(frame, quadratic, np.divide(1, diagonal, out=np.zeros(len(diagonal)), where=scored))

    def __call__(self, scaled: Array) -> Array:
        """From standardised features."""
        basis, weights = self.frame.basis, self.quadratic.weights
        if basis is None:
            slopes = scaled @ self.quadratic.matrix
        else:
            slopes = (scaled @ basis * (weights[:-1] - weights[-1])) @ basis.T + weights[-1] * scaled
        gains = slopes**2 * self.inverse_diagonal
        scores, totals = np.maximum(np.vecdot(scaled, slopes), 0), gains.sum(axis=1)
        return self.frame.spread(gains * (scores / np.where(totals > 0, totals, 1))[:, None])
