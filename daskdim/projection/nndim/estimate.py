"""nnDIM from start to finish: the survey, the information matrix and its axes."""

from dataclasses import replace
from typing import Any

from daskdim.blocks.execution import Runner, on_one_core
from daskdim.core.rows import Array
from daskdim.model.fitting import FitInput
from daskdim.projection.method import Axes, ProjectionOptions
from daskdim.projection.nndim.candidates import with_candidates_only
from daskdim.projection.nndim.dither import Dither
from daskdim.projection.nndim.indexed import require_index_memory, sum_with_index
from daskdim.projection.nndim.information import informative_axes
from daskdim.projection.nndim.plan import Plan, loading_search, sample_size
from daskdim.survey.survey import SKETCH_RANK, Survey

EIGENVALUE = "information × variance"
SEEKS_NEIGHBOURS = True
LEAST_UNMASKED = 0.1  # before reading, a job is refused only if it would be too large under so wide a mask


def take_survey(given: FitInput, options: ProjectionOptions) -> Survey:
    source = given.source
    if options.queries == "all" or options.neighbors == "pynndescent":
        width = min(source.n_features, SKETCH_RANK)
        require_index_memory(Runner(source.is_local), source.n_samples, width, LEAST_UNMASKED)
    with loading_search(options.neighbors, source.n_samples):
        return given.survey(
            sample_size=sample_size(options.queries), residual=False, rank=options.rank, draws_gaps=True
        )


def find_axes(survey: Survey, options: ProjectionOptions) -> Axes:
    search, seed = options.neighbors, survey.options.seed
    plan = Plan.of(survey, options.estimator, options.n_neighbors, options.queries, search, seed, options.window)
    information, report = _estimate_information(survey, plan)
    eigenvalues, directions = on_one_core(informative_axes, information, survey.spectrum, plan.dimensions)
    return Axes(
        eigenvalues, directions, are_orthonormal=True, are_uncorrelated=False, report=report, information=information
    )


def _estimate_information(survey: Survey, plan: Plan) -> tuple[Array, dict[str, Any]]:
    """The estimate in the survey's coordinates, and a report of how it was made."""
    if plan.candidates < survey.n_rows:
        survey = with_candidates_only(survey, plan)
    dither = None
    if plan.estimator == "robust" and survey.moments is not None:
        dither = Dither.of(survey.sample, survey.standardiser, plan.candidates, plan.k, plan.seed)
    if dither is not None:
        survey = replace(survey, blocks=survey.blocks.changed("dither", dither), sample=dither(survey.sample))
    unit = survey.spectrum.unit
    survey = replace(
        survey,
        standardiser=replace(survey.standardiser, scale=survey.standardiser.scale / unit),
        spectrum=survey.spectrum.in_units(),
    )
    if plan.queries == survey.n_rows or plan.search == "pynndescent":  # its graph needs all rows at once
        total, measured = sum_with_index(survey, plan)
    else:
        from daskdim.projection.nndim.probes import sum_with_probes  # loads numba

        total, measured = sum_with_probes(survey, plan)
    measured["features_dithered"] = 0 if dither is None else len(dither.features)
    return total.estimate(plan.dimensions) / unit**2, plan.report(survey.n_rows) | measured
