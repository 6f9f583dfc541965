"""The methods as their formulas read, slow and plain, as references."""

import itertools
import json
import math
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

# From an independent implementation, on scikit-learn's wine and breast cancer sets.
REFERENCE = json.loads(Path(__file__).with_name("reference_values.json").read_text())


def standardised(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


def information(rows, k, estimator, weights=None):
    """The weighted mean of T(a, b) over every row and pair of its neighbours."""
    count, width = rows.shape
    squares = cdist(rows, rows, "sqeuclidean") + np.diag(np.full(count, np.inf))
    nearest = np.argsort(squares, axis=1, kind="stable")[:, : k + 1]
    furthest = squares[np.arange(count), nearest[:, -1]]
    floor = np.median(furthest[furthest > 1e-6 * rows.var(axis=0).sum()]) / 16
    pairs = list(itertools.combinations(range(k + 1), 2))
    if estimator == "paper":
        pairs = [(rank - 1, rank) for rank in range(k // 2, k + 1)]
    total, weight = np.zeros((width, width)), 0.0
    for row in range(count):
        steps, lengths = rows[nearest[row]] - rows[row], squares[row, nearest[row]]
        trust = np.minimum(1, lengths / floor) if estimator == "robust" else 1.0 * (lengths > 0)
        # The trust over the length has the limit 1 / floor at a copy of the row.
        ratios = 1 / np.maximum(lengths, floor) if estimator == "robust" else trust / np.maximum(lengths, 1e-300)
        own = 1 if weights is None else weights[row]
        for a, b in pairs:
            outer = width * np.outer(steps[a] - steps[b], steps[a] - steps[b]) * ratios[a] * ratios[b]
            total += own * width / 2 * ((ratios[a] * trust[b] + ratios[b] * trust[a]) * np.eye(width) - outer)
            weight += own * trust[a] * trust[b]
    return total / weight


def mean_volume_power(point, rows, order, delta):
    """P(x), from the determinant of every simplex on the point and `order` rows."""
    edges = rows[np.array(list(itertools.combinations(range(len(rows)), order)))] - point
    volumes = np.linalg.svd(edges, compute_uv=False).prod(axis=1) / math.factorial(order)
    return np.mean(volumes**delta)
