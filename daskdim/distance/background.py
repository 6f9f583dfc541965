"""Scores each sample against the centre and the spread of a ring of samples around it.

The ring's mean is taken from the sample, the residual is scored, and the score is divided by the mean score in
the ring, as in a radar's constant-false-alarm detector. So a result depends on samples up to two rings away.
The constants were chosen on the scenes in docs/evidence-distances.md.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from daskdim.core.imputers import CovarianceImputer
from daskdim.core.rows import Array, Sized, State, complete_rows
from daskdim.core.standardiser import Standardiser
from daskdim.core.windows import ring_sums

LOOKOUT_AXES = 8  # principal axes that say how unusual a neighbour is; six gave the same maps as all
USUAL = 0.75  # neighbours beyond this quantile weigh less in a centre, so that a target does not hide its like
LONGEST = 1e4  # so do those with this many times the mean squared length, in whichever direction
LEAST_WEIGHT = 1e-10  # a neighbour 300 times further out than the usual ones is wild, and is no part of a centre
LEAST_PRESENT = 1e-3  # of a ring's weight must have a feature, or float32's rounding would show in its mean
CAP = 0.97  # a neighbour adds at most this quantile of the scores to a spread
FLOOR = 0.003  # of the median score is added to each spread, or rounding would be flagged where all is flat

Window = tuple[slice, ...]


@dataclass(frozen=True, eq=False)
class Patch:
    """Standardised `rows` (*grid, features), NaN where unusable, and which of their values fill `gaps`, if any do.

    The grid starts at `origin`, and its `core` is what is no halo.
    """

    rows: Array
    gaps: Array | None
    origin: tuple[int, ...]
    core: Window
    features: Standardiser

    @staticmethod
    def of(features: Standardiser, raw: Array, origin: tuple[int, ...], core: Window, precision: DTypeLike) -> Patch:
        table, gaps = raw.reshape(-1, raw.shape[-1]), None
        usable, rows = features.encode(table, precision)
        if not isinstance(usable, slice):
            known, rows = rows, np.full((len(table), rows.shape[1]), np.nan, rows.dtype)
            rows[usable] = known
        if not complete_rows(table)[usable].all():
            gaps = ~np.isfinite(table).compress(features.columns, axis=1) & ~np.isnan(rows[:, :1])
        shape = (*raw.shape[:-1], rows.shape[1])
        return Patch(
            rows.reshape(shape),
            gaps.reshape(shape) if gaps is not None and gaps.any() else None,
            origin,
            core,
            features,
        )

    def near(self, reach: Sequence[int]) -> Window:
        """The core, and the ring around it."""
        return tuple(slice(max(0, span.start - half), span.stop + half) for span, half in zip(self.core, reach))

    def surprises(self) -> Array:
        """Each value less the estimate that a gap in its place would get."""
        imputer = self.features.imputer
        if not isinstance(imputer, CovarianceImputer):  # a gap then counts as the mean, which is 0
            return self.rows
        units = np.sqrt(imputer.covariance.diagonal()) * self.features.scale
        units = np.where(units > 0, units, 1)
        regressions = imputer.precision / imputer.precision.diagonal() * units / units[:, None]
        return self.rows @ regressions.astype(self.rows.dtype)


@dataclass(frozen=True, eq=False)
class Residuals:
    """Samples less their rings' means, as `values` (*grid, features), with NaN for gaps and unusable ones.

    A sample's ring holds `sizes` others, and its `pull` is about its share in their centres. At an edge or a
    mask, the ring's middle lies `aside` (*grid, axes) of the sample.
    The grid starts at `origin`.
    """

    values: Array
    pull: Array
    sizes: Array
    aside: Array | None
    origin: tuple[int, ...]

    @property
    def rows(self) -> Array:
        return self.values.reshape(-1, self.values.shape[-1])

    def local(self, window: Window) -> Window:
        """A window of the whole grid as one of this part."""
        return tuple(slice(span.start - first, span.stop - first) for span, first in zip(window, self.origin))


@dataclass(frozen=True, eq=False)
class Background(Sized):
    """Finds residuals, which the `standardiser` takes to a detector's coordinates, and the spread of their scores.

    A neighbour weighs less if the squared length of its product with `lookout` is above `usual`, or its own
    is above `longest`. For each of the detector's scores, `typical` and `caps` are quantiles, and `lone` is the
    spread where there is no ring. `slopes` (axes, scores) are the scores of a usual change of the centre
    from one sample to the next, along each axis.
    """

    lookout: Array
    usual: float
    longest: float
    standardiser: Standardiser
    typical: Array
    caps: Array
    lone: Array
    slopes: Array

    @staticmethod
    def of(lookout: Array, lengths: Array, trace: float) -> Background:
        """Enough to find residuals, from the squared `lengths` that `lookout` gives sampled rows, and their `trace`."""
        usual = float(np.quantile(lengths, USUAL)) or float(lengths.mean()) or 1.0
        return Background(lookout, usual, LONGEST * trace, Standardiser.identity(len(lookout)), *np.ones((4, 1)))

    def calibrated(self, standardiser: Standardiser, scores: Array, uncentred: Array, slopes: Array) -> Background:
        """From the `scores` (rows, k) of sampled residuals, and the median of those of `uncentred` rows."""
        typical, caps = np.quantile(scores, [0.5, CAP], axis=0)
        typical = np.where(typical > 1e-6 * caps, typical, caps)  # where most of the scene is flat
        typical = np.where(typical > 1e-6 * np.quantile(scores, 0.999, axis=0), typical, scores.mean(axis=0))
        lone = np.maximum(uncentred, typical)
        return replace(
            self, standardiser=standardiser, typical=typical, caps=np.maximum(caps, typical), lone=lone, slopes=slopes
        )

    def residuals(self, patch: Patch, reach: Sequence[int], *, is_large: bool = False) -> Residuals:
        """Those that the spreads in the patch's core need. A gap in one feature stays a gap."""
        rows, guard, origin = patch.rows, _guard(reach), patch.origin
        weights = self._weights(rows.reshape(-1, rows.shape[-1])).reshape(rows.shape[:-1])
        near = patch.near(reach)
        less_means = partial(plain_residuals, origin=origin)
        if is_large and reach and not any(reach[:-2]):
            from daskdim.distance.compiled import running_residuals

            less_means = partial(running_residuals, least=LEAST_WEIGHT / 2)
        values, totals = less_means(rows, weights, reach, guard, near)
        if patch.gaps is not None:
            # An estimate from the whole archive misses what is local. The neighbours that have the feature show that.
            present = (~patch.gaps).astype(rows.dtype)
            shares, surprises = (
                each[near] - less_means(each, weights, reach, guard, near)[0]
                for each in (present, patch.surprises() * present)
            )
            values -= np.where(shares > LEAST_PRESENT, surprises * (1 - shares) / shares, 0)
            values[patch.gaps[near]] = np.nan
        known = ~np.isnan(rows[..., 0])
        sizes = np.where(totals > 0, ring_sums(known.astype(rows.dtype), reach, guard, origin)[near], 0)
        pull = np.minimum(1, weights[near] / np.where(totals > 0, totals, 1))
        return Residuals(
            values,
            pull,
            sizes,
            _aside(known, sizes, reach, origin, near),
            tuple(first + span.start for first, span in zip(origin, near)),
        )

    def _weights(self, rows: Array) -> Array:
        """1 for usual rows, less for unusual ones, and 0 for wild ones and gaps."""
        seen = rows @ self.lookout.astype(rows.dtype)
        excess = np.maximum(np.vecdot(seen, seen) / self.usual, np.vecdot(rows, rows) / self.longest)
        weights = 1 / np.square(np.maximum(excess, 1))
        return np.where(weights >= LEAST_WEIGHT, weights, 0)

    def ratios(self, residuals: Residuals, scores: Array, reach: Sequence[int]) -> Array:
        """The `scores` (*grid, k) of the residuals, each over the spread in its ring."""
        count, guard = scores.shape[-1], _guard(reach)
        # Repeated along the last axis of the grid, these let NumPy's inner loops run over whole lines.
        typical, caps = (
            np.resize(each[:count], scores.shape[-2:]).astype(scores.dtype) for each in (self.typical, self.caps)
        )
        known, sizes = ~np.isnan(scores[..., 0]), residuals.sizes[..., None]
        # The second term is the error that a neighbour puts into a centre, or a spike would flag its whole ring.
        levels = np.fmin(scores, np.finfo(scores.dtype).max)
        levels *= residuals.pull[..., None] ** 2 * sizes
        levels += np.minimum(scores, caps)
        levels[~known] = 0
        # One typical neighbour more steadies the spread of a short ring.
        spreads = (ring_sums(levels, reach, guard, residuals.origin) + typical) / (sizes + 1) + FLOOR * typical
        if residuals.aside is not None:  # a lopsided ring mistakes a trend for a residual
            spreads += residuals.aside**2 @ self.slopes[:, :count]
        spreads[residuals.sizes == 0] = self.lone[:count]
        return scores / np.minimum(spreads, np.finfo(scores.dtype).max ** 0.5)

    def state(self) -> State:
        weighting = {"lookout": self.lookout, "usual": self.usual, "longest": self.longest}
        levels = {"typical": self.typical, "caps": self.caps, "lone": self.lone, "slopes": self.slopes}
        return weighting | levels | {"standardiser": self.standardiser.state()}

    @staticmethod
    def from_state(state: State) -> Background:
        parts: State = state | {"standardiser": Standardiser.from_state(state["standardiser"])}
        return Background(**parts)


