"""The nnDIM estimate of the information matrix, and the basis that follows from it.

Both estimators add up all pairs within groups of a query's neighbours: the robust one has one group
of all neighbours, the paper's a group for each consecutive pair. A group's outer products are
W * sum(w x x') - t t', where t = sum(w x), and both sums can be taken a block of rows at a time.
That holds for any origin of x. With one origin for all groups, a row costs one outer product however
many groups it is in.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from daskdim.core.rows import Array, Sized, by_column, take_rows, tiles
from daskdim.core.spectrum import Spectrum, descending_eigh

Estimator = Literal["robust", "paper"]

FEW_FEATURES = 5  # up to here, near pairs are mostly noise, and the estimate needs many neighbours
NEGLIGIBLE = 1e-6  # of the variance. Directions with less take too little of a neighbour's step to bias the estimate.
CLIFF = 100  # a spectrum falls by this much where redundancy starts, and less where it is merely steep
MILD = 300  # with less cancellation than this, times the root of the width, float32 keeps five digits or more


def default_neighbours(n_rows: int, n_features: int, estimator: Estimator) -> int:
    count = int(np.ceil(2 * np.log(n_rows)))
    if estimator == "robust" and n_features <= FEW_FEATURES:
        count = max(count, min(300, n_rows // 100))
    return count


def filled_dimensions(variances: Array) -> int:
    """How many of the descending principal `variances` are more than the rounding of a redundant feature."""
    is_negligible = np.cumsum(variances[::-1])[::-1] < NEGLIGIBLE * variances.sum()
    starts = np.flatnonzero(is_negligible[1:] & (variances[1:] < variances[:-1] / CLIFF)) + 1
    return int(starts[0]) if len(starts) else len(variances)


def distance_floor(furthest: Array, trace: float) -> float:
    """The squared distance below which a neighbour fades out, from each query's furthest neighbour."""
    furthest = furthest[np.isfinite(furthest)]
    for least in (1e-6 * trace, 0):
        if (furthest > least).any():
            return float(np.median(furthest[furthest > least])) / 16
    return 0.0


@dataclass(frozen=True, eq=False)
class InformationSum(Sized):
    """Weighted sums over pairs: of outer products, of the multiples of the identity, and of 1."""

    outer: Array
    identity: float
    weight: float

    @staticmethod
    def merge(parts: Sequence[InformationSum]) -> InformationSum:
        return InformationSum(
            np.sum([part.outer for part in parts], axis=0),
            sum(part.identity for part in parts),
            sum(part.weight for part in parts),
        )

    def estimate(self, n_features: int) -> Array:
        if self.weight <= 0:
            raise ValueError(
                "Every row's nearest neighbours are copies of it, so they show no direction. "
                "Raise n_neighbors above the number of copies, remove repeated rows, or use method='pca'."
            )
        total = self.identity * np.eye(len(self.outer)) - n_features * self.outer
        return total * (n_features / 2 / self.weight)


@dataclass(frozen=True, eq=False)
class EdgeSum(Sized):
    """The share of some rows in sum(W w x x'), and in the vectors t of the `groups` that they are in."""

    outer: Array
    groups: Array
    pulls: Array

    @staticmethod
    def merge(parts: Sequence[EdgeSum]) -> EdgeSum:
        if len(parts) == 1:
            return parts[0]
        groups = np.unique(np.concatenate([part.groups for part in parts]))
        pulls = np.zeros((len(groups), parts[0].pulls.shape[1]), np.result_type(*(part.pulls for part in parts)))
        for part in parts:
            pulls[slice(None) if len(part.groups) == len(groups) else np.searchsorted(groups, part.groups)] += (
                part.pulls
            )
        return EdgeSum(np.sum([part.outer for part in parts], axis=0), groups, pulls)

    @staticmethod
    def merge_each(parts: Sequence[list[EdgeSum]]) -> list[EdgeSum]:
        """Where each part has a sum for each of several sets of edges."""
        return [EdgeSum.merge(sums) for sums in zip(*parts)]


