"""The K-means iteration, on rows in memory or on the tallies of an archive's blocks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain, islice, takewhile
from typing import Literal

import numpy as np

from daskdim.clustering.partition import TIE, Partition, first_lowest, members_of
from daskdim.clustering.seeding import euclidean_start
from daskdim.clustering.shapes import Shaper, Spread
from daskdim.core.moments import Moments
from daskdim.core.quadratic import leave_one_out
from daskdim.core.rows import Array, Rows, Sized, scramble, tiles
from daskdim.core.standardiser import Standardiser

Ending = Literal["stable", "tolerance", "cycle", "max_iter"]

HELD_OUT_ROUNDS = 15  # chosen on the tuning tables of docs/clustering.md
TALLY_ELEMENTS = 1 << 21  # a few megabytes, so that each cluster gets enough rows for an efficient product


@dataclass(frozen=True, eq=False)
class Tally(Sized):
    """Each cluster's `moments`, and a `digest` that stands for the assignment without holding the labels."""

    moments: tuple[Moments, ...]
    digest: int

    @staticmethod
    def of(standardiser: Standardiser, partition: Partition, shaped: bool, rows: Rows) -> Tally:
        """Assign a block of raw rows."""
        width, count = len(partition.clusters[0].mean), len(partition.clusters)
        total = Tally((Moments.of(np.empty((0, width)), cross=shaped),) * count, 0)
        for tile in tiles(*rows.values.shape, elements=TALLY_ELEMENTS, least=4096):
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
    """A `partition` fitted to these `sizes`, at these `orders`. The `objective` is the mean score at unit volume.

    A run on the sample keeps the `labels` that it was fitted to.
    """

    partition: Partition
    sizes: tuple[int, ...]
    orders: tuple[int, ...]
    objective: float
    labels: Array | None = None
    iterations: int = 0
    ending: Ending = "max_iter"

    def largest_first(self) -> Run:
        """With the clusters numbered by descending size."""
        order = np.argsort(-np.array(self.sizes), kind="stable")
        return replace(
            self,
            partition=Partition(tuple(self.partition.clusters[index] for index in order)),
            sizes=tuple(self.sizes[index] for index in order),
            orders=tuple(self.orders[index] for index in order),
            labels=None if self.labels is None else np.argsort(order)[self.labels],
        )


Assignment = tuple[list[Spread], int, Array | None]  # each cluster's spread, a digest, and the labels if they are kept


@dataclass(frozen=True, eq=False)
class KMeans:
    """Fits clusters to the `sample`, or with its help. Its first `width` coordinates vary."""

    sample: Rows
    width: int
    shaper: Shaper

    def start(self, seed: int) -> Run:
        """The Euclidean start whose clusters, each under its own distance, have the lowest objective."""
        options, rng = self.shaper.options, np.random.default_rng(seed)
        run = _best(self.fit(euclidean_start(self.sample, self.shaper.count, rng)) for _ in range(options.n_init))
        if options.metric != "simplicial" or options.scaling != "volume":
            return run
        rounds = self._rounds(run, lambda last: self._assignment(self._held_out_labels(last)), 0)
        return _best(chain([run], takewhile(lambda each: min(each.sizes) > 0, islice(rounds, HELD_OUT_ROUNDS))))

    def fit(self, labels: Array) -> Run:
        """The clusters of the sample's rows with these labels."""
        return self._fit(self._assignment(labels)[0], labels)

    def on_sample(self, run: Run, tol: float, rule: Callable[[Run], Array] | None = None) -> Run:
        """Iterate on the sample alone. Its rows go to the clusters that score them lowest, or by another `rule`."""

        def lowest(last: Run) -> Array:
            return last.partition.for_rows(len(self.sample)).labels(self.sample.values)

        return self._settle(run, lambda last: self._assignment((rule or lowest)(last)), tol)

    def on_archive(self, run: Run, tally: Callable[[Partition], Tally]) -> Run:
        """Iterate on the whole archive, with one call of `tally` for each iteration."""

        def assign(last: Run) -> Assignment:
            total = tally(last.partition)
            return [Spread.of_moments(moments) for moments in total.moments], total.digest, None

        return self._settle(run, assign, self.shaper.options.tol)

    def _settle(self, run: Run, assign: Callable[[Run], Assignment], tol: float) -> Run:
        return deque(islice(self._rounds(run, assign, tol), self.shaper.options.max_iter), maxlen=1).pop()

    def _rounds(self, run: Run, assign: Callable[[Run], Assignment], tol: float) -> Iterator[Run]:
        """Each run, until an assignment comes back or the objective comes within `tol` of one of the last two."""
        digests: list[int] = []
        objectives: list[float] = []
        while True:
            spreads, digest, labels = assign(run)
            iterations = len(digests) + 1
            if digest in digests:
                yield replace(run, iterations=iterations, ending="stable" if digest == digests[-1] else "cycle")
                return
            run = replace(self._fit(spreads, labels), iterations=iterations)
            near = [abs(run.objective - earlier) < tol * earlier for earlier in objectives[-2:]]
            if any(near) and min(run.sizes) > 0:  # a cluster that just started again has yet to find its rows
                yield replace(run, ending="tolerance" if near[-1] else "cycle")
                return
            yield run
            digests.append(digest)
            objectives.append(run.objective)

    def _held_out_labels(self, run: Run) -> Array:
        """The labels when a row's own cluster scores it as if fitted without it.

        A cluster with few rows for its dimensions fits them so closely that none would ever leave.
        """
        assert run.labels is not None
        scores, weights = run.partition.all_scores(self.sample.values), self.sample.weights_or_ones()
        for own, order, members in zip(scores, run.orders, members_of(run.labels, self.shaper.count)):
            if order:
                shares = weights[members] / weights[members].sum()
                # The second factor keeps the smaller cluster at unit volume.
                own[members] = leave_one_out(own[members], shares @ own[members], shares, order)
                own[members] /= np.maximum(1 - shares, TIE)
        return first_lowest(scores)

    def _assignment(self, labels: Array) -> Assignment:
        groups, shaped = map(self.sample.take, members_of(labels, self.shaper.count)), self.shaper.is_shaped
        spreads = [Spread.of_rows(group.values[:, : self.width], group.weights, shaped=shaped) for group in groups]
        return spreads, digest_of(self.sample.positions, labels), labels

    def _fit(self, spreads: Sequence[Spread], labels: Array | None) -> Run:
        fitted = {index: self.shaper.fit(spread) for index, spread in enumerate(spreads) if spread.count}
        objective = sum(cost for _, cost in fitted.values()) / sum(spread.weight for spread in spreads)
        clusters = {index: cluster for index, (cluster, _) in fitted.items()}
        for index in sorted(set(range(len(spreads))) - set(clusters)):
            # An empty cluster starts again at the row that the others serve worst.
            worst = first_lowest(-Partition(tuple(clusters.values())).scores(self.sample.values))
            alone = Spread.of_rows(self.sample.values[worst, None, : self.width], None, shaped=False)
            clusters[index] = self.shaper.fit(alone)[0]
        partition = Partition(tuple(clusters[index] for index in range(len(spreads))))
        orders = tuple(min(self.shaper.order, len(self.shaper.real_eigenvalues(spread))) for spread in spreads)
        return Run(partition, tuple(spread.count for spread in spreads), orders, float(objective), labels)


def _best(runs: Iterable[Run]) -> Run:
    """The first of the runs with the lowest objective."""
    return reduce(lambda best, other: other if other.objective < best.objective * (1 - TIE) else best, runs)
