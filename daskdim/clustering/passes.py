"""K-means on an archive: the starts and most iterations on its sample, then one pass for each iteration."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from daskdim.blocks.execution import Runner
from daskdim.clustering.counting import MOST_CLUSTERS, TRIAL_AXES, TRIAL_ROWS, choose_count
from daskdim.clustering.kmeans import KMeans, Run, Tally
from daskdim.clustering.partition import Partition
from daskdim.clustering.seeding import distinct_rows
from daskdim.clustering.shapes import ClusterOptions, Shaper
from daskdim.core.rows import Rows
from daskdim.core.standardiser import Standardiser
from daskdim.survey.survey import Survey

# The sample has this many values, within these bounds on its rows: enough that two or three passes end the fit.
SAMPLE_ELEMENTS, SAMPLE_ROWS, SAMPLE_ROWS_PER_CLUSTER = 1 << 23, (8192, 32_768), 256
START_ROWS, START_ROWS_PER_CLUSTER = 8192, 32  # the part of the sample that the starts run on
SAMPLE_TOL_SHARE = 0.01  # of `tol`: iterations on the sample cost no pass, so they go further
LEAST_ROUNDING = 1e-13  # what standardising in float64 leaves of a value's precision


def sample_size(options: ClusterOptions, n_features: int, bounds: tuple[int, int] | None = None) -> int:
    count = MOST_CLUSTERS if options.n_clusters == "auto" else options.n_clusters
    return max(int(np.clip(SAMPLE_ELEMENTS // n_features, *(bounds or SAMPLE_ROWS))), SAMPLE_ROWS_PER_CLUSTER * count)


def find_clusters(
    survey: Survey, options: ClusterOptions, independent_rows: float
) -> tuple[Standardiser, Partition, dict[str, Any]]:
    """The model's standardiser, its clusters with the largest first, and what to report about them."""
    seed, rounding = survey.options.seed, max(float(survey.source.rounding.max()), LEAST_ROUNDING)
    noise = rounding**2 * survey.spectrum.trace
    if options.n_clusters == "auto":
        trial = survey.standardiser.encode_rows(survey.sample.take(slice(TRIAL_ROWS)), float)
        leading = survey.spectrum.axes[:, : min(TRIAL_AXES, survey.spectrum.rank)]
        count, choice = choose_count(trial.with_values(trial.values @ leading), noise, seed)
    else:
        count, choice = options.n_clusters, {}
    survey = _within_range(survey)
    shaper = Shaper.of(options, count, survey.spectrum, independent_rows, noise)
    require_memory(survey.blocks.runner, shaper, survey.standardiser.width, survey.n_rows, start_rows(count))
    sample = survey.standardiser.encode_rows(survey.sample, float)
    is_whole = len(sample) == survey.n_rows
    width = survey.standardiser.width - (survey.standardiser.residual or survey.moments is None)
    kmeans = KMeans(_distinct_first(sample, survey, count, noise), width, shaper)
    run = replace(kmeans, sample=kmeans.sample.take(slice(start_rows(count)))).start(seed)
    run = kmeans.on_sample(run, 0 if is_whole else SAMPLE_TOL_SHARE * options.tol)
    facts = {"sample_rows": len(sample), "sample_iterations": run.iterations, "archive_iterations": 0}
    if not is_whole:

        def tally(partition: Partition) -> Tally:
            shared = survey.standardiser, partition.for_rows(survey.n_rows), shaper.is_shaped
            return survey.blocks.reduce("clusters", Tally.of, Tally.merge, *shared)

        run = kmeans.on_archive(run, tally)
        facts["archive_iterations"] = run.iterations
    run = run.largest_first()
    return survey.model_standardiser(), run.partition, report_of(run, shaper) | facts | choice


def report_of(run: Run, shaper: Shaper) -> dict[str, Any]:
    options = shaper.options
    return {
        "n_clusters": shaper.count,
        "metric": options.metric,
        "scaling": options.scaling,
        "n_init": options.n_init,
        "order": shaper.order,
        "rank": shaper.rank,
        "converged": run.ending in ("stable", "tolerance"),
        "ending": run.ending,
        "objective": run.objective,
        "cluster_sizes": run.sizes,
    }


def start_rows(count: int) -> int:
    return max(START_ROWS, START_ROWS_PER_CLUSTER * count)


def require_memory(runner: Runner, shaper: Shaper, width: int, n_rows: int, scored_rows: int) -> None:
    """For a few copies of the clusters' axes, and of every cluster's scores for some rows."""
    axes = min(shaper.count * width, 2 * n_rows) if shaper.is_shaped else 0
    runner.require_memory(
        8 * (8 * width * axes + 4 * shaper.count * min(scored_rows, n_rows)),
        f"Fitting {shaper.count:,} clusters in {width:,} dimensions",
        "Choose fewer clusters, or project the data first.",
    )


def require_distinct(found: int, count: int) -> None:
    if found < count:
        raise ValueError(
            f"n_clusters={count}, but the data has only {found} distinct usable rows. Choose 1 to {found}."
        )


def _within_range(survey: Survey) -> Survey:
    """With coordinates that all vary, and then the length of a residual if they do not span the features."""
    rank = survey.spectrum.rank
    if survey.moments is None or rank == survey.standardiser.width:
        return survey
    return replace(survey, standardiser=survey.standardiser.reduced(survey.spectrum.axes[:, :rank], residual=True))


def _distinct_first(sample: Rows, survey: Survey, count: int, noise: float) -> Rows:
    """The sample with `count` distinct rows in front, which come from the whole archive if it has too few."""
    choose = partial(distinct_rows, count=count, noise=noise, seed=survey.options.seed)
    found = choose([sample])
    if len(found) < count and len(sample) < survey.n_rows:
        found = survey.blocks.reduce("distinct", partial(_distinct_in_block, choose), choose, survey.standardiser)
    require_distinct(len(found), count)
    return Rows.concatenate([found, sample.take(~np.isin(sample.positions, found.positions))])


def _distinct_in_block(choose: partial[Rows], standardiser: Standardiser, rows: Rows) -> Rows:
    return choose([standardiser.encode_rows(rows, float)])
