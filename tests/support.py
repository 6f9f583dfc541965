"""Data and measures that several test files use."""

import threading
from collections import Counter

import dask.array as da
import numpy as np
import xarray as xr


def table(values, chunks=None):
    """A NumPy table as a DataArray (sample, feature), in Dask chunks if they are given."""
    array = xr.DataArray(values, dims=("sample", "feature"))
    return array if chunks is None else array.chunk(dict(zip(array.dims, chunks)))


def overlap(first, second):
    """The mean squared cosine of the principal angles between the spans of two sets of rows."""
    first, second = (np.linalg.qr(np.atleast_2d(rows).T)[0] for rows in (first, second))
    return np.sum((first.T @ second) ** 2) / first.shape[1]


def clustered(n_rows, n_features, seed=0, clusters=4):
    """Rotated rows with tight clusters in two directions, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(clusters, size=n_rows)
    angles = 2 * np.pi * np.arange(clusters) / clusters + 0.3
    values = rng.standard_normal((n_rows, n_features)) * np.linspace(1.0, 2.0, n_features)
    values[:, :2] = 0.15 * values[:, :2] + np.column_stack([5 * np.cos(angles), 4 * np.sin(angles)])[labels]
    return values @ np.linalg.qr(rng.standard_normal((n_features, n_features)))[0], labels


class CountedReads:
    """A table in row chunks that counts how often each chunk is read."""

    def __init__(self, values, chunks):
        self.values, self.counts, self.lock = values, Counter(), threading.Lock()
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim
        self.array = table(da.from_array(self, chunks, name=False, meta=np.empty((0, 0), values.dtype)))

    def __getitem__(self, window):
        with self.lock:
            self.counts[tuple(span.start for span in window)] += 1
        return self.values[window]

    @property
    def most(self):
        return max(self.counts.values(), default=0)


def sensors(n_rows, n_features=12, seed=0, noise=0.1):
    """Rows that follow three common factors. The mixing is the same for every seed."""
    mixing, rng = np.random.default_rng(n_features).normal(size=(3, n_features)), np.random.default_rng([seed, 1])
    return rng.normal(size=(n_rows, 3)) * [1.5, 1, 0.7] @ mixing + rng.normal(20, noise, (n_rows, n_features))
