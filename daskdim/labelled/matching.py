"""Matching by coordinate: where data has the features of a fit, and whether they are the same ones."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from numbers import Real

import numpy as np
import pandas as pd
import xarray as xr

from daskdim.core.rows import Array
from daskdim.labelled import cf, units
from daskdim.labelled.cf import Data
from daskdim.labelled.cleaning import SINGLE_PRECISION, plain

Place = Array | slice | None

NEAR = 0.1  # of the usual gap between features: a sensor's wavelengths move by less from one calibration to the next


def labels_of(data: Data, dim: Hashable) -> pd.Index | None:
    variable = _along(data, dim)
    return None if variable is None else variable.to_index()


def locate(dim: Hashable, wanted: pd.Index | None, size: int, data: Data, who: str) -> Place:
    """Where `data` has the `wanted` labels of `dim`, or None where it has just those in that order."""
    present = _along(data, dim)
    if wanted is None or present is None:
        _require_length(dim, size, data, who)
        return None
    return _locate(dim, wanted, present.to_index(), who, cf.is_longitude(dim, present))


def locate_features(fitted: xr.Dataset, dim: Hashable, size: int, data: Data) -> Place:
    """As `locate`, for the features along `dim` that have the coordinates `fitted`."""
    own, other = _along(fitted, dim), _along(data, dim)
    is_unlabelled = own is None or other is None
    if is_unlabelled or (str(dim).lower() in cf.BAND_NAMES and are_numbered(fitted, data, dim)):
        for name in fitted.coords:  # such as the wavelength, which says more than a band's number
            if (found := _find_by(name, dim, fitted, data)) is not None:
                return _as_place(found, data.sizes[dim])
    if own is None or other is None:
        _require_length(dim, size, data, "the data")
        return None
    is_longitude = cf.is_longitude(dim, own) or cf.is_longitude(dim, other)
    wanted, present = (each.to_index() for each in _in_same_units(dim, own, other))
    if not wanted.is_unique and not _are_alike(wanted, present):
        raise ValueError(
            f"In the fit, dimension {dim!r} repeated the label {wanted[wanted.duplicated()].tolist()[0]!r}, so the "
            "data needs just the same labels in the same order. Or give it distinct labels, and refit."
        )
    return _locate(dim, wanted, present, "the data", is_longitude) if wanted.is_unique else None


def require_same_features(fitted: xr.Dataset, data: Data, places: Mapping[Hashable, Place]) -> None:
    """Refuse features that match by label or length, but that another coordinate shows to be others."""
    for name, own in fitted.coords.variables.items():
        other = data.coords.variables.get(name)
        if other is None or name in own.dims or (own.dims and name in fitted.xindexes):
            continue
        if not own.dims:
            _require_same_scalar(name, own, plain(other), on_map={"x", "y"} <= set(fitted.dims))
        elif set(own.dims) <= set(other.dims):
            moves = {dim: places[dim] for dim in own.dims if places.get(dim) is not None}
            other = plain(other).to_base_variable().isel(moves).transpose(..., *own.dims)
            is_numbered = all(are_numbered(fitted, data, dim) for dim in own.dims)
            _require_same_coordinate(name, own, other, is_numbered)


def _require_same_coordinate(name: Hashable, own: xr.Variable, other: xr.Variable, is_numbered: bool) -> None:
    """Any coordinate can show another order. One that differs shows other features, if it is what tells them apart.

    Beside labels of their own that is only a place or a wavelength, and dates and masks never are.
    """
    is_place = cf.is_latitude(name, own) or cf.is_longitude(name, own) or cf.is_band_or_level(name, own)
    tells_apart = (is_numbered or is_place) and not cf.is_time(own)
    if tells_apart:
        own, other = _in_same_units(name, own, other)
    wanted, present = own.to_numpy(), other.to_numpy()
    period = 360 if cf.is_longitude(name, own) else None
    if (same := _are_same(wanted, present, period)).all():
        return
    at = tuple(np.argwhere(~same)[0])
    example = f"{present[at]} stands where the fit had {np.broadcast_to(wanted, present.shape)[at]}"
    if wanted.shape == present.shape and _are_same(_sorted(wanted), _sorted(present), period).all():
        raise ValueError(
            f"Coordinate {name!r} is in another order than in the fit: {example}. Restore the order along "
            f"{own.dims}, or make {name!r} the labels to match by before the fit."
        )
    distinct = set(wanted.ravel().tolist()) if wanted.dtype.kind != "O" else set(map(str, wanted.flat))
    if tells_apart and not distinct <= {0, 1} and (len(distinct) > 1 or is_place):
        raise ValueError(
            f"Coordinate {name!r} shows that the features along {own.dims} are not those of the fit: {example}. "
            f"If they are the same all the same, pass data.drop_vars({name!r})."
        )


def _require_same_scalar(name: Hashable, own: xr.Variable, other: xr.Variable, *, on_map: bool) -> None:
    if cf.is_grid_mapping(own):
        for key, value in own.attrs.items() if on_map else ():
            given = other.attrs.get(key)
            if isinstance(value, Real) and isinstance(given, Real) and not np.isclose(float(value), float(given)):
                raise ValueError(
                    f"The CRS {name!r} has {key}={given}, and in the fit {value}, so the same x and y are other "
                    "places. Reproject the data, or refit."
                )
    elif cf.is_band_or_level(name, own) and not other.dims:
        wanted, present = (each.to_numpy() for each in _in_same_units(name, own, other))
        if not _are_same(wanted, present).all():
            raise ValueError(
                f"The model was fitted at {name}={wanted}, and the data is at {name}={present}. "
                f"To apply it all the same, pass data.drop_vars({name!r})."
            )


def _along(data: Data, dim: Hashable, name: Hashable | None = None) -> xr.Variable | None:
    """The coordinate `name`, by default the labels, if it lies along `dim` alone."""
    variable = data.coords.variables.get(dim if name is None else name)
    if variable is None or variable.dims != (dim,):
        return None
    return variable if isinstance(variable, xr.IndexVariable) else plain(variable)


def are_numbered(fitted: xr.Dataset, data: Data, dim: Hashable) -> bool:
    """Whether the labels are absent or mere numbers, which a file gives to whatever features it holds."""
    both = fitted.coords.variables.get(dim), data.coords.variables.get(dim)
    return any(each is None or (each.dtype.kind in "iu" and "units" not in each.attrs) for each in both)


def _require_length(dim: Hashable, size: int, data: Data, who: str) -> None:
    if data.sizes[dim] != size:
        raise ValueError(
            f"Dimension {dim!r} has length {data.sizes[dim]} in {who}, where {size} are needed. "
            "Without coordinate labels on both sides, it is matched by length."
        )


def _in_same_units(name: Hashable, own: xr.Variable, other: xr.Variable) -> tuple[xr.Variable, xr.Variable]:
    """Numbers that count time in different ways become dates or durations. Other units have to agree."""
    first, second = (
        (each.dtype.kind in "iuf", str(each.attrs.get("units", "")), each.attrs.get("calendar"))
        for each in (own, other)
    )
    if first == second:
        return own, other
    times = units.as_times(own), units.as_times(other)
    if all(each.dtype.kind not in "iuf" for each in times):
        return times
    units.require_same(first[1], second[1], f"coordinate {name!r}")
    return own, other


def _locate(dim: Hashable, wanted: pd.Index, present: pd.Index, who: str, is_longitude: bool) -> Place:
    if isinstance(wanted, pd.MultiIndex) and isinstance(present, pd.MultiIndex):
        if set(wanted.names) != set(present.names):
            raise ValueError(f"Dimension {dim!r} stacks {present.names} in {who}. Stack {wanted.names} instead.")
        present = present.reorder_levels(wanted.names)
    if present.equals(wanted):
        return None
    if not present.is_unique:
        repeated = present[present.duplicated()].tolist()[0]
        raise ValueError(f"Dimension {dim!r} repeats the label {repeated!r} in {who}. Give it distinct labels.")
    found = _find(wanted, present, is_longitude)
    if (found < 0).any():
        absent = [str(label) if hasattr(label, "year") else label for label in wanted[found < 0][:5].tolist()]
        more = f" and {count - 5:,} more" if (count := np.count_nonzero(found < 0)) > 5 else ""
        raise ValueError(
            f"Dimension {dim!r} lacks the labels {absent}{more} in {who}. Supply them, or fit without them."
        )
    return _as_place(found, len(present))


def _as_place(found: Array, length: int) -> Place:
    steps = np.unique(np.diff(found))
    if len(steps) != 1 or steps[0] == 0:
        return found
    stop = int(found[-1] + np.sign(steps[0]))  # a slice costs nothing, and keeps chunks whole
    is_all = len(found) == length and steps[0] == 1
    return None if is_all else slice(int(found[0]), stop if stop >= 0 else None, int(steps[0]))


def _find_by(name: Hashable, dim: Hashable, fitted: xr.Dataset, data: Data) -> Array | None:
    """Where the features are by a coordinate other than their labels, if it finds each of them once."""
    own, other = _along(fitted, dim, name), _along(data, dim, name)
    if name == dim or own is None or other is None or (dim not in data.coords and own.equals(other)):
        return None
    with suppress(TypeError):  # from objects that cannot be labels
        wanted, present = (each.to_index() for each in (own, other))
        if len(wanted) > 1 and wanted.is_unique and present.is_unique and wanted.dtype.kind != "b":
            found = _find(wanted, present, cf.is_longitude(name, own))
            return found if (found >= 0).all() else None
    return None


def _find(wanted: pd.Index, present: pd.Index, is_longitude: bool = False) -> Array:
    """The position of each wanted label among distinct ones, or -1."""
    if isinstance(wanted, pd.MultiIndex) and isinstance(present, pd.MultiIndex):
        places = [
            np.append(_find(own, other, cf.is_longitude(own.name, xr.Variable("level", own[:0]))), -1)
            for own, other in zip(wanted.levels, present.levels)
        ]
        codes = [place[own] for place, own in zip(places, wanted.codes)]
        return pd.MultiIndex.from_arrays(present.codes).get_indexer(pd.MultiIndex.from_arrays(codes))
    kinds = {wanted.dtype.kind, present.dtype.kind}
    are_numbers = kinds <= set("iuf") and ("f" in kinds or is_longitude)
    if len(present) == 0 or wanted.hasnans or present.hasnans or not are_numbers:
        if "O" in kinds:  # bytes match their text, and unusual labels are saved as text
            wanted, present = (pd.Index([as_text(label) for label in index]) for index in (wanted, present))
        return present.get_indexer(wanted)
    # Labels that went through float32 still match, but two wanted labels never share one that is present.
    goals, order = wanted.to_numpy(float), np.argsort(present.to_numpy(float))
    largest = max(np.abs(goals).max(), 360 * is_longitude)
    tolerance = min(SINGLE_PRECISION * largest, np.diff(np.unique(goals)).min(initial=np.inf) / 4)
    ascending, nearest = pd.Index(present.to_numpy(float)[order]), np.full(len(goals), -1)
    for turn in (0, -360, 360) if is_longitude else (0,):
        absent = nearest < 0
        nearest[absent] = ascending.get_indexer(goals[absent] + turn, method="nearest", tolerance=tolerance)
    return np.append(order, -1)[nearest]


def _are_alike(wanted: pd.Index, present: pd.Index) -> bool:
    if present.equals(wanted) or len(present) != len(wanted):
        return len(present) == len(wanted)
    return bool(_are_same(wanted.to_numpy(), present.to_numpy(), near=0).all())


def _are_same(wanted: Array, present: Array, period: float | None = None, near: float = NEAR) -> Array:
    """For each value, whether it is the wanted one: for numbers, whether it is far nearer to that than others are."""
    if not {wanted.dtype.kind, present.dtype.kind} <= set("iuf"):
        if wanted.dtype.kind == present.dtype.kind != "O":
            return (wanted == present) | (pd.isna(wanted) & pd.isna(present))
        texts = np.vectorize(as_text, otypes=[object])
        return np.asarray(texts(wanted) == texts(present))
    if (same := np.asarray(wanted == present)).all():
        return same
    distinct = np.unique(wanted[np.isfinite(wanted)].astype(float))
    usual_gap = np.median(np.diff(distinct)) if len(distinct) > 1 else 0
    tolerance = max(near * usual_gap, SINGLE_PRECISION * max(np.abs(distinct).max(initial=0), period or 0))
    with np.errstate(invalid="ignore"):
        apart = present.astype(float) - wanted
        apart = apart if period is None else (apart + period / 2) % period - period / 2
    return same | (np.abs(apart) <= tolerance) | (np.isnan(wanted) & np.isnan(present))


def _sorted(values: Array) -> Array:
    return np.sort(values if values.dtype.kind != "O" else np.array(list(map(as_text, values.flat))), axis=None)


def as_text(label: object) -> str:
    if isinstance(label, bytes):
        return label.decode(errors="replace")
    return "" if label is None else str(label)
