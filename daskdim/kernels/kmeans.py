"""The K-means iteration, on rows in memory or on the tallies of an archive's blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from daskdim.kernels.cluster_shapes import Shaper, Spread
from daskdim.kernels.frame import Frame
from daskdim.kernels.moments import Moments
from daskdim.kernels.partition import Partition, first_lowest, members_of
from daskdim.kernels.rows import Array, Rows, Sized, scramble, tiles

Ending = Literal["stable", "tolerance", "cycle", "max_iter"]


@dataclass(frozen=True, eq=False)
class Tally(Sized):
    """Each cluster's `moments`, and a `digest` that stands for the assignment without holding the labels."""

    moments: tuple[Moments, ...]
    digest: int

    @staticmethod
    def of(frame: Frame, partition: Partition, shaped: bool, rows: Rows) -> Tally:
        """Assign a block of raw rows, a few megabytes at a time."""
        width, count = len(partition.clusters[0].mean), len(partition.clusters)
        total = Tally((Moments.of(np.empty((0, width)), cross=shaped),) * count, 0)
        for tile in tiles(*rows.values.shape, elements=1 << 21, least=4096):
            part = frame.encode_rows(rows.take(tile), precision_of(frame, rows.values.dtype))
            labels = partition.labels(part.values)
            groups = map(part.take, members_of(labels, count))
            moments = tuple(Moments.of(group.values[:, :width], group.weights, cross=shaped) for group in groups)
            total = Tally.merge([total, Tally(moments, digest_of(part.positions, labels))])
        return total

    @staticmethod
    def merge(parts: Sequence[Tally]) -> Tally:
        moments = tuple(map(Moments.merge, zip(*(part.moments for part in parts))))
        return Tally(moments, sum(part.digest for part in parts) % 2**64)


def precision_of(frame: Frame, dtype: np.dtype) -> np.dtype:
    """Standardising rounds a row the same way in any block. A float32 product with a basis would not."""
    return dtype if frame.basis is None else np.dtype(float)


def digest_of(positions: Array, labels: Array) -> int:
    """A sum of hashes, modulo 2^64, so that the digests of blocks add up to the same however they are cut."""
    return int((scramble(positions, 0) * labels.astype(np.uint64)).sum())


@dataclass(frozen=True, eq=False)
class Run:
    """A `partition` fitted to clusters of these `sizes`, and their mean score at unit volume, the `objective`."""

    partition: Partition
    sizes: tuple[int, ...]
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

    def from_labels(self, labels: Array) -> Run:
        return self._fit(self.spreads(labels))

    def spreads(self, labels: Array) -> list[Spread]:
        groups = map(self.sample.take, members_of(labels, self.count))
        return [
            Spread.of_rows(group.values[:, : self.width], group.weights, shaped=self.shaper.is_shaped)
            for group in groups
        ]

    def on_sample(self, run: Run, max_iter: int, tol: float) -> Run:
        """Iterate on the sample alone."""
        return self._iterate(
            run, lambda _, labels: (self.spreads(labels), digest_of(self.sample.positions, labels)), max_iter, tol
        )

    def on_archive(self, run: Run, tally: Callable[[Partition], Tally], max_iter: int, tol: float) -> Run:
        """Iterate on the whole archive, with one call of `tally` for each iteration."""

        def assign(partition: Partition, _: Array) -> tuple[list[Spread], int]:
            total = tally(partition)
            return [Spread.of_moments(moments) for moments in total.moments], total.digest

        return self._iterate(run, assign, max_iter, tol)

    def _iterate(
        self, run: Run, assign: Callable[[Partition, Array], tuple[list[Spread], int]], max_iter: int, tol: float
    ) -> Run:
        history: dict[int, Run] = {}
        labels = run.partition.labels(self.sample.values)
        for iteration in range(1, max_iter + 1):
            spreads, digest = assign(run.partition, labels)
            if digest in history:
                cycle = list(history.values())[history[digest].iterations - 1 :]
                best = cycle[int(first_lowest(np.array([each.objective for each in cycle])))]
                return replace(best, iterations=iteration, ending="stable" if len(cycle) == 1 else "cycle")
            run = history[digest] = replace(self._fit(spreads), iterations=iteration)
            labels, previous = run.partition.labels(self.sample.values), labels
            if np.average(labels != previous, weights=self.sample.weights) < tol and min(run.sizes) > 0:
                return replace(run, ending="tolerance")
        return run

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
        return Run(partition, tuple(spread.count for spread in spreads), float(objective))
