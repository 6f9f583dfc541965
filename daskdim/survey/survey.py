"""What the first pass learns about an archive, in the same form whatever its shape."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import Source
from daskdim.core.imputers import FactorImputer, factor_count
from daskdim.core.moments import Moments
from daskdim.core.rows import Array, Rows
from daskdim.core.spectrum import EPSILON, Scaling, Spectrum
from daskdim.core.standardiser import Standardiser
from daskdim.survey.gaps import Missing

Route = Literal["tall", "wide", "sketch"]

WIDE = 1024  # with more features than this, and than samples, the samples' Gram matrix is decomposed
LARGEST_SQUARE = 4096  # beyond this on both sides, a randomised SVD reduces the data first
QUICK_ELEMENTS = 1 << 25  # on fewer values, float32 products would save no time that anyone notices
SKETCH_RANK = 512  # directions that the randomised SVD keeps: an eighth of the largest square


@dataclass(frozen=True, eq=False)
class SurveyOptions:
    """The user's choices, and then what the method asks of the survey.

    It asks for `sample_size` rows, for the `residual` length of a reduced row, and for at least `rank` directions.
    A method that `is_chaotic` would blow up the rounding of float32 products, which depends on the chunks.
    One that `draws_gaps` would take rows that lie exactly on their estimates for a thin cluster.
    """

    scaling: Scaling
    missing: Missing
    seed: int
    progress: bool | None
    trims_wild: bool = False
    sample_size: int = 0
    residual: bool = True
    rank: int = 0
    is_chaotic: bool = False
    draws_gaps: bool = False

    @property
    def estimates_gaps(self) -> bool:
        return self.missing in ("auto", "estimate")

    def is_quick(self, source: Source) -> bool:
        """Whether to try float32 products. Integers are exact, and so should their moments be."""
        is_large = source.n_samples * np.count_nonzero(self.scaling.weights) >= QUICK_ELEMENTS
        return bool(is_large and source.rounding.min() > EPSILON and not self.is_chaotic and source.groups is None)

    def sketch_rank(self, shortest_side: int) -> int:
        return min(shortest_side, max(SKETCH_RANK, 2 * self.rank))


@dataclass(frozen=True, eq=False)
class Survey:
    """The `n_rows` usable rows of a `source`, as `blocks`.

    The `standardiser` takes their rows to the coordinates of the `spectrum`, and `sample` holds some of those
    rows in random order. `features` standardises rows of the archive, and `lift` turns directions
    (coordinates, m) into directions among those features. Only tall data, whose coordinates are the features,
    has `moments`. `variances` are those of the scaled features.
    The `report` is for the user, and steers nothing.
    """

    source: Source
    options: SurveyOptions
    route: Route
    n_rows: int
    blocks: Blocks
    standardiser: Standardiser
    spectrum: Spectrum
    sample: Rows
    features: Standardiser
    lift: Callable[[Array], Array]
    n_varying: int
    report: dict[str, Any]
    variances: Array
    moments: Moments | None = None

    @property
    def usable(self) -> Blocks:
        """The blocks, without another read where the sample holds all of it."""
        if len(self.sample) == self.n_rows:
            return Blocks.holding([self.sample], self.blocks.runner.progress)
        return self.blocks

    @property
    def n_groups(self) -> int:
        """How many means were fitted."""
        offsets = self.features.offsets
        return 1 if offsets is None else int(np.isfinite(offsets[:, 0]).sum())

    def onto(self, directions: Array) -> Standardiser:
        """A model's standardiser, whose basis has these `directions` (coordinates, m). On wide data, one more pass."""
        if self.route != "wide" or not self.options.estimates_gaps:
            return self.features.reduced(self.lift(directions))
        count = directions.shape[1]
        lifted = self.lift(np.hstack([directions, np.eye(len(directions), self._n_factors)]))
        return self._with_factors(lifted[:, count:]).reduced(lifted[:, :count].copy())

    def model_standardiser(self) -> Standardiser:
        """Takes any row of the archive's kind to the coordinates. On wide data this is one more pass."""
        if self.route != "wide":
            return self.features.reduced(self.standardiser.basis, residual=self.standardiser.residual)
        axes = self.lift(np.eye(self.standardiser.width - 1))
        features = self._with_factors(axes) if self.options.estimates_gaps else self.features
        return features.reduced(axes, residual=True)

    def with_trimmed(self, wild: int) -> Survey:
        """With so many of the rows that it took for masked counted as wild."""
        changes = {"rows_masked": -wild, "rows_trimmed": wild, "rows_wild": wild}
        return replace(self, report=self.report | {key: self.report[key] + by for key, by in changes.items()})

    @property
    def _n_factors(self) -> int:
        return factor_count(self.n_rows, self.spectrum.rank)

    def _with_factors(self, axes: Array) -> Standardiser:
        return with_factors(self.features, axes[:, : self._n_factors], self.spectrum.eigenvalues, self.variances.sum())


def with_factors(features: Standardiser, axes: Array, eigenvalues: Array, trace: float) -> Standardiser:
    """With an imputer from the leading principal `axes`."""
    imputer = FactorImputer.of(features.mean, features.scale, axes, eigenvalues[: axes.shape[1]], trace)
    return replace(features, imputer=imputer)


def scaled_variances(scaling: Scaling, mean: Array, variance: Array) -> Array:
    return np.where(scaling.varying(mean, variance), np.sqrt(variance) * scaling.factors(mean, variance), 0) ** 2


def reduced_spectrum(eigenvalues: Array, trace: float, directions: int, n_features: int, residual: bool) -> Spectrum:
    """The spectrum in principal coordinates. The variance that they miss is spread over the other directions."""
    if not residual:
        return Spectrum(eigenvalues, np.eye(len(eigenvalues)), n_features)
    repeats, rest = max(1, directions - len(eigenvalues)), trace - eigenvalues.sum()
    level = min(rest / repeats, eigenvalues[-1]) if rest > 1e-9 * trace and directions > len(eigenvalues) else 0
    return Spectrum(np.append(eigenvalues, level), np.eye(len(eigenvalues) + 1), n_features, repeats if level else 1)


def sketch_report(eigenvalues: Array, trace: float) -> dict[str, Any]:
    return {"randomized_svd_rank": len(eigenvalues), "variance_kept": min(1.0, float(eigenvalues.sum() / trace))}
