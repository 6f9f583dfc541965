"""Fitted clusters."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from daskdim.blocks.windows import WindowMap, apply_windows
from daskdim.clustering.kmeans import precision_of
from daskdim.clustering.partition import LABEL, Cluster, Partition
from daskdim.clustering.smoothing import Smoothing
from daskdim.core.rows import State
from daskdim.core.standardiser import RowMap
from daskdim.labelled.variables import Data
from daskdim.model.base import Model


@dataclass(frozen=True, eq=False, repr=False)
class Clustering(Model):
    """Clusters that each have their own distance, from `fit_clusters`. They are numbered from 0, largest first."""

    _partition: Partition
    _smoothing: Smoothing | None = None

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
        standardiser, means = self._standardiser, self._partition.means
        if self._smoothing is not None:
            means = self._smoothing.centres
        elif standardiser.basis is not None:
            means = means @ standardiser.basis.T
        return self._per_feature(means / standardiser.scale + standardiser.mean, ("cluster",), units=True)

    def predict(self, data: Data) -> xr.DataArray:
        """Each sample's cluster, or -1 where it has no answer. Lazy on Dask input."""
        samples = self._samples(data)
        if self._smoothing is not None:
            election = self._smoothing.election(self._partition, samples)
            votes = RowMap(self._standardiser, election.votes, np.uint8, shape=(self.n_clusters,), missing=0)
            window_map = WindowMap(votes, election.labels, election.reach, LABEL)
            return samples.label("cluster", apply_windows("cluster", samples.source, window_map))
        labels = self._partition.for_rows(samples.source.n_samples).labels
        precision = precision_of(self._standardiser, samples.source.dtype)
        return samples.map("cluster", RowMap(self._standardiser, labels, LABEL, precision, missing=-1))

    def score(self, data: Data) -> xr.DataArray:
        """Each sample's squared distance under its own cluster, or NaN where it has no answer. Lazy on Dask input."""
        samples = self._samples(data)
        if self._smoothing is not None:
            election = self._smoothing.election(self._partition, samples)
            all_scores = RowMap(self._standardiser, election.all_scores, np.float32, shape=(self.n_clusters,))
            window_map = WindowMap(all_scores, election.own_scores, election.reach, samples.source.dtype)
            return samples.label("score", apply_windows("score", samples.source, window_map))
        scores = self._partition.for_rows(samples.source.n_samples).scores
        return samples.map("score", RowMap(self._standardiser, scores, samples.source.dtype))

    @property
    def _reach(self) -> dict[str, int]:
        """Along each dimension of the window, how many samples to either side can change a label."""
        return {} if self._smoothing is None else self._smoothing.window.reaches

    def _state(self) -> State:
        state = super()._state() | {"clusters": [cluster.state() for cluster in self._partition.clusters]}
        return state if self._smoothing is None else state | {"smoothing": self._smoothing.state()}

    @classmethod
    def _from_state(cls, state: State) -> Clustering:
        smoothing = Smoothing.from_state(state["smoothing"]) if "smoothing" in state else None
        return cls(*cls._shared_parts(state), Partition(tuple(map(Cluster.from_state, state["clusters"]))), smoothing)

    def _summary(self) -> dict[str, str]:
        report, sizes = self._report, self._report["cluster_sizes"]
        widths = self._smoothing and self._smoothing.window.widths
        return {
            "metric": f"{report['metric']}, order {self.order}, {report['scaling']} scaling",
            "clusters": f"{len(sizes)}, of {sizes[-1]:,} to {sizes[0]:,} rows",
            **({"smoothed": ", ".join(f"{dim}: {width}" for dim, width in widths.items())} if widths else {}),
            **super()._summary(),
            "converged": f"{'yes' if report['converged'] else 'no'} ({report['ending']})",
        }
