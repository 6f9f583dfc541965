"""The residuals of `background.plain_residuals` from running sums, which is several times as fast. Loads numba.

A running sum subtracts, so it is sound only because wild rows have the weight 0 and the sums are in float64.
"""

from collections.abc import Sequence

import numpy as np

from daskdim.core.compiling import compiled, inlined, read_only
from daskdim.core.rows import Array


def running_residuals(
    rows: Array, weights: Array, reach: Sequence[int], guard: Sequence[int], near: Sequence[slice], least: float
) -> tuple[Array, Array]:
    """For a window along the last two axes of the grid at most."""
    if len(reach) == 1:
        found = running_residuals(rows[:, None], weights[:, None], (*reach, 0), (*guard, 0), (*near, slice(1)), least)
        return found[0][:, 0], found[1][:, 0]
    shape, first = weights[tuple(near)].shape, tuple(span.start or 0 for span in near[-2:])
    values, totals = np.empty((*shape, rows.shape[-1]), rows.dtype), np.empty(shape, rows.dtype)
    rows, weights = rows[tuple(near[:-2])], weights[tuple(near[:-2])]
    for plane in np.ndindex(shape[:-2]):
        inputs = read_only(rows[plane]), read_only(weights[plane])
        _plane(*inputs, tuple(reach[-2:]), tuple(guard[-2:]), first, least, values[plane], totals[plane])
    return values, totals


@compiled
def _plane(
    rows: Array,
    weights: Array,
    reach: tuple[int, int],
    guard: tuple[int, int],
    first: tuple[int, int],
    least: float,
    values: Array,
    totals: Array,
) -> None:
    """Sums down each column, for the outer box and the inner, and then along the line for their difference."""
    length, width = rows.shape[1:]
    outer, inner, ring = np.zeros((length, width + 1)), np.zeros((length, width + 1)), np.zeros(width + 1)
    for y in range(-reach[0], first[0] + values.shape[0]):
        _add_line(outer, rows, weights, y + reach[0], 1.0)
        _add_line(outer, rows, weights, y - reach[0] - 1, -1.0)
        _add_line(inner, rows, weights, y + guard[0], 1.0)
        _add_line(inner, rows, weights, y - guard[0] - 1, -1.0)
        if y < first[0]:
            continue
        ring[:] = 0
        for x in range(-reach[1], first[1] + values.shape[1]):
            _add_column(ring, outer, x + reach[1], 1.0)
            _add_column(ring, outer, x - reach[1] - 1, -1.0)
            _add_column(ring, inner, x + guard[1], -1.0)
            _add_column(ring, inner, x - guard[1] - 1, 1.0)
            if x < first[1]:
                continue
            i, j = np.uint64(y - first[0]), np.uint64(x - first[1])
            totals[i, j] = ring[width] if ring[width] > least else 0
            share = 1 / ring[width] if ring[width] > least else 0.0
            for k in range(width):
                values[i, j, k] = rows[np.uint64(y), np.uint64(x), k] - share * ring[k]


@inlined
def _add_line(sums: Array, rows: Array, weights: Array, y: int, sign: float) -> None:
    if 0 <= y < len(rows):
        line = np.uint64(y)
        width = rows.shape[2]
        for x in range(rows.shape[1]):
            weight = sign * weights[line, x]
            if weight != 0:
                for k in range(width):
                    sums[x, k] += weight * rows[line, x, k]
                sums[x, width] += weight


@inlined
def _add_column(ring: Array, sums: Array, x: int, sign: float) -> None:
    if 0 <= x < len(sums):
        for k in range(len(ring)):
            ring[k] += sign * sums[np.uint64(x), k]
