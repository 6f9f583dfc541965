"""The features that one variable gives, and what has to hold for another variable to give the same ones."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from daskdim.core.rows import Array, State
from daskdim.labelled import cf, stale, units
from daskdim.labelled.cleaning import plain
from daskdim.labelled.decoding import Coords, Decoding, Verdicts, without_attributes
from daskdim.labelled.matching import Place
from daskdim.labelled.variables import Data, describe

_NUMBERED_BAND = re.compile(r"band_\d+")  # as rioxarray names the bands of a file when it makes variables of them
_SAMPLES_SEEN = 256  # enough for quartiles
_LARGE_INTEGER = 2.0**32  # with fewer steps of float64 across its spread, a feature's mean keeps under ten digits
_FEWEST_STEPS = 1000  # of float64 across a feature's spread, for results that are right to three digits
_ONLY_A_NUMBER = re.compile(r"(band|layer)[ _]?\d+", re.IGNORECASE)  # what tools write where they know nothing


@dataclass(frozen=True)
class Field:
    """The features that one variable gives: one for each point of its feature `dims`.

    `verdicts` says which of its attributes held in the fit. It is None in a model of format 1.
    An `origin` of its `shape` is taken off integers whose digits float64 could not hold.
    """

    name: Hashable
    dims: tuple[Hashable, ...]
    shape: tuple[int, ...]
    units: str = ""
    description: str = ""
    bands: Bands | None = None
    verdicts: Verdicts | None = None
    origin: Array | None = None

    @staticmethod
    def of(name: Hashable, variable: xr.Variable, data: Data, samples: Sequence[Hashable]) -> Field:
        variable, coords = plain(variable), data.coords.variables
        dims = tuple(dim for dim in variable.dims if dim not in samples)
        bands = Bands.of(variable, coords)
        decoding = Decoding(variable, coords, describe(name))
        origin = _origin(name, variable, dims, decoding.result().dtype)
        return Field(
            name,
            dims,
            tuple(variable.sizes[dim] for dim in dims),
            _units_of(variable),
            description_of(name, variable),
            bands if bands and bands.dim in dims else None,
            decoding.verdicts,
            origin,
        )

    def state(self) -> State:
        return {
            "name": self.name,
            "dims": self.dims,
            "shape": self.shape,
            "units": self.units,
            "description": self.description,
            "bands": self.bands and self.bands.state(),
            "verdicts": self.verdicts,
            "origin": self.origin,
        }

    @staticmethod
    def from_state(state: State) -> Field:
        bands = Bands.from_state(state["bands"]) if state.get("bands") else None
        units = "" if state["units"].startswith(("('", "['", "(None")) else state["units"]  # format 1, for bands
        description, verdicts, origin = state.get("description", ""), state.get("verdicts"), state.get("origin")
        return Field(state["name"], state["dims"], state["shape"], units, description, bands, verdicts, origin)

    def read(
        self, variable: xr.Variable, bands: Bands | None, data: Data, places: Mapping[Hashable, Place]
    ) -> xr.Variable:
        """These features of a variable with these `bands`, in order and decoded, if they are those of the fit."""
        who = describe(self.name)
        if self.bands is not None:
            bands = bands or Bands.unlisted(variable, self.bands.dim)
            self.bands.require_same(bands.take(places.get(bands.dim)), who)
        else:
            for each in bands.take(places.get(bands.dim)).units if bands else [_units_of(variable)]:
                units.require_same(self.units, each, who)
        moves = {dim: places[dim] for dim in self.dims if places[dim] is not None}
        if self.verdicts is None:  # such a fit took the counts of bands with scales of their own as they were
            variable = without_attributes(variable, ("scales", "offsets"))
        decoding = Decoding(variable, data.coords.variables, who, self.verdicts or {}, moves)
        result = decoding.result()
        if self.verdicts is None and (applied := _judged(decoding.verdicts, "unpacked")):
            raise ValueError(
                f"The attributes of {who} say {applied}, but the values are unpacked already. The release that fitted "
                "this model would have applied them again. Refit if it saw such data, or else remove the attributes."
            )
        if (doubt := _judged(decoding.verdicts, "unknown")) != (own := _judged(self.verdicts, "unknown")):
            raise ValueError(_scale_in_doubt(who if doubt else f"{who} in the fit", doubt or own))
        if self.origin is None:
            return result
        # Unsigned integers wrap around to the right signed difference.
        exact = result.dtype.kind in "iu"
        origin = xr.Variable(self.dims, self.origin.astype(np.int64 if exact else float))
        return result.astype(origin.dtype) - origin

    def require_known_scale(self) -> None:
        if doubt := _judged(self.verdicts, "unknown"):
            raise ValueError(_scale_in_doubt(describe(self.name), doubt))


@dataclass(frozen=True)
class Bands:
    """What a raster's attributes list for each band along `dim`: `descriptions` and `units`, or "" for none."""

    dim: Hashable
    descriptions: tuple[str, ...]
    units: tuple[str, ...]

    @staticmethod
    def of(variable: xr.Variable, coords: Coords) -> Bands | None:
        """None unless the variable lists one of the two."""
        dim, found = None, {}
        for key in ("descriptions", "long_name", "units"):
            if (entries := cf.listed(variable.attrs.get(key))) is None:
                continue
            positions = cf.band_positions(variable, coords, len(entries))
            if positions is not None and positions.dims and dim in (None, *positions.dims):
                dim, found[key] = positions.dims[0], tuple(str(each or "") for each in entries[positions.to_numpy()])
        if not found:
            return None
        unlisted = Bands.unlisted(variable, dim)
        descriptions = found.get("long_name") or found.get("descriptions") or unlisted.descriptions
        return Bands(dim, descriptions, found.get("units") or unlisted.units)

    @staticmethod
    def unlisted(variable: xr.Variable, dim: Hashable) -> Bands:
        size, shared = variable.sizes[dim], variable.attrs.get("units")
        return Bands(dim, ("",) * size, (shared if isinstance(shared, str) else "",) * size)

    def state(self) -> State:
        return {"dim": self.dim, "descriptions": self.descriptions, "units": self.units}

    @staticmethod
    def from_state(state: State) -> Bands:
        return Bands(state["dim"], state["descriptions"], state["units"])

    def take(self, place: Place) -> Bands:
        if place is None:
            return self
        positions = np.arange(len(self.units))[place]
        return Bands(self.dim, *(tuple(each[at] for at in positions) for each in (self.descriptions, self.units)))

    def are_in_order(self, other: Bands | None) -> bool:
        """Whether the descriptions alone show that `other` has these bands in this order."""
        are_distinct = len(set(self.descriptions) - {""}) == len(self.descriptions)
        return are_distinct and other is not None and (self.dim, self.descriptions) == (other.dim, other.descriptions)

    def require_same(self, other: Bands, who: str) -> None:
        """The bands are never moved to suit their descriptions, which stay behind when a user moves them."""
        if other.dim != self.dim or other == self:
            return
        require_same_descriptions(self.descriptions, other.descriptions, f"along {self.dim!r} of {who}")
        for number, (own, given) in enumerate(zip(self.units, other.units), 1):
            units.require_same(own, given, f"band {number} of {who}")


