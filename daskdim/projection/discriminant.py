"""The axes that separate groups: a discriminant analysis in which neighbours stand in for classes.

Wide directions without structure make the first neighbours poor, so they are found again in the metric learnt.
The constants are those that did well on both halves of the tables of docs/evidence-projections.md.
"""

from typing import NamedTuple

import numpy as np

from daskdim.blocks.execution import on_one_core
from daskdim.core.rows import Array, Rows
from daskdim.core.spectrum import descending_eigh
from daskdim.projection.graph import EIGENVALUE, SEEKS_NEIGHBOURS, Graph, take_survey
from daskdim.projection.method import Axes, ProjectionOptions
from daskdim.projection.mnf import adjacent_steps, grid_noise, mnf_axes
from daskdim.projection.nndim.information import principal_range
from daskdim.projection.steps import noise_of_links, ridge_of, separating_axes, signal_axes, uncorrelated
from daskdim.survey.survey import Survey

__all__ = ["EIGENVALUE", "SEEKS_NEIGHBOURS", "find_axes", "take_survey"]


class Round(NamedTuple):
    """A `share` of the rows seek `per_log` × ln n neighbours, along the leading `n_axes` of the round before."""

    n_axes: int
    per_log: int
    share: float

    def n_queries(self, n_rows: int) -> int:
        return max(FEWEST_QUERIES, int(self.share * min(n_rows, MOST_QUERIES)))


# Few neighbours find hidden gaps, and more then steady the estimate.
ROUNDS = (Round(64, 1, 0.35), Round(24, 1, 0.35), Round(12, 2, 0.35), Round(12, 2, 1))
FEWEST_QUERIES, MOST_QUERIES = 128, 2560  # more gained nothing
RIDGE = 0.1  # of the mean noise
GRID_SHARE = 0.8  # of the noise, on an image; nearest rows alone would feed on the noisy bands
SMOOTH = 2  # adjacent pixels count if, along some axis, their signal is at least as strong as their noise
DAMPED_AXES = 10  # pairs of rows count less the further apart they are along this many axes
PAIRS_PER_ROW = 10  # more changed nothing


def find_axes(survey: Survey, options: ProjectionOptions) -> Axes:
    return on_one_core(_solve, survey, options)


def _solve(survey: Survey, options: ProjectionOptions) -> Axes:
    graph = Graph.of(survey, options)
    variances, principal = principal_range(survey.spectrum)
    rows, count = graph.rows.values, len(graph.rows)
    of_grid = _noise_of_image(survey, options)
    coordinates = rows[:, : ROUNDS[0].n_axes]
    for this, following in zip(ROUNDS, (*ROUNDS[1:], ROUNDS[-1])):
        k = options.n_neighbors or max(int(np.ceil(this.per_log * np.log(count))), graph.fewest_neighbours)
        noise = noise_of_links(rows, graph.links(coordinates, k, this.n_queries(count)))
        ridge = ridge_of(variances, noise, RIDGE)
        if of_grid is not None:
            noise = (1 - GRID_SHARE) * noise + GRID_SHARE * of_grid * (np.trace(noise) / np.trace(of_grid))
            ridge *= 1 - GRID_SHARE
        ratios, axes = separating_axes(variances, noise, ridge)
        coordinates = rows @ signal_axes(ratios, axes, following.n_axes)
    spread = _damped_covariance(graph.rows.with_values(rows @ axes), survey.options.seed)
    ratios, turn = descending_eigh(spread + ridge * axes.T @ axes)
    return Axes(
        ratios,
        principal @ uncorrelated(variances, axes @ turn),
        report={"n_neighbors": k, "rows_searched": count, "grid_used": of_grid is not None},
    )


def _noise_of_image(survey: Survey, options: ProjectionOptions) -> Array | None:
    """The noise between adjacent pixels, if the samples are an image in which those are alike."""
    lines = [line for line in options.grid.lines if line != options.grid.time]
    if len(lines) < 2 or not len(steps := adjacent_steps(survey, lines)):
        return None
    variances, noise = principal_range(survey.spectrum)[0], grid_noise(survey, steps)
    least_by_chance = max(0, 1 - np.sqrt(len(variances) / len(steps))) ** 2  # Marchenko and Pastur's lower edge
    return noise if mnf_axes(variances, noise)[0][0] * least_by_chance > SMOOTH else None


def _damped_covariance(rows: Rows, seed: int) -> Array:
    """The covariance from random pairs of rows, in which pairs that are far apart count less.

    Otherwise one remote group takes an axis for itself, and the others overlap (Loog, Duin and Haeb-Umbach, 2001).
    """
    from scipy.sparse import csr_array

    first, second = np.random.default_rng(seed).integers(len(rows), size=(2, PAIRS_PER_ROW * len(rows)))
    steps = rows.values[first, :DAMPED_AXES] - rows.values[second, :DAMPED_AXES]
    weights = rows.weights_or_ones() / rows.weights_or_ones().max()
    weights = weights[first] * weights[second] / (np.vecdot(steps, steps) + 2 * DAMPED_AXES)  # 2 for each axis is noise
    return noise_of_links(rows.values, csr_array((weights, (first, second)), (len(rows), len(rows))))
