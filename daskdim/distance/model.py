"""A fitted distance, which scores and flags samples."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskdim.blocks.source import BLOCK_ELEMENTS, Source
from daskdim.core import arguments
from daskdim.core.axis_weights import Order, QuadraticMetric, highest_order
from daskdim.core.moments import Moments
from daskdim.core.rows import State
from daskdim.core.spectrum import Scaling, Spectrum
from daskdim.core.standardiser import RowMap, Standardiser
from daskdim.distance import top
from daskdim.distance.background import Background
from daskdim.distance.detector import Detector, DistanceOptions
from daskdim.distance.features import Contributions, FeatureForm, Scorer
from daskdim.distance.match import cosines
from daskdim.distance.metrics import detector_for, scorer_of, scoring
from daskdim.distance.quadratic import Quadratic
from daskdim.distance.surroundings import apply_background
from daskdim.distance.tail import Tail
from daskdim.distance.thresholds import like_order, order_scores_of_a_sample, tail_of
from daskdim.distance.watch import Watch
from daskdim.labelled.results import storable
from daskdim.labelled.samples import Samples
from daskdim.labelled.variables import Data
from daskdim.labelled.windows import Window
from daskdim.model.base import Model
from daskdim.model.updating import updated


@dataclass(frozen=True, eq=False, repr=False)
class Distance(Model):
    """A squared distance from the fitted data, from `fit_distance`.

    Attributes:
        threshold: The score above which `flag` marks a sample, or None.
    """

    _metric: DistanceOptions
    _scorer: Detector
    _scaling: Scaling | None
    _moments: Moments | None
    _watch: Watch | None = None  # counts only while there is a threshold
    _window: Window | None = None
    _background: Background | None = None
    threshold: float | None = None
    _median_score: float | None = None  # of the rows that set the threshold

    @property
    def metric(self) -> str:
        """The metric's name."""
        return self._metric.name

    @property
    def order(self) -> int | None:
        """The main order k: 1 for Euclidean, the rank for Mahalanobis, and None for the neighbour scores."""
        return self._report.get("order")

    @property
    def eigenvalues(self) -> xr.DataArray:
        """The descending eigenvalues of the standardised covariance, with 0 outside its range."""
        return xr.DataArray(self._quadratic("eigenvalues").spectrum.every_eigenvalue, dims="axis", name="eigenvalue")

    @property
    def matrix(self) -> xr.DataArray:
        """A, such that the main order's score of standardised features x is x'Ax.

        With a background, x is a sample less its ring's mean, and the score is then divided by the ring's spread.
        """
        matrix = self._quadratic("matrix", tall=True).matrix
        return self._layout.label_square(matrix, self._standardiser.columns, "matrix")

    @property
    def scale(self) -> Data:
        """What each centred feature is divided by: its standard deviation, over the root of its weight."""
        inner = 1 if self._background is None else self._reduction.spread(self._reduction.scale)
        return self._per_feature(1 / (self._standardiser.scale * inner))

    def score(self, data: Data) -> xr.DataArray:
        """Each sample's score, or NaN where it has no answer. Lazy on Dask input."""
        return self._scores(self._samples(data))

    def flag(self, data: Data) -> xr.DataArray:
        """Whether each sample's score is above the threshold. Lazy on Dask input."""
        return self.outliers(data)["outlier"]

    def outliers(self, data: Data) -> xr.Dataset:
        """The `score` and the `outlier` flag together, from one reading of the data."""
        if self.threshold is None:
            raise ValueError(
                "This model has no threshold. Fit it with `contamination`, or call with_threshold(data, contamination)."
            )
        return self._flagged(self.score(data))

    def contributions(self, data: Data, *, signed: bool = False) -> Data:
        """Each feature's share in each sample's score, in the form of the data. Their sizes sum to the score.

        A share is in proportion to how far a change of that feature alone could lower the score,
        at the order that gave it.

        Args:
            data: Any samples.
            signed: Make a share negative where the feature is lower than the other features suggest.
        """
        self._quadratic("contributions")
        samples = self._samples(data)
        source, shares = self._explained(samples, arguments.flag("signed", signed))
        return self._layout.label_samples("contributions", replace(samples, source=source), shares)

    def top(self, data: Data, n: int = 10, *, progress: bool | None = None) -> pd.DataFrame:
        """The `n` most unusual places, highest first, from one reading of the data.

        Adjacent samples of one peak, on a grid or in time, make one row. It has the coordinates and the `score`
        of the peak's highest sample, the number of `samples` in the peak and, under a quadratic metric, the
        leading features with their signed `contributions`, as `feature_1`, `share_1` and so on.
        """
        n, samples = arguments.count("n", n), self._samples(data)
        source, is_quadratic = samples.source, isinstance(self._scorer, Quadratic)
        if self._background is None:
            score: Any = scoring(self._scoring(), source)
            shares = self._explained(samples, True)[1] if is_quadratic else None
        elif source.is_local and source.n_samples * source.n_features > BLOCK_ELEMENTS:
            return self.top(data.chunk("auto"), n, progress=progress)  # or every sample's residual would be held
        else:
            score = itemgetter((slice(None), -1))
            source, shares = self._explained(samples, True) if is_quadratic else (self._evidence(samples), None)
        rows, scores, sizes = top.highest_places(samples, source, score, n, progress)
        columns = {"score": scores, "samples": np.array(sizes, int)}
        if shares is not None:
            columns |= top.leading_features(shares(rows.values), self._layout.feature_names())
        return top.table_of(samples, rows.positions, columns)

    def match(self, data: Data, target: Data) -> xr.DataArray:
        """How like `target` each sample is: the cosine between the two, once centred, under the model's `matrix`.

        1 is the same signature at any strength, 0 an unrelated one and -1 the opposite. Lazy on Dask input.

        Args:
            data: Any samples.
            target: A value for each feature. Its other dimensions, if any, are added to the result.
        """
        form = FeatureForm.of(self._quadratic("match"), self._reduction.basis)
        try:
            targets = self._samples(target)
        except (TypeError, ValueError) as error:
            fix = "The target needs every feature of the model, with the data's labels, as data.isel(...) has."
            raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{fix} {error}") from error
        samples = self._samples(data)
        form = form.astype(scoring(self._scoring(), samples.source).precision)
        return cosines(samples, targets, self._centring, form, self._layout)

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
        self._require_no_background("update")
        self._quadratic("update", tall=True)
        assert self._moments is not None and self._scaling is not None
        model, moments, scaling = updated(
            self, self._moments, self._scaling, batch, forget=forget, half_life=half_life, sample_weights=sample_weights
        )
        report = dict(model._report)
        if report.pop("baseline_rows", None):  # the rows that detection left out are in the moments
            report |= {"rows_used": moments.count, "rows_trimmed": report["rows_wild"]}
        model = replace(model, _report=report, _scaling=scaling, _moments=moments)
        return model._with_metric(self._metric, Spectrum.of(moments, scaling))

    def with_threshold(self, data: Data, contamination: float, *, progress: bool | None = None) -> Distance:
        """A copy whose threshold the share `contamination` of the samples in `data` lies above.

        To flag that share of future samples, pass recent ones that the model was not fitted on.
        At the automatic order, a model that had no threshold now watches several orders, for one more reading.
        """
        share = arguments.between("contamination", contamination, 0, 1)
        samples, model = self._samples(data), self
        if self._watch is None and self._metric.is_automatic:
            main = self._quadratic("with_threshold")
            watch = Watch.around(main, like_order(self._report, main.spectrum), self._report["rows_used"])
            scores = order_scores_of_a_sample(samples.source, self._standardiser, watch, progress)
            model = replace(self, _watch=watch.calibrated(scores) if len(scores) else None)
        tail = tail_of(model._scores(samples, for_flags=True).data, samples.source, share, progress)
        return model._with_tail(tail, share, "given rows")

    def with_order(self, order: Order = "auto", metric: QuadraticMetric | None = None) -> Distance:
        """The same fit at another order or under another quadratic metric, without a threshold.

        No data is read.
        """
        self._require_no_background("with_order")
        name = self.metric if metric is None else arguments.choice("metric", metric, QuadraticMetric)
        return self._with_metric(DistanceOptions(name, order).checked(), self._quadratic("with_order").spectrum)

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
        values = [Quadratic.of(DistanceOptions(name, order).checked(), spectrum)[1]["efficiency"] for order in chosen]
        return xr.DataArray(values, {"order": chosen}, "order", "efficiency")

    @property
    def _reach(self) -> dict[str, int]:
        """How many samples to either side, along which dimensions, can change a sample's result."""
        return {} if self._window is None else {dim: 2 * half for dim, half in self._window.reaches.items()}

    @property
    def _reduction(self) -> Standardiser:
        """The last step to the scorer's coordinates."""
        return self._standardiser if self._background is None else self._background.standardiser

    @property
    def _centring(self) -> Standardiser:
        """From raw rows to the features that `matrix` acts on."""
        if self._background is None:
            return self._standardiser.reduced(None)
        outer, inner = self._standardiser, self._background.standardiser
        if inner.columns.all():
            return replace(outer, scale=outer.scale * inner.scale)
        columns = outer.spread(inner.columns.astype(float)) == 1
        return Standardiser(columns, outer.mean[inner.columns], outer.scale[inner.columns] * inner.scale)

    def _scoring(self, for_flags: bool = False) -> Scorer:
        """Without a threshold, and unless one is about to be set, that of the paper."""
        for_flags = for_flags or self.threshold is not None
        watch = self._watch if for_flags else None
        return scorer_of(self._reduction, self._scorer, watch, for_flags=for_flags or self._background is not None)

    def _scores(self, samples: Samples, *, for_flags: bool = False) -> xr.DataArray:
        if self._background is None:
            return samples.map("score", scoring(self._scoring(for_flags), samples.source))
        return samples.label("score", self._locally(samples, self._scoring(for_flags), explains=False))

    def _locally(self, samples: Samples, scorer: Scorer, *, explains: bool) -> Any:
        assert self._window is not None and self._background is not None
        reach = self._window.reach(samples)
        slopes = dict(zip(self._window.dims, self._background.slopes))  # the data's axes may be in another order
        along_axes = np.array([slopes.get(str(dim), 0 * self._background.caps) for dim in samples.dims])
        background = replace(self._background, slopes=along_axes.reshape(len(reach), len(self._background.caps)))
        return apply_background(samples.source, self._standardiser, background, scorer, reach, explains)

    def _flagged(self, score: xr.DataArray) -> xr.Dataset:
        if "outlier" in score.dims:
            raise ValueError("The result needs the name 'outlier'. Rename that dimension of the data.")
        score = score.drop_vars("outlier", errors="ignore")
        outlier = score.copy(deep=False, data=score.data > np.float64(self.threshold))
        return storable(xr.Dataset({"score": score, "outlier": outlier.assign_attrs(threshold=self.threshold)}))

    def _evidence(self, samples: Samples) -> Source:
        """With a background: each sample's standardised residual, the order that gave its score, and the score."""
        return replace(samples.source, arrays=(self._locally(samples, self._scoring(), explains=True),))

    def _explained(self, samples: Samples, signed: bool) -> tuple[Source, RowMap]:
        """Rows for the samples, and the map from such rows to their contributions."""
        scorer, centring, dtype = self._scoring(), self._centring, samples.source.dtype
        precision, shape = scoring(scorer, samples.source).precision, centring.columns.shape
        shares = Contributions(scorer, scorer.form.astype(precision), centring.columns, signed)
        if self._background is None:
            return samples.source, RowMap(centring, shares, dtype, precision, shape, with_gaps=shares)
        source = self._evidence(samples)
        return source, RowMap(Standardiser.identity(source.n_features), shares.from_evidence, dtype, precision, shape)

    def _with_tail(self, tail: Tail, share: float, origin: str) -> Distance:
        report = self._report | {"contamination": share, "threshold_from": origin}
        if self._watch is not None:
            report["orders_watched"] = sorted([self._report["order"], *self._watch.orders[1:].tolist()])
        threshold = tail.threshold(share, new_rows=origin != "given rows")
        return replace(self, _report=report, threshold=threshold, _median_score=tail.median)

    def _with_metric(self, metric: DistanceOptions, spectrum: Spectrum) -> Distance:
        scorer, facts = Quadratic.of(metric, spectrum)
        dropped = ("contamination", "threshold_from", "orders_watched")
        report = {key: value for key, value in self._report.items() if key not in dropped} | facts
        without: dict[str, Any] = {"threshold": None, "_median_score": None, "_watch": None}
        return replace(self, _report=report, _metric=metric, _scorer=scorer, **without)

    def _drifted(self, batch: Data, *, forget: float, sample_weights: xr.DataArray | None) -> Distance:
        """As `update`, but from the baseline in use, at the same orders, and with the threshold.

        A quadratic's mean score does not depend on its spectrum, so the threshold and the watch's scales still hold.
        """
        self._require_no_background("half_life")
        old = self._quadratic("half_life", tall=True)
        assert self._moments is not None and self._scaling is not None
        mean, scale = self._standardiser.mean, self._standardiser.scale
        roots = old.spectrum.axes * np.sqrt(old.spectrum.eigenvalues * self._moments.weight) / scale[:, None]
        baseline = replace(self._moments, mean=mean, scatter=roots @ roots.T)
        model, moments, scaling = updated(
            self, baseline, self._scaling, batch, forget=forget, half_life=None, sample_weights=sample_weights
        )
        if scaling.standardize:
            varied = scaling.varying(mean, baseline.variance) & scaling.varying(moments.mean, moments.variance)
            scale = scale * np.sqrt(np.divide(baseline.variance, moments.variance, np.ones(len(scale)), where=varied))
        spectrum = Spectrum.of(moments, replace(scaling, standardize=False, weights=scale**2))
        highest = highest_order(spectrum.every_eigenvalue, self.metric)
        new, facts = Quadratic.of(replace(self._metric, order=min(self._report["order"], highest)), spectrum)
        growth = float(new.mean_scores / old.mean_scores)  # 1 but for the Euclidean distance, or a change of rank
        return replace(
            model,
            _standardiser=replace(model._standardiser, scale=scale),
            _report=model._report | facts,
            _moments=moments,
            _scaling=scaling,
            _scorer=new,
            _watch=self._watch and self._watch.following(new),
            threshold=self.threshold and self.threshold * growth,
            _median_score=self._median_score and self._median_score * growth,
        )

    def _require_no_background(self, wanted: str) -> None:
        if self._background is not None:
            raise ValueError(
                f"`{wanted}` does not apply to a model with a background, which is fitted to each sample's "
                "surroundings and already follows their level. Fit again, with the data and the options that you want."
            )

    def _quadratic(self, wanted: str, *, tall: bool = False) -> Quadratic:
        if not isinstance(self._scorer, Quadratic):
            raise ValueError(
                f"`{wanted}` exists for the quadratic metrics: 'simplicial' with delta=2, 'minimal_variance', "
                "'mahalanobis' and 'euclidean'. Fit one of those."
            )
        if tall and self._reduction.basis is not None:
            raise ValueError(f"`{wanted}` needs a p x p matrix, and this data is too wide for one. Project it first.")
        return self._scorer

    def _state(self) -> State:
        return super()._state() | {
            "metric": self._metric.state(),
            "scorer": self._scorer.state(),
            "scaling": self._scaling and self._scaling.state(),
            "moments": self._moments and self._moments.state(),
            "watch": self._watch and self._watch.state(),
            "window": self._window and self._window.state(),
            "background": self._background and self._background.state(),
            "threshold": self.threshold,
            "median_score": self._median_score,
        }

    @classmethod
    def _from_state(cls, state: State) -> Distance:
        metric = DistanceOptions.from_state(state["metric"])
        scorer = detector_for(metric).from_state(state["scorer"])
        watch, window, background = (state.get(name) for name in ("watch", "window", "background"))
        return cls(
            *cls._shared_parts(state),
            metric,
            scorer,
            state["scaling"] and Scaling.from_state(state["scaling"]),
            state["moments"] and Moments.from_state(state["moments"]),
            watch and Watch.from_state(watch, Spectrum.from_state(state["scorer"]["spectrum"])),
            window and Window.from_state(window),
            background and Background.from_state(background),
            state["threshold"],
            state.get("median_score"),
        )

    def _summary(self) -> dict[str, str]:
        facts = {"metric": self.metric + (f", delta {self._metric.delta:g}" if self._metric.delta != 2 else "")}
        if self.order is not None:
            facts["order"] = f"{self.order} of rank {self._report['rank']}"
        if self._window is not None:
            facts["background"] = ", ".join(f"{dim}: {width}" for dim, width in self._window.widths.items())
        return facts | super()._summary() | {"threshold": "none" if self.threshold is None else f"{self.threshold:.6g}"}
