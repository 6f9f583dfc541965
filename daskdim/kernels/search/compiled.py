"""The inner loops of the cells search. They release the GIL, and are compiled once and then cached.

They index whole arrays, with unsigned offsets where it matters: slices cost reference counts, and signed
offsets a test for wrap-around that keeps a loop from being vectorised.
"""

from __future__ import annotations

from typing import Any

import numba
import numba.extending
import numpy as np
import scipy.linalg  # noqa: F401  (numba calls SciPy's BLAS, which must be loaded before threads are limited)
from llvmlite import ir

from daskdim.kernels.rows import Array

QUERY_TILE, ROW_TILE, STRETCH = 384, 256, 32
SLACK = 1 - 1e-5  # covers the rounding of the float32 product, so that it rejects no true neighbour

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
def _pack(source: Array, i: int, rows: Array, origin: int, out: Array, slot: int) -> np.float32:
    """Write `source[i] - rows[origin]` to `out[slot]`, and return its squared length."""
    total = np.float32(0)
    for column in range(source.shape[1]):
        step = source[i, column] - rows[origin, column]
        out[slot, column] = step
        total += step * step
    return total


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

    A matrix product shortlists pairs, around a row of the cell so that float32 suffices. The distance
    that counts is then taken from the difference itself.
    """
    width, largest = rows.shape[1], 0
    for cell in range(len(member_starts) - 1):
        largest = max(largest, member_starts[cell + 1] - member_starts[cell])
    packed_rows = np.empty((largest, width + 1), np.float32)
    packed_queries = np.empty((QUERY_TILE, width + 1), np.float32)
    lengths = np.empty(QUERY_TILE, np.float32)
    products = np.empty(QUERY_TILE * ROW_TILE + STRETCH, np.float32)
    for cell in range(len(member_starts) - 1):
        base, size = member_starts[cell], member_starts[cell + 1] - member_starts[cell]
        if size == 0 or visitor_starts[cell] == visitor_starts[cell + 1]:
            continue
        origin = members[base]
        for j in range(size):
            packed_rows[j, width] = _pack(rows, members[base + j], rows, origin, packed_rows, j) * (SLACK / 2)
        for first in range(visitor_starts[cell], visitor_starts[cell + 1], QUERY_TILE):
            height = min(QUERY_TILE, visitor_starts[cell + 1] - first)
            for i in range(height):
                lengths[i] = _pack(queries, visitors[first + i], rows, origin, packed_queries, i) * SLACK
                packed_queries[i, width] = -1
            for start in range(0, size, ROW_TILE):
                count = min(ROW_TILE, size - start)
                tile = products[: height * count].reshape(height, count)
                np.dot(packed_queries[:height], packed_rows[start : start + count].T, tile)
                for i in range(height):
                    query = visitors[first + i]
                    least = np.float32(0.5) * (lengths[i] - _distance_in(keys[query, 0]))
                    for begin in range(0, count, STRETCH):
                        hits = _at_least(products, i * count + begin, least)
                        while hits:
                            j = begin + _lowest_bit(hits)
                            hits &= hits - 1
                            if j >= count:
                                break
                            row = members[base + start + j]
                            distance = np.float32(_squared_distance(rows, row, queries, query))
                            key = np.int64(distance.view(np.int32)) << 32 | row
                            if key < keys[query, 0] and positions[row] != query_positions[query]:
                                _insert(keys, query, key)
                                least = np.float32(0.5) * (lengths[i] - _distance_in(keys[query, 0]))


@numba.extending.intrinsic
def _at_least(context: Any, values: Any, start: Any, least: Any) -> Any:
    """A bit for each of the STRETCH values from `start` that is at least `least`: one vector comparison."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(ir.FloatType(), STRETCH)
        data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        loaded = builder.load(builder.bitcast(builder.gep(data, [arguments[1]]), vector.as_pointer()), align=4)
        single = builder.insert_element(vector(None), arguments[2], ir.IntType(32)(0))
        repeated = builder.shuffle_vector(single, single, ir.VectorType(ir.IntType(32), STRETCH)(None))
        bits = builder.bitcast(builder.fcmp_ordered(">=", loaded, repeated), ir.IntType(STRETCH))
        return builder.zext(bits, ir.IntType(64))

    return numba.int64(values, numba.int64, numba.float32), generate


@numba.extending.intrinsic
def _lowest_bit(context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(1))

    return numba.int64(numba.int64), generate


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
