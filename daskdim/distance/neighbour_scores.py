"""Outlier scores from the nearest fitted rows: their distances ("knn") or relative densities ("slof")."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from daskdim.core.rows import Array, Rows, Sized, State, tiles
from daskdim.core.spectrum import Spectrum
from daskdim.distance.detector import Baseline, DistanceOptions, Facts, RequireMemory
from daskdim.neighbours.exact import EXACT_ROWS, ExactIndex, Index

RECALL = 0.99  # a missed neighbour is replaced by the next nearest, so the scores err far less than 1%
MOST_NEIGHBORS = 2000  # the papers use 10, and each row's search takes time in proportion
VALUE_BYTES = 32  # a reference row's value: in the sample and its merge, in float64, and twice in the index
NEIGHBOUR_BYTES = 48  # a neighbour's distance and index, and the copies that sorting them takes
SEARCHED_AT_ONCE = 1 << 20  # neighbours, so that memory does not grow with their number for each row
CELL_ROWS = 1 << 16  # the rows that place the cells' centres: some 60 for each cell of the largest default index


@dataclass(frozen=True, eq=False)
class NeighbourScore(Sized):
    """Scores by the `k` nearest rows of `reference` (in units of `unit`), found in cells if there are `centres`.

    For "slof", `radii` (n, k) has each reference row's distances to its own neighbours. A distance
    below `tiny` counts as the `typical` one of its rank, so that repeated rows have a finite density.
    """

    reference: Array
    unit: float
    k: int
    axes: Array | None = None
    centres: Array | None = None
    reach: float = 1.0
    radii: Array | None = None
    typical: Array | None = None
    tiny: float = 0.0

    tile_elements: ClassVar[int] = 1 << 21

    @staticmethod
    def plan(options: DistanceOptions, n_rows: int, width: int, require_memory: RequireMemory) -> int:
        rows = min(n_rows, options.max_reference)
        k = min(options.n_neighbors, rows - 1)
        if k > MOST_NEIGHBORS:
            raise ValueError(
                f"n_neighbors={options.n_neighbors:,} among {rows:,} rows means {rows * k:,} pairs, and several GB of "
                f"memory or hours of sorting. At most {MOST_NEIGHBORS:,} neighbours are allowed. To look further "
                "around each row, lower `max_reference`."
            )
        require_memory(
            rows * (VALUE_BYTES * width + NEIGHBOUR_BYTES * k),
            f"metric={options.name!r} with {k:,} neighbours among {rows:,} rows of {width:,} features",
            "Lower `max_reference` or `n_neighbors`, or project the data first.",
        )
        return options.max_reference

    @staticmethod
    def fit(options: DistanceOptions, baseline: Baseline) -> tuple[NeighbourScore, Facts]:
        sample = baseline.sample.values
        k = min(options.n_neighbors, len(sample) - 1)
        model, recall = NeighbourScore.of(sample, baseline.spectrum, k)
        if options.name == "slof":
            parts = [sample[tile] for tile in tiles(len(sample), 1, elements=1 << 13)]
            radii = np.concatenate(baseline.parallel_map(model.distances, parts))
            model = model.relative_to(radii, baseline.spectrum.trace)
        return model, {
            "metric": options.name,
            "n_neighbors": k,
            "reference_rows": len(sample),
            "neighbors": "exact" if model.centres is None else "cells",
            "recall": recall,
        }

    @staticmethod
    def of(sample: Array, spectrum: Spectrum, k: int) -> tuple[NeighbourScore, float]:
        """The "knn" score of a uniform sample in random order, and the recall of its search."""
        unit = spectrum.unit
        if len(sample) <= EXACT_ROWS:
            return NeighbourScore(sample / unit, unit, k), 1.0
        from daskdim.neighbours.cells import CellIndex, Cells, cell_count

        rows = Rows(np.divide(sample, unit, out=np.empty(sample.shape, np.float32)), np.arange(len(sample)))
        cells = Cells.fit(sample[:CELL_ROWS] / unit, spectrum, cell_count(len(sample), len(sample), k))
        index, recall = CellIndex.of(cells, rows, k + 1).calibrated(rows, k, k, RECALL, len(rows))
        model = NeighbourScore(rows.values, unit, k, cells.axes, cells.centres, index.cells.reach)
        vars(model)["_index"] = index
        return model, recall

    def state(self) -> State:
        return {
            "reference": self.reference,
            "unit": self.unit,
            "k": self.k,
            "axes": self.axes,
            "centres": self.centres,
            "reach": self.reach,
            "radii": self.radii,
            "typical": self.typical,
            "tiny": self.tiny,
        }

    @staticmethod
    def from_state(state: State) -> NeighbourScore:
        return NeighbourScore(
            state["reference"],
            state["unit"],
            state["k"],
            state["axes"],
            state["centres"],
            state["reach"],
            state["radii"],
            state["typical"],
            state["tiny"],
        )

    def relative_to(self, radii: Array, trace: float) -> NeighbourScore:
        """The "slof" score, given `distances` of the reference rows."""
        tiny = 1e-6 * float(np.sqrt(trace))
        typical = np.array([np.median(rank[rank > tiny]) if rank.max() > tiny else np.sqrt(trace) for rank in radii.T])
        model = replace(self, radii=np.where(radii > tiny, radii, typical), typical=typical, tiny=tiny)
        vars(model)["_index"] = self._index
        return model

    def __call__(self, coordinates: Array) -> Array:
        parts = tiles(len(coordinates), self.k, elements=SEARCHED_AT_ONCE)
        return np.concatenate([self._scores(coordinates[part]) for part in parts])

    def _scores(self, coordinates: Array) -> Array:
        distances, targets = self._search(coordinates)
        if self.radii is None or self.typical is None:
            return distances.sum(axis=1)
        distances = np.where(distances > self.tiny, distances, self.typical)
        scores = np.zeros(len(distances))
        for rank in range(self.k):
            densities = 1 / self.radii[targets[:, : rank + 1], rank]
            scores += distances[:, rank] * densities.mean(axis=1)
        return scores / self.k

    def distances(self, coordinates: Array) -> Array:
        return self._search(coordinates)[0]

    def precision(self, dtype: np.dtype) -> np.dtype:
        return np.dtype(float)

    def _search(self, coordinates: Array) -> tuple[Array, Array]:
        """The distances to the k nearest, and which they are, after one at distance zero: the row itself."""
        values = np.clip(coordinates / self.unit, -1e15, 1e15).astype(self.reference.dtype, copy=False)
        found = self._index.search(Rows(values, np.full(len(values), -1)), self.k + 1)
        itself = found.distances[:, :1] <= 1e-13 * np.vecdot(values, values)[:, None]
        squares, targets = (np.where(itself, part[:, 1:], part[:, :-1]) for part in (found.distances, found.targets))
        return self.unit * np.sqrt(squares, dtype=float), targets

    @cached_property
    def _index(self) -> Index:
        rows = Rows(self.reference, np.arange(len(self.reference)))
        if self.axes is None or self.centres is None:
            return ExactIndex(rows)
        from daskdim.neighbours.cells import CellIndex, Cells

        return CellIndex.of(Cells(self.axes, self.centres, self.reach), rows, self.k + 1)
