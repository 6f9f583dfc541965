"""Wide data, read as strips that hold some features of every sample."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from numpy.typing import DTypeLike

from daskdim.core.imputers import FactorImputer
from daskdim.core.moments import LEAST_SHARE, is_above
from daskdim.core.rows import Array, Rows, Sized, complete_rows, count_known, tiles, zero_gaps
from daskdim.core.spectrum import EPSILON, Scaling
from daskdim.core.standardiser import Standardiser
from daskdim.survey.fills import customary_fills
from daskdim.survey.gaps import Missing
from daskdim.survey.wild import Tails

HEAVY_TAIL = 8  # wild values give a feature a kurtosis of 10 or more, and a Gaussian has 3
PEEK = 64  # consecutive samples that show whether a strip is too smooth for float32, at a small cost
FILLED_VARIANCE = 100  # a fill that is too common for a heavy tail gives a feature more than this
LIGHT_EDGE = 3  # standard deviations: the largest of a few hundred Gaussian values


@dataclass(frozen=True, eq=False)
class StripSummary(Sized):
    """The Gram matrix of the standardised samples (or its `product` with a sketch) and their `lengths`.

    For the `features`, `statistics` has the rows that `Statistic` names. Each sample has `counts` values, is
    `complete` or not, and has no wild value beyond its `wildest` (variables, n). Unless `consistent`, the strips
    left out different samples, and only the counts hold.
    """

    features: Array
    statistics: Array
    counts: Array
    complete: Array
    wildest: Array
    consistent: bool
    product: Array
    lengths: Array

    @staticmethod
    def merge(parts: Sequence[StripSummary]) -> StripSummary:
        live = [part for part in parts if len(part.features)] or parts[:1]
        return StripSummary(
            np.concatenate([part.features for part in live]),
            np.concatenate([part.statistics for part in live], axis=1),
            np.sum([part.counts for part in live], axis=0),
            np.all([part.complete for part in live], axis=0),
            np.max([part.wildest for part in live], axis=0),
            all(part.consistent and np.array_equal(part.complete, live[0].complete) for part in live),
            sum((part.product for part in live[1:]), live[0].product),
            np.sum([part.lengths for part in live], axis=0),
        )


class Statistic(IntEnum):
    """The rows of a strip's statistics. The groups' offsets follow from `OFFSETS` on."""

    SEEN = 0
    MEAN = 1
    VARIANCE = 2
    EDGE = 3  # about the largest deviation that is not wild
    WILDEST = 4  # the largest deviation, if it is wild
    OFFSETS = 5


@dataclass(frozen=True, eq=False)
class StripReader(Sized):
    """Standardises the features marked in `columns`, over the samples whose `weights` are positive.

    A strip is a `Rows` whose rows are features. Under the policy "omit" it leaves out the samples in which it has
    gaps. Otherwise gaps count as the mean, unless an `imputer`, which takes a feature for a row, estimates them.
    `members` (n, groups) marks each sample's group. With `variable_ends`, the index of the feature after each
    variable's last, it seeks wild values. With `quick`,
    it multiplies in float32 where no direction suffers.
    """

    columns: Array
    weights: Array
    scaling: Scaling
    policy: Missing = "omit"
    imputer: FactorImputer | None = None
    members: Array | None = None
    variable_ends: tuple[int, ...] = ()
    quick: bool = False

    def summarise(self, sketch: Array | None, strip: Rows) -> StripSummary:
        strip, active = strip.take(self.columns[strip.positions]), self.weights > 0
        seen, counts = np.full(len(strip), active.sum()), len(strip) * active
        if not complete_rows(strip.values).all():
            seen, counts[active] = count_known(strip.values if active.all() else strip.values[:, active])
            strip, seen = strip.take(seen > 0), seen[seen > 0]
        complete = (counts == len(strip)) & active
        used = complete if self.policy == "omit" else active
        is_quick = self.quick and sketch is None and _promises_float32(strip.values[:, np.flatnonzero(used)[:PEEK]])
        for precision in (np.float32, float) if is_quick else (float,):
            product = np.zeros((len(active), len(active)) if sketch is None else sketch.shape)
            statistics, lengths = np.zeros((self._n_statistics, len(strip))), np.zeros(len(active))
            for scaled in self._standardised(strip, used, statistics, precision):
                product += scaled.T @ (scaled if sketch is None else scaled @ sketch)
                if sketch is not None:
                    lengths += np.einsum("ij,ij->j", scaled, scaled)
            if precision is float or _suits_float32(product[np.ix_(used, used)]):
                break
        statistics[Statistic.SEEN] = seen
        lengths = product.diagonal() if sketch is None else lengths
        wildest = self._find_wild(strip, used, statistics)
        return StripSummary(strip.positions, statistics, counts, complete, wildest, True, product, lengths)

    def combine(self, mixture: Array, strip: Rows) -> Rows:
        """As the function `combine`, with the gaps and groups treated just as in `summarise`."""
        strip = strip.take(self.columns[strip.positions])
        tiled = self._standardised(strip, self.weights > 0, np.zeros((self._n_statistics, len(strip))))
        return strip.with_values(np.concatenate([mixture[:0], *(scaled @ mixture for scaled in tiled)]))

    @property
    def _n_statistics(self) -> int:
        return Statistic.OFFSETS + (0 if self.members is None else self.members.shape[1])

    def _standardised(
        self, strip: Rows, used: Array, statistics: Array, precision: DTypeLike = float
    ) -> Iterator[Array]:
        """Tiles of scaled values, which are zero for unused samples. Writes their features' `statistics`."""
        if not used.any():
            return
        weights = np.where(used, self.weights, 0) / self.weights[used].sum()
        # The product wants many features at a time, and the scaling few enough to stay in the cache.
        for tile in tiles(*strip.values.shape, least=2048):
            part = strip.take(tile)
            scaled = np.empty(part.values.shape, precision)
            for piece in tiles(len(part), len(used), elements=1 << 16, least=32):
                values, own = part.values[piece].astype(float, order="C"), statistics[:, tile][:, piece]
                self._centre_and_fill(values, weights, own, strip.values.dtype)
                scaling = self.scaling.take(part.positions[piece])
                np.multiply(
                    values, scaling.factors(own[Statistic.MEAN], own[Statistic.VARIANCE])[:, None], out=scaled[piece]
                )
            yield scaled

    def _centre_and_fill(self, values: Array, weights: Array, statistics: Array, dtype: DTypeLike) -> None:
        """In place, for values that came as `dtype`. Marks heavy tails by a positive `WILDEST`, for a closer look."""
        unused = np.flatnonzero(weights == 0)
        values[:, unused] = 0
        known = None
        if not complete_rows(values).all():
            known = np.isfinite(values) & (weights > 0)
            zero_gaps(values, known)
        self._centre(values, weights, known, statistics)
        squares = np.square(values)
        variance = squares @ weights
        if self.variable_ends:
            with np.errstate(over="ignore", invalid="ignore"):
                statistics[Statistic.WILDEST] = ~(np.square(squares, out=squares) @ weights <= HEAVY_TAIL * variance**2)
        if known is not None and self.policy == "estimate":
            variance /= known @ weights
            if self.imputer is not None:
                values += self.imputer.expected(values, known, dtype) * ~known
                self._centre(values, weights, None, statistics)
                variance = np.maximum(variance, np.square(values) @ weights)  # estimates lack the noise
        statistics[Statistic.VARIANCE] = variance

    def _centre(self, values: Array, weights: Array, known: Array | None, statistics: Array) -> None:
        """Take off the means, and add them to the `statistics`. Gaps and a constant feature become exactly zero."""
        ignored = np.flatnonzero(weights == 0)
        first = np.argmax(weights) if known is None else np.argmax(known, axis=1)
        origin = values[np.arange(len(values)), first]
        values -= origin[:, None]
        _clear(values, ignored, known)
        shift = values @ weights if known is None else values @ weights / (known @ weights)
        values -= shift[:, None]
        _clear(values, ignored, known)
        statistics[Statistic.MEAN] += origin + shift
        if self.members is not None:
            shares, before = self.members * weights[:, None], np.square(values) @ weights
            totals = shares.sum(axis=0) if known is None else known @ shares
            offsets = values @ shares / np.where(totals > 0, totals, 1)
            values -= offsets @ self.members.T
            _clear(values, ignored, known)
            values[np.square(values) @ weights < (64 * EPSILON) ** 2 * before] = 0  # constant within each group
            statistics[Statistic.OFFSETS :] += offsets.T

    def _find_wild(self, strip: Rows, used: Array, statistics: Array) -> Array:
        """Each sample's largest deviation that is wild for its feature, in the row of the strip's variable."""
        wildest, is_suspect = np.zeros((len(self.variable_ends), len(used))), statistics[Statistic.WILDEST] > 0
        statistics[Statistic.EDGE] = LIGHT_EDGE * np.sqrt(statistics[Statistic.VARIANCE])
        fills = np.full(len(strip), np.nan, strip.values.dtype)
        if self.variable_ends and (is_suspect | (statistics[Statistic.VARIANCE] > FILLED_VARIANCE)).any():
            fills = customary_fills(strip.values if used.all() else strip.values[:, used])
        suspects = np.flatnonzero(is_suspect | ~np.isnan(fills))
        for tile in tiles(len(suspects), len(used)):
            values = strip.values[suspects[tile]][:, used]
            is_fill = values == fills[suspects[tile], None]
            values[is_fill] = np.nan
            tails = Tails.of(values, 1)
            deviations = np.abs(np.where(np.isfinite(values), values - tails.centre[:, None], 0))
            deviations *= deviations > tails.limit[:, None]
            deviations[is_fill] = np.inf
            variable = np.searchsorted(self.variable_ends, strip.positions[0], "right")
            wildest[variable, used] = np.maximum(wildest[variable, used], deviations.max(axis=0))
            statistics[Statistic.WILDEST, suspects[tile]] = deviations.max(axis=1)
            statistics[Statistic.EDGE, suspects[tile]] = tails.edge
        return wildest


