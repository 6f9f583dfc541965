"""The weights a_i of the quadratic distances, score = sum(a_i * coordinate_i ** 2), from the eigenvalues."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Literal

import numpy as np

from daskdim.core.rows import Array

QuadraticMetric = Literal["simplicial", "minimal_variance", "mahalanobis", "euclidean"]
Order = Literal["auto"] | int

HIGHEST_SINGULAR_ORDER = 50  # a minimal-variance polynomial's value at 0 blows up at orders in the hundreds


@dataclass(frozen=True, eq=False)
class Weights:
    """A weight for each eigenvalue. `bounded` says that the positive lower bound changed them."""

    values: Array
    order: int
    bounded: bool = False


def automatic_order(eigenvalues: Array, metric: str) -> int:
    rank = int(np.count_nonzero(eigenvalues))
    if metric == "minimal_variance":
        return min(4, rank)
    holding = np.searchsorted(np.cumsum(eigenvalues), 0.9 * eigenvalues.sum() * (1 - 1e-12)) + 1
    return min(int(holding) + 1, rank)


def highest_order(eigenvalues: Array, metric: str) -> int:
    rank = int(np.count_nonzero(eigenvalues))
    return min(rank, HIGHEST_SINGULAR_ORDER) if metric == "minimal_variance" and rank < len(eigenvalues) else rank


def resolve_order(eigenvalues: Array, metric: str, order: Order) -> int:
    if order == "auto":
        return automatic_order(eigenvalues, metric)
    highest, rank = highest_order(eigenvalues, metric), np.count_nonzero(eigenvalues)
    if order > highest:
        why = "" if highest == rank else ", and higher minimal-variance orders are unstable on singular data"
        raise ValueError(f"order={order} is out of range: choose 1 to {highest}. The data has rank {rank}{why}.")
    return order


def metric_weights(eigenvalues: Array, metric: str, order: Order) -> Weights:
    """For descending `eigenvalues`, one for each feature and exactly 0 outside the range."""
    positive = eigenvalues[eigenvalues > 0]
    if metric == "euclidean":
        return Weights(np.ones(len(eigenvalues)), 1)
    if metric == "mahalanobis":
        return Weights(_padded(1 / positive, 0.0, len(eigenvalues)), len(positive))
    order = resolve_order(eigenvalues, metric, order)
    if metric == "simplicial":
        return Weights(_padded(*_simplicial(positive, order), len(eigenvalues)), order)
    return _minimal_variance(positive, order, len(eigenvalues))


def efficiency(eigenvalues: Array, weights: Array) -> float:
    """The variance of Gaussian rows' scores over the least possible, at equal mean: 1 for Mahalanobis."""
    shares = eigenvalues * weights
    return float(np.count_nonzero(eigenvalues) * (shares @ shares) / shares.sum() ** 2)


def order_with_efficiency(eigenvalues: Array, wanted: float) -> int:
    """The lowest simplicial order whose efficiency is at least as near to 1 as `wanted`."""

    def suffices(order: int) -> bool:
        return efficiency(eigenvalues, metric_weights(eigenvalues, "simplicial", order).values) <= wanted

    return 1 + bisect_left(range(1, np.count_nonzero(eigenvalues)), True, key=suffices)


def _padded(values: Array, null_value: float, length: int) -> Array:
    return np.append(values, np.full(length - len(values), null_value))


def _simplicial(eigenvalues: Array, order: int) -> tuple[Array, float]:
    """e_(k-1)(all but one) / (k e_k) for each positive eigenvalue, and for a zero one. No term is negative."""
    unit = np.exp(np.log(eigenvalues[:order]).mean())  # keeps the logarithms near 0, and so accurate
    logs = np.log(eigenvalues / unit)
    before, after = _log_symmetric(logs, order), _log_symmetric(logs[::-1], order)
    terms = before[:order, :-1] + after[order - 1 :: -1, -2::-1] - before[order, -1]
    null = np.exp(before[order - 1, -1] - before[order, -1])
    return np.exp(terms).sum(axis=0) / (order * unit), float(null / (order * unit))


def _log_symmetric(logs: Array, order: int) -> Array:
    """Entry (j, i) is the log of the j-th elementary symmetric function of the first i values."""
    table = np.full((order + 1, len(logs) + 1), -np.inf)
    table[0] = 0
    for degree in range(1, order + 1):
        table[degree, 1:] = np.logaddexp.accumulate(logs + table[degree - 1, :-1])
    return table


def _minimal_variance(eigenvalues: Array, order: int, n_features: int) -> Weights:
    """The polynomial q with the least sum((x q(x))^2) for sum(x q(x)) = p, kept at 0.1 / x_1 or more."""
    nodes = eigenvalues / eigenvalues[0]
    distinct = 1 + np.count_nonzero(nodes[1:] < nodes[:-1] * (1 - 1e-11))
    basis, at_zero = _arnoldi(nodes, min(order, int(distinct)), singular=len(nodes) < n_features)
    values = np.vstack([basis / nodes[:, None], at_zero])[: min(n_features, len(nodes) + 1)]
    totals = basis.sum(axis=0)
    weights = values @ totals * (n_features / (totals @ totals))
    bounded = bool(weights.min() < 0.1)
    if bounded:
        limits = np.append(np.full(len(values), 0.1), n_features)
        weights = np.maximum(values @ _shortest_above(np.vstack([values, totals]), limits), 0.1)
    weights /= eigenvalues[0]
    return Weights(_padded(weights[: len(nodes)], weights[-1], n_features), order, bounded)


def _arnoldi(nodes: Array, size: int, *, singular: bool) -> tuple[Array, Array]:
    """Orthonormal columns x q_j(x) at the nodes, for q_j of degree j, and each q_j(0) if that is needed."""
    basis, at_zero = np.zeros((size, len(nodes))), np.zeros(size)
    for degree in range(size):
        vector, value = (nodes * basis[degree - 1], 0.0) if degree else (nodes.copy(), float(singular))
        for _ in range(2):
            shares = basis[:degree] @ vector
            vector -= shares @ basis[:degree]
            value -= float(shares @ at_zero[:degree])
        length = np.linalg.norm(vector)
        basis[degree], at_zero[degree] = vector / length, value / length
    return basis.T, at_zero


def _shortest_above(rows: Array, limits: Array) -> Array:
    """The shortest c with rows @ c >= limits, by non-negative least squares on the dual."""
    from scipy.optimize import nnls

    lengths = np.linalg.norm(rows, axis=1)
    unit = limits[-1] / lengths[-1]  # the solution is about this long
    dual = np.vstack([rows.T, limits / unit]) / lengths
    target = np.eye(len(dual))[-1]
    residual = dual @ nnls(dual, target, maxiter=100 * len(rows))[0] - target
    return -unit * residual[:-1] / residual[-1]
