"""Matching by coordinate label."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

import numpy as np
import pandas as pd
import xarray as xr

from daskdim.core.rows import Array


def labels_of(data: xr.Dataset | xr.DataArray, dim: Hashable) -> pd.Index | None:
    variable = data.coords.variables.get(dim)
    return variable.to_index() if variable is not None and variable.dims == (dim,) else None


def locate(
    dim: Hashable, wanted: pd.Index | None, size: int, data: xr.Dataset | xr.DataArray, who: str
) -> Array | slice | None:
    """Where `data` has the `wanted` labels of `dim`, or None where it has just those in that order."""
    present = labels_of(data, dim)
    if wanted is None or present is None:
        if data.sizes[dim] != size:
            raise ValueError(
                f"Dimension {dim!r} has length {data.sizes[dim]} in {who}, where {size} are needed. "
                "Without coordinate labels on both sides, it is matched by length."
            )
        return None
    if isinstance(wanted, pd.MultiIndex) and isinstance(present, pd.MultiIndex):
        if set(wanted.names) != set(present.names):
            raise ValueError(f"Dimension {dim!r} stacks {present.names} in {who}. Stack {wanted.names} instead.")
        present = present.reorder_levels(wanted.names)
    if present.equals(wanted):
        return None
    if not present.is_unique:
        repeated = present[present.duplicated()].tolist()[0]
        raise ValueError(f"Dimension {dim!r} repeats the label {repeated!r} in {who}. Give it distinct labels.")
    found = _find(wanted, present)
    if (found < 0).any():
        absent = wanted[found < 0].tolist()
        more = f" and {len(absent) - 5:,} more" if len(absent) > 5 else ""
        raise ValueError(
            f"Dimension {dim!r} lacks the labels {absent[:5]}{more} in {who}. Supply them, or fit without them."
        )
    steps = np.unique(np.diff(found))
    if len(steps) == 1 and steps[0] != 0:  # a slice costs nothing, and keeps chunks whole
        stop = int(found[-1] + np.sign(steps[0]))
        return slice(int(found[0]), stop if stop >= 0 else None, int(steps[0]))
    return found


def require_same_order(fitted: xr.Dataset, data: xr.Dataset | xr.DataArray) -> None:
    """Refuse a grid without labels whose other coordinates, such as a 2-D latitude, show it to be reordered."""
    for name, own in fitted.coords.variables.items():
        other = data.coords.variables.get(name)
        if other is None or not own.dims or any(dim in fitted.indexes and dim in data.indexes for dim in own.dims):
            continue
        if other.sizes != own.sizes or not {own.dtype.kind, other.dtype.kind} <= set("iuf"):
            continue
        both = own.to_numpy().ravel(), other.transpose(*own.dims).to_numpy().ravel()
        is_same = partial(np.allclose, rtol=2.5e-7, atol=0, equal_nan=True)
        if not is_same(*both) and is_same(*map(np.sort, both)):
            raise ValueError(
                f"Coordinate {name!r} is in another order than in the fit, and {own.dims} have no labels to "
                "match by. Restore the order, or give those dimensions labels before the fit."
            )


def _find(wanted: pd.Index, present: pd.Index) -> Array:
    if isinstance(wanted, pd.MultiIndex) and isinstance(present, pd.MultiIndex):
        places = [np.append(_find(own, other), -1) for own, other in zip(wanted.levels, present.levels)]
        codes = [place[own] for place, own in zip(places, wanted.codes)]
        return pd.MultiIndex.from_arrays(present.codes).get_indexer(pd.MultiIndex.from_arrays(codes))
    kinds = {wanted.dtype.kind, present.dtype.kind}
    if len(present) == 0 or wanted.hasnans or present.hasnans or not ("f" in kinds and kinds <= set("iuf")):
        if "O" in kinds:  # bytes match their text, and unusual labels are saved as text
            wanted, present = (pd.Index([_as_text(label) for label in index]) for index in (wanted, present))
        return present.get_indexer(wanted)
    # Labels that went through float32 still match, but two wanted labels never share one that is present.
    goals, order = wanted.to_numpy(float), np.argsort(present.to_numpy(float))
    gaps = np.diff(np.unique(goals))
    tolerance = min(2.5e-7 * np.abs(goals).max(), 0.25 * gaps.min(initial=np.inf))
    nearest = pd.Index(present.to_numpy(float)[order]).get_indexer(goals, method="nearest", tolerance=tolerance)
    return np.append(order, -1)[nearest]


def _as_text(label: object) -> str:
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)
