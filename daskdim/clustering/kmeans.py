"""The K-means iteration, on rows in memory or on the tallies of an archive's blocks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Literal

import numpy as np

from daskdim.clustering.partition import TIE, Partition, first_lowest, members_of
from daskdim.clustering.seeding import euclidean_start
from daskdim.clustering.shapes import Shaper, Spread
from daskdim.core.moments import Moments
from daskdim.core.rows import Array, Rows, Sized, scramble, tiles
from daskdim.core.standardiser import Standardiser

Ending = Literal["stable", "tolerance", "cycle", "max_iter"]

HELD_OUT_STEPS = 15


@dataclass(frozen=True, eq=False)
class Tally(Sized):
    """Each cluster's `moments`, and a `digest` that stands for the assignment without holding the labels."""

    moments: tuple[Moments, ...]
    digest: int

    @staticmethod
    def of(standardiser: Standardiser, partition: Partition, shaped: bool, rows: Rows) -> Tally:
        """Assign a block of raw rows, a few megabytes at a time."""
        width, count = len(partition.clusters[0].mean), len(partition.clusters)
        total = Tally((Moments.of(np.empty((0, width)), cross=shaped),) * count, 0)
        for tile in tiles(*rows.values.shape, elements=1 << 21, least=4096):
            part = standardiser.encode_rows(rows.take(tile), precision_of(standardiser, rows.values.dtype))
            labels = partition.labels(part.values)
            groups = map(part.take, members_of(labels, count))
            moments = tuple(Moments.of(group.values[:, :width], group.weights, cross=shaped) for group in groups)
            total = Tally.merge([total, Tally(moments, digest_of(part.positions, labels))])
        return total

    @staticmethod
    def merge(parts: Sequence[Tally]) -> Tally:
        moments = tuple(map(Moments.merge, zip(*(part.moments for part in parts))))
        return Tally(moments, sum(part.digest for part in parts) % 2**64)


def precision_of(standardiser: Standardiser, dtype: np.dtype) -> np.dtype:
    """Standardising rounds a row the same way in any block. A float32 product with a basis would not."""
    return dtype if standardiser.basis is None else np.dtype(float)


def digest_of(positions: Array, labels: Array) -> int:
    """A sum of hashes, modulo 2^64, so that the digests of blocks add up to the same however they are cut."""
    return int((scramble(positions, 0) * labels.astype(np.uint64)).sum())


@dataclass(frozen=True, eq=False)
class Run:
    """A `partition` fitted to these `sizes`, at these `orders`. The `objective` is the mean score at unit volume."""

    partition: Partition
    sizes: tuple[int, ...]
    orders: tuple[int, ...]
    objective: float
    iterations: int = 0
    ending: Ending = "max_iter"


