"""Fits a projection."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import xarray as xr

from daskdim.blocks.execution import Runner
from daskdim.blocks.source import Source
from daskdim.core import arguments
from daskdim.core.rows import Array
from daskdim.core.standardiser import Standardiser
from daskdim.labelled.variables import Data, Names
from daskdim.model.fitting import By, FeatureWeights, FitInput, Trim
from daskdim.projection.grid import grid_of
from daskdim.projection.loadings import Loadings, peak_signs
from daskdim.projection.method import Axes, Method, ProjectionOptions, Solver, solver_of
from daskdim.projection.model import Projection
from daskdim.projection.nndim.information import Estimator, principal_range
from daskdim.projection.nndim.plan import Queries, Search
from daskdim.projection.persistence import Persistence
from daskdim.projection.repeats import with_rows_once, with_slices_once
from daskdim.projection.significance import Surrogates
from daskdim.survey import survey as routes
from daskdim.survey.gaps import Missing
from daskdim.survey.survey import Survey

DEFAULT_POWER = 0.8  # of p features, the nnDIM paper keeps p ** 0.8 components


def fit_projection(
    data: Data,
    dims: Names | None = None,
    *,
    n_components: int | float | None = None,
    method: Method = "nndim",
    estimator: Estimator = "robust",
    n_neighbors: int | None = None,
    queries: Queries = "auto",
    neighbors: Search = "auto",
    feature_dims: Names | None = None,
    variables: Names | None = None,
    standardize: bool = True,
    missing: Missing = "auto",
    trim: Trim = "auto",
    by: By = None,
    sample_weights: xr.DataArray | None = None,
    feature_weights: FeatureWeights = None,
    random_state: int = 0,
    progress: bool | None = None,
) -> Projection:
    """Find the directions that show the data's structure, in a few components.

    The arguments from `feature_dims` on are those of every fit: see `FitOptions`.

    Args:
        data: A Dataset or DataArray, backed by Dask or NumPy.
        dims: The sample dimensions. All others, and the variables, make up the features.
        n_components: How many directions to keep. By default p ** 0.8 for p features, at most the rank.
            For PCA, a share such as 0.9 keeps as many as hold that much of the variance.
        method: "nndim" shows clusters and outliers, and "pca" the most variance. "discriminant" separates groups,
            "lpp" keeps nearest rows together, and "mnf" finds what is smooth on a grid.
        estimator: For nnDIM: "robust", which nearly equal rows cannot sway, or "paper".
        n_neighbors: The neighbours of each query row. By default 2 ln(n) and, for nnDIM, more for up to
            5 features; ln(n) for "lpp".
        queries: How many rows ask for their neighbours: "auto", "all" or a count. For nnDIM the neighbours
            always come from all rows. For "discriminant" and "lpp" that many rows are sampled and searched.
        neighbors: The search of nnDIM: "auto", "exact", "cells" or "pynndescent".
    """
    given = FitInput.of(data, dims, locals())
    solver = solver_of(arguments.choice("method", method, Method))
    count, share = _count_or_share(n_components, method)
    options = ProjectionOptions(
        grid_of(given.samples),
        count or 0,
        arguments.choice("estimator", estimator, Estimator),
        arguments.count("n_neighbors", n_neighbors, None),
        arguments.count("queries", queries, "auto", "all", least=2),
        arguments.choice("neighbors", neighbors, Search),
    )
    _require_rank(count, min(given.source.n_features, given.source.n_samples - 1), "at most")
    _require_memory(given.source, count)

    survey, options = _survey_without_copies(solver, given, options)
    variances = principal_range(survey.spectrum)[0]
    _require_rank(count, len(variances), "only")
    persistence = Persistence.of(survey, options.grid.time if solver.SEEKS_NEIGHBOURS else None)
    axes = solver.find_axes(survey, replace(options, window=persistence.window))

    if share is not None:
        count = _count_for_share(survey, variances, share)
    count = count or min(int(np.ceil(survey.n_varying**DEFAULT_POWER - 1e-9)), len(variances))
    standardiser, loadings = _loadings(survey, axes, count)
    report = {"method": method, **survey.report, "rank": len(variances), **axes.report, "n_components": count}
    if solver.SEEKS_NEIGHBOURS:
        report["time_window"] = persistence.window.steps
    surrogates = None if method == "pca" else Surrogates.of(survey, persistence, options)
    information = None
    if axes.information is not None and survey.moments is not None:
        varying = loadings.feature_variances > 0
        information = axes.information * np.outer(varying, varying)
    return Projection(given.layout, standardiser, report, axes.eigenvalues, information, loadings, surrogates)


def project(
    data: Data,
    dims: Names | None = None,
    *,
    n_components: int | float | None = None,
    method: Method = "nndim",
    estimator: Estimator = "robust",
    n_neighbors: int | None = None,
    queries: Queries = "auto",
    neighbors: Search = "auto",
    feature_dims: Names | None = None,
    variables: Names | None = None,
    standardize: bool = True,
    missing: Missing = "auto",
    trim: Trim = "auto",
    by: By = None,
    sample_weights: xr.DataArray | None = None,
    feature_weights: FeatureWeights = None,
    random_state: int = 0,
    progress: bool | None = None,
) -> xr.DataArray:
    """Fit a projection and give each sample's coordinates, lazily. The arguments are those of `fit_projection`."""
    model = fit_projection(**locals())
    model._say_what_was_left_out()
    return model.transform(data)


