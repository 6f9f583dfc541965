"""Decides who asks for neighbours, and with which search."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from daskdim.neighbours.exact import EXACT_ROWS, NO_WINDOW, TimeWindow
from daskdim.projection.nndim.information import FEW_FEATURES, Estimator, default_neighbours, filled_dimensions
from daskdim.survey.survey import Survey

if TYPE_CHECKING:
    from daskdim.neighbours.cells import Cells

Search = Literal["auto", "exact", "cells", "pynndescent"]
Queries = Literal["auto", "all"] | int

PROBES = 16_384  # so many give the leading axes of all rows to an overlap of 0.97 or more (benchmarks/fidelity.py)
SAMPLE_ROWS = 2 * PROBES  # enough for a second round of probes
# By features, the most rows that probes look among. Each further feature doubles it. Among more, neighbours are so
# close that chance outweighs the density's slope. Chosen on Gaussian and bimodal rows of 2 to 8 features.
MOST_CANDIDATES = {1: 1 << 16, 2: 1 << 16, 3: 1 << 19, 4: 1 << 20, 5: 1 << 20, 6: 1 << 20}
BATCH_NEIGHBOURS = 1 << 20  # found by one task: about a second's work, and 30 MB of lists
WIDEST_GRAPH_WINDOW = 200  # a graph lists a row's whole window before its neighbours, at a cost of the list's square
RECALL = 0.9  # enough to leave the leading axes as they are


def sample_size(queries: Queries) -> int:
    return max(SAMPLE_ROWS, queries) if isinstance(queries, int) else SAMPLE_ROWS


def _dimensions(survey: Survey, estimator: Estimator) -> int:
    """The p of the estimate. Were redundant features counted, every direction would seem to have no information.

    With few rows, the rank only says how many those are, and the paper always counts the features.
    """
    if estimator == "robust" and survey.route == "tall" and survey.n_rows > 2 * survey.n_varying:
        return filled_dimensions(survey.spectrum.eigenvalues)
    return survey.n_varying


def most_candidates(n_features: int) -> int:
    listed = min(n_features, max(MOST_CANDIDATES))
    return MOST_CANDIDATES[listed] << (n_features - listed)


@dataclass(frozen=True)
class Plan:
    """`queries` rows each ask for `k` neighbours outside their time `window`, among about so many `candidates`.

    The rows fill so many `dimensions`. The search should find the share `recall` of the neighbours.
    With `may_grow`, more ask while the answer is unsettled.
    """

    estimator: Estimator
    dimensions: int
    k: int
    queries: int
    candidates: int
    search: Search
    recall: float
    may_grow: bool
    seed: int
    window: TimeWindow = NO_WINDOW

    @staticmethod
    def of(
        survey: Survey,
        estimator: Estimator,
        n_neighbors: int | None,
        queries: Queries,
        search: Search,
        seed: int,
        window: TimeWindow = NO_WINDOW,
    ) -> Plan:
        n_rows, width = survey.n_rows, _dimensions(survey, estimator)
        asking = min(queries, n_rows) if isinstance(queries, int) else n_rows
        if queries == "auto" and n_rows > SAMPLE_ROWS:
            asking = PROBES
        if search == "pynndescent" and window.size > WIDEST_GRAPH_WINDOW:
            search = "cells"
        search, candidates = _resolved(search, n_rows), n_rows
        if search != "pynndescent":
            candidates = min(n_rows, max(most_candidates(width), 2 * asking))
        count = min(n_neighbors or default_neighbours(candidates, width, estimator), n_rows - 2)
        # The neighbours that a search misses lie to one side. Where the rest are close, that looks like a steep slope.
        recall = 1.0 if width <= FEW_FEATURES else RECALL
        return Plan(estimator, width, count + 1, asking, candidates, search, recall, queries == "auto", seed, window)

    def report(self, n_rows: int) -> dict[str, Any]:
        return {
            "estimator": self.estimator,
            "n_neighbors": self.k - 1,
            "plan": "all" if self.queries == n_rows else "probes",
            "queries": self.queries,
            "candidates": self.candidates,
            "neighbors": self.search,
        }

    @property
    def batch(self) -> int:
        """The queries of one task, where all rows ask."""
        return max(1024, BATCH_NEIGHBOURS // self.k)

    @property
    def precision(self) -> type[np.floating]:
        return np.float64 if self.search == "exact" else np.float32


@contextmanager
def loading_search(search: Search, n_samples: int) -> Iterator[None]:
    """Start numba in the background, if the search will need it. That takes as long as reading several blocks."""

    def load() -> None:
        from daskdim.neighbours.cells import Lists

        Lists.of(np.arange(1), np.arange(1), 1)

    with ThreadPoolExecutor(1) as pool:
        if _resolved(search, n_samples) == "cells":
            pool.submit(load)
        yield


def _resolved(search: Search, n_rows: int) -> Search:
    return search if search != "auto" else "exact" if n_rows <= EXACT_ROWS else "cells"


def fit_cells(survey: Survey, plan: Plan) -> Cells:
    from daskdim.neighbours.cells import AUDIT_ROWS, ROWS_PER_CENTRE, Cells, cell_count  # loads numba

    count = cell_count(plan.candidates, plan.queries, plan.k)
    sample = survey.sample.take(slice(2 * AUDIT_ROWS + ROWS_PER_CENTRE * count + 1))
    return Cells.fit(survey.standardiser.encode_rows(sample, float).values, survey.spectrum, count)