@dataclass(frozen=True, eq=False)
class KMeans:
    """Fits `count` clusters to the `sample`, or with its help. Its first `width` coordinates vary."""

    sample: Rows
    width: int
    count: int
    shaper: Shaper

    def start(self, n_init: int, seed: int) -> Run:
        """The Euclidean start whose clusters, each under its own distance, have the lowest objective."""
        rng = np.random.default_rng(seed)
        starts = (euclidean_start(self.sample, self.count, rng) for _ in range(n_init))
        labels, run = _best((labels, self._fit(self._spreads(labels))) for labels in starts)
        loosen = self.shaper.metric == "simplicial" and self.shaper.scaling == "volume"
        return _best(self._held_out_steps(labels, run))[1] if loosen else run

    def on_sample(self, run: Run, max_iter: int, tol: float) -> Run:
        """Iterate on the sample alone."""

        def assign(partition: Partition) -> tuple[list[Spread], int]:
            labels = partition.labels(self.sample.values)
            return self._spreads(labels), digest_of(self.sample.positions, labels)

        return self._iterate(run, assign, max_iter, tol)

    def on_archive(self, run: Run, tally: Callable[[Partition], Tally], max_iter: int, tol: float) -> Run:
        """Iterate on the whole archive, with one call of `tally` for each iteration."""

        def assign(partition: Partition) -> tuple[list[Spread], int]:
            total = tally(partition)
            return [Spread.of_moments(moments) for moments in total.moments], total.digest

        return self._iterate(run, assign, max_iter, tol)

    def _iterate(
        self, run: Run, assign: Callable[[Partition], tuple[list[Spread], int]], max_iter: int, tol: float
    ) -> Run:
        """Until an assignment comes back, or the objective comes within `tol` of one of the last two."""
        digests: list[int] = []
        objectives: list[float] = []
        for iteration in range(1, max_iter + 1):
            spreads, digest = assign(run.partition)
            if digest in digests:
                return replace(run, iterations=iteration, ending="stable" if digest == digests[-1] else "cycle")
            run = self._fit(spreads)
            near = [abs(run.objective - earlier) < tol * earlier for earlier in objectives[-2:]]
            if any(near) and min(run.sizes) > 0:  # a cluster that just started again has yet to find its rows
                return replace(run, iterations=iteration, ending="tolerance" if near[-1] else "cycle")
            digests.append(digest)
            objectives.append(run.objective)
        return replace(run, iterations=max_iter, ending="max_iter")

    def _held_out_steps(self, labels: Array, run: Run) -> Iterator[tuple[Array, Run]]:
        """The run, then iterations in which a row's own cluster scores it as if fitted without it.

        A cluster with few rows for its dimensions fits them so closely that none would ever leave.
        """
        yield labels, run
        weights = self.sample.weights_or_ones()
        for _ in range(HELD_OUT_STEPS):
            scores = np.array([cluster(self.sample.values) for cluster in run.partition.clusters])
            for own, order, members in zip(scores, run.orders, members_of(labels, self.count)):
                if order:
                    own[members] = _held_out(own[members], weights[members], order)
            labels, previous = first_lowest(scores), labels
            if np.array_equal(labels, previous) or np.bincount(labels, minlength=self.count).min() == 0:
                return
            yield labels, (run := self._fit(self._spreads(labels)))

    def _spreads(self, labels: Array) -> list[Spread]:
        groups = map(self.sample.take, members_of(labels, self.count))
        shaped = self.shaper.is_shaped
        return [Spread.of_rows(group.values[:, : self.width], group.weights, shaped=shaped) for group in groups]

    def _fit(self, spreads: Sequence[Spread]) -> Run:
        fitted = {index: self.shaper.fit(spread) for index, spread in enumerate(spreads) if spread.count}
        objective = sum(cost for _, cost in fitted.values()) / sum(spread.weight for spread in spreads)
        clusters = {index: cluster for index, (cluster, _) in fitted.items()}
        for index in sorted(set(range(self.count)) - set(clusters)):
            # An empty cluster starts again at the row that the others serve worst.
            worst = first_lowest(-Partition(tuple(clusters.values())).scores(self.sample.values))
            alone = Spread.of_rows(self.sample.values[worst, None, : self.width], None, shaped=False)
            clusters[index] = self.shaper.fit(alone)[0]
        partition = Partition(tuple(clusters[index] for index in range(self.count)))
        orders = tuple(min(self.shaper.order, len(self.shaper.real_eigenvalues(spread))) for spread in spreads)
        return Run(partition, tuple(spread.count for spread in spreads), orders, float(objective))


def _best(runs: Iterable[tuple[Array, Run]]) -> tuple[Array, Run]:
    """The first of the labels and their runs with the lowest objective."""
    return reduce(lambda best, other: other if other[1].objective < best[1].objective * (1 - TIE) else best, runs)


def _held_out(scores: Array, weights: Array, order: int) -> Array:
    """The simplicial scores of a cluster's rows, each under the fit to the others, from its leverage."""
    shares = weights / weights.sum()
    others = np.maximum(1 - shares, 1e-9)
    leverage = order * scores / (shares @ scores) * shares / others
    return scores / others**2 / np.maximum(1 - leverage, 0.01)
