"""Marks by which a follower knows its source again, wherever that has moved and however it is chunked."""

import hashlib
from typing import Any

import dask
import numpy as np
import xarray as xr

from daskdim.core.rows import Array
from daskdim.streams.blanks import Batch, is_fill
from daskdim.streams.source import Snapshot

# Two sources hardly share so many distinct values by chance, and the record stays within a few kB.
SAMPLED_VARIABLES, SAMPLED_VALUES = 16, 6

Fingerprint = dict[str, Any]  # for each of some variables, the positions of a few values and their digest


def with_fingerprint(record: dict[str, Any], batch: Batch) -> dict[str, Any]:
    """The record's fingerprints of the earliest and the latest steps, after this batch."""
    latest = record.get("last_values", {}) | _fingerprint(batch)
    return {"first_values": latest | record.get("first_values", {}), "last_values": latest}


def _fingerprint(batch: Batch) -> Fingerprint:
    """From each variable's last chunk with data. Fill values are left out, as they may yet be replaced."""
    blocks, corners = {}, {}
    for name in batch.source.features[:SAMPLED_VARIABLES]:
        written, values = np.flatnonzero(~batch.blank[name].all(axis=1)), batch.values(name)
        if len(written):
            across = np.unravel_index(batch.blank[name][written[-1]].argmin(), values.numblocks[1:])
            index = (np.searchsorted(np.cumsum(values.chunks[0]), written[-1], side="right"), *across)
            blocks[name] = values.blocks[index]
            corners[name] = np.array([sum(lengths[:at]) for lengths, at in zip(values.chunks, index)])
            corners[name][0] += batch.start
    found = {}
    for name, block in dask.compute(blocks)[0].items():
        picks = np.unravel_index(_distinct_values(block, batch.source.fill(name)), block.shape)
        dims = batch.data.variables[name].transpose(batch.source.dim, ...).dims
        at = {str(dim): (offset + each).tolist() for dim, offset, each in zip(dims, corners[name], picks)}
        found[str(name)] = {"at": at, "digest": _digest(block[picks])}
    return found


def has_fingerprints(source: Snapshot, record: dict[str, Any]) -> bool:
    for name, sample in (*record.get("first_values", {}).items(), *record.get("last_values", {}).items()):
        variable = source.data.variables.get(name)
        if variable is None or set(variable.dims) != sample["at"].keys():
            return False
        if any(max(each) >= variable.sizes[dim] for dim, each in sample["at"].items()):
            return False
        points = {dim: xr.Variable("point", each) for dim, each in sample["at"].items()}
        if _digest(variable.isel(points).to_numpy()) != sample["digest"]:
            return False
    return True


def _distinct_values(block: Array, fill: Any) -> Array:
    """Their flat positions. Most of a block of rainfall is 0, which would not tell two sources apart."""
    written = np.flatnonzero(~is_fill(block, fill))
    some = written[_spread(len(written), 100 * SAMPLED_VALUES)]
    distinct = some[np.unique(block.flat[some], return_index=True)[1]]
    return np.union1d(distinct[_spread(len(distinct), SAMPLED_VALUES - 1)], written[-1:])


def _spread(length: int, count: int) -> Array:
    return np.unique(np.linspace(0, length - 1, count).astype(int))


def _digest(values: Array) -> str:
    return hashlib.sha256(repr(values.tolist()).encode()).hexdigest()[:16]
