"""The compiled loop that conditions a Gaussian on each row's known features.

With P the precision matrix, the gaps g of a centred row x have the covariance inv(P_gg) and the mean
-inv(P_gg) (P x)_g, where x is 0 in its gaps. So a row costs one solve of the size of its gaps.
"""

from __future__ import annotations

import numpy as np

from daskdim.core.compiling import compiled, inlined
from daskdim.core.rows import Array

# Knuth's linear congruential generator for 64 bits, of which the upper half is used.
_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


@inlined
def _factorise(precision: Array, gaps: Array, count: int, upper: Array) -> None:
    """The Cholesky factor U of P_gg = U'U, with the reciprocals of its diagonal. Each inner loop runs along a row."""
    size = np.uint64(count)
    for i in range(size):
        for j in range(i, size):
            upper[i, j] = precision[gaps[i], gaps[j]]
    for k in range(size):
        after = np.uint64(k + np.uint64(1))
        upper[k, k] = reciprocal = 1 / np.sqrt(upper[k, k])
        for j in range(after, size):
            upper[k, j] *= reciprocal
        for i in range(after, size):
            factor = upper[k, i]
            for j in range(i, size):
                upper[i, j] -= factor * upper[k, j]


@inlined
def _solve_transposed(upper: Array, count: int, vector: Array) -> None:
    for i in range(np.uint64(count)):
        vector[i] = value = vector[i] * upper[i, i]
        for j in range(np.uint64(i + np.uint64(1)), np.uint64(count)):
            vector[j] -= value * upper[i, j]


@inlined
def _solve(upper: Array, count: int, vector: Array) -> None:
    for signed in range(count - 1, -1, -1):
        i, total = np.uint64(signed), 0.0
        for j in range(np.uint64(signed + 1), np.uint64(count)):
            total += upper[i, j] * vector[j]
        vector[i] = (vector[i] - total) * upper[i, i]


@inlined
def _add_noise(state: np.uint64, count: int, vector: Array) -> None:
    """Standard normal values, by Box and Muller's transform."""
    for i in range(count):
        first = state * _MULTIPLIER + _INCREMENT
        state = first * _MULTIPLIER + _INCREMENT
        radius = np.sqrt(-2 * np.log(((first >> np.uint64(32)) + 0.5) / 2.0**32))
        vector[i] += radius * np.cos((state >> np.uint64(32)) * (2 * np.pi / 2.0**32))


@compiled
def fill_gaps(
    values: Array, mean: Array, deviations: Array, precision: Array, hashes: Array, shares: Array, spread: Array
) -> None:
    """Fill `values` (n, p) in place, given the `precision` of the standardised features.

    Unless `hashes` is empty, each row's seeds a draw. Unless `shares` is empty, each row adds its share of its
    gaps' covariance to `spread` (p, p).
    """
    width = values.shape[1]
    scale = np.zeros(width)
    for column in range(width):
        scale[column] = 1 / deviations[column] if deviations[column] > 0 else 0
    centred, vector, upper = np.empty(width), np.empty(width), np.empty((width, width))
    gaps, factored, n_factored = np.zeros(width + 1, np.uint64), np.zeros(width, np.uint64), 0
    for row in range(len(values)):
        count = 0
        for column in range(width):  # without a branch, which random gaps would defeat
            gaps[np.uint64(count)] = column
            count += not np.isfinite(values[row, column])
        for column in range(width):
            value = values[row, column]
            centred[column] = (value - mean[column]) * scale[column] if np.isfinite(value) else 0.0

        # Under a cloud or from a dead sensor, one row after another has the same gaps.
        is_same = count == n_factored
        for i in range(count):
            is_same &= gaps[i] == factored[i]
            factored[i] = gaps[i]
        n_factored = count
        if not is_same:
            _factorise(precision, gaps, count, upper)

        for i in range(count):
            total = 0.0
            for column in range(width):
                total -= precision[gaps[i], column] * centred[column]
            vector[i] = total
        _solve_transposed(upper, count, vector)
        if len(hashes):
            _add_noise(hashes[row], count, vector)
        _solve(upper, count, vector)
        for i in range(count):
            values[row, gaps[i]] = mean[gaps[i]] + deviations[gaps[i]] * vector[i]

        for i in range(count if len(shares) and shares[row] > 0 else 0):
            for j in range(count):
                vector[j] = shares[row] * (i == j)
            _solve_transposed(upper, count, vector)
            _solve(upper, count, vector)
            for j in range(count):
                spread[gaps[i], gaps[j]] += vector[j]
