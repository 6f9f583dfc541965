"""scikit-learn estimators for tables in memory. Each keeps the daskdim model that it fitted as `model_`."""

from typing import Any, Literal, Self

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, ClusterMixin, OutlierMixin, TransformerMixin
from sklearn.utils import Tags, check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from daskdim.clustering.fit import fit_clusters
from daskdim.clustering.shapes import ClusterScaling
from daskdim.core import arguments
from daskdim.core.axis_weights import Order, QuadraticMetric
from daskdim.core.rows import Array
from daskdim.distance.fit import fit_distance, fit_for_own_rows
from daskdim.distance.metrics import MetricName
from daskdim.model.fitting import Trim
from daskdim.projection.fit import Method, fit_projection
from daskdim.projection.nndim.information import Estimator
from daskdim.projection.nndim.plan import Queries, Search
from daskdim.survey.gaps import FEWEST_ROWS

__all__ = ["Clusterer", "OutlierDetector", "Projector"]

Seed = int | np.random.RandomState | None
ThresholdRows = Literal["fitted", "new"]

_DTYPES = [np.float64, np.float32]


class _TableEstimator(BaseEstimator):
    """Turns scikit-learn's tables and parameters into daskdim's."""

    def _rows(self, X: ArrayLike, *, fitting: bool = False) -> xr.DataArray:
        if not fitting:
            check_is_fitted(self, "model_")
        values = validate_data(self, X, reset=fitting, dtype=_DTYPES, ensure_min_samples=FEWEST_ROWS if fitting else 1)
        return xr.DataArray(values, dims=("sample", "feature"))

    def _options(self) -> dict[str, Any]:
        options = self.get_params()
        if not isinstance(options["random_state"], int | np.integer):
            options["random_state"] = check_random_state(options["random_state"]).randint(2**31 - 1)
        return options | {"dims": "sample", "progress": False}


