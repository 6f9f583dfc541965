"""A metric's settings, and the scorer that they give on surveyed data."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from daskdim.blocks.apply import apply
from daskdim.blocks.source import Source
from daskdim.core import arguments
from daskdim.core.axis_weights import Order, efficiency, highest_order, metric_weights, resolve_order
from daskdim.core.rows import State
from daskdim.core.spectrum import Spectrum
from daskdim.core.standardiser import RowMap, Standardiser
from daskdim.distance.neighbour_scores import NeighbourScore
from daskdim.distance.quadratic import Quadratic
from daskdim.distance.simplices import Simplices
from daskdim.survey.survey import Survey

MetricName = Literal["simplicial", "minimal_variance", "mahalanobis", "euclidean", "knn", "slof"]
Scorer = Quadratic | Simplices | NeighbourScore

VERTEX_ROWS = 32_768  # the uniform sample from which simplices take their vertices


@dataclass(frozen=True)
class DistanceOptions:
    """The arguments of `fit_distance` that define the score."""

    name: MetricName
    order: Order = "auto"
    delta: float = 2.0
    n_simplices: int = 10_000
    n_neighbors: int = 10
    max_reference: int = 1_000_000

    def state(self) -> State:
        return {
            "name": self.name,
            "order": self.order,
            "delta": self.delta,
            "n_simplices": self.n_simplices,
            "n_neighbors": self.n_neighbors,
            "max_reference": self.max_reference,
        }

    @staticmethod
    def from_state(state: State) -> DistanceOptions:
        return DistanceOptions(
            state["name"],
            state["order"],
            state["delta"],
            state["n_simplices"],
            state["n_neighbors"],
            state["max_reference"],
        )

    def checked(self) -> DistanceOptions:
        metric = DistanceOptions(
            arguments.choice("metric", self.name, MetricName),
            arguments.count("order", self.order, "auto"),
            arguments.between("delta", self.delta, 0, np.inf),
            arguments.count("n_simplices", self.n_simplices),
            arguments.count("n_neighbors", self.n_neighbors),
            arguments.count("max_reference", self.max_reference, least=4),
        )
        if metric.delta != 2 and metric.name != "simplicial":
            raise ValueError(f"delta belongs to metric='simplicial'. Leave it at 2 for {metric.name!r}.")
        if metric.order != "auto" and metric.name not in ("simplicial", "minimal_variance"):
            raise ValueError(f"metric={metric.name!r} has no order. Leave it at 'auto'.")
        return metric

    @property
    def is_local(self) -> bool:
        return self.name in ("knn", "slof")

    @property
    def is_quadratic(self) -> bool:
        return self.delta == 2 and not self.is_local

    @property
    def sample_size(self) -> int:
        return self.max_reference if self.is_local else 0 if self.is_quadratic else VERTEX_ROWS

    def scorer_from_state(self, state: State) -> Scorer:
        return (NeighbourScore if self.is_local else Quadratic if self.is_quadratic else Simplices).from_state(state)

    def within_rank(self, spectrum: Spectrum) -> DistanceOptions:
        """With the order lowered, if need be, to one that the spectrum allows."""
        if self.order == "auto":
            return self
        return replace(self, order=min(self.order, highest_order(spectrum.every_eigenvalue, self.name)))

    def quadratic(self, spectrum: Spectrum) -> tuple[Quadratic, dict[str, Any]]:
        """The scorer for delta = 2, and what to report about it."""
        eigenvalues, order = spectrum.every_eigenvalue, self.order
        if order == "auto" and self.name == "simplicial":  # a randomised SVD resolves only so many directions
            order = min(resolve_order(eigenvalues, self.name, order), spectrum.rank)
        weights = metric_weights(eigenvalues, self.name, order)
        report = {
            "metric": self.name,
            "order": weights.order,
            "delta": self.delta,
            "rank": int(np.count_nonzero(eigenvalues)),
            "efficiency": efficiency(eigenvalues, weights.values),
            "bound_active": weights.bounded,
        }
        # On wide data of full rank, the residual's weight belongs to no direction, and is never used.
        return Quadratic(spectrum, np.resize(weights.values, len(spectrum.eigenvalues))), report

    def fit(self, survey: Survey, seed: int) -> tuple[Scorer, dict[str, Any]]:
        """The scorer of the survey's coordinates, and what to report about it."""
        if self.is_quadratic:
            return self.quadratic(survey.spectrum)
        sample = survey.standardiser.encode_rows(survey.sample.take(slice(self.sample_size)), float)
        if self.is_local:
            return self._local(sample.values, survey.spectrum)
        quadratic, report = self.quadratic(survey.spectrum)
        order, rank = report["order"], survey.spectrum.rank
        survey.blocks.runner.require_memory(
            20 * self.n_simplices * (order + 2) * (survey.standardiser.width + 3),
            f"Holding {self.n_simplices:,} simplices of order {order} in {survey.standardiser.width:,} dimensions",
            "Lower `order` or `n_simplices`.",
        )
        steps = survey.spectrum.axes[:, :rank] / np.sqrt(quadratic.weights[:rank])
        scorer = Simplices.fit(sample, order, self.delta, self.n_simplices, seed, steps)
        return scorer, {key: report[key] for key in ("metric", "order", "delta", "rank")} | {
            "n_simplices": len(scorer.subsets)
        }

    def _local(self, sample: np.ndarray, spectrum: Spectrum) -> tuple[NeighbourScore, dict[str, Any]]:
        count = min(self.n_neighbors, len(sample) - 1)
        scorer, recall = NeighbourScore.fit(sample, spectrum, count)
        if self.name == "slof":
            own = scoring(Standardiser.identity(sample.shape[1]), scorer, float)
            radii = apply("radii", Source.of(sample), replace(own, function=scorer.distances, shape=(count,)))
            scorer = scorer.relative_to(radii, spectrum.trace)
        search = "exact" if scorer.centres is None else "cells"
        return scorer, {
            "metric": self.name,
            "n_neighbors": count,
            "reference_rows": len(sample),
            "neighbors": search,
            "recall": recall,
        }


def scoring(standardiser: Standardiser, scorer: Scorer, dtype: Any) -> RowMap:
    """Scores raw rows of type `dtype`."""
    # A residual is a small difference of large lengths.
    precision = np.dtype(float) if standardiser.residual else scorer.precision(np.dtype(dtype))
    return RowMap(
        standardiser,
        scorer,
        dtype,
        precision,
        tile_elements=scorer.tile_elements,
        is_costly=not isinstance(scorer, Quadratic),
    )
