"""Scores under a quadratic distance."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from daskdim.core.axis_weights import efficiency, metric_weights, resolve_order
from daskdim.core.quadratic import QuadraticForm
from daskdim.core.rows import TILE_ELEMENTS, Array, Sized, State
from daskdim.core.spectrum import Spectrum
from daskdim.distance.detector import Baseline, DistanceOptions, Facts, RequireMemory

# float32 errs by 1e-7 of a row's length along every axis. With weights this uneven, a score keeps four digits.
MILD_WEIGHTS = 1e6
FLOAT32_VARIANCES = (1e-20, 1e20)  # between these, float32 holds the squares with room to spare


@dataclass(frozen=True, eq=False)
class Quadratic(Sized):
    """The sum of `weights` (d) times the squared coordinates along the spectrum's axes.

    With weights (d, k) it gives k scores for each row, which share the rotation.
    """

    spectrum: Spectrum
    weights: Array

    tile_elements: ClassVar[int] = TILE_ELEMENTS

    @staticmethod
    def plan(options: DistanceOptions, n_rows: int, width: int, require_memory: RequireMemory) -> int:
        return 0

    @staticmethod
    def fit(options: DistanceOptions, baseline: Baseline) -> tuple[Quadratic, Facts]:
        return Quadratic.of(options, baseline.spectrum)

    @staticmethod
    def of(options: DistanceOptions, spectrum: Spectrum) -> tuple[Quadratic, Facts]:
        eigenvalues, order = spectrum.every_eigenvalue, options.order
        if order == "auto" and options.name == "simplicial":  # a randomised SVD resolves only so many directions
            order = min(resolve_order(eigenvalues, options.name, order), spectrum.rank)
        weights = metric_weights(eigenvalues, options.name, order)
        facts = {
            "metric": options.name,
            "order": weights.order,
            "delta": options.delta,
            "rank": int(np.count_nonzero(eigenvalues)),
            "efficiency": efficiency(eigenvalues, weights.values),
            "bound_active": weights.bounded,
        }
        # On wide data of full rank, the residual's weight belongs to no direction, and is never used.
        return Quadratic(spectrum, np.resize(weights.values, len(spectrum.eigenvalues))), facts

    def __call__(self, coordinates: Array) -> Array:
        if self.weights.ndim == 1:
            return self._form(coordinates)
        axes, weights = self._in_float32 if coordinates.dtype == np.float32 else (self.spectrum.axes, self.weights)
        turned = coordinates @ axes
        scores = weights.T @ np.square(turned, out=turned).T  # so that each order's scores are contiguous
        return np.fmin(scores, np.inf, out=scores).T  # only an overflow gives NaN

    def precision(self, dtype: np.dtype) -> np.dtype:
        """float32 for float32 rows, unless its rounding along the major axes would show in the score."""
        eigenvalues, (low, high) = self.spectrum.eigenvalues, FLOAT32_VARIANCES
        mild = np.all(self.weights.max(axis=0) * eigenvalues.sum() < MILD_WEIGHTS * self.mean_scores)
        return dtype if mild and low < eigenvalues[0] < high else np.dtype(float)

    def state(self) -> State:
        return {"spectrum": self.spectrum.state(), "weights": self.weights}

    @staticmethod
    def from_state(state: State) -> Quadratic:
        return Quadratic(Spectrum.from_state(state["spectrum"]), state["weights"])

    @cached_property
    def mean_scores(self) -> Array:
        """Of the fitted rows."""
        eigenvalues = self.spectrum.every_eigenvalue
        return eigenvalues @ self.weights.take(np.arange(len(eigenvalues)), axis=0, mode="clip")

    @property
    def matrix(self) -> Array:
        return self._form.root @ self._form.root.T

    @cached_property
    def _form(self) -> QuadraticForm:
        return QuadraticForm(self.spectrum.axes, self.weights)

    @cached_property
    def _in_float32(self) -> tuple[Array, Array]:
        return self.spectrum.axes.astype(np.float32), self.weights.astype(np.float32)
