"""Quadratic forms, which score rows for a distance and for each cluster alike."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from daskdim.core.rows import Array, Sized

PANEL = 128  # columns of a triangular root in one product: enough for BLAS to run at full speed
LEAST_REMAINDER = 0.01  # of 1 - leverage. A row that alone spans a direction has none, and would score infinitely high


@dataclass(frozen=True, eq=False)
class QuadraticForm(Sized):
    """The sum of `weights` (m) times the squared coordinates along `axes` (d, m), in the rows' own precision."""

    axes: Array
    weights: Array

    def __call__(self, rows: Array) -> Array:
        scores = np.zeros(len(rows), rows.dtype)
        for panel in self._float32_panels if rows.dtype == np.float32 else self._panels:
            turned = rows[:, -len(panel) :] @ panel
            scores += np.square(turned, out=turned) @ np.ones(panel.shape[1], turned.dtype)
        return np.fmin(scores, np.inf)  # only an overflow gives NaN

    @cached_property
    def root(self) -> Array:
        """R with score = |x R|^2, so that no score is negative."""
        return self.axes * np.sqrt(self.weights)

    @cached_property
    def _panels(self) -> list[Array]:
        """The columns of a root, in groups. A large one is made triangular, so that later groups need fewer rows."""
        if len(self.weights) <= 2 * PANEL:
            return [self.root]
        lower = np.transpose(np.linalg.qr(self.root.T, mode="r"))
        return [lower[start:, start : start + PANEL].copy() for start in range(0, len(self.weights), PANEL)]

    @cached_property
    def _float32_panels(self) -> list[Array]:
        return [panel.astype(np.float32) for panel in self._panels]


def leave_one_out(scores: Any, mean: float, shares: Any, order: int) -> Any:
    """Fitted rows' simplicial scores, each as under the fit to the other rows, from its leverage.

    The fitted rows' scores have this `mean`, and a row holds its share of their weight. The result is exact,
    and keeps the order of rows with equal shares.
    """
    others = np.maximum(1 - shares, 1e-9)
    leverage = order * scores / mean * shares / others
    return scores / others / np.maximum(1 - leverage, LEAST_REMAINDER)
