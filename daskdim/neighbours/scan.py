"""The compiled scan of each cell's rows by the queries that visit it.

Integer products shortlist pairs, around a row of the cell so that 16 bits suffice. The distance that counts
is then taken from the difference itself. Each stage finishes a batch of pairs before the next begins, so that
a mispredicted branch or a cache miss in one does not stall the others.
"""

from typing import Any

import numpy as np

from daskdim.core.compiling import compiled, inlined
from daskdim.core.rows import Array
from daskdim.neighbours.compiled import AHEAD, distance_in
from daskdim.neighbours.vectors import HEIGHT, LANES, lowest_bit, near_pairs, prefetch

QUERY_TILE = 32 * LANES
TILE_WORDS = 1 << 15  # the packed rows that each panel of queries meets while they are in the cache
FULL_SCALE = 30_000  # the length of a packed vector, so that neither it nor a product overflows
BATCH = 8  # steps that found a pair. More would delay the tightening of the queries' limits.
SHORT_LIST = 64  # up to here, passing over a whole list without a branch is faster than bisecting it
NEVER = 2**63 - 1


@inlined
def _squared_distance(first: Array, i: Any, second: Array, j: Any, scale: Array) -> np.float32:
    total = np.float32(0)
    for column in range(first.shape[1]):
        step = (first[i, column] - second[j, column]) * scale[column]
        total += step * step
    return total


