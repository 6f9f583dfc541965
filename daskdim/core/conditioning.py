"""The compiled loop that conditions a Gaussian on each row's known features.

With P the precision matrix, the gaps g of a centred row x have the covariance inv(P_gg) and the mean
-inv(P_gg) (P x)_g, where x is 0 in its gaps. So a row costs one solve of the size of its gaps. Such solves are too
small to vectorise, so a batch of rows is solved side by side: the last axis of each array runs over its rows.
"""

import numpy as np

from daskdim.core.compiling import compiled, inlined
from daskdim.core.rows import Array

LANES = 64  # rows in a batch: enough to hide the start of each inner loop
BATCH_ELEMENTS = 1 << 17  # with fewer rows where their factors would exceed this, and so leave the cache

# Knuth's linear congruential generator for 64 bits, of which the upper half is used.
_MULTIPLIER, _INCREMENT = np.uint64(6364136223846793005), np.uint64(1442695040888963407)


@inlined
def _factorise(precision: Array, gaps: Array, counts: Array, size: int, lower: Array, total: Array) -> None:
    """The Cholesky factors L of P_gg = LL', with the reciprocals of their diagonals, padded with the identity."""
    for i in range(size):
        for j in range(i + 1):
            for lane in range(len(total)):
                total[lane] = precision[gaps[i, lane], gaps[j, lane]] if i < counts[lane] else i == j
            for k in range(j % 4):
                for lane in range(len(total)):
                    total[lane] -= lower[i, k, lane] * lower[j, k, lane]
            for signed in range(j % 4, j, 4):  # four terms for each load and store of the total
                a, b, c, d = np.uint64(signed), np.uint64(signed + 1), np.uint64(signed + 2), np.uint64(signed + 3)
                for lane in range(len(total)):
                    first = lower[i, a, lane] * lower[j, a, lane] + lower[i, b, lane] * lower[j, b, lane]
                    total[lane] -= first + lower[i, c, lane] * lower[j, c, lane] + lower[i, d, lane] * lower[j, d, lane]
            if i == j:
                for lane in range(len(total)):
                    lower[i, i, lane] = 1 / np.sqrt(total[lane])
            else:
                for lane in range(len(total)):
                    lower[i, j, lane] = total[lane] * lower[j, j, lane]


@inlined
def _solve_lower(lower: Array, size: int, vectors: Array, total: Array) -> None:
    for i in range(size):
        total[:] = 0
        for k in range(i):
            for lane in range(len(total)):
                total[lane] += lower[i, k, lane] * vectors[k, lane]
        for lane in range(len(total)):
            vectors[i, lane] = (vectors[i, lane] - total[lane]) * lower[i, i, lane]


@inlined
def _solve_upper(lower: Array, size: int, vectors: Array, total: Array) -> None:
    for step in range(size):
        i = np.uint64(size - 1 - step)
        total[:] = 0
        for k in range(np.uint64(size - step), np.uint64(size)):
            for lane in range(len(total)):
                total[lane] += lower[k, i, lane] * vectors[k, lane]
        for lane in range(len(total)):
            vectors[i, lane] = (vectors[i, lane] - total[lane]) * lower[i, i, lane]


@inlined
def _add_noise(state: np.uint64, count: int, vectors: Array, lane: int) -> None:
    """Standard normal values, by Box and Muller's transform."""
    for i in range(count):
        first = state * _MULTIPLIER + _INCREMENT
        state = first * _MULTIPLIER + _INCREMENT
        radius = np.sqrt(-2 * np.log(((first >> np.uint64(32)) + 0.5) / 2.0**32))
        vectors[i, lane] += radius * np.cos((state >> np.uint64(32)) * (2 * np.pi / 2.0**32))


@compiled
def count_gaps(values: Array) -> Array:
    counts = np.zeros(len(values), np.uint16)  # few bits sort fastest
    for row in range(len(values)):
        count = 0
        for column in range(values.shape[1]):
            count += not np.isfinite(values[row, column])
        counts[row] = count
    return counts


@compiled
def fill_gaps(
    values: Array,
    rows: Array,
    most_gaps: int,
    mean: Array,
    deviations: Array,
    precision: Array,
    hashes: Array,
    shares: Array,
    spread: Array,
) -> None:
    """Fill these `rows` of `values` (n, p) in place, given the `precision` of the standardised features.

    It is fastest with the rows in order of their number of gaps. Unless `hashes` is empty, each row's seeds a draw.
    Unless `shares` is empty, each row adds its share of its gaps' covariance to `spread` (p, p).
    """
    width, lanes = values.shape[1], min(LANES, len(rows), max(1, BATCH_ELEMENTS // most_gaps**2 // 16 * 16))
    scale, centred, found = np.zeros(width), np.empty(width), np.empty(width + 1, np.uint32)
    for column in range(width):
        scale[column] = 1 / deviations[column] if deviations[column] > 0 else 0
    gaps, counts = np.zeros((most_gaps, lanes), np.uint32), np.zeros(lanes, np.int64)
    lower, vectors, total = np.empty((most_gaps, most_gaps, lanes)), np.empty((most_gaps, lanes)), np.empty(lanes)

    for start in range(0, len(rows), lanes):
        batch = min(lanes, len(rows) - start)
        is_same = True  # under a cloud or from a dead sensor, one batch after another has the same gaps
        vectors[:] = 0
        for lane in range(batch):
            row, count = np.uint64(rows[start + lane]), 0
            for column in range(width):
                value = values[row, column]
                centred[column] = (value - mean[column]) * scale[column] if np.isfinite(value) else 0.0
            for column in range(width):  # without a branch, which random gaps would defeat
                found[np.uint64(count)] = column
                count += not np.isfinite(values[row, column])
            is_same &= count == counts[lane]
            counts[lane] = count
            for i in range(count):
                is_same &= gaps[i, lane] == found[i]
                gaps[i, lane], pull = found[i], 0.0
                for column in range(width):
                    pull -= precision[found[i], column] * centred[column]
                vectors[i, lane] = pull
        size = counts.max()
        if not is_same:
            _factorise(precision, gaps, counts, size, lower, total)
        _solve_lower(lower, size, vectors, total)
        for lane in range(batch if len(hashes) else 0):
            _add_noise(hashes[rows[start + lane]], counts[lane], vectors, lane)
        _solve_upper(lower, size, vectors, total)
        for lane in range(batch):
            row = np.uint64(rows[start + lane])
            for i in range(counts[lane]):
                values[row, gaps[i, lane]] = mean[gaps[i, lane]] + deviations[gaps[i, lane]] * vectors[i, lane]

        for i in range(size if len(shares) else 0):
            vectors[:] = 0
            vectors[i] = 1
            _solve_lower(lower, size, vectors, total)
            _solve_upper(lower, size, vectors, total)
            for lane in range(batch):
                for j in range(counts[lane] if i < counts[lane] else 0):
                    spread[gaps[i, lane], gaps[j, lane]] += shares[rows[start + lane]] * vectors[j, lane]
