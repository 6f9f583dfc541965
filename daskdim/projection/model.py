"""A fitted projection."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr

from daskdim.core.rows import Array, State, float_type
from daskdim.core.standardiser import RowMap
from daskdim.labelled.cf import grid_mapping_of
from daskdim.labelled.decoding import decoded
from daskdim.labelled.samples import Samples
from daskdim.labelled.variables import Data
from daskdim.model.base import Model
from daskdim.projection.loadings import Loadings
from daskdim.projection.pca import count_distinct
from daskdim.projection.significance import Surrogates

_TOO_OLD = "This model was saved without the variances that {} needs. Fit it again with this release."


@dataclass(frozen=True, eq=False, repr=False)
class Projection(Model):
    """A linear map from the standardised features to a few components, from `fit_projection`."""

    _eigenvalues: Array
    _information: Array | None
    _loadings: Loadings | None  # None, like the next, in a model of format 1
    _surrogates: Surrogates | None
    _is_rotated: bool = False

    @property
    def n_components(self) -> int:
        """The number of components."""
        return self._standardiser.width

    @property
    def components(self) -> Data:
        """The loadings (component, *feature dims) on the standardised features; NaN where masked.

        They are what `transform` multiplies by, and are orthonormal for nnDIM and PCA. After `rotated`, they are the
        patterns that `inverse_transform` adds up, each of length 1.
        """
        return self._per_feature((self._patterns if self._is_rotated else self._basis).T, ("component",))

    @property
    def correlations(self) -> Data:
        """Each fitted feature's correlation with each component, shaped like `components`; NaN if it is constant."""
        return self._per_feature(self._stored_loadings("correlations").correlations.T, ("component",))

    @property
    def eigenvalues(self) -> xr.DataArray:
        """One for every direction of the data, descending.

        For PCA it is the variance, with divisor n, as it is for the components of a `rotated` model.
        For the other methods it is near 1 where the data has no structure: see `n_significant`.
        """
        return _per_component(self._eigenvalues, "eigenvalue")

    @property
    def explained_variance_ratio(self) -> xr.DataArray:
        """The share of the standardised features' total variance that each component rebuilds."""
        if self._loadings is None and self._report["method"] == "pca":
            shares = self._eigenvalues / self._eigenvalues.sum() * self._report.get("variance_kept", 1)
        else:
            shares = self._stored_loadings("explained_variance_ratio").explained
        return _per_component(shares[: self.n_components], "explained_variance_ratio")

    @property
    def n_significant(self) -> int:
        """How many leading eigenvalues are more than chance. That can be more than `n_components`.

        For PCA, those that are distinct by North's rule. For the other methods, those above `gaussian_level`.
        """
        if self._report["method"] == "pca" and not self._is_rotated:
            return count_distinct(self._eigenvalues, self._report["rows_used"])
        return int(np.count_nonzero(self._eigenvalues > self.gaussian_level))

    @cached_property
    def gaussian_level(self) -> float:
        """What the leading eigenvalue stays below on Gaussian data of this size, spectrum and persistence.

        The first use fits a few surrogates, which takes up to a few seconds and reads no data.
        """
        if self._is_rotated:
            raise ValueError("Rotation mixes the components. Ask the model before `rotated()` which are significant.")
        if self._report["method"] == "pca":
            raise ValueError("The variances of method='pca' have no Gaussian level. Use `n_significant`.")
        if self._surrogates is None:
            raise ValueError(_TOO_OLD.format("n_significant"))
        return self._surrogates.level(self._report["method"], self._report["random_state"])

    @property
    def information(self) -> xr.DataArray:
        """The estimated information matrix of the standardised features, before its adjustment."""
        if self._information is None:
            method = self._report["method"]
            why = "the data is too wide for one" if method == "nndim" else f"method={method!r} estimates none"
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
            coordinates: As `transform` gives them. Components that are left out count as 0, so
                `coordinates.sel(component=0)` gives the first mode alone.
        """
        if not isinstance(coordinates, xr.DataArray) or "component" not in {*coordinates.dims, *coordinates.coords}:
            raise ValueError("inverse_transform needs a DataArray with the dimension 'component', as from transform.")
        if "component" not in coordinates.dims:  # one was selected
            coordinates = coordinates.expand_dims("component", axis=-1)
        numbers = coordinates["component"].to_numpy()
        if not np.isin(numbers, range(self.n_components)).all() or len(set(numbers)) < len(numbers):
            raise ValueError(f"Dimension 'component' needs distinct labels from 0 to {self.n_components - 1}.")
        variable = coordinates.variable
        samples = Samples.of(coordinates, [decoded(variable)], [("component",)], grid_mapping_of([variable]))
        dtype = float_type(variable.dtype)
        features = self._standardiser
        steps = features.spread(self._patterns[:, numbers.astype(int)].T / features.scale).astype(dtype)
        rebuild = _Rebuild(steps, features.spread(features.mean).astype(dtype))
        row_map = RowMap(features.identity(len(numbers)), rebuild, dtype, dtype, (len(features.columns),))
        return self._uncentred(self._layout.label_samples("reconstruction", samples, row_map, units=True), coordinates)

    def rotated(self) -> Projection:
        """A new model whose components are turned by varimax, so that each pattern has few large loadings.

        The new components are uncorrelated, descend in variance, and together rebuild what the old ones did.
        """
        loadings = self._stored_loadings("rotated()").rotated()
        return replace(
            self,
            _standardiser=self._standardiser.reduced(loadings.basis),
            _report=self._report | {"rotation": "varimax"},
            _eigenvalues=loadings.variances,
            _loadings=loadings,
            _is_rotated=True,
        )

    @property
    def _basis(self) -> Array:
        assert self._standardiser.basis is not None
        return self._standardiser.basis

    @property
    def _patterns(self) -> Array:
        return self._basis if self._loadings is None else self._loadings.patterns

    def _stored_loadings(self, wanted: str) -> Loadings:
        if self._loadings is None:
            raise ValueError(_TOO_OLD.format(wanted))
        return self._loadings

    def _state(self) -> State:
        return super()._state() | {
            "eigenvalues": self._eigenvalues,
            "information": self._information,
            "loadings": self._loadings and self._loadings.state(),
            "surrogates": self._surrogates and self._surrogates.state(),
            "is_rotated": self._is_rotated,
        }

    @classmethod
    def _from_state(cls, state: State) -> Projection:
        layout, standardiser, report = cls._shared_parts(state)
        assert standardiser.basis is not None
        loadings, surrogates = state.get("loadings"), state.get("surrogates")
        return cls(
            layout,
            standardiser,
            report,
            state["eigenvalues"],
            state["information"],
            Loadings.from_state(loadings, standardiser.basis) if loadings else None,
            Surrogates.from_state(surrogates) if surrogates else None,
            state.get("is_rotated", False),
        )

    def _summary(self) -> dict[str, str]:
        method = self._report["method"] + ", rotated" * self._is_rotated
        facts = {"method": method, "components": str(self.n_components), **super()._summary()}
        facts["eigenvalues"] = " ".join(f"{value:.3g}" for value in self._eigenvalues[:6]) + " ..." * (
            len(self._eigenvalues) > 6
        )
        if "recall" in self._report:
            facts["search"] = "{neighbors}, {queries:,} queries, recall {recall:.2f}".format(**self._report)
        return facts


def _per_component(values: Array, name: str) -> xr.DataArray:
    return xr.DataArray(values.copy(), {"component": np.arange(len(values))}, "component", name)


@dataclass(frozen=True, eq=False)
class _Rebuild:
    steps: Array
    mean: Array

    def __call__(self, coordinates: Array) -> Array:
        return coordinates @ self.steps + self.mean
