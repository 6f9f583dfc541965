"""K-means under each cluster's own distance."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Unpack

import xarray as xr

from daskdim.kernels.cluster_shapes import ClusterScaling
from daskdim.kernels.frame import RowMap
from daskdim.kernels.kmeans import precision_of
from daskdim.kernels.partition import LABEL, Partition
from daskdim.kernels.weights import Order, QuadraticMetric
from daskdim.models import arguments
from daskdim.models.fitting import FitOptions, Problem
from daskdim.models.metrics import Metric
from daskdim.models.model import Model
from daskdim.models.variables import Data, Names
from daskdim.passes.clustering import Recipe, find_clusters, within_range
from daskdim.passes.survey import Needs


@dataclass(frozen=True, eq=False, repr=False)
class Clustering(Model):
    """Clusters that each have their own distance, from `fit_clusters`. They are numbered from 0, largest first."""

    _partition: Partition

    @property
    def n_clusters(self) -> int:
        """The number of clusters."""
        return len(self._partition.clusters)

    @property
    def order(self) -> int:
        """The order k: 1 for Euclidean and the rank for Mahalanobis. A cluster of lower rank uses its rank."""
        return self._report["order"]

    @property
    def centers(self) -> Data:
        """Each cluster's mean (cluster, *feature dims), in the form and units of the data; NaN where masked."""
        means, basis = self._partition.means, self._frame.basis
        standardised = means if basis is None else means @ basis.T
        return self._per_feature(standardised / self._frame.scale + self._frame.mean, ("cluster",), units=True)

    def predict(self, data: Data) -> xr.DataArray:
        """Each sample's cluster, or -1 where it has no answer. Lazy on Dask input."""
        samples = self._layout.match(data)
        precision = precision_of(self._frame, samples.source.dtype)
        return samples.map("cluster", RowMap(self._frame, self._partition.labels, LABEL, precision, missing=-1))

    def score(self, data: Data) -> xr.DataArray:
        """Each sample's squared distance under its own cluster, or NaN where it has no answer. Lazy on Dask input."""
        samples = self._layout.match(data)
        return samples.map("score", RowMap(self._frame, self._partition.scores, samples.source.dtype))

    def _summary(self) -> dict[str, str]:
        report, sizes = self._report, self._report["cluster_sizes"]
        return {
            "metric": f"{report['metric']}, order {self.order}, {report['scaling']} scaling",
            "clusters": f"{len(sizes)}, of {sizes[-1]:,} to {sizes[0]:,} rows",
            **super()._summary(),
            "converged": f"{'yes' if report['converged'] else 'no'} ({report['ending']})",
        }


def fit_clusters(
    data: Data,
    dims: Names | None = None,
    *,
    n_clusters: int,
    metric: QuadraticMetric = "simplicial",
    order: Order = "auto",
    scaling: ClusterScaling = "volume",
    n_init: int = 10,
    max_iter: int = 300,
    tol: float = 1e-3,
    **options: Unpack[FitOptions],
) -> Clustering:
    """Fit K-means in which each cluster has its own distance, and so its own shape.

    Args:
        data: A Dataset or DataArray, backed by Dask or NumPy.
        dims: The sample dimensions. All others, and the variables, make up the features.
        n_clusters: How many clusters to find.
        metric: "simplicial", "minimal_variance", "mahalanobis" or "euclidean" (plain K-means).
        order: From 1 (round clusters) to the rank (any ellipsoid), for the first two metrics. "auto" is
            twice the root of the rank, less for few rows; for minimal variance it is 4.
        scaling: "volume" gives every cluster's distance the same unit volume. Under "paper" every
            cluster has the same mean score, and the widest can swallow the others.
        n_init: How many starts to try on the sample.
        max_iter: The most iterations on the sample, and again the most passes over the archive.
        tol: The passes end once one changes the mean score by less than this share. With 0 they go on
            until no row changes cluster, as a fit always does where the sample holds every row.
        **options: The arguments of every fit; see `FitOptions`.
    """
    settings = Metric(arguments.choice("metric", metric, QuadraticMetric), order).checked()
    recipe = Recipe(
        arguments.count("n_clusters", n_clusters),
        metric,
        settings.order,
        arguments.choice("scaling", scaling, ClusterScaling),
        arguments.count("n_init", n_init),
        arguments.count("max_iter", max_iter),
        0.0 if tol == 0 else arguments.between("tol", tol, 0, 1),
    )
    problem = Problem.of(data, dims, options)
    source = problem.source
    if n_clusters > source.n_samples:
        raise ValueError(
            f"n_clusters={n_clusters}, but the data has only {source.n_samples:,} samples. "
            "Choose fewer clusters, and check that `dims` names the samples."
        )
    survey = within_range(problem.survey(Needs(recipe.sample_size(source.n_features), is_chaotic=True)))
    partition, facts = find_clusters(survey, recipe, float(source.rounding.max()), problem.settings.seed)
    report = {"n_clusters": recipe.n_clusters, "metric": metric, "scaling": scaling, "n_init": recipe.n_init}
    return Clustering(problem.layout, survey.model_frame(), report | facts | survey.report, partition)
