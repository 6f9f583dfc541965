"""Stored numbers as measurements: NaN for all that CF and GDAL declare missing, and the packing undone.

xarray's decoder does this wherever single fill values and one scale are all that is declared.
"""

import warnings
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from daskdim.core.rows import Array, float_type
from daskdim.labelled import cf, stale
from daskdim.labelled.cleaning import Interval, Packing, cleaned, is_exact, near, plain, without
from daskdim.labelled.stale import is_stored

Coords = Mapping[Hashable, xr.Variable]
Verdicts = Mapping[str, str]

FILLS = ("_FillValue", "missing_value", "nodata", "nodatavals")
RANGES = ("valid_range", "valid_min", "valid_max")
SCALES = ("scale_factor", "add_offset", "scales", "offsets")
_DECLARATIONS = (*FILLS, *RANGES, *SCALES, "_Unsigned")
_MOST_DIGITS = 4  # reflectances are stored times 10,000
_SMALL_FILL = 255  # arithmetic seldom lands on a larger one


def decoded(variable: xr.Variable, coords: Coords | None = None) -> xr.Variable:
    """The variable with NaN for what is missing and its packing undone, lazily."""
    return Decoding(plain(variable), coords or {}).result()


def decode_dataset(dataset: xr.Dataset) -> xr.Dataset:
    """One file's numeric variables decoded for good, so that it can be joined to files that declare otherwise."""
    changed = {}
    for name in dataset.data_vars:
        variable = dataset.variables[name]
        if variable.dims and variable.dtype.kind in "iuf":
            changed[name] = result = decoded(variable, dataset.coords.variables).copy(deep=False)
            result.attrs, result.encoding = (
                {key: value for key, value in own.items() if key not in (*_DECLARATIONS, "dtype")}
                for own in (variable.attrs, variable.encoding)
            )
            result.encoding["_FillValue"] = np.nan if result.dtype.kind == "f" else None
    return dataset.assign(changed)


