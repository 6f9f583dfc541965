"""Cheap bounds on the clusters' scores, which settle most rows' labels.

A score costs d^2 products. But the clusters' matrices differ from their mean B mainly in a few directions, and
x'Bx is the same for all of them. So the bounds take those directions exactly, bound what is left of each
difference by its extreme eigenvalues, and leave x'Bx out.
"""

from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Sized

# One exact direction for so many coordinates. On 64 and on 200 features, these left the least work in all.
OWN_EVERY, SHARED_EVERY = 9, 10
ROUNDING = 1e-5  # of float32 products, relative to the sum of their terms' sizes, with a wide margin
UNDERFLOW = 1e-30  # below this, float32 squares lose their digits
WEAKEST = 1e-4  # a direction of B counts at least this much in a length, so that the remainders stay well posed


@dataclass(frozen=True, eq=False)
class Screen(Sized):
    """A lower and an upper bound for each of K clusters, on its score less a term that all share.

    `products` (K (r + 2) + s, d) gives for each cluster r coordinates to square and two linear terms, which
    `mixtures` (K, 2, r + 2) combine. Its last s rows give what to take off a row's squared length, along the
    directions that B plays down. `factors` (2 K, 4) multiply that part, the squared length, the squared
    distance from the span of the fitted data, and 1.
    """

    products: Array
    mixtures: Array
    factors: Array

    @staticmethod
    def of(matrices: Array, means: Array, rests: list[float]) -> Screen:
        """From each cluster's matrix (K, d, d), mean (K, d) and weight outside the span of the data (K)."""
        count, width = means.shape
        own, shared = width // OWN_EVERY, width // SHARED_EVERY
        common = matrices.mean(axis=0)
        weights, axes = np.linalg.eigh(common)
        # Lengths are taken in a metric that shrinks B's weakest directions, in which rows lie furthest apart.
        shrinking = np.clip(weights / max(weights[shared], 1e-6 * weights[-1]), WEAKEST, 1)
        shrinking[shared:] = 1
        metric, root, inverse = axes * shrinking @ axes.T, axes * np.sqrt(shrinking), axes / np.sqrt(shrinking)
        products, mixtures, factors = [], [], []
        for matrix, mean, rest in zip(matrices, means, rests):
            excess, directions = np.linalg.eigh(inverse.T @ (matrix - common) @ inverse)
            largest, others = np.split(np.argsort(-np.abs(excess)), [own])
            exact, extremes = root @ directions[:, largest], (excess[others].min(), excess[others].max())
            slack = ROUNDING * (weights[-1] + np.abs(excess).max())
            products.append(exact.T)
            for extreme, sign in zip(extremes, (-1, 1)):
                pull = (common + extreme * metric) @ mean + exact @ ((excess[largest] - extreme) * (mean @ exact))
                products.append(-2 * pull[None])
                mixtures.append([*(excess[largest] - extreme), sign < 0, sign > 0])
                constant = mean @ pull + sign * (slack * (mean @ mean) + UNDERFLOW * max(1, weights[-1]))
                factors.append([-extreme, extreme + sign * slack, rest * (1 + sign * ROUNDING), constant])
        products.append((axes * np.sqrt(1 - shrinking))[:, :shared].T)
        return Screen(
            np.vstack(products, dtype=np.float32),
            np.array(mixtures, np.float32).reshape(count, 2, -1),
            np.array(factors, np.float32),
        )

    def labels(self, rows: Array) -> tuple[Array, Array]:
        """For float32 rows, their labels, and the indices of those whose labels the bounds leave open."""
        (count, _, terms), width = self.mixtures.shape, self.products.shape[1]
        inside = rows[:, :width]
        products = self.products @ inside.T
        own, shared = products[: count * terms].reshape(count, terms, -1), products[count * terms :]
        np.square(own[:, :-2], out=own[:, :-2])
        lengths = np.ones((4, len(rows)), np.float32)
        np.einsum("sn,sn->n", shared, shared, out=lengths[0])
        np.vecdot(inside, inside, out=lengths[1])
        lengths[2] = rows[:, width] ** 2 if rows.shape[1] > width else 0
        bounds = self.mixtures @ own
        bounds += (self.factors @ lengths).reshape(bounds.shape)
        lower, ceiling = bounds[:, 0], bounds[:, 1].min(axis=0)
        candidates = (lower <= ceiling).astype(np.float32)
        number, label = np.array([np.ones(count), np.arange(count)], np.float32) @ candidates
        return label, np.flatnonzero((number != 1) | ~np.isfinite(ceiling + lower.sum(axis=0)))