class Projector(ClassNamePrefixFeaturesOutMixin, TransformerMixin, _TableEstimator):
    """A projection as a transformer. Its parameters are those of `daskdim.fit_projection`, and "mnf" needs a grid.

    Attributes:
        model_ (Projection): The fitted model.
        components_ (ndarray): The loadings (n_components, n_features) on the standardised features.
        eigenvalues_ (ndarray): One for every direction of the data, in descending order.
        explained_variance_ratio_ (ndarray): Each component's share of the variance.
        n_components_ (int): The number of components.
    """

    def __init__(
        self,
        n_components: int | float | None = None,
        *,
        method: Method = "nndim",
        estimator: Estimator = "robust",
        n_neighbors: int | None = None,
        queries: Queries = "auto",
        neighbors: Search = "auto",
        standardize: bool = True,
        trim: Trim = "auto",
        random_state: Seed = 0,
    ) -> None:
        self.n_components = n_components
        self.method = method
        self.estimator = estimator
        self.n_neighbors = n_neighbors
        self.queries = queries
        self.neighbors = neighbors
        self.standardize = standardize
        self.trim = trim
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Find the projection of the rows of `X`. `y` is ignored."""
        self.model_ = fit_projection(self._rows(X, fitting=True), **self._options())
        self.components_ = np.asarray(self.model_.components)
        self.eigenvalues_ = self.model_.eigenvalues.to_numpy()
        self.explained_variance_ratio_ = self.model_.explained_variance_ratio.to_numpy()
        self.n_components_ = self._n_features_out = self.model_.n_components
        return self

    def transform(self, X: ArrayLike) -> Array:
        """The coordinates (n_samples, n_components) of the rows."""
        rows = self._rows(X)
        return self.model_.transform(rows).to_numpy()

    def inverse_transform(self, X: ArrayLike) -> Array:
        """The rows (n_samples, n_features) that have these coordinates and no others."""
        check_is_fitted(self, "model_")
        coordinates = xr.DataArray(check_array(X, dtype=_DTYPES), dims=("sample", "component"))
        return np.asarray(self.model_.inverse_transform(coordinates))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class OutlierDetector(OutlierMixin, _TableEstimator):
    """A distance as an outlier detector. Its other parameters are those of `daskdim.fit_distance`.

    Args:
        contamination: The share of rows to flag.
        threshold_for: Whether that is a share of the "fitted" rows, as in scikit-learn's own detectors, or of
            "new" rows from the same source, which score higher.

    Attributes:
        model_ (Distance): The fitted model.
        offset_ (float): The negated threshold, so that `decision_function` is `score_samples - offset_`.
    """

    def __init__(
        self,
        metric: MetricName = "simplicial",
        *,
        order: Order = "auto",
        contamination: float = 0.01,
        threshold_for: ThresholdRows = "fitted",
        delta: float = 2,
        n_simplices: int = 10_000,
        n_neighbors: int = 10,
        max_reference: int = 1_000_000,
        standardize: bool = True,
        trim: Trim = "auto",
        random_state: Seed = 0,
    ) -> None:
        self.metric = metric
        self.order = order
        self.contamination = contamination
        self.threshold_for = threshold_for
        self.delta = delta
        self.n_simplices = n_simplices
        self.n_neighbors = n_neighbors
        self.max_reference = max_reference
        self.standardize = standardize
        self.trim = trim
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Fit the distance and its threshold to the rows of `X`. `y` is ignored."""
        rows, options = self._rows(X, fitting=True), self._options()
        share = arguments.between("contamination", options.pop("contamination"), 0, 1)
        if arguments.choice("threshold_for", options.pop("threshold_for"), ThresholdRows) == "new":
            self.model_ = fit_distance(rows, contamination=share, **options)
        else:
            self.model_ = fit_for_own_rows(rows, contamination=share, **options)
        assert self.model_.threshold is not None
        self.offset_ = -self.model_.threshold
        return self

    def score_samples(self, X: ArrayLike) -> Array:
        """The negated scores: as everywhere in scikit-learn, the lower, the more unusual."""
        rows = self._rows(X)
        return -self.model_.score(rows).to_numpy().astype(float)

    def decision_function(self, X: ArrayLike) -> Array:
        """Negative for outliers."""
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> Array:
        """-1 for outliers, and 1 for the other rows."""
        return np.where(self.decision_function(X) < 0, -1, 1)


class Clusterer(ClusterMixin, _TableEstimator):
    """K-means under each cluster's own distance. Its parameters are those of `daskdim.fit_clusters`.

    Attributes:
        model_ (Clustering): The fitted model.
        labels_ (ndarray): Each fitted row's cluster.
        cluster_centers_ (ndarray): The means (n_clusters, n_features), in the units of `X`.
        n_clusters_ (int): The number of clusters.
        n_iter_ (int): The iterations of the chosen start.
    """

    def __init__(
        self,
        n_clusters: int | Literal["auto"] = 8,
        *,
        metric: QuadraticMetric = "simplicial",
        order: Order = "auto",
        scaling: ClusterScaling = "volume",
        n_init: int = 10,
        max_iter: int = 300,
        tol: float = 1e-3,
        standardize: bool = True,
        trim: Trim = "auto",
        random_state: Seed = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.metric = metric
        self.order = order
        self.scaling = scaling
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.standardize = standardize
        self.trim = trim
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Cluster the rows of `X`. `y` is ignored."""
        rows = self._rows(X, fitting=True)
        self.model_ = fit_clusters(rows, **self._options())
        self.labels_ = self.model_.predict(rows).to_numpy()
        self.cluster_centers_ = np.asarray(self.model_.centers)
        self.n_clusters_ = self.model_.n_clusters
        self.n_iter_ = sum(self.model_.report[key] for key in ("sample_iterations", "archive_iterations"))
        return self

    def predict(self, X: ArrayLike) -> Array:
        """Each row's cluster."""
        rows = self._rows(X)
        return self.model_.predict(rows).to_numpy()

    def score(self, X: ArrayLike, y: object = None) -> float:
        """The negated sum of the rows' squared distances under their own clusters. `y` is ignored."""
        rows = self._rows(X)
        return -float(self.model_.score(rows).sum(dtype=float))
