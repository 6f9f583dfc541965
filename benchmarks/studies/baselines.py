"""The projections that the studies compare. Each takes standardised rows and returns their coordinates."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import eigh
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning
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
    "PCA": partial(with_daskdim, method="pca"),
    "robust PCA": robust_pca,
    "LPP": locality_preserving,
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