def _survey_without_copies(
    solver: Solver, given: FitInput, options: ProjectionOptions
) -> tuple[Survey, ProjectionOptions]:
    """The survey, of the original samples if they were multiplied, and the options for their grid."""
    survey = first = solver.take_survey(given, options)
    if len(survey.sample) and (smaller := with_slices_once(given, survey)):  # PCA has no sample, and is not misled
        given, options = smaller, replace(options, grid=grid_of(smaller.samples))
        survey = solver.take_survey(given, options)
    if solver.SEEKS_NEIGHBOURS and (fewer := with_rows_once(given, survey)):
        survey = solver.take_survey(fewer, options)
    if survey is not first:
        left_out = {key: first.report[key] for key in ("rows_masked", "rows_omitted", "rows_trimmed", "rows_wild")}
        survey = replace(survey, report=survey.report | left_out | {"rows_repeated": first.n_rows - survey.n_rows})
    return survey, options


def _count_or_share(n_components: Any, method: Method) -> tuple[int | None, float | None]:
    if not isinstance(n_components, Real) or isinstance(n_components, Integral) or not 0 < float(n_components) < 1:
        return arguments.count("n_components", n_components, None), None
    if method != "pca":
        raise ValueError(
            f"n_components={n_components} is a share of the variance, by which only method='pca' orders its "
            f"components. Give method={method!r} a whole number."
        )
    return None, float(n_components)


def _count_for_share(survey: Survey, variances: Array, share: float) -> int:
    shares = np.cumsum(variances) / survey.variances.sum()
    if shares[-1] < share and "variance_kept" in survey.report:
        raise ValueError(
            f"The data is so large on both sides that only {len(shares):,} components were found. They hold "
            f"{shares[-1]:.1%} of the variance, not n_components={share}. Ask for a larger number of them instead."
        )
    return min(int(np.searchsorted(shares, share)) + 1, len(shares))


def _require_rank(count: int | None, rank: int, qualifier: str) -> None:
    if count is not None and count > rank:
        raise ValueError(f"n_components={count}, but the data's rank is {qualifier} {rank}. Choose 1 to {rank}.")


def _require_memory(source: Source, count: int | None) -> None:
    """Refuse more components than a randomised SVD can hold: it keeps six arrays of twice as many directions."""
    side = min(source.n_samples, source.n_features)
    if count is not None and side > routes.LARGEST_SQUARE:
        Runner(source.is_local).require_memory(
            8 * 6 * side * min(side, 2 * count),
            f"Finding {count:,} components of {source.n_samples:,} samples with {source.n_features:,} features",
            "Lower `n_components`, or coarsen the data.",
        )


def _loadings(survey: Survey, axes: Axes, count: int) -> tuple[Standardiser, Loadings]:
    """The leading axes among the features, each turned so that its largest entry is positive."""
    variances, principal = principal_range(survey.spectrum)
    directions = axes.directions[:, :count]
    covariances = principal @ (variances[:, None] * (principal.T @ directions))
    own_variances = np.vecdot(directions.T, covariances.T)
    is_pca = axes.are_orthonormal and axes.are_uncorrelated  # whose covariances follow from its basis
    standardiser = survey.onto(directions if is_pca else np.hstack([directions, covariances]))  # one pass lifts both
    assert standardiser.basis is not None
    lifted = standardiser.basis
    lifted[survey.variances == 0] = 0
    lifted *= np.tile(peak_signs(lifted[:, :count]), lifted.shape[1] // count)
    basis, covariances = np.ascontiguousarray(lifted[:, :count]), lifted[:, count:]
    return standardiser.reduced(basis), Loadings(
        basis,
        own_variances,
        survey.variances,
        None if axes.are_orthonormal else covariances / own_variances,
        None if axes.are_uncorrelated else covariances.copy(),
    )
