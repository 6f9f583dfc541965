"""The short loops of the cells search. Compiled loops release the GIL, and are compiled once and then cached.

They index whole arrays, with unsigned offsets where it matters: slices cost reference counts, and signed
offsets a test for wrap-around that keeps a loop from being vectorised.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from daskdim.kernels.rows import Array
from daskdim.kernels.search.vectors import LANES, lowest_products, prefetch

AHEAD = 6  # rows are scattered in memory, so each is asked for this many steps before it is needed

_OPTIONS: Any = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
compiled: Any = numba.njit(cache=True, **_OPTIONS)
inlined: Any = numba.njit(forceinline=True, **_OPTIONS)


@compiled
def nearest_centres(points: Array, centres: Array) -> Array:
    """For each of `points` (n, m), the first of `centres` (c, m + 1) with the lowest product with (point, 1)."""
    count, width = points.shape
    panel, nearest = np.ones((1, width + 1, LANES), points.dtype), np.empty((-(-count // LANES), 1, LANES), np.int32)
    for index in range(len(nearest)):
        for lane in range(min(LANES, count - index * LANES)):
            for column in range(width):
                panel[0, column, lane] = points[np.uint64(index * LANES + lane), column]
        lowest_products(centres, panel, nearest, index)
    return nearest.reshape(-1)[:count]


@compiled
def sort_by_cell(cells: Array, entries: Array, count: int) -> tuple[Array, Array]:
    """The entries in a stable order of their cells, and where each cell starts."""
    starts, ordered = np.zeros(count + 2, np.int64), np.empty(len(entries), np.int32)
    for cell in cells:
        starts[cell + 2] += 1
    for cell in range(2, len(starts)):
        starts[cell] += starts[cell - 1]
    for index, cell in enumerate(cells):
        ordered[starts[cell + 1]] = entries[index]
        starts[cell + 1] += 1
    return ordered, starts[:-1]


@compiled
def merge_lists(distances: Array, targets: Array, more_distances: Array, more_targets: Array) -> tuple[Array, Array]:
    """The best of two sorted lists for each query, whose targets are positions."""
    best_distances, best_targets = np.empty_like(distances), np.empty_like(targets)
    for query in range(len(distances)):
        a = b = 0
        for slot in range(distances.shape[1]):
            if (distances[query, a], targets[query, a]) <= (more_distances[query, b], more_targets[query, b]):
                best_distances[query, slot], best_targets[query, slot] = distances[query, a], targets[query, a]
                a += 1
            else:
                best_distances[query, slot] = more_distances[query, b]
                best_targets[query, slot] = more_targets[query, b]
                b += 1
    return best_distances, best_targets


@compiled
def keep_rows(
    held: Array, held_rows: Array, best: Array, found: Array, indices: Array, rows: Array, origin: Array, scale: Array
) -> None:
    """Make each query's slots hold the rows at the positions `best`, taking new ones from `found`.

    `held` (q, k) has the positions of `held_rows` (q * k, p), in no order. `found` has the positions of
    `rows[indices]`, in the order that they have in `best`. A row is held as (row - origin) * scale.
    """
    moves, count = np.empty((held.size, 2), np.uint64), 0
    for query in range(len(held)):
        new, free = 0, 0
        for rank in range(best.shape[1]):
            position = best[query, rank]
            if position < 0 or position != found[query, new]:
                continue
            while True:
                wanted = 0
                for other in range(best.shape[1]):
                    wanted += best[query, other] == held[query, free]
                if wanted == 0 or held[query, free] < 0:
                    break
                free += 1
            held[query, free] = position
            moves[count, 0], moves[count, 1] = indices[query, new], query * held.shape[1] + free
            new, free, count = new + 1, free + 1, count + 1
    for move in range(count):
        prefetch(rows, moves[min(move + AHEAD, count - 1), 0])
        prefetch(held_rows, moves[min(move + AHEAD, count - 1), 1])
        source, slot = moves[move, 0], moves[move, 1]
        for column in range(rows.shape[1]):
            held_rows[slot, column] = (rows[source, column] - origin[column]) * scale[column]


def read_only(array: Array) -> Array:
    """One kind of array, whatever the caller holds, so that numba compiles each loop only once."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
