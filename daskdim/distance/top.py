"""The table of the most unusual places."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import Source
from daskdim.core.rows import Array, Rows
from daskdim.distance.peaks import Highest
from daskdim.labelled.samples import Samples
from daskdim.labelled.windows import grid_axes

LEADING_FEATURES = 3  # a table stays readable, and `contributions` has the rest
KEPT_ELEMENTS = (1 << 22, 1 << 26)  # of the highest-scoring rows: at first, and at most
KEPT_ROWS = 1 << 16  # at first: 3,000 samples for each of 20 places
ROWS_PER_PLACE = 8  # at least
GROWTH = 16  # of the kept rows, in the rare case that they form too few places


def highest_places(
    samples: Samples, source: Source, score: Callable[[Array], Array], n: int, progress: bool | None
) -> tuple[Rows, Array, list[int]]:
    """The rows of `source` at the summits of the `n` highest peaks, their scores, and the peaks' sizes."""
    lines = []
    with suppress(ValueError):  # the rows of a table, or shuffled ones, have no neighbours
        lines = [(source.numbering.strides[axis], source.shape[axis]) for axis in grid_axes("top", samples)]
    first, most = (elements // max(source.n_features, 8) for elements in KEPT_ELEMENTS)
    blocks, count = Blocks.of([source], progress), max(min(KEPT_ROWS, first), ROWS_PER_PLACE * n)
    blocks.runner.require_memory(
        64 * min(count, source.n_samples) * (source.n_features + 3 ** len(lines)),
        f"A table of {n:,} places",
        "Lower n.",
    )
    while True:
        highest = blocks.reduce("top", partial(_highest, count), Highest.merge, score)
        summits, sizes = highest.peaks(n, lines)
        if len(summits) == n or highest.is_whole or count >= most:
            return highest.rows.take(np.array(summits, int)), highest.scores[summits], sizes
        count = min(GROWTH * count, most)


def _highest(count: int, score: Callable[[Array], Array], rows: Rows) -> Highest:
    return Highest.of(rows, score(rows.values), count)


def leading_features(shares: Array, names: Array) -> dict[str, Array]:
    """Columns with the names and the `shares` (places, features) of the features that count most in each place."""
    order = np.argsort(-np.abs(shares), axis=1, kind="stable")  # unused features have NaN, which sorts last
    columns = {}
    for rank, leaders in enumerate(order.T[:LEADING_FEATURES], start=1):
        columns[f"feature_{rank}"] = names[leaders]
        columns[f"share_{rank}"] = shares[np.arange(len(shares)), leaders]
    return columns


def table_of(samples: Samples, positions: Array, columns: dict[str, Any]) -> pd.DataFrame:
    """The coordinates of the samples at these positions, or their indices where there are none, and `columns`."""
    source, coords = samples.source, samples.coords(without=list(columns)).to_dataset()
    if clash := set(columns) & set(samples.dims):
        raise ValueError(f"The table needs the name {clash.pop()!r}. Rename that dimension of the data.")
    places = zip(samples.dims, source.numbering.strides, source.shape)
    indices = {dim: positions // max(stride, 1) % max(size, 1) for dim, stride, size in places}
    labels: dict[Hashable, Any] = dict(indices)
    for name, coord in coords.variables.items():
        if coord.dims:
            picks = {dim: xr.Variable("place", indices[dim]) for dim in coord.dims}
            labels[name] = coord.to_base_variable().isel(picks).to_numpy()
    return pd.DataFrame(labels | columns, pd.RangeIndex(1, len(positions) + 1, name="rank"))
