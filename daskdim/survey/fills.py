"""Finds undeclared fills by their form: rows with one value in every feature, such as the margin of a scene.

A fill of -9999 among reflectances of some thousands, or of 0 among positive counts, is too near for any gap to show.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Sized

FEWEST_FEATURES = 3  # fewer are often equal by chance
FEWEST_COPIES = 5  # in the sample. A single flat row may be a measurement, and a far one is wild by its gap.
FEWEST_OTHERS = 100  # so many rows leave about 1% of a feature's values outside their range on each side
SENTINEL = 999  # the smallest of the customary fills, such as -999, 9999 and 65535
FAR_DEVIATIONS = 8  # from a fitted mean; no Gaussian row lies that far out in most features at once


@dataclass(frozen=True, eq=False)
class FillFence(Sized):
    """Marks all rows but those whose `features` all lie within their `slack` of the `fill`.

    The slack lets it know such rows after a group's mean has been taken off.
    """

    features: Array
    fill: float
    slack: Array

    def __call__(self, values: Array) -> Array:
        is_other = np.abs(values[:, self.features[0]] - self.fill) > self.slack[0]
        suspects = values[~is_other][:, self.features]
        is_masked = ~np.isfinite(suspects).any(axis=1)
        is_other[~is_other] = is_masked | (np.abs(suspects - self.fill) > self.slack).any(axis=1)
        return is_other


def find_fill(sample: Array, features: Array, *, is_image: bool) -> FillFence | None:
    """What keeps out the commonest flat rows of a uniform `sample` whose value is outside most features' range.

    In a table, such rows can be a group of their own, so there the value must look like a fill too.
    """
    sample = sample if len(features) == sample.shape[1] else sample[:, features]
    flat = _flat_rows(sample)
    if len(flat) < FEWEST_COPIES or len(sample) - len(flat) < FEWEST_OTHERS:
        return None
    others = np.delete(sample, flat, axis=0)
    lowest, highest = np.fmin.reduce(others), np.fmax.reduce(others)
    fills, copies = np.unique(sample[flat, 0], return_counts=True)
    for index in np.argsort(-copies, kind="stable")[: np.count_nonzero(copies >= FEWEST_COPIES)]:
        fill = float(fills[index])
        distances = np.maximum(lowest.astype(float) - fill, fill - highest.astype(float))
        is_apart = np.count_nonzero(distances > 0) >= max(FEWEST_FEATURES, len(features) / 2)
        if is_apart and (abs(fill) >= SENTINEL or (is_image and fill == 0)):
            return FillFence(features[distances > 0], fill, distances[distances > 0] / 2)
    return None


@dataclass(frozen=True, eq=False)
class FlatFence(Sized):
    """Marks all rows but those with one value in all `features` that is far from most of their fitted means."""

    features: Array
    mean: Array
    deviations: Array

    def __call__(self, values: Array) -> Array:
        values = values if len(self.features) == values.shape[1] else values[:, self.features]
        flat, is_other = _flat_rows(values), np.ones(len(values), bool)
        is_far = np.abs(values[flat, :1] - self.mean) > FAR_DEVIATIONS * self.deviations
        is_other[flat] = 2 * is_far.sum(axis=1) <= len(self.features)
        return is_other


def _flat_rows(values: Array) -> Array:
    """The indices of the rows with one finite value in all features."""
    if values.shape[1] < FEWEST_FEATURES:
        return np.arange(0)
    suspects = np.flatnonzero((values[:, 0] == values[:, -1]) & np.isfinite(values[:, 0]))
    return suspects[(values[suspects] == values[suspects, :1]).all(axis=1)]
