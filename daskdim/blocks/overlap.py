"""Dask's overlap, in memory that the width of the grid hardly changes."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from dask.optimization import cull

from daskdim.blocks.execution import active_client, new_key, share
from daskdim.blocks.source import largest_block
from daskdim.core.rows import Array

LINE_BYTES = 5 << 26  # five blocks of 64 MB. Measured: Dask holds three or four lines at a time
THICKEST_RIM = 0.5  # as a share of its block. A thicker one saves too little to repay a second reading


def overlapped(rows: da.Array, depth: dict[int, int]) -> da.Array:
    """Each block of `rows` with a halo of this `depth` along some axes, but for the edges of the grid.

    A block waits until the next line of blocks has been read. Where lines are long and nothing can spill them
    to disk, only the blocks' rims wait, and each block is read a second time when its halo is complete.
    """
    plain = da.overlap.overlap(rows, depth, boundary="none", allow_rechunk=False)
    in_line = math.prod(sorted(rows.numblocks[axis] for axis in depth)[:-1])  # Dask sweeps along the longest axis
    is_long = in_line > 1 and in_line * largest_block(rows.chunks) * rows.dtype.itemsize > LINE_BYTES
    if not is_long or plain.size > (1 + THICKEST_RIM) * rows.size or active_client() is not None:
        return plain
    meta = np.empty((0,) * rows.ndim, object)
    rims = rows.map_blocks(partial(_rim, depth), chunks=(1,) * rows.ndim, meta=meta, name=new_key("rims"))
    around = da.overlap.overlap(rims, dict.fromkeys(depth, 1), boundary="none")
    reader = share("reader", _Reader(dict(rows.dask), rows.name))
    meta, name = meta.astype(rows.dtype), new_key("patches")
    return da.map_blocks(partial(_with_rims, depth), around, reader, chunks=plain.chunks, meta=meta, name=name)


@dataclass(frozen=True, eq=False)
class _Reader:
    """Computes a block of an array by itself. In the outer graph, Dask would keep it from its first reading."""

    graph: dict[Any, Any]
    name: str

    def __call__(self, block_id: Sequence[int]) -> Array:
        key: Any = (self.name, *block_id)
        return dask.get(cull(self.graph, [key])[0], key, callbacks=[])


def _rim(depth: dict[int, int], block: Array) -> Array:
    """In an array of one object: for the step from each neighbour to this block, what that neighbour needs of it."""
    sides: list[dict[int, slice]] = [{0: slice(None)} for _ in range(block.ndim)]
    for axis, half in depth.items():
        sides[axis] |= {-1: slice(-half, None), 1: slice(half)}
    steps = (step for step in itertools.product(*sides) if any(step))
    pieces = {step: block[tuple(side[each] for side, each in zip(sides, step))].copy() for step in steps}
    return np.full((1,) * block.ndim, pieces, object)


def _with_rims(depth: dict[int, int], rims: Array, reader: _Reader, block_id: Sequence[int] = ()) -> Array:
    """The block amid the pieces from its neighbours' `rims`, which lie around its own."""
    centre = [int(axis in depth and index > 0) for axis, index in enumerate(block_id)]
    pieces = np.empty(rims.shape, object)
    for place in np.ndindex(rims.shape):
        step = tuple(at - middle for at, middle in zip(place, centre))
        pieces[place] = np.ma.filled(rims[place][step] if any(step) else reader(block_id), np.nan)
    return np.block(pieces.tolist())
