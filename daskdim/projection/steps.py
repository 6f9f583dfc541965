"""The eigenproblem of the discriminant, LPP and MNF: most variance relative to that between neighbours.

The noise N is half the mean outer product of the steps between neighbours, so that it is the covariance Σ where
neighbours are no more alike than any two rows. The axes solve (Σ + r Id) a = g (N + r Id) a. The ridge r stands on
both sides, so that it draws each g towards 1 and never past it.

All matrices here are in principal coordinates, where Σ is the diagonal of the `variances`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from daskdim.core.rows import Array

if TYPE_CHECKING:
    from scipy.sparse import sparray

LEAST_NOISE = 1e-9  # of the variance: for neighbours that do not differ at all


def noise_of_links(rows: Array, links: sparray) -> Array:
    """The noise of the steps between the `rows` that `links` (n, n) joins, with its entries as weights."""
    links = links + links.T
    degrees = links.sum(axis=1)
    noise = rows.T @ (degrees[:, None] * rows - links @ rows) / degrees.sum()
    return np.asarray(noise + noise.T) / 2


def ridge_of(variances: Array, noise: Array, share: float) -> float:
    """This `share` of the noise along an average direction."""
    return float(share * max(np.trace(noise), LEAST_NOISE * variances.sum()) / len(variances))


def separating_axes(variances: Array, noise: Array, ridge: float) -> tuple[Array, Array]:
    """The descending ratios g, and their axes, along each of which the noise with its ridge is 1."""
    roots = np.sqrt(variances + ridge)
    inverses, vectors = np.linalg.eigh((noise + ridge * np.eye(len(noise))) / roots / roots[:, None])
    inverses = np.maximum(inverses, ridge / roots.max() ** 2)  # only rounding can take them lower
    return 1 / inverses, vectors / roots[:, None] / np.sqrt(inverses)


def signal_axes(ratios: Array, axes: Array, most: int) -> Array:
    """The leading axes, each shrunk by the root of the share of its variance that is not noise."""
    shares = np.maximum(1 - 1 / ratios[:most], np.finfo(np.float32).eps)
    return axes[:, :most] * np.sqrt(shares)


def uncorrelated(variances: Array, axes: Array) -> Array:
    """The axes, each less its regression on those before it. The span of any leading ones stays as it is."""
    roots = np.sqrt(variances)[:, None]
    orthonormal, triangle = np.linalg.qr(roots * axes)
    return orthonormal * np.diag(triangle) / roots
