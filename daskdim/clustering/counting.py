"""Chooses the number of clusters, from plain K-means at every count on a small sample.

The criterion is the silhouette times the modularity of the graph of nearest rows. The silhouette alone prefers
two halves of any long cloud, and the modularity alone would cut even round clusters into pieces. Their product
was chosen on the tuning tables of docs/clustering.md and on Gaussian clusters, and checked on the other tables.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from daskdim.clustering.partition import TIE, first_lowest, members_of
from daskdim.clustering.seeding import (
    EUCLIDEAN_ITERATIONS,
    distances_to,
    distinct_rows,
    euclidean_start,
    spread_centres,
)
from daskdim.core.kmeans import lloyd
from daskdim.core.moments import Moments
from daskdim.core.rows import Array, Rows

MOST_CLUSTERS = 30
ROWS_PER_CLUSTER = 10  # no more counts are tried than leave a cluster this many rows, and a row has as many links
TRIAL_ROWS = 1024  # the silhouette needs the distance between every two
TRIAL_AXES = 32  # leading principal axes: enough to span the most centres
STARTS = 3  # the fewest for which a start can be outvoted
SHRINKING_ROUNDS = 3  # with these, simulated streaks stayed whole
ITERATIONS_AFTER_MERGING = 3  # only the merged cluster's border moves


def choose_count(rows: Rows, noise: float, seed: int) -> tuple[int, dict[str, Any]]:
    """The best count for rows in random order, and what to report about those tried.

    Rows whose squared distance is within `noise` count as one.
    """
    rows = rows.take(slice(TRIAL_ROWS))
    most = max(2, min(len(distinct_rows([rows], MOST_CLUSTERS, noise, seed)), len(rows) // ROWS_PER_CLUSTER))
    rng = np.random.default_rng(seed)
    rows = _with_round_clusters(rows, most, rng)
    weights = rows.weights_or_ones() / rows.weights_or_ones().sum()
    distances = np.sqrt(distances_to(rows.values)(rows.values))
    links = _nearest(distances, min(ROWS_PER_CLUSTER, (len(rows) - 1) // 2))
    criterion: list[float] = []
    agreement: list[float] = []
    for count, (best, *others) in _partitions(rows, most, rng):
        both = _silhouette(best, count, distances, weights), _modularity(best, links, weights)
        criterion.insert(0, float(np.prod(np.maximum(both, 0))))
        agreement.insert(0, float(np.mean([_adjusted_rand(best, other, count) for other in others])))
    counts = tuple(range(2, most + 1))
    report = {"counts_tried": counts, "criterion": tuple(criterion), "start_agreement": tuple(agreement)}
    return counts[first_lowest(-np.array(criterion))], report


def _with_round_clusters(rows: Rows, count: int, rng: np.random.Generator) -> Rows:
    """The rows, shrunk along the directions in which small clusters are longer than average, as under uneven light.

    The fit follows such streaks. Plain K-means cuts them into pieces, and the criterion would count those.
    """
    shrunk, least = rows, TIE * np.mean(rows.values**2) or 1.0  # for clusters of equal rows
    for _ in range(SHRINKING_ROUNDS):
        groups = map(rows.take, members_of(euclidean_start(shrunk, count, rng), count))
        within = sum(Moments.of(group.values, group.weights).scatter for group in groups)
        variances, axes = np.linalg.eigh(within / rows.weights_or_ones().sum())
        shrunk = rows.with_values(rows.values @ axes / np.sqrt(variances.clip(variances.mean() + least)))
    return shrunk


def _partitions(rows: Rows, most: int, rng: np.random.Generator) -> Iterator[tuple[int, Array]]:
    """For each count from `most` down to 2, the labels (starts, rows), with the tightest start first.

    Each count goes on from the one before, with two clusters merged. So a small, remote cluster is not lost.
    """
    distances, weights = distances_to(rows.values), rows.weights_or_ones()
    # The starts run as one problem, in which each has its own copy of the rows.
    copies, copied_weights = np.tile(rows.values, (STARTS, 1)), np.tile(weights, STARTS)

    def assign(centres: Array) -> Array:
        own = first_lowest(distances(centres).reshape(STARTS, -1, len(rows)).swapaxes(0, 1))
        return (own + len(centres) // STARTS * np.arange(STARTS)[:, None]).ravel()

    centres = np.vstack([spread_centres(rows, most, rng) for _ in range(STARTS)])
    for count in range(most, 1, -1):
        iterations = EUCLIDEAN_ITERATIONS if count == most else ITERATIONS_AFTER_MERGING
        centres, labels = lloyd(copies, copied_weights, centres, assign, iterations)
        steps = copies - centres[labels]
        tightest = first_lowest(np.vecdot(steps, steps).reshape(STARTS, -1) @ weights)
        yield count, np.roll(labels.reshape(STARTS, -1) % count, -tightest, axis=0)
        sizes = np.bincount(labels, copied_weights, len(centres))
        centres = np.vstack(list(map(_merged, np.split(centres, STARTS), np.split(sizes, STARTS), strict=True)))


def _merged(centres: Array, sizes: Array) -> Array:
    """With one centre in place of the two whose merging adds least to the sum of squares (Ward's rule)."""
    sizes = np.maximum(sizes, 1e-9 * sizes.max())  # an empty cluster goes first
    costs = distances_to(centres)(centres) / (1 / sizes + 1 / sizes[:, None])
    np.fill_diagonal(costs, np.inf)
    pair = list(np.unravel_index(first_lowest(costs.ravel()), costs.shape))
    return np.vstack([np.delete(centres, pair, axis=0), sizes[pair] @ centres[pair] / sizes[pair].sum()])


def _nearest(distances: Array, count: int) -> Array:
    """Each row's nearest other rows. Rounding, which depends on the chunks, must not decide between equal ones."""
    keys = np.rint(distances / (distances.max() or 1) * 2.0**30).astype(np.int64) * len(distances)
    keys += np.arange(len(distances))
    np.fill_diagonal(keys, np.iinfo(np.int64).max)
    keys.partition(count, axis=1)
    return keys[:, :count] % len(distances)


def _silhouette(labels: Array, count: int, distances: Array, weights: Array) -> float:
    """Rousseeuw's mean silhouette, for weights that sum to 1."""
    from scipy.sparse import csc_array

    every = np.arange(len(labels))
    sums = csc_array((weights, labels, np.arange(len(labels) + 1)), (count, len(labels))) @ distances
    sizes = np.bincount(labels, weights, count)
    with np.errstate(divide="ignore", invalid="ignore"):  # a row that is alone in its cluster counts as 0
        within = sums[labels, every] / (sizes[labels] - weights)
        means = sums / sizes[:, None]
        means[labels, every] = means[sizes == 0] = np.inf
        between = means.min(axis=0)
        return float(weights @ np.nan_to_num((between - within) / np.maximum(between, within)))


def _modularity(labels: Array, links: Array, weights: Array) -> float:
    """The share of links that stay within a cluster, less the share that random links would."""
    shares = np.bincount(labels, weights)
    return float(weights @ (labels[links] == labels[:, None]).mean(axis=1) - shares @ shares)


def _adjusted_rand(first: Array, second: Array, count: int) -> float:
    """Hubert and Arabie's index: 1 for the same partition, and about 0 for unrelated ones."""

    def pairs(labels: Array) -> float:
        sizes = np.bincount(labels)
        return float(sizes @ (sizes - 1))

    both, one, other = pairs(first * count + second), pairs(first), pairs(second)
    chance = one * other / (len(first) * (len(first) - 1))
    room = (one + other) / 2 - chance
    return (both - chance) / room if room else 1.0
