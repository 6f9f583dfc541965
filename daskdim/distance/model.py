"""A fitted distance, which scores and flags samples."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from daskdim.blocks.blocks import Blocks
from daskdim.core import arguments
from daskdim.core.axis_weights import Order, QuadraticMetric, highest_order
from daskdim.core.moments import Moments
from daskdim.core.rows import State
from daskdim.core.spectrum import Scaling, Spectrum
from daskdim.core.standardiser import RowMap
from daskdim.distance.metrics import DistanceOptions, Scorer, scoring
from daskdim.distance.quadratic import Contributions, Quadratic
from daskdim.distance.thresholds import highest_scores
from daskdim.labelled.variables import Data
from daskdim.labelled.weights import sample_weights_of
from daskdim.model.base import Model
from daskdim.survey.updating import add_batch


@dataclass(frozen=True, eq=False, repr=False)
class Distance(Model):
    """A squared distance from the fitted data, from `fit_distance`.

    Attributes:
        threshold: The score above which `flag` marks a sample, or None.
    """

    _metric: DistanceOptions
    _scorer: Scorer
    _scaling: Scaling | None
    _moments: Moments | None
    threshold: float | None = None

    @property
    def metric(self) -> str:
        """The metric's name."""
        return self._metric.name

    @property
    def order(self) -> int | None:
        """The order k: 1 for Euclidean, the rank for Mahalanobis, and None for the neighbour scores."""
        return self._report.get("order")

    @property
    def eigenvalues(self) -> xr.DataArray:
        """The descending eigenvalues of the standardised covariance, with 0 outside its range."""
        return xr.DataArray(self._quadratic("eigenvalues").spectrum.every_eigenvalue, dims="axis", name="eigenvalue")

    @property
    def matrix(self) -> xr.DataArray:
        """A, such that the score of standardised features x is x'Ax."""
        matrix = self._quadratic("matrix", tall=True).matrix
        return self._layout.label_square(matrix, self._standardiser.columns, "matrix")

    def score(self, data: Data) -> xr.DataArray:
        """Each sample's score, or NaN where it has no answer. Lazy on Dask input."""
        samples = self._samples(data)
        return samples.map("score", scoring(self._standardiser, self._scorer, samples.source.dtype))

    def flag(self, data: Data) -> xr.DataArray:
        """Whether each sample's score is above the threshold. Lazy on Dask input."""
        return self.outliers(data)["outlier"]

    def outliers(self, data: Data) -> xr.Dataset:
        """The `score` and the `outlier` flag together, from one reading of the data."""
        if self.threshold is None:
            raise ValueError(
                "This model has no threshold. Fit it with `contamination`, or call with_threshold(data, contamination)."
            )
        score = self.score(data)
        if "outlier" in score.dims:
            raise ValueError("The result needs the name 'outlier'. Rename that dimension of the data.")
        score = score.drop_vars("outlier", errors="ignore")
        outlier = score.copy(deep=False, data=score.data > np.float64(self.threshold))
        return xr.Dataset({"score": score, "outlier": outlier.assign_attrs(threshold=self.threshold)})

    def contributions(self, data: Data) -> Data:
        """Each feature's share in each sample's score, in the form of the data. They sum to the score.

        A share is in proportion to how far a change of that feature alone could lower the score.
        """
        split = Contributions.of(self._standardiser, self._quadratic("contributions"))
        samples = self._samples(data)
        row_map = RowMap(
            self._standardiser.reduced(None), split, samples.source.dtype, shape=(len(self._standardiser.columns),)
        )
        return self._layout.label_samples("contributions", samples, row_map)

    def update(
        self,
        batch: Data,
        *,
        forget: float = 1.0,
        half_life: float | None = None,
        sample_weights: xr.DataArray | None = None,
    ) -> Distance:
        """A new model, without a threshold, fitted on the rows so far and those of `batch`.

        The features, and the treatment of gaps, stay those of the first fit.

        Args:
            batch: Any number of samples, or none.
            forget: Multiplies the weight of all earlier rows, once for this batch.
            half_life: Halves a row's weight for every so many samples that follow it, however they
                are cut into batches.
            sample_weights: Weights of the batch's samples.
        """
        self._quadratic("update", tall=True)
        assert self._moments is not None and self._scaling is not None
        forget = arguments.between("forget", forget, 0, 1, or_high=True)
        half_life = np.inf if half_life is None else arguments.between("half_life", half_life, 0, np.inf)
        samples = self._samples(batch)
        source = replace(samples.source, weights=sample_weights_of(sample_weights, samples))
        moments, counts = add_batch(self._moments.faded(forget), self._standardiser, source, half_life)
        rounding = source.rounding[self._standardiser.columns] if counts["rows_used"] else 0
        scaling = replace(self._scaling, rounding=np.maximum(self._scaling.rounding, rounding))
        standardiser = replace(
            self._standardiser, mean=moments.mean, scale=scaling.factors(moments.mean, moments.variance)
        )
        report = self._report | {key: self._report[key] + count for key, count in counts.items()}
        model = replace(self, _standardiser=standardiser, _report=report, _scaling=scaling, _moments=moments)
        return model._with_metric(self._metric, Spectrum.of(moments, scaling))

    def with_threshold(self, data: Data, contamination: float, *, progress: bool | None = None) -> Distance:
        """A copy whose threshold the share `contamination` of the samples in `data` lies above.

        To flag that share of future samples, pass recent ones that the model was not fitted on.
        """
        share = arguments.between("contamination", contamination, 0, 1)
        source = self._samples(data).source
        scorer = scoring(self._standardiser, self._scorer, source.dtype)
        tail = highest_scores(Blocks.of([source], progress), scorer, share, source.n_samples)
        if tail.total == 0:
            raise ValueError("None of the samples has a score, so they cannot set a threshold.")
        report = self._report | {"contamination": share, "threshold_from": "given rows"}
        return replace(self, _report=report, threshold=tail.threshold(share, new_rows=False))

    def with_order(self, order: Order = "auto", metric: QuadraticMetric | None = None) -> Distance:
        """The same fit at another order or under another quadratic metric, without a threshold.

        No data is read.
        """
        name = self.metric if metric is None else arguments.choice("metric", metric, QuadraticMetric)
        return self._with_metric(DistanceOptions(name, order).checked(), self._quadratic("with_order").spectrum)  # type: ignore[arg-type]

    def efficiencies(self, orders: Iterable[int] | None = None) -> xr.DataArray:
        """The efficiency at each order: 1 for Mahalanobis, and higher where the scores vary more.

        No data is read.

        Args:
            orders: By default every order, or some 40 of them where there are more than 64.
        """
        spectrum = self._quadratic("efficiencies").spectrum
        name: Any = "minimal_variance" if self.metric == "minimal_variance" else "simplicial"
        highest = min(highest_order(spectrum.every_eigenvalue, name), spectrum.rank)
        if orders is None:
            orders = (
                range(1, highest + 1) if highest <= 64 else np.unique(np.geomspace(1, highest, 48).round().astype(int))
            )
        chosen = list(orders)
        values = [self.with_order(order, name)._report["efficiency"] for order in chosen]
        return xr.DataArray(values, {"order": chosen}, "order", "efficiency")

    def _with_metric(self, metric: DistanceOptions, spectrum: Spectrum) -> Distance:
        scorer, facts = metric.quadratic(spectrum)
        report = {key: value for key, value in self._report.items() if key not in ("contamination", "threshold_from")}
        return replace(self, _report=report | facts, _metric=metric, _scorer=scorer, threshold=None)

    def _quadratic(self, wanted: str, *, tall: bool = False) -> Quadratic:
        if not isinstance(self._scorer, Quadratic):
            raise ValueError(
                f"`{wanted}` exists for the quadratic metrics: 'simplicial' with delta=2, 'minimal_variance', "
                "'mahalanobis' and 'euclidean'. Fit one of those."
            )
        if tall and self._moments is None:
            raise ValueError(f"`{wanted}` needs a p x p matrix, and this data is too wide for one. Project it first.")
        return self._scorer

    def _state(self) -> State:
        return super()._state() | {
            "metric": self._metric.state(),
            "scorer": self._scorer.state(),
            "scaling": self._scaling and self._scaling.state(),
            "moments": self._moments and self._moments.state(),
            "threshold": self.threshold,
        }

    @classmethod
    def _from_state(cls, state: State) -> Distance:
        metric = DistanceOptions.from_state(state["metric"])
        return cls(
            *cls._shared_parts(state),
            metric,
            metric.scorer_from_state(state["scorer"]),
            state["scaling"] and Scaling.from_state(state["scaling"]),
            state["moments"] and Moments.from_state(state["moments"]),
            state["threshold"],
        )

    def _summary(self) -> dict[str, str]:
        facts = {"metric": self.metric + (f", delta {self._metric.delta:g}" if self._metric.delta != 2 else "")}
        if self.order is not None:
            facts["order"] = f"{self.order} of rank {self._report['rank']}"
        return facts | super()._summary() | {"threshold": "none" if self.threshold is None else f"{self.threshold:.6g}"}
