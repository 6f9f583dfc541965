"""Finds undeclared fills by their form: a customary number, or one value in every feature, as in a scene's margin.

A fill of -9999 among reflectances of some thousands, or of 0 among positive counts, is too near for any gap to show.
"""

from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Sized, tiles

FEWEST_FEATURES = 3  # fewer are often equal by chance
FEWEST_COPIES = 5  # in the sample. A single flat row may be a measurement, and a far one is wild by its gap.
FEWEST_OTHERS = 100  # so many rows leave about 1% of a feature's values outside their range on each side
CLEARANCE = 0.05  # of the way to the median. Rain comes nearer to its dry days, and eight public scenes of nine do not.
LARGE = 999  # a flat row of this size or more is no measurement
CUSTOMARY = (-99999, -32768, -32767, -9999, -999.9, -999, -99.99, -99.9, -99, 9999, 32767, 65535, 99999)
FAR_DEVIATIONS = 8  # from a fitted mean; no Gaussian row lies that far out in most features at once


@dataclass(frozen=True, eq=False)
class ValueFence(Sized):
    """Marks all rows but those in which any of the `features` lies within its `slack` of the `fill`.

    The slack lets it know such rows after a group's mean has been taken off.
    """

    features: Array
    fill: float
    slack: Array

    def __call__(self, values: Array) -> Array:
        is_other = np.empty(len(values), bool)
        for tile in tiles(len(values), len(self.features)):
            is_other[tile] = ~(np.abs(values[tile][:, self.features] - self.fill) <= self.slack).any(axis=1)
        return is_other


@dataclass(frozen=True, eq=False)
class MarginFence(Sized):
    """As `ValueFence`, for the rows in which all of the `features` do."""

    features: Array
    fill: float
    slack: Array

    def __call__(self, values: Array) -> Array:
        is_other = np.abs(values[:, self.features[0]] - self.fill) > self.slack[0]
        suspects = values[~is_other][:, self.features]
        is_masked = ~np.isfinite(suspects).any(axis=1)
        is_other[~is_other] = is_masked | (np.abs(suspects - self.fill) > self.slack).any(axis=1)
        return is_other


def find_margin(sample: Array, features: Array, *, is_image: bool) -> MarginFence | None:
    """What keeps out the commonest flat rows of a uniform `sample` whose value is outside most features' range.

    In a table, such rows can be a group of their own, so there the value must look like a fill too.
    """
    sample = sample if len(features) == sample.shape[1] else sample[:, features]
    flat = _flat_rows(sample)
    values, copies = np.unique(sample[flat, 0], return_counts=True)
    looks_like_fill = (np.abs(values) >= LARGE) | (is_image & (values == 0))
    suspects = np.flatnonzero(looks_like_fill & (copies >= FEWEST_COPIES))
    if len(suspects) == 0 or len(sample) - len(flat) < FEWEST_OTHERS:
        return None
    others = np.delete(sample, flat, axis=0).T
    medians = np.ma.median(np.ma.masked_invalid(others), axis=1).data
    for index in suspects[np.argsort(-copies[suspects], kind="stable")]:
        fill = float(values[index])
        distances = _distances_and_ranges(others, fill)[0]
        is_apart = distances > CLEARANCE * np.abs(medians - fill)
        if is_apart.sum() >= max(FEWEST_FEATURES, len(features) / 2):
            return MarginFence(features[is_apart], fill, distances[is_apart] / 2)
    return None


def customary_fills(features: Array) -> Array:
    """For each of the `features` (c, m), the customary fill that it holds, or NaN.

    That must lie further from its other values than those span. A sensor that saturates has values just below.
    """
    found = np.full(len(features), np.nan, features.dtype)
    ends = np.array([np.fmin.reduce(features, axis=1), np.fmax.reduce(features, axis=1)])
    for fill in np.intersect1d(ends, np.array(CUSTOMARY, features.dtype)):
        holders = np.flatnonzero((ends == fill).any(axis=0))
        distances, ranges = _distances_and_ranges(_without(features[holders], fill), fill)
        is_mask = (ranges == 0) & (distances == abs(fill))  # of 0 and the highest number of its type
        found[holders[(distances > ranges) & ~is_mask]] = fill
    return found


def find_customary_fill(sample: Array, features: Array) -> ValueFence | None:
    """What keeps out a customary fill that a uniform `sample` shows, also from the features where it is rare."""
    columns = sample.T if len(features) == sample.shape[1] else sample.T[features]
    if np.isnan(fill := np.fmin.reduce(customary_fills(columns))):
        return None
    distances, ranges = _distances_and_ranges(_without(columns, fill), fill)
    is_apart = distances > ranges / 4  # which rows beyond the sample hardly add to a range
    return ValueFence(features[is_apart], float(fill), distances[is_apart] / 4)


def _without(features: Array, fill: float) -> Array:
    return np.where(features == fill, np.nan, features)


def _distances_and_ranges(features: Array, fill: float) -> tuple[Array, Array]:
    """How far the fill lies outside the range of each of the `features` (c, m), and how wide that is."""
    lowest, highest = np.fmin.reduce(features, axis=1).astype(float), np.fmax.reduce(features, axis=1).astype(float)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.maximum(lowest - fill, fill - highest), highest - lowest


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
