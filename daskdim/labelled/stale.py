"""Tells from a few values whether an attribute still holds, since xarray's arithmetic keeps them all."""

import math
from collections.abc import Callable, Hashable
from typing import Any, Literal

import dask
import numpy as np
import xarray as xr

from daskdim.core.rows import Array

PROBE_WINDOWS = 5  # the first chunk, the last, and three between
PROBE_SIZE = 1 << 15  # values in all: enough to see a share of 0.1%, and sorted in under a millisecond
MOST_CODES = 8  # MODIS' leaf area index, for one, puts seven codes outside its valid range
SPIKE = 2  # no value of a smooth distribution is this many times as common as all that are next to it
ZERO_SPIKE = 4  # the same for the 0 of a difference, where the distribution has a sharp peak
FEW = 4  # a count that chance gives, and the neighbours on each side that a value is compared with
MANY = 0.2  # a share that stray values do not reach, and that the smaller side of a skewed difference does
NEARLY_ALL = 0.9  # a change of units leaves at most a tail inside the old range
FEWEST_NEGATIVE = 3  # distinct values: one or two may be codes
UNWRITTEN_SHARE = 0.005  # five times what a handful of saturated pixels make up in a scene of 100 x 100
STEP_SLACK = 0.02, 0.3  # in steps: the least that arithmetic is allowed, and the most at which steps still show
_OF_OTHER_FORMATS = ("source", "chunks", "preferred_chunks")

PackingVerdict = Literal["packed", "unpacked", "unknown"]
RangeVerdict = Literal["holds", "difference", "outdated", "unknown"]
FillVerdict = Literal["holds", "data", "unknown"]


def is_stored(variable: xr.Variable) -> bool:
    """Whether the values are as a file gave them. Arithmetic drops the encoding."""
    return "dtype" in variable.encoding or "source" in variable.encoding


def is_from_netcdf(variable: xr.Variable) -> bool:
    """Of xarray's backends, only those of NetCDF record the shape, and scipy's records nothing but the type."""
    encoding = variable.encoding
    return "original_shape" in encoding or ("dtype" in encoding and encoding.keys().isdisjoint(_OF_OTHER_FORMATS))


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
        lengths: Any = chunks.get(dim, size)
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
    slack = max(STEP_SLACK[0], 2 * precision * float((np.abs(distinct).max() + abs(offset)) / abs(scale)))
    on_steps = slack < STEP_SLACK[1] and np.abs(counts - np.rint(counts)).max() < slack
    if on_steps and len(distinct) > MOST_CODES:  # fewer can share a divisor by chance
        on_steps = np.gcd.reduce(np.diff(np.rint(counts)).astype(np.int64)) == 1
    if are_whole:
        return "unknown" if on_steps and abs(scale) >= 1 else "packed"
    return "unpacked" if on_steps else "unknown"


def judge_range(values: Array, low: float, high: float, *, is_stored: bool, is_computed: bool) -> RangeVerdict:
    """Whether a valid range is that of these values, of those that they are differences of, or of other units.

    What a range is meant to exclude is a few codes, or rare, or far from the rest. `is_computed` says that the
    values are known to have been worked on since they were read.
    """
    distinct = np.unique(values)
    beyond = np.maximum(low - distinct, distinct - high)
    inside, beyond = distinct[beyond <= 0], np.sort(beyond[beyond > 0])
    if len(distinct) < 2:
        return "holds"
    outside = _share(values, distinct, lambda each: (each < low) | (each > high)) if len(beyond) > MOST_CODES else 0
    if outside > NEARLY_ALL or (len(inside) == 0 and not is_stored):
        return "outdated"
    runs_across = outside > 0 and len(inside) > 0 and beyond[MOST_CODES] < inside.std() / 2
    if is_computed and (runs_across or outside > MANY):
        return "outdated"
    if np.isfinite(low) and np.count_nonzero((distinct < 0) & (distinct >= low - high)) >= FEWEST_NEGATIVE:
        top = high if np.isfinite(high) else distinct[-1]
        allowed = -low / (top - low) if low < 0 < top else float(top <= 0)  # the share of the range below 0
        negative = _share(values, distinct, lambda each: (each < 0) & (each >= low - high))
        if is_computed or negative > max(MANY, 2 * allowed):
            return "difference"
    return "unknown" if runs_across and outside > MANY and (distinct % 1).any() else "holds"


def _share(values: Array, distinct: Array, marks: Callable[[Array], Array]) -> float:
    """Of the values or of the distinct ones, whichever is less: so a code, however common, counts for little."""
    return float(min(marks(values).mean(), marks(distinct).mean()))


def judge_fill(values: Array, fill: float) -> FillVerdict:
    """Whether a fill value has become an ordinary one, as 0 does in a difference.

    Amid the values, and no more common than its neighbours, it is data. Many zeros amid the values may
    be samples that did not change, or missing ones.
    """
    distinct, counts = np.unique(values[values != fill], return_counts=True)
    split, found = int(np.searchsorted(distinct, fill)), np.count_nonzero(values == fill)
    if split in (0, len(distinct)):
        return "holds"
    is_spike = found > (ZERO_SPIKE if fill == 0 else SPIKE) * counts[max(0, split - FEW) : split + FEW].max()
    if min(counts[:split].sum(), counts[split:].sum()) < counts.sum() * MANY / 2:  # in a tail, only by clear evidence
        return "data" if found > FEW and not is_spike else "holds"
    if not is_spike:
        return "data" if fill == 0 or found > FEW else "holds"
    return "unknown" if fill == 0 else "holds"


def is_unwritten(values: Array, fill: float, step: float) -> bool:
    """Whether NetCDF's default fill stands for records never written, where data can have that value too.

    It is the value of a saturated pixel in unsigned types, and the least one of data that is packed tightly.
    Unwritten records are more than a few values, and no others come within a byte's worth of steps.
    """
    steps = np.abs(values - fill) / abs(step)
    is_common = np.count_nonzero(steps < 0.5) > UNWRITTEN_SHARE * len(values)
    return bool(is_common and not ((steps >= 0.5) & (steps < 256)).any())
