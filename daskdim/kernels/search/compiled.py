"""The inner loops of the cells search. They release the GIL and are compiled once, then cached."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
import scipy.linalg  # noqa: F401  (numba calls SciPy's BLAS, which must be loaded before threads are limited)
from numba.cpython.unsafe.numbers import trailing_zeros

from daskdim.kernels.rows import Array

QUERY_TILE, ROW_TILE, STRETCH = 192, 512, 32
SLACK = 1 - 1e-5  # covers the rounding of the float32 product, so that it rejects no true neighbour

compile_loop: Any = numba.njit(nogil=True, cache=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


@compile_loop
def _centre(source: Array, origin: Array, out: Array) -> float:
    """Write `source - origin` to `out`, and return its squared length."""
    length = np.float32(0)
    for j in range(len(origin)):
        out[j] = source[j] - origin[j]
        length += out[j] * out[j]
    return length  # type: ignore[return-value]


@compile_loop
def _offer(distances: Array, targets: Array, positions: Array, distance: float, row: int) -> None:
    """Put a row into a query's sorted list if it belongs there. Ties go to the lower position."""
    slot = len(distances)
    while slot > 0 and (
        distance < distances[slot - 1]
        or (distance == distances[slot - 1] and positions[row] < positions[targets[slot - 1]])
    ):
        if slot < len(distances):
            distances[slot], targets[slot] = distances[slot - 1], targets[slot - 1]
        slot -= 1
    if slot < len(distances):
        distances[slot], targets[slot] = distance, row


@compile_loop
def scan_cells(
    rows: Array,
    positions: Array,
    members: Array,
    member_starts: Array,
    queries: Array,
    query_positions: Array,
    visitors: Array,
    visitor_starts: Array,
    bounds: Array,
    distances: Array,
    targets: Array,
) -> None:
    """Improve each query's `distances` and `targets` with the cells' rows that lie within its bound.

    A matrix product shortlists pairs, around a row of the cell so that float32 suffices. The distance
    that counts is then taken from the difference itself.
    """
    width = rows.shape[1]
    largest = 0
    for cell in range(len(member_starts) - 1):
        largest = max(largest, member_starts[cell + 1] - member_starts[cell])
    packed_rows = np.empty((largest, width), np.float32)
    halves = np.empty(largest, np.float32)
    packed_queries = np.empty((QUERY_TILE, width), np.float32)
    lengths = np.empty(QUERY_TILE, np.float32)
    buffer = np.empty(QUERY_TILE * ROW_TILE, np.float32)
    step = np.empty(width, np.float32)
    for cell in range(len(member_starts) - 1):
        inside = members[member_starts[cell] : member_starts[cell + 1]]
        asking = visitors[visitor_starts[cell] : visitor_starts[cell + 1]]
        if len(inside) == 0 or len(asking) == 0:
            continue
        origin = rows[inside[0]]
        for j in range(len(inside)):
            halves[j] = _centre(rows[inside[j]], origin, packed_rows[j]) * (SLACK / 2)
        for first in range(0, len(asking), QUERY_TILE):
            height = min(QUERY_TILE, len(asking) - first)
            for i in range(height):
                lengths[i] = _centre(queries[asking[first + i]], origin, packed_queries[i]) * SLACK
            for start in range(0, len(inside), ROW_TILE):
                count = min(ROW_TILE, len(inside) - start)
                products = buffer[: height * count].reshape(height, count)
                np.dot(packed_queries[:height], packed_rows[start : start + count].T, products)
                for i in range(height):
                    query = asking[first + i]
                    bound = min(bounds[query], distances[query, -1])
                    least = np.float32(0.5) * (lengths[i] - bound)
                    for begin in range(0, count, STRETCH):
                        hits = np.uint32(0)
                        for j in range(min(STRETCH, count - begin)):
                            at = np.uint64(begin + j)  # unsigned: no wrap-around test, so this vectorises
                            near = products[i, at] - halves[np.uint64(start) + at] >= least
                            hits = np.uint32(hits | np.uint32(np.uint32(near) << np.uint32(j)))
                        while hits:
                            row = inside[start + begin + trailing_zeros(hits)]  # type: ignore[call-arg]
                            hits = np.uint32(hits & (hits - np.uint32(1)))
                            distance = _centre(rows[row], queries[query], step)
                            if distance <= bound and positions[row] != query_positions[query]:
                                _offer(distances[query], targets[query], positions, distance, row)
                                bound = min(bound, distances[query, -1])
                                least = np.float32(0.5) * (lengths[i] - bound)


@compile_loop
def merge_lists(distances: Array, targets: Array, more_distances: Array, more_targets: Array) -> tuple[Array, Array]:
    """The best of two sorted lists for each query, whose targets are positions."""
    best_distances, best_targets = np.empty_like(distances), np.empty_like(targets)
    for query in range(len(distances)):
        a = b = 0
        for slot in range(distances.shape[1]):
            if (distances[query, a], targets[query, a]) <= (more_distances[query, b], more_targets[query, b]):
                best_distances[query, slot], best_targets[query, slot] = (distances[query, a], targets[query, a])
                a += 1
            else:
                best_distances[query, slot] = more_distances[query, b]
                best_targets[query, slot] = more_targets[query, b]
                b += 1
    return best_distances, best_targets
