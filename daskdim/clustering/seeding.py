"""First guesses at the clusters: k-means++ and Euclidean iterations."""

from collections.abc import Callable, Sequence

import numpy as np

from daskdim.clustering.partition import first_lowest
from daskdim.core.kmeans import lloyd
from daskdim.core.rows import Array, Rows, draw, tiles

EUCLIDEAN_ITERATIONS = 10  # chosen on the tuning tables of docs/clustering.md
CANCELLED = 1e-13  # a squared distance below this share of the squared lengths is rounding


def euclidean_start(rows: Rows, count: int, rng: np.random.Generator) -> Array:
    """The rows' labels after k-means++ and a few iterations of plain K-means."""
    distances = distances_to(rows.values)
    centres, weights = spread_centres(rows, count, rng), rows.weights_or_ones()
    return lloyd(rows.values, weights, centres, lambda moved: first_lowest(distances(moved)), EUCLIDEAN_ITERATIONS)[1]


def spread_centres(rows: Rows, count: int, rng: np.random.Generator) -> Array:
    """Greedy k-means++, with as many candidates for each centre as scikit-learn tries."""
    distances, weights = distances_to(rows.values), rows.weights_or_ones()

    def pick(odds: Array, size: int) -> Array:
        running = np.cumsum(odds if odds.any() else weights)
        return rows.values[np.searchsorted(running, rng.random(size) * running[-1])]

    centres = pick(weights, 1)
    nearest = distances(centres)[0]
    while len(centres) < count:
        candidates = pick(weights * nearest, 2 + int(np.log(count)))
        outcomes = np.minimum(nearest, distances(candidates))
        best = first_lowest(outcomes @ weights)
        centres, nearest = np.vstack([centres, candidates[best]]), outcomes[best]
    return centres


def distances_to(values: Array) -> Callable[[Array], Array]:
    """A function that gives the squared distances (centres, rows) from any centres to these rows."""
    lengths = np.vecdot(values, values)

    def distances(centres: Array) -> Array:
        both = lengths + np.vecdot(centres, centres)[:, None]
        squared = -2 * centres @ values.T
        squared += both
        squared *= squared > np.multiply(both, CANCELLED, out=both)
        return squared

    return distances


def distinct_rows(parts: Sequence[Rows], count: int, noise: float, seed: int) -> Rows:
    """Up to `count` rows whose squared distances exceed `noise`: the first such in the order of the draw."""
    rows = draw(parts, sum(map(len, parts)), seed)
    found = rows.take(slice(0))
    for tile in tiles(*rows.values.shape):
        left = rows.take(tile)
        for index in range(count):
            if len(left) == 0:
                break
            if index == len(found):
                found = Rows.concatenate([found, left.take(slice(1))])
            steps = left.values - found.values[index]
            left = left.take(np.vecdot(steps, steps) > noise)
        if len(found) == count:
            break
    return found
