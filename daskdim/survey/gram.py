"""Wide data, read as strips that hold some features of every sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Rows, Sized, complete_rows, tiles
from daskdim.core.spectrum import Scaling
from daskdim.core.standardiser import Standardiser


@dataclass(frozen=True, eq=False)
class StripSummary(Sized):
    """The Gram matrix of the standardised samples (or its `product` with a sketch) and their `lengths`.

    `statistics` (3, c) has the values seen, mean and variance of the `features`. `unmasked` and
    `complete` mark samples. Unless `consistent`, the strips left out different samples, and only the
    counts hold.
    """

    features: Array
    statistics: Array
    unmasked: Array
    complete: Array
    consistent: bool
    product: Array
    lengths: Array

    @staticmethod
    def merge(parts: Sequence[StripSummary]) -> StripSummary:
        live = [part for part in parts if len(part.features)] or parts[:1]
        return StripSummary(
            np.concatenate([part.features for part in live]),
            np.concatenate([part.statistics for part in live], axis=1),
            np.any([part.unmasked for part in live], axis=0),
            np.all([part.complete for part in live], axis=0),
            all(part.consistent and np.array_equal(part.complete, live[0].complete) for part in live),
            sum((part.product for part in live[1:]), live[0].product),
            np.sum([part.lengths for part in live], axis=0),
        )


@dataclass(frozen=True, eq=False)
class StripReader(Sized):
    """Standardises the features marked in `columns`, over the samples whose `weights` are positive.

    With `fill`, gaps count as the mean. Without, each strip leaves out the samples in which it has gaps.
    A strip is a `Rows` whose rows are features.
    """

    columns: Array
    weights: Array
    scaling: Scaling
    fill: bool = False

    def summarise(self, sketch: Array | None, strip: Rows) -> StripSummary:
        strip, active = strip.take(self.columns[strip.positions]), self.weights > 0
        seen, unmasked, complete = np.full(len(strip), active.sum()), active, active
        if not complete_rows(strip.values).all():
            finite = np.isfinite(strip.values) & active
            seen = np.count_nonzero(finite, axis=1)
            counts = np.count_nonzero(finite, axis=0)
            unmasked, complete = counts > 0, counts == np.count_nonzero(seen)
            strip, seen = strip.take(seen > 0), seen[seen > 0]
        count = len(active)
        product = np.zeros((count, count) if sketch is None else sketch.shape)
        statistics, lengths = np.zeros((3, len(strip))), np.zeros(count)
        statistics[0] = seen
        for tile, scaled, moments in self._standardised(strip, active if self.fill else complete):
            statistics[1:, tile] = moments
            product += scaled.T @ (scaled if sketch is None else scaled @ sketch)
            if sketch is not None:
                lengths += np.einsum("ij,ij->j", scaled, scaled)
        lengths = product.diagonal() if sketch is None else lengths
        return StripSummary(strip.positions, statistics, unmasked, complete, True, product, lengths)

    def _standardised(self, strip: Rows, used: Array) -> Iterator[tuple[slice, Array, Array]]:
        """Tiles of scaled values, zero for unused samples, with their features' means and variances (2, c)."""
        if not used.any():
            return
        weights = np.where(used, self.weights, 0) / self.weights[used].sum()
        # The product wants many features at a time, and the scaling few enough to stay in the cache.
        for tile in tiles(*strip.values.shape, least=2048):
            part = strip.take(tile)
            scaled, moments = np.empty(part.values.shape), np.empty((2, len(part)))
            for piece in tiles(len(part), len(used), elements=1 << 15, least=32):
                values = scaled[piece]
                values[...] = part.values[piece]
                moments[0, piece] = self._centre(values, weights)
                moments[1, piece] = np.square(values) @ weights
                values *= self.scaling.take(part.positions[piece]).factors(*moments[:, piece])[:, None]
            yield tile, scaled, moments

    def _centre(self, values: Array, weights: Array) -> Array:
        """Subtract each feature's mean in place, and return it. A constant feature becomes exactly zero."""
        unused = np.flatnonzero(weights == 0)
        if self.fill:
            known = np.isfinite(values) & (weights > 0)
            origin = np.where(known, values, -np.inf).max(axis=1)
            values[...] = np.where(known, values - origin[:, None], 0)
            shift = values @ weights / (known @ weights)
            values -= shift[:, None] * known
            return origin + shift
        origin = values[:, np.argmax(weights)].copy()
        values -= origin[:, None]
        values[:, unused] = 0
        shift = values @ weights
        values -= shift[:, None]
        values[:, unused] = 0
        return origin + shift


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
