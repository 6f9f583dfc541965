"""The description and the units that a raster lists for each band, in attributes and not in coordinates."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from daskdim.core.rows import Array, State
from daskdim.labelled import units
from daskdim.labelled.cf import band_positions, listed
from daskdim.labelled.decoding import Coords

_ONLY_A_NUMBER = re.compile(r"(band|layer)[ _]?\d+", re.IGNORECASE)  # what tools write where they know nothing


@dataclass(frozen=True)
class Bands:
    """For each band along `dim`, its entry in `descriptions` and in `units`, or "" for none."""

    dim: Hashable
    descriptions: tuple[str, ...]
    units: tuple[str, ...]

    @staticmethod
    def of(variable: xr.Variable, coords: Coords) -> Bands | None:
        """None unless the variable lists one of the two."""
        dim, found = None, {}
        for key in ("descriptions", "long_name", "units"):
            if (entries := listed(variable.attrs.get(key))) is None:
                continue
            positions = band_positions(variable, coords, len(entries))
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

    def take(self, place: Array | slice | None) -> Bands:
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
