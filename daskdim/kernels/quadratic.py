"""Scores under a quadratic distance."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from daskdim.kernels.rows import TILE_ELEMENTS, Array, Sized
from daskdim.kernels.spectrum import Spectrum

PANEL = 128


@dataclass(frozen=True, eq=False)
class Quadratic(Sized):
    """The sum of `weights` times the squared coordinates along the spectrum's axes."""

    spectrum: Spectrum
    weights: Array

    tile_elements: ClassVar[int] = TILE_ELEMENTS

    def __call__(self, coordinates: Array) -> Array:
        scores = np.zeros(len(coordinates), coordinates.dtype)
        for panel in self._narrow_panels if coordinates.dtype == np.float32 else self._panels:
            turned = coordinates[:, -len(panel) :] @ panel
            scores += np.square(turned, out=turned) @ np.ones(panel.shape[1], turned.dtype)
        return np.fmin(scores, np.inf)  # only an overflow gives NaN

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
    def _narrow_panels(self) -> list[Array]:
        return [panel.astype(np.float32) for panel in self._panels]

    @cached_property
    def matrix(self) -> Array:
        return self.root @ self.root.T
