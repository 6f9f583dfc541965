"""A distance whose baseline and threshold follow slow drift, and that does not learn from what it flags.

The steps are cut into blocks at fixed places. Each block is scored by the baseline of all blocks before it, and is
then learnt. So the results do not depend on how the steps arrive.
"""

import io
import json
import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from daskdim.core.rows import Array
from daskdim.distance.model import Distance
from daskdim.io import model_format
from daskdim.model.base import Model
from daskdim.streams.methods import reach_of
from daskdim.streams.source import BATCH_BYTES, Snapshot

BLOCKS_PER_HALF_LIFE = 8  # waiting for a block's end then adds 4% to the baseline's mean age
RECENT_BLOCKS, SCORES_PER_BLOCK = 16, 256  # they give the scores' level: two half-lives, and its median to 2%
MOST_FLAGGED = 0.5  # of a block's samples. Beyond that, the others probably have the same fault.
PRIOR_SCORES = 32  # the fit's own level counts as so many scores, since fewer give a median that errs by a fifth
SAMPLES_PER_FEATURE = 10  # in a half-life. With that many, false alarms exceed their share by about a third.
IN_MEMORY_BYTES = 1 << 23  # a block below this is scored faster than Dask could schedule it


@dataclass(frozen=True, eq=False)
class Baseline:
    """The `model` after some whole blocks of `block` steps.

    `recent` holds, for the last blocks, some unflagged scores as shares of the model's threshold. Where their median
    leaves the `fitted_level`, because the baseline lags or rests on few rows, the threshold moves in proportion.
    Models of release 0.1 do not know that level. A new row weighs `row_weight`, as a fitted one did on average.
    """

    model: Distance
    dim: Hashable
    half_life: float
    block: int
    step_bytes: int
    row_weight: float
    fitted_level: float | None
    recent: Array = field(default_factory=lambda: np.full((RECENT_BLOCKS, SCORES_PER_BLOCK), np.nan))

    @staticmethod
    def of(model: Model, method: str, half_life: float, source: Snapshot) -> Baseline:
        if not isinstance(model, Distance) or model.threshold is None:
            raise ValueError(
                "`half_life` needs a distance with a threshold, to tell faults from drift. "
                "Use fit_distance(..., contamination=0.01), or leave out `half_life`."
            )
        if method not in ("outliers", "score"):
            raise ValueError(f"`half_life` goes with the methods 'outliers' and 'score', not {method!r}.")
        if reach_of(model):
            raise ValueError("`background` already follows drift. Fit without it, or leave out `half_life`.")
        model._quadratic("half_life", tall=True)
        sizes = source.data[source.features].sizes
        per_step = math.prod(
            size for dim, size in sizes.items() if dim != source.dim and dim not in model._layout.sizes
        )
        if half_life * per_step < (n_features := model._report["features_used"]):
            raise ValueError(
                f"A half-life of {half_life:g} steps holds too few samples for {n_features:,} features. "
                f"Choose {math.ceil(SAMPLES_PER_FEATURE * n_features / per_step):,} or more."
            )
        block = min(half_life / BLOCKS_PER_HALF_LIFE, BATCH_BYTES / source.step_bytes)
        assert model._moments is not None
        level = model._median_score / model.threshold if model._median_score and model.threshold else None
        row_weight = model._moments.weight / model._moments.count
        return Baseline(model, source.dim, half_life, max(1, int(block)), source.step_bytes, row_weight, level)

    def results(self, steps: xr.Dataset, method: str) -> xr.Dataset:
        """Under this baseline, which learns nothing."""
        score = self.model.score(steps)
        return _with_flags(score, np.full(steps.sizes[self.dim], self._threshold), self.dim, method)

    def first_needed(self, start: int, stop: int) -> int:
        """A block that was begun is read again: to learn from it once it is whole, and before that if it is small."""
        begun = start - start % self.block
        return begun if self._has_small_blocks or stop >= begun + self.block else start

    def followed(self, steps: xr.Dataset, method: str) -> tuple[xr.Dataset, Baseline]:
        """The results of steps from `first_needed`, and the baseline that has learnt their whole blocks."""
        length = steps.sizes[self.dim]
        template = self.model.score(steps.chunk())
        steps = steps.compute() if self._has_small_blocks else steps
        baseline, scores, thresholds = self, [], np.empty(length)
        for start in range(0, length, self.block):
            block = steps.isel({self.dim: slice(start, start + self.block)})
            if self._has_small_blocks and start + self.block > length:
                # The last step is repeated to the block's end, since BLAS rounds a product of few rows in another way.
                block = block.isel({self.dim: np.minimum(np.arange(self.block), length - start - 1)})
            score = baseline.model.score(block).compute()
            scores.append(score.variable)
            thresholds[start : start + self.block] = baseline._threshold
            if start + self.block <= length:
                baseline = baseline._after(block, score)
        values = xr.Variable.concat(scores, self.dim).isel({self.dim: slice(length)}).data
        return _with_flags(template.copy(data=values), thresholds, self.dim, method), baseline

    def to_bytes(self) -> bytes:
        own = {"block": self.block, "fitted_level": self.fitted_level, "recent": self.recent}
        stored = model_format.to_dataset("Distance", self.model._state() | {"baseline": own})
        arrays: dict[str, Any] = {str(name): variable.to_numpy() for name, variable in stored.data_vars.items()}
        np.savez(buffer := io.BytesIO(), attrs=json.dumps(stored.attrs), **arrays)
        return buffer.getvalue()

    def restored(self, contents: bytes) -> Baseline:
        arrays = np.load(io.BytesIO(contents))
        state = model_format.from_stored(json.loads(arrays["attrs"].item()), arrays.get)
        return replace(self, model=Distance._from_state(state), **state["baseline"])

    @property
    def _has_small_blocks(self) -> bool:
        return self.block * self.step_bytes <= IN_MEMORY_BYTES

    @cached_property
    def _threshold(self) -> float:
        assert self.model.threshold is not None
        count = np.count_nonzero(~np.isnan(self.recent))
        if self.fitted_level is None or not count:
            return self.model.threshold
        return self.model.threshold * (self._level / self.fitted_level) ** (count / (count + PRIOR_SCORES))

    @property
    def _level(self) -> float:
        """The median of all sound samples is this quantile of the unflagged ones, however many faults there are."""
        share = min(1, 0.5 / (1 - self.model._report["contamination"]))
        return float(np.quantile(self.recent[~np.isnan(self.recent)], share))

    def _after(self, block: xr.Dataset, score: xr.DataArray) -> Baseline:
        model, values = self.model, score.to_numpy().astype(float)
        assert model._moments is not None and model.threshold is not None
        unflagged = values <= self._threshold
        if unflagged.sum() <= (1 - MOST_FLAGGED) * np.count_nonzero(~np.isnan(values)):
            return self
        # A fit on years of data would hold the baseline back, so it weighs no more than endless blocks would.
        kept = 0.5 ** (self.block / self.half_life)
        forget = kept * min(1, self.row_weight * values.size / (1 - kept) / model._moments.weight)
        learnt = model._drifted(block, forget=forget, sample_weights=score.copy(data=self.row_weight * unflagged))
        some = values[unflagged][:: math.ceil(unflagged.sum() / SCORES_PER_BLOCK)] / model.threshold
        newest = np.pad(some, (0, SCORES_PER_BLOCK - len(some)), constant_values=np.nan)
        after = replace(self, model=learnt, recent=np.vstack([self.recent[1:], newest]))
        if self.fitted_level is None and not np.isnan(after.recent[0, 0]):  # the first blocks stand in for the fit
            return replace(after, fitted_level=after._level or None)
        return after


def with_earlier_answers(results: xr.Dataset, stored: xr.Dataset, dim: Hashable) -> xr.Dataset:
    """For steps that were filled in. The baseline of their time is gone, so the scores that it gave stay."""
    score = (results["score"] * (stored["threshold"].variable / results["threshold"].variable)).astype(
        stored["score"].dtype
    )
    score = score.where(stored["score"].isnull().variable, stored["score"].variable)
    return _with_flags(score, stored["threshold"].to_numpy(), dim, "outliers" if "outlier" in stored else "score")


def _with_flags(score: xr.DataArray, thresholds: Array, dim: Hashable, method: str) -> xr.Dataset:
    threshold = xr.Variable((dim,), thresholds)
    flags = {"outlier": score.copy(data=(score.variable > threshold).data)} if method == "outliers" else {}
    return xr.Dataset({"score": score, **flags, "threshold": threshold})
