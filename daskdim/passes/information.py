"""The nnDIM information matrix of a surveyed archive."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from daskdim.kernels.dither import Dither
from daskdim.kernels.rows import Array
from daskdim.passes.indexed import sum_with_index
from daskdim.passes.plan import Plan
from daskdim.passes.survey import Survey


def estimate_information(survey: Survey, plan: Plan) -> tuple[Array, dict[str, Any]]:
    """The estimate in the survey's coordinates, and a report of how it was made."""
    dither = None
    if plan.estimator == "robust" and survey.moments is not None:
        dither = Dither.of(survey.sample, survey.frame, survey.n_rows, plan.k, plan.seed)
    if dither is not None:
        survey = replace(survey, table=survey.table.changed("dither", dither), sample=dither(survey.sample))
    unit = survey.spectrum.unit
    survey = replace(
        survey, frame=replace(survey.frame, scale=survey.frame.scale / unit), spectrum=survey.spectrum.in_units()
    )
    if plan.queries == survey.n_rows or plan.search == "pynndescent":  # its graph needs all rows at once
        total, measured = sum_with_index(survey, plan)
    else:
        from daskdim.passes.probes import sum_with_probes  # loads numba

        total, measured = sum_with_probes(survey, plan)
    measured["features_dithered"] = 0 if dither is None else len(dither.features)
    return total.estimate(survey.n_varying) / unit**2, plan.report(survey.n_rows) | measured
