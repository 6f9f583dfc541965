"""The nnDIM and PCA projections."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import numpy as np
import xarray as xr

from daskdim.kernels.frame import RowMap
from daskdim.kernels.information import Estimator, informative_axes, principal_range
from daskdim.kernels.rows import Array, float_type
from daskdim.kernels.spectrum import with_positive_peaks
from daskdim.models import arguments
from daskdim.models.fitting import FitOptions, Problem
from daskdim.models.model import Model
from daskdim.models.samples import Samples, grid_mapping_of
from daskdim.models.variables import Data, Names, decoded
from daskdim.passes.execution import Runner
from daskdim.passes.indexed import require_index_memory
from daskdim.passes.information import estimate_information
from daskdim.passes.plan import Plan, Queries, Search, loading_search, sample_size
from daskdim.passes.survey import SKETCH_RANK, Needs

Method = Literal["nndim", "pca"]


@dataclass(frozen=True, eq=False, repr=False)
class Projection(Model):
    """An orthonormal basis for the standardised features, from `fit_projection`."""

    _eigenvalues: Array
    _information: Array | None

    @property
    def n_components(self) -> int:
        """The number of components."""
        return self._frame.width

    @property
    def components(self) -> Data:
        """The loadings (component, *feature dims) on the standardised features; NaN where masked."""
        return self._per_feature(self._basis.T, ("component",))

    @property
    def eigenvalues(self) -> xr.DataArray:
        """For every direction of the data: about 1 where it is Gaussian, or its variance under PCA."""
        numbers = {"component": np.arange(len(self._eigenvalues))}
        return xr.DataArray(self._eigenvalues.copy(), numbers, "component", "eigenvalue")

    @property
    def information(self) -> xr.DataArray:
        """The estimated information matrix of the standardised features, before its adjustment."""
        if self._information is None:
            why = "method='pca' estimates none" if self._report["method"] == "pca" else "the data is too wide for one"
            raise ValueError(f"This model has no information matrix: {why}. Use `components` and `eigenvalues`.")
        return self._layout.label_square(self._information, self._frame.columns, "information")

    def transform(self, data: Data) -> xr.DataArray:
        """The coordinates (*sample dims, component) of each sample. Lazy on Dask input."""
        samples, count = self._layout.match(data), self.n_components
        dtype = samples.source.dtype
        row_map = RowMap(self._frame, np.asarray, dtype, precision=dtype, shape=(count,))
        return samples.map("projection", row_map, {"component": np.arange(count)})

    def inverse_transform(self, coordinates: xr.DataArray) -> Data:
        """The samples, in the data's form and units, that have these coordinates and no others.

        Args:
            coordinates: As `transform` gives them. Components that are left out count as 0.
        """
        if not isinstance(coordinates, xr.DataArray) or "component" not in coordinates.dims:
            raise ValueError("inverse_transform needs a DataArray with the dimension 'component', as from transform.")
        numbers = coordinates["component"].to_numpy()
        if not np.isin(numbers, range(self.n_components)).all() or len(set(numbers)) < len(numbers):
            raise ValueError(f"Dimension 'component' needs distinct labels from 0 to {self.n_components - 1}.")
        variable = coordinates.variable
        samples = Samples.of(coordinates, [decoded(variable)], [("component",)], grid_mapping_of([variable]))
        dtype = float_type(variable.dtype)
        steps = self._frame.spread(self._basis[:, numbers.astype(int)].T / self._frame.scale).astype(dtype)
        rebuild = _Rebuild(steps, self._frame.spread(self._frame.mean).astype(dtype))
        row_map = RowMap(self._frame.identity(len(numbers)), rebuild, dtype, dtype, (len(self._frame.columns),))
        return self._layout.label_samples("reconstruction", samples, row_map, units=True)

    @property
    def _basis(self) -> Array:
        assert self._frame.basis is not None
        return self._frame.basis

    def _summary(self) -> dict[str, str]:
        facts = {"method": self._report["method"], "components": str(self.n_components), **super()._summary()}
        facts["eigenvalues"] = " ".join(f"{value:.3g}" for value in self._eigenvalues[:6]) + " ..." * (
            len(self._eigenvalues) > 6
        )
        if "recall" in self._report:
            facts["search"] = "{neighbors}, {queries:,} queries, recall {recall:.2f}".format(**self._report)
        return facts


@dataclass(frozen=True, eq=False)
class _Rebuild:
    steps: Array
    mean: Array

    def __call__(self, coordinates: Array) -> Array:
        return coordinates @ self.steps + self.mean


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
    **options: Unpack[FitOptions],
) -> Projection:
    """Find the directions that show clusters and outliers (nnDIM), or those of most variance (PCA).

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
        **options: The arguments of every fit; see `FitOptions`.
    """
    n_components = arguments.count("n_components", n_components, None)
    n_neighbors = arguments.count("n_neighbors", n_neighbors, None)
    queries = arguments.count("queries", queries, "auto", "all", least=2)
    arguments.choice("method", method, Method)
    arguments.choice("estimator", estimator, Estimator)
    arguments.choice("neighbors", neighbors, Search)
    problem = Problem.of(data, dims, options)
    _require_rank(n_components, min(problem.source.n_features, problem.source.n_samples - 1), "at most")
    if method == "nndim" and (queries == "all" or neighbors == "pynndescent"):
        source = problem.source
        require_index_memory(Runner(source.is_local), source.n_samples, min(source.n_features, SKETCH_RANK), 0.1)

    with loading_search(neighbors, problem.source.n_samples) if method == "nndim" else nullcontext():
        survey = problem.survey(Needs(sample_size(queries) if method == "nndim" else 0, False, n_components or 0))
    eigenvalues, axes = principal_range(survey.spectrum)
    _require_rank(n_components, len(eigenvalues), "only")
    report: dict[str, Any] = {"method": method, **survey.report, "rank": len(eigenvalues)}
    information = None
    if method == "nndim":
        plan = Plan.of(survey, estimator, n_neighbors, queries, neighbors, problem.settings.seed)
        information, measured = estimate_information(survey, plan)
        eigenvalues, axes = informative_axes(information, survey.spectrum, survey.n_varying)
        report |= measured
    report["n_components"] = n_components or min(int(np.ceil(survey.n_varying**0.8 - 1e-9)), len(eigenvalues))
    basis = survey.lift(axes[:, : report["n_components"]])
    if survey.moments is None:
        information = None
    else:
        varying = problem.settings.scaling.take(survey.features.columns).varying(
            survey.moments.mean, survey.moments.variance
        )
        basis[~varying] = 0
        information = None if information is None else information * np.outer(varying, varying)
    frame = survey.features.reduced(with_positive_peaks(basis))
    return Projection(problem.layout, frame, report, eigenvalues, information)


def _require_rank(n_components: int | None, rank: int, qualifier: str) -> None:
    if n_components is not None and n_components > rank:
        raise ValueError(f"n_components={n_components}, but the data's rank is {qualifier} {rank}. Choose 1 to {rank}.")
