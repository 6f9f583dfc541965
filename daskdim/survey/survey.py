"""What the first pass learns about an archive, in the same form whatever its shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import Source
from daskdim.core.moments import Moments
from daskdim.core.rows import Array, Rows
from daskdim.core.spectrum import Scaling, Spectrum
from daskdim.core.standardiser import Standardiser
from daskdim.survey.gaps import Missing

Route = Literal["tall", "wide", "sketch"]

WIDE = 1024  # with more features than this, and than samples, the samples' Gram matrix is decomposed
LARGEST_SQUARE = 4096  # beyond this on both sides, a randomised SVD reduces the data first
SKETCH_RANK = 512  # directions that the randomised SVD keeps: an eighth of the largest square
SKETCH_PASSES = 3  # power iterations; Halko, Martinsson and Tropp (2011) find that one or two usually do


@dataclass(frozen=True, eq=False)
class SurveyOptions:
    """The user's choices, and then what the method asks of the survey.

    It asks for `sample_size` rows, for the `residual` length of a reduced row, and for at least `rank` directions.
    A method that `is_chaotic` would blow up the rounding of float32 products, which depends on the chunks.
    """

    scaling: Scaling
    missing: Missing
    seed: int
    progress: bool | None
    sample_size: int = 0
    residual: bool = True
    rank: int = 0
    is_chaotic: bool = False

    def sketch_rank(self, shortest_side: int) -> int:
        return min(shortest_side, max(SKETCH_RANK, 2 * self.rank))


@dataclass(frozen=True, eq=False)
class Survey:
    """The `n_rows` usable rows of a `source`, as `blocks`.

    The `standardiser` takes their rows to the coordinates of the `spectrum`, and `sample` holds some of those
    rows in random order. `features` standardises rows of the archive, and `lift` turns directions
    (coordinates, m) into directions among those features. Only tall data, whose coordinates are the features,
    has `moments`. The `report` is for the user, and steers nothing.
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
    moments: Moments | None = None

    @property
    def usable(self) -> Blocks:
        """The blocks, without another read where the sample holds all of it."""
        if len(self.sample) == self.n_rows:
            return Blocks.holding([self.sample], self.blocks.runner.progress)
        return self.blocks

    def model_standardiser(self) -> Standardiser:
        """Takes any row of the archive's kind to the coordinates. On wide data this is one more pass."""
        if self.route != "wide":
            return self.standardiser
        return self.features.reduced(self.lift(np.eye(self.standardiser.width - 1)), residual=True)


def reduced_spectrum(eigenvalues: Array, trace: float, directions: int, n_features: int, residual: bool) -> Spectrum:
    """The spectrum in principal coordinates. The variance that they miss is spread over the other directions."""
    if not residual:
        return Spectrum(eigenvalues, np.eye(len(eigenvalues)), n_features)
    repeats, rest = max(1, directions - len(eigenvalues)), trace - eigenvalues.sum()
    level = min(rest / repeats, eigenvalues[-1]) if rest > 1e-9 * trace and directions > len(eigenvalues) else 0
    return Spectrum(np.append(eigenvalues, level), np.eye(len(eigenvalues) + 1), n_features, repeats if level else 1)


def sketch_report(eigenvalues: Array, trace: float) -> dict[str, Any]:
    return {"randomized_svd_rank": len(eigenvalues), "variance_kept": min(1.0, float(eigenvalues.sum() / trace))}


def range_of(multiply: Callable[[Array], Array], product: Array) -> tuple[Array, Array]:
    """Subspace iteration from a matrix's `product` with noise: an orthonormal Q, and the product with Q."""
    for _ in range(SKETCH_PASSES):
        basis = np.linalg.qr(product)[0]
        product = multiply(basis)
    return basis, product
