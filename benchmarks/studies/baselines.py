"""The projections that the studies compare. Each takes standardised rows and returns their coordinates.

Torque clustering, the first paper's one rival that scikit-learn lacks, is here too.
"""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.linalg import eigh, polar
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import euclidean_distances
from sklearn.neighbors import kneighbors_graph

import daskdim
from benchmarks.studies.datasets import labelled

RAW, FEW, MANY = "all", "2", "p^0.8"  # the numbers of components, as the tables name them


def with_daskdim(rows: np.ndarray, count: int, **options: Any) -> np.ndarray:
    return daskdim.project(labelled(rows), "sample", n_components=count, **options).to_numpy()


def robust_pca(rows: np.ndarray, count: int) -> np.ndarray:
    """PCA of the three quarters of the rows that are least outlying along 250 lines through pairs of rows.

    This is the first stage of Hubert's ROBPCA, with the median and its absolute deviation along each line.
    """
    first, second = np.random.default_rng(0).integers(len(rows), size=(2, 250))
    along = rows @ (rows[first] - rows[second]).T
    deviations = np.abs(along - np.median(along, axis=0))
    spread = np.median(deviations, axis=0)
    outlyingness = (deviations[:, spread > 0] / spread[spread > 0]).max(axis=1)
    core = rows[np.argsort(outlyingness)[: max(3 * len(rows) // 4, count + 1)]]
    centre = core.mean(axis=0)
    return (rows - centre) @ np.linalg.svd(core - centre, full_matrices=False)[2][:count].T


def locality_preserving(rows: np.ndarray, count: int) -> np.ndarray:
    """He and Niyogi's projection, on the graph of ln n neighbours, with axes of unit length."""
    graph = kneighbors_graph(rows, int(np.log(len(rows))))
    graph = graph.maximum(graph.T)
    whitened, singular_values = _whitened(rows)
    # Whitening keeps the generalised problem well posed where features are redundant.
    axes = eigh(whitened.T @ (graph @ whitened), whitened.T @ (whitened * np.asarray(graph.sum(axis=1))))[1]
    axes = axes[:, ::-1][:, :count]
    return whitened @ (axes / np.linalg.norm(axes / singular_values[:, None], axis=0))


def kernel_dim(rows: np.ndarray, count: int) -> np.ndarray:
    """Lindsay and Yao's kDIM, from the information matrix J of the square of a Gaussian kernel estimate.

    The kernel's covariance H is the rows' own, times the normal reference bandwidth squared. For whitened rows, J is
    a multiple of the identity less one of the mean of w d d' over all pairs, with d their step and
    w = exp(-d' (2H)^-1 d / 2). So the leading axes of J times the covariance are the last ones of that mean.
    As in the first paper, they are then made orthogonal.
    """
    whitened, singular_values = _whitened(rows)
    n_rows, rank = whitened.shape
    bandwidth = (4 / ((rank + 2) * n_rows)) ** (1 / (rank + 4))
    squared = n_rows * euclidean_distances(whitened, squared=True)
    np.fill_diagonal(squared, np.inf)  # a row paired with itself adds only to the multiple of the identity
    squared[squared < 1e-9] = np.inf  # and so does one paired with its copy
    weights = np.exp(-(squared - squared.min()) / (4 * bandwidth**2))
    axes = eigh(whitened.T @ (whitened * weights.sum(axis=1)[:, None] - weights @ whitened))[1]
    axes /= singular_values[:, None]
    return whitened * singular_values @ polar(axes / np.linalg.norm(axes, axis=0))[0][:, :count]


def torque_clustering(rows: np.ndarray) -> np.ndarray:
    """The labels by Yang and Lin's torque clustering, written from its description and without its noise halo.

    A link's torque is the product of the two masses and the squared distance. The links above the largest gap
    in torque are cut. A gap counts by the share that lies above it of the links with an above-average mass,
    distance and torque. Only gaps below an above-average torque count, or two nearly equal rows would give the largest.
    """
    ends, masses, squared = _torque_links(rows)
    torques = masses * squared
    order = np.argsort(-torques, kind="stable")[: np.count_nonzero(torques >= torques.mean()) + 1]
    large = (torques >= torques.mean()) & (masses >= masses.mean()) & (squared >= squared.mean())
    gaps = np.cumsum(large[order])[:-1] * torques[order[:-1]] / torques[order[1:]]
    groups = DisjointSet(range(len(rows)))
    for first, second in np.delete(ends, order[: gaps.argmax() + 1], axis=0):
        groups.merge(first, second)
    return np.unique([groups[row] for row in range(len(rows))], return_inverse=True)[1]


def _torque_links(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Round after round, each cluster links to its nearest if that is at least as large. A tree over the rows results.

    For each link: its two rows, the product of the clusters' sizes, and its squared length.
    """
    squared, groups, links = euclidean_distances(rows, squared=True), DisjointSet(range(len(rows))), []
    while groups.n_subsets > 1:
        labels = np.array([groups[row] for row in range(len(rows))])
        sizes = np.bincount(labels)[labels]
        squared[labels == labels[:, None]] = np.inf
        nearest, lengths = squared.argmin(axis=1), squared.min(axis=1)
        by_length = np.argsort(lengths, kind="stable")
        for row in by_length[np.unique(labels[by_length], return_index=True)[1]]:
            if sizes[row] <= sizes[nearest[row]] and groups.merge(row, nearest[row]):
                links.append(((row, nearest[row]), sizes[row] * sizes[nearest[row]], lengths[row]))
    ends, masses, lengths = map(np.array, zip(*links))
    return ends, masses, lengths


def fast_ica(rows: np.ndarray, count: int) -> np.ndarray:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # nearly Gaussian directions never settle
        return FastICA(count, max_iter=100, random_state=0).fit_transform(rows)


def _whitened(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    left, singular_values, _ = np.linalg.svd(rows, full_matrices=False)
    kept = singular_values > 1e-4 * singular_values[0]
    return left[:, kept], singular_values[kept]


PROJECTIONS: dict[str, Callable[[np.ndarray, int], np.ndarray]] = {
    "nnDIM": with_daskdim,
    "nnDIM, paper": partial(with_daskdim, estimator="paper"),
    "discriminant": partial(with_daskdim, method="discriminant"),
    "lpp": partial(with_daskdim, method="lpp"),
    "PCA": partial(with_daskdim, method="pca"),
    "robust PCA": robust_pca,
    "LPP, literal": locality_preserving,
    "kDIM": kernel_dim,
    "FastICA": fast_ica,
}


def views(rows: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    """The rows as they are and under each projection, with the names of the width and the projection."""
    yield RAW, "none", rows
    count = min(int(np.ceil(rows.shape[1] ** 0.8 - 1e-9)), len(_whitened(rows)[1]))
    for name, project in PROJECTIONS.items():
        coordinates = project(rows, count)
        # Independent components have no order, so the first two of many are not the best two.
        yield FEW, name, project(rows, 2) if project is fast_ica else coordinates[:, :2]
        yield MANY, name, coordinates
