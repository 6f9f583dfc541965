"""Neighbours from pynndescent's graph of all rows."""

import threading
from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Rows, Sized
from daskdim.neighbours.exact import Neighbours, TimeWindow, first_of_copies, squared_distances

_ONE_BUILD_AT_A_TIME = threading.Lock()  # concurrent builds can abort the process


@dataclass(frozen=True, eq=False)
class DescentIndex(Sized):
    """Centred float32 `rows` by ascending position, and the `graph` of their candidates.

    It answers for its own rows only, by look-up: pynndescent's `query` is not safe under threads.
    """

    rows: Rows
    graph: Array
    window: TimeWindow

    @staticmethod
    def of(rows: Rows, k: int, seed: int, window: TimeWindow) -> DescentIndex:
        rows = rows.take(rows.ascending_order())
        kept = np.flatnonzero(first_of_copies(rows, k + window.size))
        with _ONE_BUILD_AT_A_TIME:
            from pynndescent import NNDescent

            # One job, since the graph depends on their number. Short lists descend poorly.
            size = min(max(k + window.size, 20), len(kept))
            built = NNDescent(rows.values[kept], n_neighbors=size, random_state=seed % 2**32, n_jobs=1)
            found = built.neighbor_graph[0]
        graph = np.full((len(rows), size), -1, np.int32)  # a surplus copy has no direction to show
        graph[kept] = np.append(kept, -1)[found]
        return DescentIndex(rows, graph, window)

    def search(self, queries: Rows, k: int) -> Neighbours:
        own = np.searchsorted(self.rows.positions, queries.positions)
        targets = np.sort(self.graph[own], axis=1)
        values = self.rows.values
        distances = squared_distances(values, own.repeat(targets.shape[1]), values, targets.ravel())
        is_barred = self.window.holds(queries.positions[:, None], self.rows.positions[targets])
        distances = np.where((targets < 0) | is_barred, np.inf, distances.reshape(targets.shape))
        distances[(targets < 0).all(axis=1)], targets = 0, np.where(targets < 0, own[:, None], targets)
        best = np.argsort(distances, axis=1, kind="stable")[:, :k]
        return Neighbours(np.take_along_axis(distances, best, 1), np.take_along_axis(targets, best, 1))