def require_same_descriptions(fitted: Sequence[str], present: Sequence[str], where: str) -> None:
    """Words that all bands of a file share, such as its date, say nothing about which band is which."""
    own, other = ([_words(each) for each in side] for side in (fitted, present))
    are_numbers = [all(map(_ONLY_A_NUMBER.fullmatch, filter(None, side))) for side in (fitted, present)]
    if not any(own) or not any(other) or are_numbers[0] != are_numbers[1]:
        return
    shared = set().union(*(set.intersection(*filter(None, side)) for side in (own, other)))
    for number, (first, second) in enumerate(zip(own, other), 1):
        if first and second and first - shared != second - shared:
            raise ValueError(
                f"Band {number} {where} has the description {present[number - 1]!r} (attribute 'long_name'), and in "
                f"the fit it had {fitted[number - 1]!r}. Select the bands in the order of the fit, {tuple(fitted)}, "
                "or remove that attribute if it is wrong."
            )


def _words(description: str) -> set[str]:
    """With "B02" as "b2"."""
    return set(re.findall(r"[^\W_]+(?:\.\d+)?", re.sub(r"(?<![\d.])0+(?=\d)", "", description.lower())))


def _units_of(variable: xr.Variable) -> str:
    given = variable.attrs.get("units")
    return "" if given is None or cf.listed(given) is not None else str(given)


def description_of(name: Hashable, variable: xr.Variable) -> str:
    """Of a variable whose name says nothing."""
    return str(variable.attrs.get("long_name") or "") if _NUMBERED_BAND.fullmatch(str(name)) else ""


def _judged(verdicts: Verdicts | None, wanted: str) -> str | None:
    """The attributes, with their values, that got this verdict."""
    return next((about for about, verdict in (verdicts or {}).items() if verdict == wanted), None)


def _scale_in_doubt(who: str, declared: str | None) -> str:
    return (
        f"The attributes of {who} say {declared}, but the values are neither the stored whole numbers nor those "
        "unpacked, so it is unknown whether the scale has been applied. Arithmetic keeps attributes. Unpack with "
        "xr.decode_cf before any arithmetic, or remove these attributes if the values are unpacked already."
    )


def _origin(name: Hashable, variable: xr.Variable, feature_dims: Sequence[Hashable], decoded: np.dtype) -> Array | None:
    """For 64-bit integers that differ only in their last digits, a middle value of each such feature."""
    if variable.dtype.kind not in "iu" or variable.dtype.itemsize < 8 or variable.size == 0:
        return None
    window = {dim: span for dim, span in stale.chunk_at(variable, 0.5).items() if dim not in feature_dims}
    window = {dim: slice(min(span.start, max(0, span.stop - 4)), span.stop) for dim, span in window.items()}
    piece = variable.isel(stale.thinned(window, _SAMPLES_SEEN)).transpose(..., *feature_dims).to_numpy()
    rows = piece.reshape(-1, math.prod(variable.sizes[dim] for dim in feature_dims))
    if np.abs(rows.astype(float)).max() < _LARGE_INTEGER:
        return None
    rows = np.sort(rows, axis=0)
    middle, quarter = rows[len(rows) // 2], len(rows) // 4
    inner, whole = ((rows[-1 - at] - rows[at]).astype(np.uint64) for at in (quarter, 0))
    spread, step = np.where(inner > 0, inner, whole), np.spacing(np.abs(middle.astype(float)))
    if decoded.kind in "iu":
        origin = np.where((spread > 0) & (spread < _LARGE_INTEGER * step), middle, 0)
        return origin.reshape([variable.sizes[dim] for dim in feature_dims]) if origin.any() else None
    if ((step > 1) & (spread > 0) & (spread < _FEWEST_STEPS * step)).any():
        raise ValueError(
            f"The {variable.dtype} values of {describe(name)} are integers too large for the precision of float64, "
            "in which its fill value is masked, and differ only in the digits that it drops. Subtract an offset first."
        )
    return None
