"""The fit for `smooth=`: on patches of the grid, along the axes on which neighbours agree most.

The constants were chosen on the scenes of docs/clustering.md, parts of them, and simulated fields.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from daskdim.clustering.counting import choose_count
from daskdim.clustering.kmeans import KMeans, Run
from daskdim.clustering.partition import Partition, first_lowest
from daskdim.clustering.passes import report_of, require_distinct, require_memory, sample_size, start_rows
from daskdim.clustering.patches import Patches, Tiling
from daskdim.clustering.seeding import distinct_rows
from daskdim.clustering.shapes import ClusterOptions, Shaper
from daskdim.clustering.voting import Election, log_odds, votes_of
from daskdim.core.axis_weights import resolve_order
from daskdim.core.moments import Moments
from daskdim.core.rows import Array, Rows, Sized, State
from daskdim.core.spectrum import Spectrum, descending_eigh
from daskdim.core.standardiser import Standardiser
from daskdim.labelled.samples import Samples
from daskdim.labelled.windows import Window
from daskdim.projection.steps import ridge_of, separating_axes
from daskdim.survey.survey import Survey

PATCH_ROWS = (8192, 65_536)  # bounds on the rows drawn. Neighbours are alike, so this is more than a plain fit draws
N_AXES = 16  # from 9 to 16 did about as well
# The noise is estimated along so many principal axes at most. With fewer rows for each, some would be smooth by chance.
MOST_DIRECTIONS, ROWS_PER_DIRECTION = 256, 10
RIDGE = 0.005  # of the mean noise
MOST_RATIO = 100  # of variance to noise, so that a feature that was resampled or never changes cannot decide alone
# A cluster's prior is its votes in the window to a power: a quarter of the window's samples, and at least 6.
POWER_PER_SAMPLE, LEAST_POWER = 0.25, 6
CLEARLY_LOWER = 0.9  # the second start's objective was 0.96 or more of the first's on scenes, and 0.7 under a gradient
LEAST_VARIANCE = 1e-12  # of the data's: less is rounding


@dataclass(frozen=True, eq=False)
class Smoothing(Sized):
    """What a smoothed model adds: its `window`, the `variance` that turns scores into votes, and its `centres`.

    The model's few coordinates cannot give back the centres, so these are among the standardised features.
    """

    window: Window
    variance: float
    centres: Array

    def election(self, partition: Partition, samples: Samples) -> Election:
        return Election(partition, self.variance, self.window.reach(samples))

    def state(self) -> State:
        return {"window": self.window.state(), "variance": self.variance, "centres": self.centres}

    @staticmethod
    def from_state(state: State) -> Smoothing:
        return Smoothing(Window.from_state(state["window"]), state["variance"], state["centres"])


def find_smooth_clusters(
    survey: Survey, options: ClusterOptions, window: Window, samples: Samples
) -> tuple[Standardiser, Partition, dict[str, Any], Smoothing]:
    """As `find_clusters`, in one pass, and with what the model needs to smooth."""
    seed = survey.options.seed
    rows, patches = _draw_patches(survey, options, window.reach(samples))
    axes = _quiet_axes(survey.spectrum, rows, patches)
    sample, width = rows.with_values(rows.values @ axes), axes.shape[1]
    variances, turn = descending_eigh(Moments.of(sample.values, sample.weights).covariance)
    noise = LEAST_VARIANCE * variances.sum()
    # Noise hides the clusters of single samples, so the count and the starts come from means over nearby ones.
    blur = max(1, max(patches.reach) // 2)  # the whole window would mix small fields
    blurred = sample.with_values(patches.means(sample.values, blur))
    count, choice = choose_count(blurred, noise, seed) if options.n_clusters == "auto" else (options.n_clusters, {})
    require_distinct(len(distinct_rows([sample], count, noise, seed)), count)
    if options.order != "auto":
        order = resolve_order(survey.spectrum.every_eigenvalue, options.metric, options.order)
        options = replace(options, order=min(order, width))
    shaper = Shaper.of(options, count, Spectrum(np.maximum(variances, noise), turn, width), len(sample), noise)
    require_memory(survey.blocks.runner, shaper, width, len(sample), len(sample))

    kmeans = KMeans(sample, width, shaper)
    # A smooth gradient, as of light or haze, looks like signal along the quiet axes. So the principal ones get a try.
    principal = patches.means(rows.values @ survey.spectrum.axes[:, :width], blur)
    first, second = (_from_start(kmeans, patches, values, seed) for values in (blurred.values, principal))
    run = (second if second.objective < CLEARLY_LOWER * first.objective else first).largest_first()

    scores = run.partition.all_scores(sample.values)
    lifted = survey.onto(np.column_stack([axes, _centres(rows, run, scores).T]))
    assert lifted.basis is not None
    basis, centres = (part.copy() for part in np.hsplit(lifted.basis, [width]))
    facts = {"sample_rows": len(sample), "sample_iterations": run.iterations, "archive_iterations": 0}
    report = report_of(run, shaper) | facts | choice | {"smooth": window.widths}
    return lifted.reduced(basis), run.partition, report, Smoothing(window, _variance(kmeans, run, scores), centres.T)


def _draw_patches(survey: Survey, options: ClusterOptions, reach: tuple[int, ...]) -> tuple[Rows, Patches]:
    """One pass. The rows come in the survey's coordinates."""
    source, seed = survey.source, survey.options.seed
    wanted = sample_size(options, source.n_features, PATCH_ROWS)
    tiling = Tiling.of(source.numbering.strides, source.shape, reach, is_whole=source.n_samples <= wanted)
    draw = partial(tiling.draw, wanted / survey.n_rows, seed)
    rows = survey.usable.reduce("patches", partial(_drawn_rows, draw), Rows.concatenate, survey.standardiser)
    rows, patches = Patches.of(rows, tiling, wanted, seed)
    if patches.sums(np.ones((1, len(rows))), 1).max() == 1:
        raise ValueError(
            "smooth needs a grid, and no two usable samples are adjacent along its dimensions. "
            "Coarsen the grid, name other dimensions, or leave smooth out."
        )
    return rows, patches


