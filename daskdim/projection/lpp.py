"""Locality preserving projections (He and Niyogi, 2003): the axes along which nearest rows stay nearest."""

import numpy as np

from daskdim.blocks.execution import on_one_core
from daskdim.projection.graph import EIGENVALUE, SEEKS_NEIGHBOURS, Graph, take_survey
from daskdim.projection.method import Axes, ProjectionOptions
from daskdim.projection.nndim.information import principal_range
from daskdim.projection.steps import noise_of_links, ridge_of, separating_axes, uncorrelated
from daskdim.survey.survey import Survey

__all__ = ["EIGENVALUE", "SEEKS_NEIGHBOURS", "find_axes", "take_survey"]

N_QUERIES = 2048  # so many steps give the noise of hundreds of features


def find_axes(survey: Survey, options: ProjectionOptions) -> Axes:
    return on_one_core(_solve, survey, options)


def _solve(survey: Survey, options: ProjectionOptions) -> Axes:
    graph = Graph.of(survey, options)
    variances, principal = principal_range(survey.spectrum)
    rows, count = graph.rows.values, len(graph.rows)
    k = options.n_neighbors or max(int(np.log(count)), graph.fewest_neighbours)
    links = graph.links(rows, k, N_QUERIES)
    noise = noise_of_links(rows, links.maximum(links.T))  # two rows are joined if either is near the other
    # The ridge grows with the noise's sampling error. Without one, wide data could be given any shape at all.
    ratios, axes = separating_axes(variances, noise, ridge_of(variances, noise, len(variances) / count))
    return Axes(
        ratios,
        principal @ uncorrelated(variances, axes),
        report={"n_neighbors": k, "rows_searched": count},
    )
