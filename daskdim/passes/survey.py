"""What the first pass learns about an archive, in the same form whatever its shape."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from daskdim.kernels.frame import Frame
from daskdim.kernels.gaps import Missing
from daskdim.kernels.moments import Moments
from daskdim.kernels.rows import Array, Rows
from daskdim.kernels.spectrum import Scaling, Spectrum
from daskdim.passes.table import Table

WIDE = 1024  # with more features than this, and than samples, the samples' Gram matrix is decomposed
LARGEST_SQUARE = 4096  # beyond this on both sides, a randomised SVD reduces the data first
SKETCH_RANK = 512
SKETCH_PASSES = 3


@dataclass(frozen=True, eq=False)
class Settings:
    """The choices that every fit shares."""

    scaling: Scaling
    missing: Missing
    seed: int
    progress: bool | None


@dataclass(frozen=True)
class Needs:
    """What a model asks of the survey: sampled rows, whether residuals count, and leading directions.

    A model that `is_chaotic` would blow up the rounding of float32 products, which depends on the chunks.
    """

    sample_size: int = 0
    residual: bool = True
    rank: int = 0
    is_chaotic: bool = False

    def sketch_rank(self, shortest_side: int) -> int:
        return min(shortest_side, max(SKETCH_RANK, 2 * self.rank))


@dataclass(frozen=True, eq=False)
class Survey:
    """An archive as a `table`, and the `frame` that takes its rows to the coordinates of the `spectrum`.

    `sample` holds usable rows of the table in random order. `features` standardises rows of the archive,
    and `lift` turns directions (coordinates, m) into directions among those features. Only tall data,
    whose coordinates are the features, has `moments`.
    """

    table: Table
    frame: Frame
    spectrum: Spectrum
    sample: Rows
    features: Frame
    lift: Callable[[Array], Array]
    n_varying: int
    report: dict[str, Any]
    moments: Moments | None = None

    @property
    def n_rows(self) -> int:
        return int(self.report["rows_used"])

    @property
    def usable(self) -> Table:
        """The table, without another read where the sample holds all of it."""
        if len(self.sample) == self.n_rows:
            return Table.holding([self.sample], self.table.runner.progress)
        return self.table

    def model_frame(self) -> Frame:
        """Takes any row of the archive's kind to the coordinates. On wide data this is one more pass."""
        if self.report["route"] != "wide":
            return self.frame
        return self.features.reduced(self.lift(np.eye(self.frame.width - 1)), residual=True)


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
