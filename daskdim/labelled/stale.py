"""Tells from a few values whether an attribute still holds, since xarray's arithmetic keeps them all."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Literal

import dask
import numpy as np
import xarray as xr

from daskdim.core.rows import Array

PROBE_WINDOWS = 5  # the first chunk, the last, and three between
PROBE_SIZE = 1 << 15  # values in all: enough to see a share of 0.1%, and sorted in under a millisecond
MOST_CODES = 8  # MODIS products, which have the most, put seven codes outside their valid range
SPIKE = 4  # no value of a smooth distribution is this many times as common as all that are next to it

PackingVerdict = Literal["packed", "unpacked", "unknown"]
RangeVerdict = Literal["holds", "difference", "outdated"]
FillVerdict = Literal["holds", "data", "unknown"]


def probe(variable: xr.Variable) -> Array:
    """Some finite values from all over the variable, read from only a few of its chunks."""
    pieces = [variable]
    if variable.size > PROBE_SIZE:
        windows = []
        for share in np.linspace(0, 1, PROBE_WINDOWS):
            if (window := chunk_at(variable, share)) not in windows:
                windows.append(window)
        pieces = [variable.isel(thinned(window, PROBE_SIZE // len(windows))) for window in windows]
    if variable.chunks is not None:
        pieces = list(dask.compute(*pieces))  # at once, as they may share a costly mean
    values = np.concatenate([piece.to_numpy().ravel() for piece in pieces]).astype(float)
    return values[np.isfinite(values)]


def chunk_at(variable: xr.Variable, share: float) -> dict[Hashable, slice]:
    """The chunk, of Dask or else of the file, that lies this far along the variable's diagonal."""
    chunks = variable.chunksizes or variable.encoding.get("preferred_chunks", {})
    window = {}
    for dim, size in variable.sizes.items():
        lengths = chunks.get(dim, size)
        ends = np.cumsum(lengths) if np.ndim(lengths) else np.arange(lengths, size + lengths, lengths)
        edges = np.concatenate([[0], ends[ends < size], [size]])
        index = np.searchsorted(edges, share * (size - 1), side="right")
        window[dim] = slice(int(edges[index - 1]), int(edges[index]))
    return window


def thinned(window: dict[Hashable, slice], most: int) -> dict[Hashable, slice]:
    """The window in steps that leave at most so many points."""
    spans = {dim: range(span.start, span.stop) for dim, span in window.items()}
    while math.prod(map(len, spans.values())) > most:
        longest = max(spans, key=lambda dim: len(spans[dim]))
        spans[longest] = spans[longest][::3]  # odd, as grids often repeat in even steps
    return {dim: slice(span.start, span.stop, span.step) for dim, span in spans.items()}


def judge_packing(values: Array, scale: Array, offset: Array, precision: float) -> PackingVerdict:
    """Whether floats are still the stored counts, as after `where`, or have had the packing undone.

    Counts are whole numbers. Unpacked values lie on the steps of `scale`, and do not skip them regularly.
    A mean of either is neither.
    """
    distinct = np.unique(values)
    are_whole = bool((distinct % 1 == 0).all())
    if scale.size > 1 or offset.size > 1 or len(distinct) == 0:
        return "packed" if are_whole else "unknown"
    counts = (distinct - offset) / scale
    slack = max(0.02, 2 * precision * float((np.abs(distinct).max() + abs(offset)) / abs(scale)))
    on_steps = slack < 0.3 and np.abs(counts - np.rint(counts)).max() < slack
    if on_steps and len(distinct) > MOST_CODES:  # fewer can share a divisor by chance
        on_steps = np.gcd.reduce(np.diff(np.rint(counts)).astype(np.int64)) == 1
    if are_whole:
        return "unknown" if on_steps and abs(scale) >= 1 else "packed"
    return "unpacked" if on_steps else "unknown"


def judge_range(values: Array, low: float, high: float, *, is_stored: bool, is_computed: bool) -> RangeVerdict:
    """Whether a valid range is that of these values, of those that they are differences of, or of other units.

    What a range is meant to exclude is a few codes, or rare. `is_computed` says that the values are known to
    have been worked on since they were read.
    """
    distinct = np.unique(values)
    if len(distinct) < 2:
        return "holds"

    def share(start: float, stop: float) -> float:
        """Of the values or of the distinct ones, whichever is less: so a code, however common, counts for little."""
        return min(float(np.mean((each >= start) & (each < stop))) for each in (values, distinct))

    outside = distinct[(distinct < low) | (distinct > high)]
    if len(outside) == len(distinct) and not is_stored:
        return "outdated"
    if len(outside) > MOST_CODES and share(-np.inf, low) + share(np.nextafter(high, np.inf), np.inf) > 1 / 4:
        return "outdated"
    if is_computed and len(outside) > MOST_CODES:
        beyond = np.maximum(low - outside, outside - high)
        if np.sort(beyond)[MOST_CODES] < values.std() / 2:  # the values run on across the bound
            return "outdated"
    if np.isfinite(low) and np.count_nonzero((distinct < 0) & (distinct >= low - high)) > 2:
        top = high if np.isfinite(high) else distinct[-1]
        allowed = -low / (top - low) if low < 0 < top else float(top <= 0)  # the range's share below 0
        if is_computed or share(low - high, 0) > max(1 / 5, 2 * allowed):
            return "difference"
    return "holds"


def judge_fill(values: Array, fill: float) -> FillVerdict:
    """Whether a fill value has become an ordinary one, as 0 does in a difference.

    Amid the values, and no more common than its neighbours, it is data. Many zeros amid the values may
    be samples that did not change, or missing ones.
    """
    distinct, counts = np.unique(values[values != fill], return_counts=True)
    split, found = int(np.searchsorted(distinct, fill)), np.count_nonzero(values == fill)
    if split in (0, len(distinct)):
        return "holds"
    is_spike = found > SPIKE * counts[max(0, split - SPIKE) : split + SPIKE].max()
    if min(counts[:split].sum(), counts[split:].sum()) < counts.sum() / 10:  # in a tail, only by clear evidence
        return "data" if found > SPIKE and not is_spike else "holds"
    if not is_spike:
        return "data" if fill == 0 or found > SPIKE else "holds"
    return "unknown" if fill == 0 else "holds"


def is_unwritten(values: Array, fill: float, step: float) -> bool:
    """Whether NetCDF's default fill stands for records never written, where data can have that value too.

    It is the value of a saturated pixel in unsigned types, and the least one of data that is packed tightly.
    Unwritten records are more than a few values, and no others come within a byte's worth of steps.
    """
    steps = np.abs(values - fill) / abs(step)
    return bool(np.count_nonzero(steps < 0.5) > len(values) / 200 and not ((steps >= 0.5) & (steps < 256)).any())
