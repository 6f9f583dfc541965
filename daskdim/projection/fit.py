"""Fits a projection."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any, Literal

import numpy as np
import xarray as xr

from daskdim.blocks.execution import Runner
from daskdim.core import arguments
from daskdim.core.spectrum import with_positive_peaks
from daskdim.labelled.variables import Data, Names
from daskdim.model.fitting import By, FeatureWeights, FitInput, Trim
from daskdim.projection.model import Projection
from daskdim.projection.nndim.estimate import estimate_information
from daskdim.projection.nndim.indexed import require_index_memory
from daskdim.projection.nndim.information import Estimator, informative_axes, principal_range
from daskdim.projection.nndim.plan import Plan, Queries, Search, loading_search, sample_size
from daskdim.survey.gaps import Missing
from daskdim.survey.survey import SKETCH_RANK

Method = Literal["nndim", "pca"]


def fit_projection(
    data: Data,
    dims: Names | None = None,
    *,
    n_components: int | None = None,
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
    """Find the directions that show clusters and outliers (nnDIM), or those of most variance (PCA).

    The arguments from `feature_dims` on are those of every fit: see `FitOptions`.

    Args:
        data: A Dataset or DataArray, backed by Dask or NumPy.
        dims: The sample dimensions. All others, and the variables, make up the features.
        n_components: How many directions to keep. By default p ** 0.8 for p features, at most the rank.
        method: "nndim" or "pca".
        estimator: "robust", which nearly equal rows cannot sway, or "paper".
        n_neighbors: The neighbours of each query row. By default 2 ln(n), and more for up to 5 features.
        queries: How many rows ask for their neighbours: "auto", "all" or a count. The neighbours
            always come from all rows.
        neighbors: The search: "auto", "exact", "cells" or "pynndescent".
    """
    given = FitInput.of(data, dims, locals())
    n_components = arguments.count("n_components", n_components, None)
    n_neighbors = arguments.count("n_neighbors", n_neighbors, None)
    queries = arguments.count("queries", queries, "auto", "all", least=2)
    arguments.choice("method", method, Method)
    arguments.choice("estimator", estimator, Estimator)
    arguments.choice("neighbors", neighbors, Search)
    _require_rank(n_components, min(given.source.n_features, given.source.n_samples - 1), "at most")
    if method == "nndim" and (queries == "all" or neighbors == "pynndescent"):
        source = given.source
        require_index_memory(Runner(source.is_local), source.n_samples, min(source.n_features, SKETCH_RANK), 0.1)

    with loading_search(neighbors, given.source.n_samples) if method == "nndim" else nullcontext():
        survey = given.survey(
            sample_size=sample_size(queries) if method == "nndim" else 0, residual=False, rank=n_components or 0
        )
    eigenvalues, axes = principal_range(survey.spectrum)
    _require_rank(n_components, len(eigenvalues), "only")
    report: dict[str, Any] = {"method": method, **survey.report, "rank": len(eigenvalues)}
    information = None
    if method == "nndim":
        plan = Plan.of(survey, estimator, n_neighbors, queries, neighbors, given.options.seed)
        information, measured = estimate_information(survey, plan)
        eigenvalues, axes = informative_axes(information, survey.spectrum, survey.n_varying)
        report |= measured
    report["n_components"] = n_components or min(int(np.ceil(survey.n_varying**0.8 - 1e-9)), len(eigenvalues))
    basis = survey.lift(axes[:, : report["n_components"]])
    if survey.moments is None:
        information = None
    else:
        varying = given.options.scaling.take(survey.features.columns).varying(
            survey.moments.mean, survey.moments.variance
        )
        basis[~varying] = 0
        information = None if information is None else information * np.outer(varying, varying)
    standardiser = survey.features.reduced(with_positive_peaks(basis))
    return Projection(given.layout, standardiser, report, eigenvalues, information)


def project(
    data: Data,
    dims: Names | None = None,
    *,
    n_components: int | None = None,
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


def _require_rank(n_components: int | None, rank: int, qualifier: str) -> None:
    if n_components is not None and n_components > rank:
        raise ValueError(f"n_components={n_components}, but the data's rank is {qualifier} {rank}. Choose 1 to {rank}.")
