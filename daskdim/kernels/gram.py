"""Wide data, read as strips that hold some features of every sample."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from daskdim.kernels.rows import Array, Rows, Sized, complete_rows, take_rows, tiles
from daskdim.kernels.spectrum import Scaling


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
        for tile, scaled, mean, variance in self._standardised(strip, active if self.fill else complete):
            statistics[1:, tile] = mean, variance
            product += scaled.T @ (scaled if sketch is None else scaled @ sketch)
            if sketch is not None:
                lengths += np.einsum("ij,ij->j", scaled, scaled)
        lengths = product.diagonal() if sketch is None else lengths
        return StripSummary(strip.positions, statistics, unmasked, complete, True, product, lengths)

    def combine(self, mixture: Array, strip: Rows) -> Rows:
        """For each feature, the combinations `mixture` (n, m) of its standardised values."""
        strip = strip.take(self.columns[strip.positions])
        combined = np.empty((len(strip), mixture.shape[1]))
        for tile, scaled, _, _ in self._standardised(strip, self.weights > 0):
            combined[tile] = scaled @ mixture
        return strip.with_values(combined)

    def _standardised(self, strip: Rows, used: Array) -> Iterator[tuple[slice, Array, Array, Array]]:
        """Tiles of scaled values, zero for unused samples, with their features' means and variances."""
        if not used.any():
            return
        weights = np.where(used, self.weights, 0) / self.weights[used].sum()
        for tile in tiles(*strip.values.shape, least=2048):
            values = take_rows(strip.values, tile).astype(float)
            values[:, ~used] = 0
            if self.fill:
                finite = np.isfinite(values) & used
                origin = np.where(finite, values, -np.inf).max(axis=1)
                values = np.where(finite, values - origin[:, None], 0)
                shift = values @ weights / (finite @ weights)
                values -= shift[:, None] * finite
            else:
                origin = values[:, np.argmax(weights)].copy()  # makes a constant feature exactly zero
                values -= origin[:, None]
                shift = values @ weights
                values -= shift[:, None]
                values[:, ~used] = 0
            variance = np.einsum("ij,ij,j->i", values, values, weights)
            values *= self.scaling.take(strip.positions[tile]).factors(variance)[:, None]
            yield tile, values, origin + shift, variance


def first_copies(gram: Array) -> Array:
    """For each sample, the first one that equals it. Their coordinates must then be equal, not just close."""
    lengths = gram.diagonal()[:, None] + gram.diagonal()
    return np.argmax(lengths - 2 * gram <= 1e-14 * lengths, axis=1)
