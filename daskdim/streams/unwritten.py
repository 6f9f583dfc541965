"""Finds the steps of a batch that may hold zarr's fill values in place of data.

An append first lengthens the arrays, and then writes their chunks, each at once and in any order. Until
then, a step's part of a chunk reads as fill values, and so does the rest of that chunk.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
import xarray as xr

from daskdim.core.rows import Array
from daskdim.labelled.variables import decoded


@dataclass(frozen=True)
class Doubt:
    """The first `step` that cannot be scored, and the `variable` to blame. Waiting cannot settle a `lasting` one."""

    step: int
    variable: Hashable
    lasting: bool


def first_doubt(
    batch: xr.Dataset, dim: Hashable, fills: Mapping[Hashable, Any], start: int, settled: int
) -> Doubt | None:
    """Inspect undecoded steps from `start`, in their stored chunks. No append still writes before `settled`."""
    variables = {name: batch.variables[name].transpose(dim, ...) for name in fills}
    (blanks,) = dask.compute({name: _blank_parts(variable.data, fills[name]) for name, variable in variables.items()})
    steps = np.arange(start, start + batch.sizes[dim])
    wholly_blank = np.all([blanks[name].all(axis=1) for name in fills if name in batch.data_vars], axis=0)
    doubts = []
    for name, variable in variables.items():
        awaited = _to_chunk_end(blanks[name], variable.data.chunks[0]).any(axis=1) & (steps >= settled)
        false_data = np.zeros(len(steps), bool)
        if name not in batch.data_vars:
            awaited &= steps > 0  # labels often count from 0, and no append writes the first
        elif not _reads_as_missing(fills[name], variable):
            # One zero among other values is ordinary data. A run of them is what a failed append leaves.
            sizes = functools.reduce(np.multiply.outer, variable.data.chunks[1:], np.ones(1, int)).ravel()
            false_data = (blanks[name] & (sizes > 1)).any(axis=1) | wholly_blank
        doubts += [Doubt(int(steps[at]), name, not awaited[at]) for at in np.flatnonzero(awaited | false_data)[:1]]
    return min(doubts, key=lambda doubt: (doubt.step, doubt.lasting), default=None)


def _blank_parts(array: Any, fill: Any) -> Any:
    """Whether each step's part of each chunk is all `fill`, as (steps, chunks across)."""
    chunks = (array.chunks[0], *((1,) * count for count in array.numblocks[1:]))
    meta = np.empty((0,) * array.ndim, bool)
    blank = array.map_blocks(functools.partial(_is_blank, fill=fill), chunks=chunks, meta=meta)
    return blank.reshape(array.shape[0], -1)


def _is_blank(block: Array, fill: Any) -> Array:
    same = block != block if fill != fill else block == fill
    return same.all(axis=tuple(range(1, block.ndim)), keepdims=True)


def _to_chunk_end(blank: Array, lengths: tuple[int, ...]) -> Array:
    """Whether each part is blank, and so are all that follow it in its chunk."""
    chunks = np.split(blank, list(itertools.accumulate(lengths))[:-1])
    return np.concatenate([np.logical_and.accumulate(chunk[::-1])[::-1] for chunk in chunks])


def _reads_as_missing(fill: Any, variable: xr.Variable) -> bool:
    return not np.isfinite(decoded(xr.Variable((), fill, variable.attrs)).to_numpy())