def _drawn_rows(draw: Callable[[Rows], Rows], standardiser: Standardiser, rows: Rows) -> Rows:
    return standardiser.encode_rows(draw(rows), float)


def _quiet_axes(spectrum: Spectrum, rows: Rows, patches: Patches) -> Array:
    """The minimum noise fraction's leading axes, with a sample's departure from its neighbours' mean as the noise."""
    count = min(spectrum.rank, MOST_DIRECTIONS, max(2, len(rows) // ROWS_PER_DIRECTION))
    variances, principal = spectrum.eigenvalues[:count], spectrum.axes[:, :count]
    values = rows.values @ principal
    values -= patches.means(values, 1)
    noise = Moments.of(values, rows.weights).covariance + np.diag(variances / MOST_RATIO)
    return principal @ separating_axes(variances, noise, ridge_of(variances, noise, RIDGE))[1][:, :N_AXES]


def _from_start(kmeans: KMeans, patches: Patches, values: Array, seed: int) -> Run:
    """Iterates from plain K-means on these `values` of the sample's rows."""
    shaper = replace(kmeans.shaper, options=replace(kmeans.shaper.options, metric="euclidean"))
    head = kmeans.sample.with_values(values).take(slice(start_rows(shaper.count)))
    run = kmeans.fit(KMeans(head, values.shape[1], shaper).start(seed).partition.labels(values))
    return kmeans.on_sample(run, shaper.options.tol, partial(_labels_among_neighbours, kmeans, patches))


def _labels_among_neighbours(kmeans: KMeans, patches: Patches, run: Run) -> Array:
    """Each row's likeliest cluster, with a prior from its window's votes, as in a mean-field Potts model.

    The votes alone would give a cluster the foreign rows at its edges, and so spoil its shape.
    """
    scores = run.partition.all_scores(kmeans.sample.values)
    odds = log_odds(scores, _variance(kmeans, run, scores))
    power = max(LEAST_POWER, POWER_PER_SAMPLE * patches.window_size)
    return first_lowest(-odds - power * np.log1p(patches.sums(votes_of(odds).astype(np.int32))))


def _variance(kmeans: KMeans, run: Run, scores: Array) -> float:
    """The rows' mean score under their own clusters, for each coordinate."""
    own = scores[run.labels, np.arange(len(kmeans.sample))]
    return max(float(np.average(own, weights=kmeans.sample.weights)), kmeans.shaper.noise) / kmeans.width


def _centres(rows: Rows, run: Run, scores: Array) -> Array:
    """The mean of each cluster's rows. One that the votes left empty has the row that it suits best."""
    members = (run.labels == np.arange(len(scores))[:, None]) * rows.weights_or_ones()
    empty = np.flatnonzero(~members.any(axis=1))
    members[empty, scores[empty].argmin(axis=1)] = 1
    return members @ rows.values / members.sum(axis=1, keepdims=True)