def _clear(values: Array, ignored: Array, known: Array | None) -> None:
    if known is None:
        values[:, ignored] = 0
    else:
        values *= known


def _promises_float32(few: Array) -> bool:
    """Whether some samples (c, m) of a strip vary independently enough for float32 products to be worth a try."""
    with np.errstate(all="ignore"):
        known = np.isfinite(few)
        steps = zero_gaps(few.copy(), known)
        steps -= steps.sum(axis=1, keepdims=True) / np.maximum(known.sum(axis=1, keepdims=True), 1)
        steps *= known
        return few.shape[1] > 1 and _suits_float32((steps.T @ steps).astype(float))


def _suits_float32(gram: Array) -> bool:
    """Whether no direction but that of the mean has so little variance that float32 would blur it."""
    level = gram.diagonal().mean()
    return is_above(gram + level / len(gram), np.full(len(gram), level), LEAST_SHARE)


def combine(features: Standardiser, mixture: Array, strip: Rows) -> Rows:
    """For each kept feature of a strip, the combinations `mixture` (n, m) of its standardised values."""
    strip = strip.take(features.columns[strip.positions])
    part = features.part(strip.positions)
    combined = np.empty((len(strip), mixture.shape[1]))
    for tile in tiles(*strip.values.shape, least=256):
        centred = strip.values[tile].astype(float)
        centred -= part.mean[tile, None]
        if not complete_rows(centred).all():  # gaps that are filled, or samples that the mixture leaves out
            centred[~np.isfinite(centred)] = 0
        combined[tile] = centred @ mixture * part.scale[tile, None]
    return strip.with_values(combined)


def first_copies(gram: Array) -> Array:
    """For each sample, the first one that equals it. Their coordinates must then be equal, not just close."""
    lengths = gram.diagonal()[:, None] + gram.diagonal()
    return np.argmax(lengths - 2 * gram <= 1e-14 * lengths, axis=1)
