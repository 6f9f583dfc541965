"""K-means on an archive: the starts and most iterations on its sample, then one pass for each iteration."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from daskdim.kernels.cluster_shapes import ClusterScaling, Shaper
from daskdim.kernels.frame import Frame
from daskdim.kernels.kmeans import KMeans, Tally
from daskdim.kernels.partition import Partition, first_lowest
from daskdim.kernels.rows import Rows
from daskdim.kernels.seeding import distinct_rows, euclidean_start
from daskdim.kernels.weights import Order, QuadraticMetric, resolve_order
from daskdim.passes.survey import Survey


@dataclass(frozen=True)
class Recipe:
    """The arguments of `fit_clusters`."""

    n_clusters: int
    metric: QuadraticMetric
    order: Order
    scaling: ClusterScaling
    n_init: int
    max_iter: int
    tol: float

    def sample_size(self, n_features: int) -> int:
        return max(int(np.clip((1 << 23) // n_features, 8192, 32_768)), 256 * self.n_clusters)


def within_range(survey: Survey) -> Survey:
    """With coordinates that all vary, and then the length of a residual if they do not span the features."""
    rank = survey.spectrum.rank
    if survey.moments is None or rank == survey.frame.width:
        return survey
    return replace(survey, frame=survey.frame.reduced(survey.spectrum.axes[:, :rank], residual=True))


def find_clusters(survey: Survey, recipe: Recipe, rounding: float, seed: int) -> tuple[Partition, dict[str, Any]]:
    """The clusters of a survey `within_range`, largest first, and what to report about them."""
    spectrum = survey.spectrum
    width = survey.frame.width - (survey.frame.residual or survey.moments is None)
    eigenvalues = spectrum.every_eigenvalue
    order = min(4, width) if recipe.order == "auto" else resolve_order(eigenvalues, recipe.metric, recipe.order)
    noise = max(rounding, 1e-13) ** 2 * spectrum.trace
    rank = int(np.count_nonzero(eigenvalues))
    shaper = Shaper(recipe.metric, order, recipe.scaling, spectrum.n_features, rank, spectrum.trace, noise)
    sample = survey.frame.encode_rows(survey.sample, float)
    kmeans = KMeans(
        _with_distinct_rows(sample, survey, recipe.n_clusters, noise, seed), width, recipe.n_clusters, shaper
    )
    rng = np.random.default_rng(seed)
    runs = [
        kmeans.on_sample(
            kmeans.from_labels(euclidean_start(kmeans.sample, recipe.n_clusters, 5, rng)), recipe.max_iter, 0
        )
        for _ in range(recipe.n_init)
    ]
    run = runs[int(first_lowest(np.array([each.objective for each in runs])))]
    iterations, passes = run.iterations, 0
    if len(sample) < survey.n_rows:

        def tally(partition: Partition) -> Tally:
            return survey.table.reduce("clusters", Tally.of, Tally.merge, survey.frame, partition, shaper.is_shaped)

        run = kmeans.on_archive(run, tally, recipe.max_iter, recipe.tol)
        passes = run.iterations
    falling = np.argsort(-np.array(run.sizes), kind="stable")
    report = {
        "order": order,
        "rank": rank,
        "converged": run.ending in ("stable", "tolerance"),
        "ending": run.ending,
        "sample_rows": len(sample),
        "sample_iterations": iterations,
        "archive_iterations": passes,
        "objective": run.objective,
        "cluster_sizes": tuple(run.sizes[index] for index in falling),
    }
    return Partition(tuple(run.partition.clusters[index] for index in falling)), report


def _with_distinct_rows(sample: Rows, survey: Survey, count: int, noise: float, seed: int) -> Rows:
    """The sample, after rows from the whole archive if it has too few distinct ones for `count` clusters."""
    choose = partial(distinct_rows, count=count, noise=noise, seed=seed)
    found = choose([sample])
    if len(found) == count:
        return sample
    if len(sample) < survey.n_rows:
        found = survey.table.reduce("distinct", partial(_distinct_in_block, choose), choose, survey.frame)
    if len(found) < count:
        raise ValueError(
            f"n_clusters={count}, but the data has only {len(found)} distinct usable rows. Choose 1 to {len(found)}."
        )
    return Rows.concatenate([found, sample.take(~np.isin(sample.positions, found.positions))])


def _distinct_in_block(choose: partial[Rows], frame: Frame, rows: Rows) -> Rows:
    return choose([frame.encode_rows(rows, float)])
