"""Fits an imputer to rows with gaps, by expectation maximisation (Dempster, Laird and Rubin, 1977)."""

import numpy as np

from daskdim.core.imputers import CovarianceImputer, FactorImputer, Imputer, factor_count
from daskdim.core.moments import Moments
from daskdim.core.rows import Array, Rows
from daskdim.core.spectrum import EPSILON, leading_eigh

MOST_ITERATIONS = 100  # a feature in a tenth of the rows gains a tenth in each
SETTLED = 0.002  # of the gaps' own variance or deviation; sampling moves the estimates more
FACTOR_ITERATIONS = 3  # scattered gaps lose four fifths of their error in each
MOST_GAPS = 48  # typical of a row with gaps of its own. With more, its solve costs over twenty times its moments.
WORK = 3e7  # multiplications in one iteration for the gaps' covariances: about as long as the rest of it


def fit_imputer(sample: Rows, fewest_seen: int, *, cross: bool) -> tuple[Imputer, Array]:
    """An imputer from a uniform sample, and the covariance (p, p) or variance (p) that rows filled by it lack.

    Each feature is known in at least `fewest_seen` rows of the archive. Without `cross`, no p x p matrix is formed.
    """
    known = np.isfinite(sample.values)
    weights, values = sample.weights_or_ones(), np.where(known, sample.values, np.nan).astype(float)
    level = np.nan_to_num(np.fmax.reduce(values, axis=0))  # about which a constant feature is exactly 0
    seen = np.maximum(weights @ known, 1e-300)
    filled = np.where(known, values, level + weights @ np.where(known, values - level, 0) / seen)
    lacking = Moments.of(filled, weights, cross=False).variance * (weights.sum() / seen - 1)

    # Rows with the same gaps share their solves.
    packed = np.ascontiguousarray(np.packbits(known, axis=1))
    _, patterns, copies = np.unique(packed.view(f"V{packed.shape[1]}").ravel(), return_inverse=True, return_counts=True)
    costs = np.count_nonzero(~known, axis=1) ** 3.0
    if not cross or np.mean(costs / copies[patterns]) > MOST_GAPS**3:
        return _fit_factors(values, filled, weights, lacking)
    # The sample is in random order, so its first rows can stand for all in the costly covariances.
    first = np.flatnonzero(np.cumsum(costs) - costs <= WORK)
    first, lacking = first[np.argsort(patterns[first], kind="stable")], np.diag(lacking)
    for _ in range(MOST_ITERATIONS):
        moments, earlier, uncertainty = Moments.of(filled, sample.weights), filled, lacking.diagonal()
        imputer = CovarianceImputer(moments.mean, moments.covariance + lacking, min(fewest_seen, len(values)))
        filled, lacking = imputer(values), imputer.uncertainty(values[first], weights[first])
        moved = np.maximum(np.abs(weights @ (filled - earlier)) / moments.weight - EPSILON * np.abs(moments.mean), 0)
        is_settled = np.abs(lacking.diagonal() - uncertainty) <= SETTLED * uncertainty
        if (is_settled & (moved**2 <= SETTLED**2 * uncertainty) | (uncertainty == 0)).all():
            break
    return imputer, lacking


def _fit_factors(values: Array, filled: Array, weights: Array, lacking: Array) -> tuple[Imputer, Array]:
    for _ in range(FACTOR_ITERATIONS):
        imputer = _factors_of(filled, weights, lacking)
        filled, lacking = imputer.with_uncertainty(values, weights)
    return imputer, lacking


def _factors_of(filled: Array, weights: Array, lacking: Array) -> FactorImputer:
    moments = Moments.of(filled, weights, cross=False)
    variance = moments.variance + lacking
    scale = 1 / np.sqrt(np.where(variance > 0, variance, 1))
    scaled = (filled - moments.mean) * scale * np.sqrt(weights / moments.weight)[:, None]
    count = factor_count(len(filled), len(scale))
    variances, axes = leading_eigh(lambda basis: scaled.T @ (scaled @ basis), len(scale), count, 0)
    return FactorImputer.of(moments.mean, scale, axes, variances, max(1, int(np.count_nonzero(variance))))
