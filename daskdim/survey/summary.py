"""What one reading of a block of rows tells: its gaps, its moments and a uniform sample."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from daskdim.core.moments import GroupedMoments, Moments
from daskdim.core.rows import (
    Array,
    Rows,
    Sized,
    by_column,
    complete_rows,
    count_known,
    draw,
    draw_order,
    scramble,
    tiles,
    zero_gaps,
)
from daskdim.survey.gaps import Census

ALL_HASHES = np.iinfo(np.uint64).max
FILL_ELEMENTS = 1 << 21  # filled at a time: few enough that the copy reuses its memory
SPARE_DRAWS = 64  # beyond a block's quota, so that chance does not exhaust a small one


@dataclass(frozen=True, eq=False)
class Marginals(Sized):
    """Each feature's total `weight`, `mean` and centred sum of `squares`, over the values that it has."""

    weight: Array
    mean: Array
    squares: Array

    @staticmethod
    def of(values: Array, weights: Array | None) -> Marginals:
        origin = np.nan_to_num(np.fmax.reduce(values[:: max(1, len(values) // 64)], axis=0), posinf=0, neginf=0)
        sums = np.zeros((3, values.shape[1]))
        with np.errstate(over="ignore", invalid="ignore"):
            for tile in tiles(*values.shape, elements=1 << 16):
                shares = np.ones(tile.stop - tile.start) if weights is None else weights[tile]
                known, steps = np.isfinite(values[tile]), values[tile].astype(float, order="C")
                zero_gaps(by_column(np.subtract, steps, origin.astype(float), steps), known)
                sums += np.dot(shares, known.astype(float)), np.dot(shares, steps), np.dot(shares, steps * steps)
            shift = sums[1] / np.where(sums[0] > 0, sums[0], 1)
            return Marginals(sums[0], origin + shift, sums[2] - sums[1] * shift)

    @staticmethod
    def of_moments(moments: GroupedMoments) -> Marginals:
        within = moments.scatter if moments.scatter.ndim == 1 else moments.scatter.diagonal()
        between = moments.between
        return Marginals(np.full(len(within), between.weight), between.mean, within + between.scatter)

    def among(self, features: Array, n_features: int) -> Marginals:
        """With these as the `features` of so many."""
        full = np.zeros((3, n_features))
        full[:, features] = self.weight, self.mean, self.squares
        return Marginals(*full)

    def __add__(self, other: Marginals) -> Marginals:
        weight = self.weight + other.weight
        share = other.weight / np.where(weight > 0, weight, 1)
        with np.errstate(over="ignore", invalid="ignore"):
            gap = np.where(share * self.weight > 0, other.mean - self.mean, 0)
            mean = np.where(self.weight > 0, self.mean + share * gap, other.mean)
            return Marginals(weight, mean, self.squares + other.squares + self.weight * share * gap**2)

    @property
    def variance(self) -> Array:
        return self.squares / np.where(self.weight > 0, self.weight, 1)


@dataclass(frozen=True, eq=False)
class Summary(Sized):
    """Of `rows` unmasked rows, `seen` have each feature and `complete` have all that any has.

    `moments`, `marginals` and `sample` are of the `used` rows, which have so many `gaps`. The sample holds every
    one of them with a hash up to `cutoff`, or else the lowest hashes. The moments lack rows whose gaps wait for
    another pass.
    """

    rows: int
    complete: int
    used: int
    gaps: int
    seen: Array
    moments: GroupedMoments
    marginals: Marginals
    sample: Rows
    cutoff: int = ALL_HASHES

    @property
    def census(self) -> Census:
        return Census(self.rows, self.complete, self.seen)


@dataclass(frozen=True, eq=False)
class Summariser(Sized):
    """Summarises the features marked in `columns`, over the rows that have `fewest_known` of them.

    None stands for all those that any row has. `fill` completes such rows. Without it, their moments wait.
    A block adds at most `quota` of its rows to the sample. `groups` gives the one of `n_groups` at each position.
    """

    columns: Array
    sample_size: int
    seed: int
    cross: bool = True
    quick: bool = False
    fewest_known: int | None = None
    fill: Callable[[Array], Array] | None = None
    quota: float = 1.0
    groups: Callable[[Array], Array] | None = None
    n_groups: int = 1

    def __call__(self, rows: Rows) -> Summary:
        values = rows.values if self.columns.all() else rows.values.compress(self.columns, axis=1)
        seen, counts = np.full(values.shape[1], len(rows)), np.broadcast_to(values.shape[1], len(rows))
        if not complete_rows(values).all():
            counts, seen = count_known(values)
        features = np.flatnonzero(self.columns)
        all_seen = np.zeros(len(self.columns), int)
        all_seen[features] = seen
        if self.fill is None and not seen.all():
            features, values = features[seen > 0], values.compress(seen > 0, axis=1)
        is_used = counts >= (self.fewest_known or max(1, len(features)))
        used = rows.with_values(values).take(is_used)
        gaps = len(used) * len(features) - int(counts.sum(where=is_used))

        if gaps and self.fill is None:
            moments = self._moments(used.take(slice(0)))
            marginals = Marginals.of(used.values, used.weights)
        else:
            moments = self._moments_when_filled(used) if gaps else self._moments(used)
            marginals = Marginals.of_moments(moments)
        chosen, cutoff = self._draw(used.positions, len(rows))
        sample = rows.take(chosen if len(used) == len(rows) else np.flatnonzero(is_used)[chosen])
        unmasked, complete = int(np.count_nonzero(counts)), int(np.count_nonzero(counts == max(1, len(features))))
        marginals = marginals.among(features, len(self.columns))
        return Summary(unmasked, complete, len(used), gaps, all_seen, moments, marginals, sample, cutoff)

    def merge(self, parts: Sequence[Summary]) -> Summary:
        seen = np.sum([part.seen for part in parts], axis=0)
        # A part that never saw one of the features has no complete row after all.
        width = np.count_nonzero(seen if self.fill is None else self.columns)
        whole = [part for part in parts if part.moments.means.shape[1] == width]
        if not whole:
            nothing = parts[0].sample.take(slice(0))
            moments, marginals = (
                self._moments(nothing.with_values(np.empty((0, width)))),
                Marginals(*np.zeros((3, len(seen)))),
            )
            whole = [Summary(0, 0, 0, 0, 0 * seen, moments, marginals, nothing)]
        used = whole if self.fewest_known is None else parts
        return Summary(
            sum(part.rows for part in parts),
            sum(part.complete for part in whole),
            sum(part.used for part in used),
            sum(part.gaps for part in used),
            seen,
            reduce(add, (part.moments for part in whole)),
            reduce(add, (part.marginals for part in used)),
            draw([part.sample for part in used], self.sample_size, self.seed),
            min(part.cutoff for part in used),
        )

    def has_whole_sample(self, summary: Summary) -> bool:
        """Whether the quota kept back no row that belongs in the sample."""
        if summary.cutoff == ALL_HASHES:
            return True
        last = summary.sample.positions[self.sample_size - 1 :]
        return len(last) > 0 and int(scramble(last, self.seed)[0]) <= summary.cutoff

    def _moments(self, rows: Rows) -> GroupedMoments:
        if self.groups is None or len(rows) == 0:
            moments = Moments.of(rows.values, rows.weights, cross=self.cross, quick=self.quick)
            return GroupedMoments.single(moments, 0, self.n_groups)
        return GroupedMoments.of(
            rows.values, rows.weights, self.groups(rows.positions), self.n_groups, cross=self.cross
        )

    def _moments_when_filled(self, rows: Rows) -> GroupedMoments:
        assert self.fill is not None
        parts = (rows.take(tile) for tile in tiles(*rows.values.shape, elements=FILL_ELEMENTS, least=4096))
        return reduce(add, (self._moments(part.with_values(self.fill(part.values))) for part in parts))

    def _draw(self, positions: Array, block_rows: int) -> tuple[Array, int]:
        """Which of the positions to sample, and the hash above which some are kept back by the quota."""
        size = min(self.sample_size, int(self.quota * block_rows) + SPARE_DRAWS)
        chosen = draw_order(positions, size, self.seed) if size else np.arange(0)
        is_cut = size < min(self.sample_size, len(positions))
        return chosen, int(scramble(positions[chosen[-1:]], self.seed)[0]) if is_cut else ALL_HASHES


def fill_with(mean: Array, values: Array) -> Array:
    return np.where(np.isfinite(values), values, mean)
