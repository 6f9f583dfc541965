"""Whether two spellings mean one unit, and labels that count time as the dates or durations that they stand for."""

import re
import warnings
from collections import Counter
from contextlib import suppress

import xarray as xr

_SPELLINGS = {
    "": "1 - none unitless dimensionless fraction",
    "%": "percent pct",
    "K": "k kelvin degk degreek degreekelvin",
    "degC": "c degc degreec celsius degcelsius degreecelsius centigrade",
    "degF": "degf degreef fahrenheit degreefahrenheit",
    "deg": "degree degreeeast degreee dege degreenorth degreen degn",
    "rad": "radian",
    "m": "meter metre",
    "km": "kilometer kilometre",
    "cm": "centimeter centimetre",
    "mm": "millimeter millimetre",
    "um": "micrometer micrometre micron µm μm",
    "nm": "nanometer nanometre",
    "s": "sec second",
    "min": "minute",
    "h": "hr hour",
    "d": "day",
    "yr": "year",
    "g": "gram",
    "kg": "kilogram",
    "Pa": "pa pascal",
    "hPa": "hpa hectopascal mb mbar millibar",
    "W": "w watt",
    "J": "joule",
    "psu": "pss",
}
_SYMBOLS = {word: symbol for symbol, words in _SPELLINGS.items() for word in (symbol, *words.split())}
_UNSAID = {"", "unknown", "n/a", "na"}
_FACTOR = re.compile(r"(/|\bper\b)|([()])|([^\W\d]+|%)(?:\s*(?:\*\*|\^)\s*)?([-+]?\d+)?|(\d[\d.]*(?:e[-+]?\d+)?)")


def differ(first: str, second: str) -> bool:
    """Whether both say something, and not the same: "m/s" is "m s**-1", and "kelvin" is "K"."""
    if first == second or _UNSAID & {first.strip().lower(), second.strip().lower()}:
        return False
    if " since " in first or " since " in second:
        return first.lower().split() != second.lower().split()
    return _factors(first) != _factors(second)


def require_same(fitted: str, present: str, who: str) -> None:
    """Nothing is converted: a temperature and a difference of two convert differently, and look alike."""
    if differ(fitted, present):
        raise ValueError(
            f"The units of {who} are {present!r}, and in the fit they were {fitted!r}. Convert the values, if they "
            f"are not converted yet, and set the attribute 'units' to {fitted!r}."
        )


def _factors(units: str) -> dict[str, int]:
    """Each symbol or number with its power."""
    text = re.sub(r"(?i)\b(deg(?:ree)?)s?[ _]+(?=[a-z])", r"\1", units.replace("°", "deg"))
    text = text.translate(str.maketrans("⁻¹²³", "-123"))
    powers: Counter[str] = Counter()
    sign, outer = 1, [1]
    for divides, bracket, word, power, number in _FACTOR.findall(text):
        if word or number:
            powers[_symbol(word) if word else f"{float(number.rstrip('.')):g}"] += sign * outer[-1] * int(power or 1)
        elif bracket:
            outer = [*outer, sign * outer[-1]] if bracket == "(" else outer[:-1] or [1]
        sign = -1 if divides else 1
    return {symbol: power for symbol, power in powers.items() if power and symbol not in ("", "1")}


def _symbol(word: str) -> str:
    """Case tells short symbols apart, such as mW and MW, but not names."""
    name = word.lower().replace("_", "")
    singular = name.removesuffix("s") if len(name) > 3 else name
    return _SYMBOLS.get(word, _SYMBOLS.get(name, _SYMBOLS.get(singular, singular)) if len(word) > 2 else word)


def as_times(labels: xr.Variable) -> xr.Variable:
    """The labels as dates or durations if their units allow, or else as they are."""
    attrs = {key: labels.attrs[key] for key in ("units", "calendar") if key in labels.attrs}
    if labels.dtype.kind not in "iuf" or "units" not in attrs:
        return labels
    counted = xr.Dataset({"daskdim times": (labels.dims, labels.to_numpy(), attrs)})
    with suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
        times = xr.decode_cf(counted, decode_timedelta=True).variables["daskdim times"].load()
        return labels if times.dtype.kind in "iuf" else times
    return labels
