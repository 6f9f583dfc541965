"""Fitted clusters."""

from __future__ import annotations

from dataclasses import dataclass

import xarray as xr

from daskdim.clustering.kmeans import precision_of
from daskdim.clustering.partition import LABEL, Cluster, Partition
from daskdim.core.rows import State
from daskdim.core.standardiser import RowMap
from daskdim.labelled.variables import Data
from daskdim.model.base import Model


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
        means, basis = self._partition.means, self._standardiser.basis
        standardised = means if basis is None else means @ basis.T
        return self._per_feature(
            standardised / self._standardiser.scale + self._standardiser.mean, ("cluster",), units=True
        )

    def predict(self, data: Data) -> xr.DataArray:
        """Each sample's cluster, or -1 where it has no answer. Lazy on Dask input."""
        samples = self._samples(data)
        precision = precision_of(self._standardiser, samples.source.dtype)
        return samples.map(
            "cluster",
            RowMap(
                self._standardiser,
                self._partition.for_rows(samples.source.n_samples).labels,
                LABEL,
                precision,
                missing=-1,
            ),
        )

    def score(self, data: Data) -> xr.DataArray:
        """Each sample's squared distance under its own cluster, or NaN where it has no answer. Lazy on Dask input."""
        samples = self._samples(data)
        return samples.map(
            "score",
            RowMap(self._standardiser, self._partition.for_rows(samples.source.n_samples).scores, samples.source.dtype),
        )

    def _state(self) -> State:
        return super()._state() | {"clusters": [cluster.state() for cluster in self._partition.clusters]}

    @classmethod
    def _from_state(cls, state: State) -> Clustering:
        return cls(*cls._shared_parts(state), Partition(tuple(map(Cluster.from_state, state["clusters"]))))

    def _summary(self) -> dict[str, str]:
        report, sizes = self._report, self._report["cluster_sizes"]
        return {
            "metric": f"{report['metric']}, order {self.order}, {report['scaling']} scaling",
            "clusters": f"{len(sizes)}, of {sizes[-1]:,} to {sizes[0]:,} rows",
            **super()._summary(),
            "converged": f"{'yes' if report['converged'] else 'no'} ({report['ending']})",
        }
