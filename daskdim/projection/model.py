"""A fitted projection."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import xarray as xr

from daskdim.core.rows import Array, State, float_type
from daskdim.core.standardiser import RowMap
from daskdim.labelled.samples import Samples, grid_mapping_of
from daskdim.labelled.variables import Data, decoded
from daskdim.model.base import Model


@dataclass(frozen=True, eq=False, repr=False)
class Projection(Model):
    """An orthonormal basis for the standardised features, from `fit_projection`."""

    _eigenvalues: Array
    _information: Array | None

    @property
    def n_components(self) -> int:
        """The number of components."""
        return self._standardiser.width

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
        return self._layout.label_square(self._information, self._standardiser.columns, "information")

    def transform(self, data: Data) -> xr.DataArray:
        """The coordinates (*sample dims, component) of each sample. Lazy on Dask input."""
        samples, count = self._samples(data), self.n_components
        dtype = samples.source.dtype
        row_map = RowMap(self._standardiser, np.asarray, dtype, precision=dtype, shape=(count,))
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
        steps = self._standardiser.spread(self._basis[:, numbers.astype(int)].T / self._standardiser.scale).astype(
            dtype
        )
        rebuild = _Rebuild(steps, self._standardiser.spread(self._standardiser.mean).astype(dtype))
        row_map = RowMap(
            self._standardiser.identity(len(numbers)), rebuild, dtype, dtype, (len(self._standardiser.columns),)
        )
        return self._layout.label_samples("reconstruction", samples, row_map, units=True)

    @property
    def _basis(self) -> Array:
        assert self._standardiser.basis is not None
        return self._standardiser.basis

    def _state(self) -> State:
        return super()._state() | {"eigenvalues": self._eigenvalues, "information": self._information}

    @classmethod
    def _from_state(cls, state: State) -> Projection:
        return cls(*cls._shared_parts(state), state["eigenvalues"], state["information"])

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
