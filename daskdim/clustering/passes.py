"""K-means on an archive: the starts and most iterations on its sample, then one pass for each iteration."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from daskdim.clustering.kmeans import KMeans, Tally
from daskdim.clustering.partition import Partition
from daskdim.clustering.seeding import distinct_rows
from daskdim.clustering.shapes import ClusterScaling, Shaper, cluster_order
from daskdim.core.axis_weights import Order, QuadraticMetric, resolve_order
from daskdim.core.rows import Rows
from daskdim.core.standardiser import Standardiser
from daskdim.survey.survey import Survey

START_ROWS = 8192  # the part of the sample that the starts run on


@dataclass(frozen=True)
class ClusterOptions:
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
    if survey.moments is None or rank == survey.standardiser.width:
        return survey
    return replace(survey, standardiser=survey.standardiser.reduced(survey.spectrum.axes[:, :rank], residual=True))


def find_clusters(
    survey: Survey, options: ClusterOptions, rounding: float, seed: int
) -> tuple[Partition, dict[str, Any]]:
    """The clusters of a survey `within_range`, largest first, and what to report about them."""
    count, shaper = options.n_clusters, _shaper(survey, options, rounding)
    width = survey.standardiser.width - (survey.standardiser.residual or survey.moments is None)
    _require_memory(survey, count, shaper.is_shaped)
    sample = survey.standardiser.encode_rows(survey.sample, float)
    is_whole = len(sample) == survey.n_rows
    kmeans = KMeans(_distinct_first(sample, survey, count, shaper.noise, seed), width, count, shaper)
    head = kmeans.sample.take(slice(_start_rows(count)))
    run = replace(kmeans, sample=head).start(options.n_init, seed)
    run = kmeans.on_sample(run, options.max_iter, 0 if is_whole else options.tol / 100)  # these cost no pass
    iterations, passes = run.iterations, 0
    if not is_whole:

        def tally(partition: Partition) -> Tally:
            return survey.blocks.reduce(
                "clusters", Tally.of, Tally.merge, survey.standardiser, partition, shaper.is_shaped
            )

        run = kmeans.on_archive(run, tally, options.max_iter, options.tol)
        passes = run.iterations
    descending = np.argsort(-np.array(run.sizes), kind="stable")
    report = {
        "order": shaper.order,
        "rank": shaper.rank,
        "converged": run.ending in ("stable", "tolerance"),
        "ending": run.ending,
        "sample_rows": len(sample),
        "sample_iterations": iterations,
        "archive_iterations": passes,
        "objective": run.objective,
        "cluster_sizes": tuple(run.sizes[index] for index in descending),
    }
    return Partition(tuple(run.partition.clusters[index] for index in descending)), report


def _start_rows(count: int) -> int:
    return max(START_ROWS, 32 * count)


def _require_memory(survey: Survey, count: int, shaped: bool) -> None:
    """For a few copies of the clusters' axes, and of the starts' distances to every cluster."""
    width = survey.standardiser.width
    axes = min(count * width, 2 * survey.n_rows) if shaped else 0
    survey.blocks.runner.require_memory(
        8 * (8 * width * axes + 4 * count * min(_start_rows(count), survey.n_rows)),
        f"Fitting {count:,} clusters in {width:,} dimensions",
        "Choose fewer clusters, or project the data first.",
    )


def _shaper(survey: Survey, options: ClusterOptions, rounding: float) -> Shaper:
    spectrum = survey.spectrum
    eigenvalues = spectrum.every_eigenvalue
    rank = int(np.count_nonzero(eigenvalues))
    order = {"euclidean": 1, "mahalanobis": rank}.get(options.metric, options.order)
    if options.metric == "simplicial" and order == "auto":
        order = cluster_order(spectrum.rank, survey.n_rows / options.n_clusters)
    order = resolve_order(eigenvalues, options.metric, order)
    noise = max(rounding, 1e-13) ** 2 * spectrum.trace
    return Shaper(options.metric, order, options.scaling, spectrum.n_features, rank, spectrum.trace, noise)


def _distinct_first(sample: Rows, survey: Survey, count: int, noise: float, seed: int) -> Rows:
    """The sample with `count` distinct rows in front, which come from the whole archive if it has too few."""
    choose = partial(distinct_rows, count=count, noise=noise, seed=seed)
    found = choose([sample])
    if len(found) < count and len(sample) < survey.n_rows:
        found = survey.blocks.reduce("distinct", partial(_distinct_in_block, choose), choose, survey.standardiser)
    if len(found) < count:
        raise ValueError(
            f"n_clusters={count}, but the data has only {len(found)} distinct usable rows. Choose 1 to {len(found)}."
        )
    return Rows.concatenate([found, sample.take(~np.isin(sample.positions, found.positions))])


def _distinct_in_block(choose: partial[Rows], standardiser: Standardiser, rows: Rows) -> Rows:
    return choose([standardiser.encode_rows(rows, float)])
