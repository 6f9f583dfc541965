"""The nnDIM information matrix of a surveyed archive."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from daskdim.core.rows import Array
from daskdim.projection.nndim.dither import Dither
from daskdim.projection.nndim.indexed import sum_with_index
from daskdim.projection.nndim.plan import Plan
from daskdim.survey.survey import Survey


def estimate_information(survey: Survey, plan: Plan) -> tuple[Array, dict[str, Any]]:
    """The estimate in the survey's coordinates, and a report of how it was made."""
    dither = None
    if plan.estimator == "robust" and survey.moments is not None:
        dither = Dither.of(survey.sample, survey.standardiser, survey.n_rows, plan.k, plan.seed)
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
    return total.estimate(survey.n_varying) / unit**2, plan.report(survey.n_rows) | measured
