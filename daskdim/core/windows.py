"""Sums over windows of a grid.

No sum is ever taken from another, so a wild value reaches only the windows that hold it.
"""

from collections.abc import Sequence

import numpy as np

from daskdim.core.rows import Array


def box_sums(values: Array, reach: Sequence[int], origin: Sequence[int]) -> Array:
    """For each sample of `values` (*grid, ...), the sum over those within `reach` along every axis of the grid.

    Edges shorten the box. `origin` is the place of the first sample in the whole grid. It fixes the order
    of the additions, so that a box has the same sum, to the last bit, in every block that holds it.
    """
    for axis, (half, start) in enumerate(zip(reach, origin, strict=True)):
        if half:
            values = _along(values, axis, start, half)
    return values if any(reach) else values.copy()


def ring_sums(values: Array, reach: Sequence[int], guard: Sequence[int], origin: Sequence[int]) -> Array:
    """As `box_sums`, without the samples within `guard` along every axis. A guard of zeros leaves out the centre."""
    ring = None
    axes = [axis for axis, half in enumerate(reach) if half]
    for axis in axes:
        # The ring so far is widened along this axis, and gains the two slabs on either side of the guard.
        half, inner, start = reach[axis], min(guard[axis], reach[axis]), origin[axis]
        slabs = _along(values, axis, start, half, inner)
        ring = slabs if ring is None else np.add(slabs, _along(ring, axis, start, half), out=slabs)
        if inner and axis != axes[-1]:
            values = _along(values, axis, start, inner)
    return np.zeros_like(values) if ring is None else ring


def _along(values: Array, axis: int, origin: int, half: int, guard: int | None = None) -> Array:
    """The sums over the samples up to `half` away along one axis, but for those up to `guard` away."""
    lines = np.moveaxis(values, axis, 0)
    size = len(lines)
    if guard is None:
        sums = _runs(lines, 2 * half + 1, origin, -half, size)
    elif guard == half:
        sums = np.zeros_like(lines)
    else:
        gap = half + guard + 1  # from the start of the run before a sample to the start of that after it
        runs = _runs(lines, half - guard, origin, -half, size + gap)
        sums = runs[:size] + runs[gap:]
    return np.moveaxis(sums, 0, axis)


def _runs(lines: Array, length: int, origin: int, first: int, count: int) -> Array:
    """The sums of `count` runs of `length` lines, which start at `first`, `first + 1`, ... Beyond the ends lie zeros.

    This is van Herk's running maximum, for sums. The lines are cut into segments of `length`, so that
    each run is the tail of one segment and the head of the next: three additions, whatever the length.
    """
    lead = (origin + first) % length  # segments start at multiples of the length in the whole grid
    segments = (lead + count - 1) // length + 2
    padded = np.zeros((segments * length, *lines.shape[1:]), lines.dtype)
    padded[lead - first :][: len(lines)] = lines
    tails = padded.reshape(segments, length, -1)
    heads = tails[1:, :-1].copy()
    for step in range(1, length - 1):
        heads[:, step] += heads[:, step - 1]
    for step in range(length - 2, -1, -1):
        tails[:, step] += tails[:, step + 1]
    tails[:-1, 1:] += heads
    return padded[lead : lead + count]