@dataclass(frozen=True, eq=False)
class Decoding:
    """How the part of a `variable` that `moves` selects is decoded.

    A few values are read only where an attribute may be stale, and `verdicts` gathers what they showed.
    Those of the fit, `earlier`, hold for later data that has the same attribute, so that a small or blank
    chunk is read as the fitted data was.
    """

    variable: xr.Variable
    coords: Coords
    who: str = "the data"
    earlier: Verdicts = field(default_factory=dict)
    moves: Mapping[Hashable, Any] = field(default_factory=dict)
    verdicts: dict[str, str] = field(default_factory=dict)

    def result(self) -> xr.Variable:
        variable = self.variable
        if variable.dtype.kind not in "iuf" or (self._default_fill is None and not self._declares_anything):
            return self._part
        fills, intervals = self._missing()
        pending = self._packings[0]
        if intervals or (pending and (pending.scale.ndim or pending.offset.ndim)):
            intervals += [(fill, fill) for fill in fills]
            single = [each for each in (pending.scale, pending.offset) if not each.ndim] if pending else []
            return cleaned(self._unsigned, intervals, pending, np.result_type(float_type(variable.dtype), *single))
        attrs: dict[str, Any] = {"missing_value": np.array(fills)} if fills else {}
        if pending:
            attrs["scale_factor"] = pending.scale[()]
            if pending.offset or "add_offset" in variable.attrs:  # which has a say in the type
                attrs["add_offset"] = pending.offset[()]
        return _by_xarray(self._unsigned, attrs)

    @property
    def _declares_anything(self) -> bool:
        own = self.variable.attrs.keys() | (self.variable.encoding.keys() & FILLS)
        return not own.isdisjoint(_DECLARATIONS)

    @property
    def _part(self) -> xr.Variable:
        return self.variable.isel(self.moves) if self.moves else self.variable

    @cached_property
    def _unsigned(self) -> xr.Variable:
        declared = self.variable.attrs.get("_Unsigned") if self.variable.dtype.kind in "iu" else None
        return _by_xarray(self._part, {"_Unsigned": declared} if declared else {})

    @cached_property
    def _probed(self) -> Array:
        return stale.probe(self._unsigned)

    @property
    def _stored_type(self) -> np.dtype[Any]:
        return np.dtype(self.variable.encoding.get("dtype", self.variable.dtype))

    @cached_property
    def _is_computed(self) -> bool:
        """Coordinates keep their encoding through arithmetic, and so show that the values came from a file."""
        along = (each for each in self.coords.values() if set(each.dims) <= set(self.variable.dims))
        return not is_stored(self.variable) and any(map(is_stored, along))

    def _verdict(self, about: str, judge: Callable[[], str]) -> str:
        self.verdicts[about] = self.earlier.get(about) or judge()
        return self.verdicts[about]

    # Packing

    @cached_property
    def _packings(self) -> tuple[Packing | None, Packing | None]:
        """The packing that is still to be undone, and the one that has been."""
        variable = self.variable
        declared, done = self._packing_in(variable.attrs), self._packing_in(variable.encoding, strictly=False)
        is_float_file = is_stored(variable) and self._stored_type.kind == "f"
        if declared is None or variable.dtype.kind != "f" or (is_float_file and done is None):
            return declared, None if declared else done
        # Floats may be in either state whatever the fit saw, so they are always looked at.
        as_fill = [near(fill, 0) for fill in self._fills]
        values = without(self._probed, as_fill + [declared.unpack(near(fill, 0.5)) for fill in self._fills])
        precision = float(np.finfo(variable.dtype).eps)
        verdict = stale.judge_packing(values, declared.scale, declared.offset, precision)
        about = f"scale_factor={declared.scale.ravel().tolist()}, add_offset={declared.offset.ravel().tolist()}"
        if self.earlier.get(about) == "unknown" and (values % 1).any():  # on the steps by chance
            verdict = "unknown"
        elif len(np.unique(values)) < 2:
            verdict = self.earlier.get(about, verdict)  # type: ignore[assignment]
        self.verdicts[about] = verdict
        return declared if verdict == "packed" else None, declared if verdict == "unpacked" else None

    def _packing_in(self, attrs: Mapping[Any, Any], *, strictly: bool = True) -> Packing | None:
        if attrs.keys().isdisjoint(SCALES):
            return None
        parts = []
        for keys, neutral in ((("scales", "scale_factor"), 1), (("offsets", "add_offset"), 0)):
            key = next((key for key in keys if attrs.get(key) is not None), None)
            part = np.float32(neutral) if key is None else self._by_band(key, cf.numbers(attrs[key]), strictly)
            if part is None:
                return None
            parts.append(np.asarray(part))
        if strictly and not (parts[0].all() and all(np.isfinite(part).all() for part in parts)):
            given = {key: attrs[key] for key in SCALES if key in attrs}
            raise ValueError(f"The attributes {given} of {self.who} give no usable scale. Correct or remove them.")
        is_neutral = (parts[0] == 1).all() and (parts[1] == 0).all()  # as from a GeoTIFF
        return None if is_neutral else Packing(*parts)

    def _by_band(self, key: str, numbers: Array, strictly: bool = True) -> Array | None:
        """One number, or an array that broadcasts along the bands."""
        if len(np.unique(numbers)) == 1:
            return numbers[0]
        positions = cf.band_positions(self.variable, self.coords, len(numbers)) if len(numbers) else None
        if positions is None and strictly:
            raise ValueError(
                f"The attribute {key!r} of {self.who} has {len(numbers)} numbers, which cannot be matched to its "
                f"bands in {dict(self.variable.sizes)}. Set it to one number for each band, or apply it and drop it."
            )
        if positions is None:
            return None
        positions = positions.isel(self.moves, missing_dims="ignore")
        return numbers[(positions.set_dims(self.variable.dims) if positions.dims else positions).to_numpy()]

    # What is missing

    @cached_property
    def _fills(self) -> list[Any]:
        attrs = self.variable.attrs
        numbers = [number for key in FILLS[:3] for number in self._counts(attrs.get(key))]
        by_band = self._counts(attrs.get("nodatavals"))
        numbers += list(by_band[:1]) if len(np.unique(by_band)) == 1 else []
        return list(dict.fromkeys(number for number in numbers if np.isfinite(number)))

    def _counts(self, value: Any) -> Array:
        """NetCDF 3 has no unsigned types, so there the attributes of such data are signed too."""
        numbers, variable = cf.numbers(value), self.variable
        is_unsigned = str(variable.attrs.get("_Unsigned", variable.encoding.get("_Unsigned"))).lower() == "true"
        if is_unsigned and self._stored_type.kind == "i":
            return np.where(numbers < 0, numbers + 2.0 ** (8 * self._stored_type.itemsize), numbers)
        return numbers

    def _missing(self) -> tuple[list[Any], list[Interval]]:
        """In the variable's present units: the single values that are missing, and the closed intervals."""
        variable, done = self.variable, self._packings[1]
        fills, intervals = [], []
        for fill in filter(self._is_still_a_fill, self._fills):
            is_single = variable.dtype.kind != "f" or (is_exact(fill) and variable.dtype.itemsize > 2)
            if is_single and (done is None or abs(fill) > _SMALL_FILL):  # a user may put it back after unpacking
                fills.append(fill)
            if done is not None or not is_single:
                intervals.append(self._as_present(fill))
        if len(np.unique(by_band := cf.numbers(variable.attrs.get("nodatavals")))) > 1:
            intervals.append(self._as_present(self._by_band("nodatavals", by_band)))
        for key in FILLS[:2]:  # xarray has looked for these, but only in the attribute's own precision
            numbers = np.ravel(variable.encoding.get(key, ()))
            if self._stored_type.kind == "f" and numbers.dtype.kind == "f" and numbers.dtype != self._stored_type:
                intervals += [self._as_present(fill) for fill in numbers if np.isfinite(fill) and not is_exact(fill)]
        intervals += self._shifted_fills() + self._unwritten()
        return fills, intervals + self._outside_range([*intervals, *((fill, fill) for fill in fills)])

    def _as_present(self, fill: Any) -> Interval:
        """The present values that a stored one may have become."""
        done, dtype = self._packings[1], self.variable.dtype
        if done is None:
            return near(fill, 0, dtype)
        is_float_file = is_stored(self.variable) and self._stored_type.kind == "f"
        return done.unpack(near(fill, 0 if is_float_file else 0.5))

    def _is_still_a_fill(self, fill: Any) -> bool:
        if is_stored(self.variable) or abs(fill) > _SMALL_FILL or self._packings[1] is not None:
            return True
        if self._unsigned.dtype.kind == "u" and fill in (0, np.iinfo(self._unsigned.dtype).max):
            return True
        key = next(key for key in FILLS if fill in self._counts(self.variable.attrs.get(key)))
        verdict = self._verdict(f"{key}={fill:g}", lambda: stale.judge_fill(self._probed, float(fill)))
        if verdict == "unknown":
            raise ValueError(
                f"The attribute {key}=0 of {self.who} marks zeros as missing, but they lie amid its values, as the "
                "true zeros of a difference do. Arithmetic keeps attributes. Mask the operands first, with "
                f"x.where(x != 0), and then remove {key!r} from the result's attrs."
            )
        return verdict == "holds"

    def _shifted_fills(self) -> list[Interval]:
        """What the fill of an integer file becomes in `scene / 10_000`, where that lies beyond all other values."""
        variable, fill = self.variable, self.variable.attrs.get("_FillValue")
        if variable.dtype.kind != "f" or is_stored(variable) or any(self._packings):
            return []
        if not isinstance(fill, np.integer) or abs(float(fill)) <= _SMALL_FILL:
            return []
        shifted = [near(float(fill) / 10**digits, 0) for digits in range(_MOST_DIGITS + 1)]

        def judge() -> str:
            values = without(self._probed, shifted)
            beyond = (end < values.min() if fill < 0 else end > values.max() for end, _ in shifted[1:])
            return str(sum(beyond) if (values % 1).any() else 0)

        return shifted[1 : 1 + int(self._verdict(f"digits of _FillValue={fill}", judge))]

    @cached_property
    def _default_fill(self) -> Any:
        """What NetCDF gives for a record that was never written, unless the file names a fill. Bytes have none."""
        variable = self.variable
        if self._stored_type.itemsize == 1 or self._stored_type.kind not in "iuf" or self._stored_type == np.float16:
            return None
        if variable.dtype.kind == "f" and self._is_computed:
            is_netcdf = any(map(stale.is_from_netcdf, self.coords.values()))
        else:
            is_netcdf = stale.is_from_netcdf(variable)
        named = cf.numbers(variable.attrs.get("_FillValue", variable.encoding.get("_FillValue")))
        if not is_netcdf or len(named):
            return None
        from netCDF4 import default_fillvals

        return self._counts(default_fillvals[self._stored_type.str[1:]])[0]

    def _unwritten(self) -> list[Interval]:
        if (fill := self._default_fill) is None:
            return []
        pending, done = self._packings
        interval = self._as_present(fill)
        if self._stored_type.itemsize == 2 and (pending or done or fill > 0):  # packed, or unsigned
            middle, step = np.mean(interval), 1.0 if done is None else float(done.scale.max())
            return [interval] if stale.is_unwritten(self._probed, float(middle), step) else []
        if self._is_computed and self.variable.chunks is None and self.variable.size > stale.PROBE_SIZE:
            # The file may well have named a fill, and looking through a whole array would slow a fit by a tenth.
            return [interval] if len(without(self._probed, [interval])) < len(self._probed) else []
        return [interval]

    def _outside_range(self, missing: list[Interval]) -> list[Interval]:
        attrs, (pending, done) = self.variable.attrs, self._packings
        declared = {key: self._counts(attrs[key]) for key in RANGES if attrs.get(key) is not None}
        ends = list(declared["valid_range"]) if len(declared.get("valid_range", ())) == 2 else [-np.inf, np.inf]
        ends = [next(iter(declared.get(key, ())), end) for key, end in zip(RANGES[1:], ends)]
        if not ends[0] < ends[1] or not np.isfinite(ends).any():
            return []
        bounds = near(ends[0], 0, self.variable.dtype)[0], near(ends[1], 0, self.variable.dtype)[1]
        if packing := pending or done:
            slack = 0.5 if self._stored_type.kind in "iu" or not is_stored(self.variable) else 0
            is_unpacked = self._is_unpacked_range(bounds, packing, [attrs[key] for key in declared])
            low, high = packing.pack(bounds) if is_unpacked else bounds
            bounds = (low - slack, high + slack) if pending else packing.unpack((low - slack, high + slack))
        low, high = bounds

        def judge() -> str:
            values, known = without(self._probed, missing), is_stored(self.variable)
            # Counts, whole or unpacked, may only have been masked.
            is_computed = self._is_computed and done is None and bool((values % 1).any())
            return stale.judge_range(values, np.min(low), np.max(high), is_stored=known, is_computed=is_computed)

        verdict = self._verdict(f"valid_range=({np.min(low):g}, {np.max(high):g})", judge)
        if verdict == "unknown":
            raise ValueError(
                f"By the attribute {next(iter(declared))!r}, a large part of {self.who} is invalid, though its values "
                f"run on smoothly beyond {np.min(low):g} to {np.max(high):g}. Arithmetic keeps attributes. Remove "
                "that one from its attrs, and mask with `where` first if the range does hold."
            )
        if verdict == "outdated":
            return []
        if verdict == "difference":
            low, high = np.minimum(low, low - high), np.maximum(high, high - low)
        below = [(-np.inf, np.nextafter(low, -np.inf))] if np.isfinite(low).any() else []
        return below + ([(np.nextafter(high, np.inf), np.inf)] if np.isfinite(high).any() else [])

    def _is_unpacked_range(self, bounds: Interval, packing: Packing, declared: list[Any]) -> bool:
        """CF wants the range in counts. Many files give it unpacked, as floats, and GDAL makes floats of either."""
        if self._stored_type.kind not in "iu" or all(np.asarray(each).dtype.kind != "f" for each in declared):
            return False
        if any(end % 1 for each in declared for end in cf.numbers(each) if np.isfinite(end)):
            return True
        counts = np.ravel(packing.pack(bounds))
        return bool(np.abs(counts[np.isfinite(counts)]).max() <= 2.0 ** (8 * self._stored_type.itemsize))


def without_attributes(variable: xr.Variable, keys: Collection[str]) -> xr.Variable:
    if variable.attrs.keys().isdisjoint(keys):
        return variable
    variable = variable.copy(deep=False)
    variable.attrs = {key: value for key, value in variable.attrs.items() if key not in keys}
    return variable


def _by_xarray(variable: xr.Variable, attrs: dict[str, Any]) -> xr.Variable:
    if not attrs:
        return variable
    packed = variable.to_base_variable().copy(deep=False)
    packed.attrs, packed.encoding = attrs, {}
    with warnings.catch_warnings(action="ignore", category=xr.SerializationWarning):
        return xr.decode_cf(xr.Dataset({"daskdim values": packed})).variables["daskdim values"]