@dataclass(frozen=True, eq=False)
class Edges(Sized):
    """The neighbours `targets` (groups, members) of the rows `queries`, with their weights w."""

    queries: Array
    targets: Array
    closeness: Array
    group_weights: Array
    identity: float
    weight: float

    @staticmethod
    def of(
        queries: Array, weights: Array, distances: Array, targets: Array, estimator: Estimator, floor: float
    ) -> Edges:
        """From squared `distances` (q, k + 1) in ascending order. An infinite one marks no neighbour."""
        distances = distances.astype(float)
        count = distances.shape[1]
        if estimator == "paper":
            first = np.arange(max((count - 1) // 2, 1) - 1, count - 1)
            members = np.column_stack([first, first + 1])
            distances, targets = distances[:, members].reshape(-1, 2), targets[:, members].reshape(-1, 2)
            weights, floor = np.repeat(weights, len(members)), 0.0
        bounded = np.maximum(distances, floor)
        closeness = np.divide(1, bounded, out=np.zeros_like(bounded), where=bounded > 0)
        trust = np.multiply(distances, closeness, out=np.zeros_like(bounded), where=closeness > 0)
        total_trust = trust.sum(axis=1)
        identity = total_trust * closeness.sum(axis=1) - np.vecdot(trust, closeness)
        pairs = (total_trust**2 - np.vecdot(trust, trust)) / 2
        return Edges(queries, targets, closeness, weights, float(weights @ identity), float(weights @ pairs))

    def ending_in(self, positions: Array) -> tuple[Array, Array]:
        """The edges whose targets are among these positions, and the index of each one's target there."""
        targets, order = self.targets.ravel(), np.argsort(positions)
        ascending = positions[order]
        edges = np.flatnonzero((targets >= ascending[0]) & (targets <= ascending[-1])) if len(order) else order
        slots = np.searchsorted(ascending, targets[edges])
        is_there = ascending[slots] == targets[edges]
        return edges[is_there], order[slots[is_there]]

    def add_up(self, rows: Array, edges: Array, ends: Array, shift: tuple[Array, Array] | None = None) -> EdgeSum:
        """Sum over the `edges` (indices into the flattened targets), which end at `rows[ends]`.

        With a `shift` (origin, scale), the coordinates are (rows - origin) * scale.
        """

        def coordinates(index: Array) -> Array:
            values = take_rows(rows, index)
            if shift is not None:
                by_column(np.multiply, by_column(np.subtract, values, shift[0], values), shift[1], values)
            return values

        live = self.closeness.ravel()[edges] > 0
        edges, ends = edges[live], ends[live]
        owners = np.arange(len(self.targets)) // (len(self.targets) // len(self.queries))
        precision, is_tight = self._precision(rows, owners)
        is_tight, width = is_tight[edges // self.targets.shape[1]], rows.shape[1]
        sums, tight = [self._sum(coordinates, edges[~is_tight], ends[~is_tight], precision)], np.flatnonzero(is_tight)
        for tile in tiles(len(tight), width, elements=1 << 22):
            own = edges[tight[tile]]
            steps = coordinates(ends[tight[tile]]) - self.queries[owners[own // self.targets.shape[1]]].astype(float)
            sums.append(self._sum(partial(take_rows, steps), own, np.arange(len(own)), steps.dtype))
        return EdgeSum.merge(sums)

    def _precision(self, rows: Array, owners: Array) -> tuple[np.dtype, Array]:
        """The type to multiply in, and the groups that are too tight for it and must be centred first.

        A group's sums cancel as far as it is small beside its distance from the origin.
        """
        nearest, width = self.closeness.max(axis=1), rows.shape[1]
        cancellation = nearest * np.vecdot(self.queries, self.queries)[owners]
        shares, mild = nearest * self.group_weights, MILD / np.sqrt(width)
        # Few edges leave some directions empty, and only float64 keeps their levels tied.
        is_dense = self.targets.size > 100 * width
        if rows.dtype == np.float32 and is_dense and np.vecdot(shares, cancellation) < mild * shares.sum():
            return rows.dtype, cancellation > 4 * mild
        return np.dtype(float), cancellation > 1e7

    def _sum(self, coordinates: Callable[[Array], Array], edges: Array, ends: Array, precision: np.dtype) -> EdgeSum:
        from scipy.sparse import csc_array

        groups, group_slots = _distinct(edges // self.targets.shape[1])
        needed, row_slots = _distinct(ends)
        links = csc_array((self.closeness.ravel()[edges], (group_slots, row_slots)), (len(groups), len(needed)))
        roots = np.sqrt((self.group_weights * self.closeness.sum(axis=1))[groups] @ links)
        unit, width = roots.max(initial=1e-150), self.queries.shape[1]  # sample weights may lie beyond float32
        links, roots = links.astype(precision), (roots / unit).astype(precision)
        outer, pulls = np.zeros((width, width)), np.zeros((len(groups), width), precision)
        # Each tile adds to all the pulls, so it should be no smaller than they are.
        for tile in tiles(len(needed), width, least=max(2048, len(groups))):
            values = coordinates(needed[tile]).astype(precision, copy=False)
            pulls += links[:, tile] @ values
            values *= roots[tile, None]
            for part in tiles(len(values), width, least=4096):  # long sums in float32 would lose digits
                outer += values[part].T @ values[part]
        return EdgeSum(outer * unit**2, groups, pulls)

    def total_over(self, rows: Array) -> InformationSum:
        """The whole sum at once, where the targets are indices into `rows`."""
        return self.total(self.add_up(rows, np.arange(self.targets.size), self.targets.ravel()))

    def total(self, edge_sum: EdgeSum) -> InformationSum:
        """Complete the sum over all edges."""
        pulls = edge_sum.pulls * np.sqrt(self.group_weights[edge_sum.groups, None])
        return InformationSum(edge_sum.outer - pulls.T @ pulls, self.identity, self.weight)


def _distinct(indices: Array) -> tuple[Array, Array]:
    """As `np.unique` with its inverse, without sorting."""
    present = np.bincount(indices) > 0
    return np.flatnonzero(present), (np.cumsum(present) - 1)[indices]


def principal_range(spectrum: Spectrum) -> tuple[Array, Array]:
    """The eigenvalues and axes of the directions that a projection may use."""
    kept = spectrum.eigenvalues > 1e-10 * spectrum.eigenvalues[0]
    return spectrum.eigenvalues[kept], spectrum.axes[:, kept]


def informative_axes(information: Array, spectrum: Spectrum, dimensions: int) -> tuple[Array, Array]:
    """The eigenvalues of (adjusted information x covariance), and the orthonormal basis nearest its axes.

    Principal axes beyond the `dimensions` that the rows fill come last, as they are, with the eigenvalue 0.
    """
    variances, axes = principal_range(spectrum)
    variances, axes, redundant = variances[:dimensions], axes[:, :dimensions], axes[:, dimensions:]
    levels, vectors = np.linalg.eigh(axes.T @ information @ axes)
    # Among tied levels any basis is an eigenbasis. Only one of them does not depend on LAPACK's mood.
    breaks = np.flatnonzero(np.diff(levels) >= 1e-9 * np.abs(levels).max()) + 1
    for tied in np.split(np.arange(len(levels)), breaks):
        if len(tied) > 1:
            group = vectors[:, tied]
            vectors[:, tied] = group @ np.linalg.eigh(group.T * variances @ group)[1]
    gaussian_levels = 1 / (variances @ vectors**2 + 1e-7 * spectrum.trace / dimensions)
    root = vectors * np.sqrt(np.maximum(levels, gaussian_levels))
    eigenvalues, rotation = descending_eigh(root.T * variances @ root)
    directions = root @ rotation
    left, _, right = np.linalg.svd(directions / np.linalg.norm(directions, axis=0))
    return np.append(eigenvalues, np.zeros(redundant.shape[1])), np.hstack([axes @ (left @ right), redundant])


def overlap(first: Array, second: Array) -> float:
    """The mean squared cosine of the principal angles between two orthonormal bases."""
    return float(np.sum((first.T @ second) ** 2) / first.shape[1])