@inlined
def _list_pairs(steps: Array, count: int, members: Array, base: int, rows: Array, pairs: Array) -> int:
    """Turn `steps` (first member, bits) into `pairs` (lane, row), and count those."""
    listed = 0
    for step in range(count):
        bits = steps[step, 1]
        while bits:
            bit = lowest_bit(bits)
            bits &= bits - 1
            row = members[base + steps[step, 0] + bit // LANES]
            prefetch(rows, row)
            pairs[listed, 0], pairs[listed, 1] = bit % LANES, row
            listed += 1
    return listed


@inlined
def _insert(keys: Array, query: Any, key: int) -> None:
    """Merge a key into a list of `Shortlists`, in place of its first."""
    one, last = np.uint64(1), np.uint64(keys.shape[1] - 1)
    if last <= SHORT_LIST:
        for slot in range(last):
            keys[query, slot] = min(keys[query, slot], max(keys[query, slot + one], key))
        return
    # A long list is mostly free, and only its other entries need to be searched and moved.
    free = max(~keys[query, last] - 1, 0)
    keys[query, last] = ~free
    place, length = np.uint64(free), last - np.uint64(free)
    while length > one:
        half = length >> one
        place, length = place + half * np.uint64(keys[query, place + half] > key), length - half
    for slot in range(np.uint64(free), place):
        keys[query, slot] = keys[query, slot + one]
    keys[query, place] = key


@inlined
def _is_in_window(first: int, second: int, window: Array) -> bool:
    """As `TimeWindow.holds`."""
    stride, length, steps = window[0], window[1], window[2]
    gap, span = abs(first - second), stride * length
    return gap <= steps * stride and gap % stride == 0 and first // span == second // span


@inlined
def _half_bound(keys: Array, query: Any) -> np.float32:
    return np.float32(0.5) * distance_in(keys[query, 0])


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
    scale: Array,
    window: Array,
    keys: Array,
) -> None:
    """Improve each query's `keys` (the bits of a squared distance, then a row) with the cells that it visits.

    Differences between rows are multiplied by `scale`. `window` has the fields of a `TimeWindow`.
    """
    words, largest = (rows.shape[1] + 1) // 2, 0
    for cell in range(len(member_starts) - 1):
        largest = max(largest, member_starts[cell + 1] - member_starts[cell])
    packed, row_terms = np.zeros((largest + HEIGHT, 2 * words), np.int16), np.empty((largest + HEIGHT, 2), np.float32)
    one_query, panels = np.zeros((1, 2 * words), np.int16), np.empty((QUERY_TILE // LANES, words, LANES), np.int32)
    query_terms, halves = np.empty((QUERY_TILE // LANES, 2, LANES), np.float32), np.empty(QUERY_TILE, np.float32)
    row_words, query_words = packed.view(np.int32), one_query.view(np.int32)
    steps, pairs = np.empty((BATCH, 2), np.int64), np.empty((BATCH * HEIGHT * LANES, 2), np.int64)
    row_tile = HEIGHT * max(1, TILE_WORDS // words // HEIGHT)

    def pack(source: Array, listed: Array, at: int, origin: int, out: Array, slot: int) -> tuple[Any, Any]:
        """Write `source[listed[at]] - rows[origin]` to `out[slot]` as integers. Gives their unit and half the square.

        That is lowered by the most that rounding can add to a product, so that no true neighbour is rejected.
        """
        prefetch(source, listed[min(at + AHEAD, len(listed) - 1)])
        i = listed[at]
        square = _squared_distance(source, i, rows, origin, scale)
        stretch = np.float32(FULL_SCALE) / np.sqrt(max(square, np.float32(1e-30)))
        for column in range(len(scale)):
            out[slot, column] = np.int32(np.rint((source[i, column] - rows[origin, column]) * scale[column] * stretch))
        return np.float32(1) / stretch, square * np.float32(0.5 - 1e-5 - 0.51 * np.sqrt(len(scale)) / FULL_SCALE)

    def load_queries(first: int, count: int, origin: int) -> None:
        for i in range(count):
            panel, lane = i // LANES, i % LANES
            query_terms[panel, 0, lane], halves[i] = pack(queries, visitors, first + i, origin, one_query, 0)
            query_terms[panel, 1, lane] = halves[i] - _half_bound(keys, visitors[first + i])
            for word in range(words):
                panels[panel, word, lane] = query_words[0, word]
        for i in range(count, -(-count // LANES) * LANES):
            query_terms[i // LANES, 1, i % LANES] = np.nan  # no comparison with NaN holds, so padding is never near

    def admit(listed: int, first: int, panel: int) -> None:
        for pair in range(listed):
            query, row = np.uint64(visitors[first + panel * LANES + pairs[pair, 0]]), np.uint64(pairs[pair, 1])
            distance = np.float32(_squared_distance(rows, row, queries, query, scale))
            key = np.int64(distance.view(np.int32)) << 32 | pairs[pair, 1]
            pairs[pair, 1] = NEVER if _is_in_window(positions[row], query_positions[query], window) else key
        for pair in range(listed):
            i = panel * LANES + pairs[pair, 0]
            query = np.uint64(visitors[first + i])
            if pairs[pair, 1] < keys[query, 0]:
                _insert(keys, query, pairs[pair, 1])
                query_terms[panel, 1, pairs[pair, 0]] = halves[i] - _half_bound(keys, query)

    for cell in range(len(member_starts) - 1):
        base, size = member_starts[cell], member_starts[cell + 1] - member_starts[cell]
        if size == 0 or visitor_starts[cell] == visitor_starts[cell + 1]:
            continue
        for j in range(size):
            row_terms[j, 0], row_terms[j, 1] = pack(rows, members, base + j, members[base], packed, j)
        for j in range(size, size + HEIGHT):
            row_terms[j, 1] = np.nan
        for first in range(visitor_starts[cell], visitor_starts[cell + 1], QUERY_TILE):
            count = min(QUERY_TILE, visitor_starts[cell + 1] - first)
            load_queries(first, count, members[base])
            for start in range(0, size, row_tile):
                stop = min(size, start + row_tile)
                for panel in range(-(-count // LANES)):
                    j = start
                    while j < stop:
                        taken = 0
                        while j < stop and taken < BATCH:
                            bits = near_pairs(row_words, row_terms, j, panels, query_terms, panel)
                            steps[taken, 0], steps[taken, 1] = j, bits
                            taken, j = taken + (bits != 0), j + HEIGHT
                        admit(_list_pairs(steps, taken, members, base, rows, pairs), first, panel)
