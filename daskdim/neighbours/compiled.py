"""The short compiled loops of the cells search."""

import numpy as np

from daskdim.core.compiling import compiled, inlined
from daskdim.core.rows import Array
from daskdim.neighbours.vectors import LANES, lowest_products, prefetch

NO_ROW = 2**32 - 1  # in the lower half of a key; its upper half has the bits of a squared distance
AHEAD = 6  # rows are scattered in memory, so each is asked for this many steps before it is needed


@inlined
def distance_in(key: int) -> np.float32:
    return np.int32(key >> 32).view(np.float32)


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
def take_in(lists: Array, targets: Array, keys: Array, positions: Array) -> Array:
    """Merge the shortlists `keys`, of rows at `positions`, into the queries' ascending `lists`, in place.

    An entry of those has the bits of a squared distance, then a slot, at which `targets` has the row's position.
    A row that gets in takes over the slot of one that it pushes out. Gives these pairs (row, slot).
    """
    k = lists.shape[1]
    moves, count = np.empty((lists.size, 2), np.uint32), 0

    def beats(key: int, entry: int) -> bool:
        if key >> 32 != entry >> 32:
            return key < entry
        return positions[key & NO_ROW] < targets[entry & NO_ROW]

    for query in range(len(keys)):
        new = 0
        while new < k:
            key, entry = keys[query, k - 1 - new], lists[query, k - 1 - new]
            if key & NO_ROW == NO_ROW or not beats(key, entry):
                break
            moves[count + new, 0], moves[count + new, 1] = key & NO_ROW, entry & NO_ROW
            new += 1
        old = k - new - 1
        for rank in range(new - 1, -1, -1):  # from the far end, where there is room
            key = keys[query, k - 1 - rank]
            while old >= 0 and beats(key, lists[query, np.uint64(old)]):
                lists[query, np.uint64(old + rank + 1)] = lists[query, np.uint64(old)]
                old -= 1
            lists[query, old + rank + 1] = key >> 32 << 32 | np.int64(moves[count + rank, 1])
        count += new
    for move in range(count):
        targets[moves[move, 1]] = positions[moves[move, 0]]
    return moves[:count]


@compiled
def copy_rows(rows: Array, origin: Array, scale: Array, moves: Array, out: Array) -> None:
    """For each of the `moves` (row, slot), set `out[slot]` to the row's coordinates."""
    for move in range(len(moves)):
        prefetch(rows, moves[min(move + AHEAD, len(moves) - 1), 0])
        prefetch(out, moves[min(move + AHEAD, len(moves) - 1), 1])
        row, slot = moves[move, 0], moves[move, 1]
        for column in range(rows.shape[1]):
            out[slot, column] = (rows[row, column] - origin[column]) * scale[column]