def plain_residuals(
    rows: Array, weights: Array, reach: Sequence[int], guard: Sequence[int], near: Window, origin: Sequence[int]
) -> tuple[Array, Array]:
    """In the window `near`: the rows less their rings' weighted means, and the rings' total weights."""
    weighted = np.empty((*weights.shape, rows.shape[-1] + 1), rows.dtype)
    np.multiply(rows, weights[..., None], out=weighted[..., :-1])
    weighted[..., -1] = weights
    weighted[weights == 0] = 0
    sums = ring_sums(weighted, reach, guard, origin)[near]
    means = np.divide(sums[..., :-1], np.where(sums[..., -1:] > 0, sums[..., -1:], 1))
    return np.subtract(rows[near], means, out=means), sums[..., -1]


def _aside(known: Array, sizes: Array, reach: Sequence[int], origin: Sequence[int], near: Window) -> Array | None:
    """From each sample in `near` to the middle of the `known` ones in its ring, or None if every ring is whole."""
    guard = _guard(reach)
    if (sizes == math.prod(2 * half + 1 for half in reach) - math.prod(2 * half + 1 for half in guard)).all():
        return None
    places = np.moveaxis(np.indices(known.shape, float), 0, -1)
    return (
        ring_sums(places * known[..., None], reach, guard, origin)[near] / np.maximum(sizes, 1)[..., None]
        - places[near]
    )


def _guard(reach: Sequence[int]) -> list[int]:
    """The ring leaves out the inner half of the window, which may hold the rest of a target."""
    return [half // 2 for half in reach]
