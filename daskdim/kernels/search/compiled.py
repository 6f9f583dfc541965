"""The inner loops of the cells search. They release the GIL, and are compiled once and then cached.

They index whole arrays, with unsigned offsets where it matters: slices cost reference counts, and signed
offsets a test for wrap-around that keeps a loop from being vectorised.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from daskdim.kernels.rows import Array
from daskdim.kernels.search.vectors import HEIGHT, LANES, lowest_bit, near_pairs

QUERY_TILE = 32 * LANES
TILE_WORDS = 1 << 15  # the packed rows that each panel of queries meets while they are in the cache
FULL_SCALE = 30_000  # the length of a packed vector, so that neither it nor a product overflows

_OPTIONS: Any = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
compiled: Any = numba.njit(cache=True, **_OPTIONS)
inlined: Any = numba.njit(forceinline=True, **_OPTIONS)


@inlined
def _squared_distance(first: Array, i: int, second: Array, j: int) -> np.float32:
    total = np.float32(0)
    for column in range(first.shape[1]):
        step = first[i, column] - second[j, column]
        total += step * step
    return total


@inlined
def _pack(source: Array, i: int, rows: Array, origin: int, out: Array, slot: int) -> tuple[Any, Any]:
    """Write `source[i] - rows[origin]` to `out[slot]` as integers. Returns their unit and half the squared length.

    That is lowered by the most that rounding can add to a product, so that no true neighbour is rejected.
    """
    square = _squared_distance(source, i, rows, origin)
    scale = np.float32(FULL_SCALE) / np.sqrt(max(square, np.float32(1e-30)))
    for column in range(source.shape[1]):
        out[slot, column] = np.int32(np.rint((source[i, column] - rows[origin, column]) * scale))
    return np.float32(1) / scale, square * np.float32(0.5 - 1e-5 - 0.51 * np.sqrt(source.shape[1]) / FULL_SCALE)


@inlined
def _insert(keys: Array, query: int, key: int) -> None:
    """Merge a key into a falling list that ends in a sentinel, without a branch."""
    for slot in range(keys.shape[1] - 1):
        keys[query, slot] = min(keys[query, slot], max(keys[query, np.uint64(slot) + np.uint64(1)], key))


@inlined
def _distance_in(key: int) -> np.float32:
    return np.int32(key >> 32).view(np.float32)


@compiled
def scan_cells(
    rows: Array,
    positions: Array,
    members: Array,
    member_starts: Array,
    queries: Array,
    query_positions: Array,
    visitors: Array,
    visitor_starts: Array,
    keys: Array,
) -> None:
    """Improve each query's `keys` (the bits of a squared distance, then a row) with the cells that it visits.

    Integer products shortlist pairs, around a row of the cell so that 16 bits suffice. The distance that
    counts is then taken from the difference itself.
    """
    words, largest = (rows.shape[1] + 1) // 2, 0
    for cell in range(len(member_starts) - 1):
        largest = max(largest, member_starts[cell + 1] - member_starts[cell])
    packed, row_terms = np.zeros((largest + HEIGHT, 2 * words), np.int16), np.empty((largest + HEIGHT, 2), np.float32)
    one_query, panels = np.zeros((1, 2 * words), np.int16), np.empty((QUERY_TILE // LANES, words, LANES), np.int32)
    query_terms, halves = np.empty((QUERY_TILE // LANES, 2, LANES), np.float32), np.empty(QUERY_TILE, np.float32)
    row_words, query_words = packed.view(np.int32), one_query.view(np.int32)
    row_tile = HEIGHT * max(1, TILE_WORDS // words // HEIGHT)
    for cell in range(len(member_starts) - 1):
        base, size = member_starts[cell], member_starts[cell + 1] - member_starts[cell]
        if size == 0 or visitor_starts[cell] == visitor_starts[cell + 1]:
            continue
        origin = members[base]
        for j in range(size):
            row_terms[j, 0], row_terms[j, 1] = _pack(rows, members[base + j], rows, origin, packed, j)
        for j in range(size, size + HEIGHT):
            row_terms[j, 1] = np.nan  # no comparison with NaN holds, so padding is never near
        for first in range(visitor_starts[cell], visitor_starts[cell + 1], QUERY_TILE):
            count = min(QUERY_TILE, visitor_starts[cell + 1] - first)
            for i in range(count):
                panel, lane, query = i // LANES, i % LANES, visitors[first + i]
                query_terms[panel, 0, lane], halves[i] = _pack(queries, query, rows, origin, one_query, 0)
                query_terms[panel, 1, lane] = halves[i] - np.float32(0.5) * _distance_in(keys[query, 0])
                for word in range(words):
                    panels[panel, word, lane] = query_words[0, word]
            for i in range(count, -(-count // LANES) * LANES):
                query_terms[i // LANES, 1, i % LANES] = np.nan
            for start in range(0, size, row_tile):
                for panel in range(-(-count // LANES)):
                    for j in range(start, min(size, start + row_tile), HEIGHT):
                        hits = near_pairs(row_words, row_terms, j, panels, query_terms, panel)
                        while hits:
                            bit = lowest_bit(hits)
                            hits &= hits - 1
                            i, row = panel * LANES + bit % LANES, members[base + j + bit // LANES]
                            query = visitors[first + i]
                            distance = np.float32(_squared_distance(rows, row, queries, query))
                            key = np.int64(distance.view(np.int32)) << 32 | row
                            if key < keys[query, 0] and positions[row] != query_positions[query]:
                                _insert(keys, query, key)
                                limit = halves[i] - np.float32(0.5) * _distance_in(keys[query, 0])
                                query_terms[panel, 1, bit % LANES] = limit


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
def keep_rows(held: Array, held_rows: Array, best: Array, found: Array, indices: Array, rows: Array) -> None:
    """Make each query's slots hold the rows at the positions `best`, taking new ones from `found`.

    `held` (q, k) has the positions of `held_rows` (q, k, p), in no order. `found` has the positions of
    `rows[indices]`, in the order that they have in `best`.
    """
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
            for column in range(rows.shape[1]):
                held_rows[query, free, column] = rows[indices[query, new], column]
            new, free = new + 1, free + 1


def read_only(array: Array) -> Array:
    """One kind of array, whatever the caller holds, so that numba compiles each loop only once."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
