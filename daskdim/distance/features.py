"""A quadratic distance in terms of the features: their shares in a score, their gaps, and the angle between rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from daskdim.core.rows import Array, Sized
from daskdim.core.standardiser import Standardiser, with_residual
from daskdim.distance.detector import Detector
from daskdim.distance.quadratic import Quadratic
from daskdim.distance.watch import Watch


@dataclass(frozen=True, eq=False)
class FeatureForm(Sized):
    """The matrices A of a quadratic's k scores, as they act on standardised features. None is ever formed.

    Each has the `weights` (r, k) along the orthonormal `axes` (p, r), and the weight `rest` (k) across them.
    """

    axes: Array
    weights: Array
    rest: Array

    @staticmethod
    def of(quadratic: Quadratic, basis: Array | None) -> FeatureForm:
        """`basis` holds the axes of wide data, whose last coordinate is the length of what they miss."""
        weights = quadratic.weights.reshape(len(quadratic.weights), -1)
        if basis is None:
            return FeatureForm(quadratic.spectrum.axes, weights, np.zeros(weights.shape[1]))
        return FeatureForm(basis, weights[:-1], weights[-1])

    def astype(self, precision: DTypeLike) -> FeatureForm:
        """For rows of this type."""
        return FeatureForm(*(each.astype(precision, copy=False) for each in (self.axes, self.weights, self.rest)))

    def scores(self, scaled: Array) -> Array:
        along, weights = scaled @ self.axes, self.weights
        if self.rest.any():
            along, weights = with_residual(along, np.vecdot(scaled, scaled)), np.vstack([weights, self.rest])
        return np.fmin(np.square(along, out=along) @ weights, np.inf)

    def shares(self, scaled: Array, chosen: Array) -> Array:
        """The parts of each row's `chosen` score, in proportion to (Ax)_j^2 / A_jj, with the signs of (Ax)_j.

        That is how far correcting feature j alone could lower the score. A fault in one feature always gives
        it the largest share, by the Cauchy-Schwarz inequality. Among correlated features, neither x_j (Ax)_j
        nor the squares of sqrt(A) x do. The sign is that of x_j less its expected value given the others.
        """
        roots = self._times(_in_unit_range(scaled), chosen)
        roots *= _of_each(self._inverse_roots, chosen)
        lengths = np.sqrt(np.vecdot(roots, roots))[:, None]
        roots /= np.where(lengths > 0, lengths, 1)
        return np.multiply(roots, np.abs(roots), out=roots)

    def cosines(self, targets: Array, shape: tuple[int, ...], scaled: Array) -> Array:
        """Under the first matrix, between each row and each of the `targets`, which have this `shape`."""
        scaled, targets = _in_unit_range(scaled), _in_unit_range(targets).astype(scaled.dtype)
        lengths = np.sqrt(self.scores(scaled)[:, :1]) * np.sqrt(self.scores(targets)[:, 0])
        products = scaled @ self._times(targets, np.zeros(len(targets), int)).T
        return np.clip(products / np.where(lengths > 0, lengths, np.inf), -1, 1).reshape(len(scaled), *shape)

    def _times(self, scaled: Array, chosen: Array) -> Array:
        along = scaled @ self.axes
        along *= _of_each((self.weights - self.rest).T, chosen)
        product = along @ self.axes.T
        return product + self.rest[chosen, None] * scaled if self.rest.any() else product

    @cached_property
    def diagonals(self) -> Array:
        """(k, p)"""
        return np.transpose(self.axes**2 @ (self.weights - self.rest) + self.rest)

    @cached_property
    def _inverse_roots(self) -> Array:
        scored = self.diagonals > 1e-20 * self.diagonals.max(axis=1, keepdims=True)  # Mahalanobis ignores a constant
        return np.sqrt(np.divide(1, self.diagonals, out=np.zeros_like(self.diagonals, order="C"), where=scored))


@dataclass(frozen=True, eq=False)
class Scorer(Sized):
    """A `detector` of the coordinates that a `standardiser` gives, and what is done with its scores.

    A `watch` takes the highest of several. If it `allows_for_gaps`, the scores of rows with estimates are raised.
    """

    standardiser: Standardiser
    detector: Detector
    watch: Watch | None
    allows_for_gaps: bool

    def __call__(self, coordinates: Array, gaps: Array | None = None) -> Array:
        scores = self.with_allowance(self.detector(coordinates), gaps)
        return scores if self.watch is None else self.watch.highest(scores)

    def with_allowance(self, scores: Array, gaps: Array | None) -> Array:
        """An estimate lacks its feature's own noise, so a row with `gaps` (rows, features) scores too low.

        Under the Mahalanobis distance each gap takes one degree of freedom. The root of a chi-squared variable has
        about the same spread for any number of those, so the roots are shifted by what their mean has lost.
        """
        if gaps is None or not self.allows_for_gaps:
            return scores
        lost, whole = self._losses
        shifts = np.sqrt(whole) - np.sqrt(np.maximum(whole - gaps @ lost, 0))
        raised = np.square(np.sqrt(scores) + shifts.reshape(scores.shape))
        return np.where(shifts.reshape(scores.shape) > 0, raised, scores).astype(scores.dtype)

    @cached_property
    def form(self) -> FeatureForm:
        assert isinstance(self.detector, Quadratic)
        return FeatureForm.of(self.detector, self.standardiser.basis)

    @cached_property
    def _losses(self) -> tuple[Array, Array]:
        """What a gap in each feature takes from the mean scores (features, k), and those means for new rows."""
        imputer, scale = self.standardiser.imputer, self.standardiser.scale
        assert imputer is not None and isinstance(self.detector, Quadratic)
        lost = np.transpose(self.form.diagonals * imputer.unexplained * scale**2)
        return lost, np.maximum(self.detector.mean_scores, lost.sum(axis=0))


@dataclass(frozen=True, eq=False)
class Contributions(Sized):
    """Splits the `scorer`'s scores among all features, of which its `form` uses those marked in `columns`."""

    scorer: Scorer
    form: FeatureForm
    columns: Array
    signed: bool

    def __call__(self, scaled: Array, gaps: Array | None = None) -> Array:
        scores, watch = self.scorer.with_allowance(self.form.scores(scaled), gaps), self.scorer.watch
        levels = scores.T if watch is None else watch.comparable(scores)
        return self._split(scaled, levels.argmax(axis=0), levels.max(axis=0))

    def from_evidence(self, table: Array) -> Array:
        """From rows of standardised features, each followed by the index of an order and by the score to split."""
        return self._split(table[:, :-2], table[:, -2].astype(int), table[:, -1])

    def _split(self, scaled: Array, chosen: Array, scores: Array) -> Array:
        shares = self.form.shares(scaled, chosen)
        shares *= np.nan_to_num(scores)[:, None]
        shares = shares if self.signed else np.abs(shares, out=shares)
        if self.columns.all():
            return shares
        among_all = np.full((len(scaled), len(self.columns)), np.nan, shares.dtype)
        among_all[:, self.columns] = shares
        return among_all


def _of_each(table: Array, chosen: Array) -> Array:
    """For each sample, the `chosen` row of the table, as an array that broadcasts."""
    return table if len(table) == 1 else table.take(chosen, axis=0)


def _in_unit_range(rows: Array) -> Array:
    """The same directions, at a size whose squares cannot overflow."""
    with np.errstate(over="ignore"):
        sizes = np.sqrt(np.vecdot(rows, rows))
    extreme = ~((sizes > 1e-15) & (sizes < 1e15))
    sizes[extreme] = np.abs(rows[extreme]).max(axis=1)  # which is slower
    return rows / np.where(sizes > 0, sizes, 1)[:, None]
