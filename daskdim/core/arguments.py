"""Checks of plain arguments, made before any data is read."""

from numbers import Integral, Real
from typing import Any, get_args

import numpy as np


def choice(name: str, value: Any, allowed: Any) -> Any:
    """`value`, if it is one of the strings of the Literal type `allowed`."""
    if not isinstance(value, str) or value not in get_args(allowed):
        raise ValueError(f"{name}={value!r} is not known. Choose one of {', '.join(map(repr, get_args(allowed)))}.")
    return value


def count(name: str, value: Any, *others: str | None, least: int = 1) -> Any:
    """`value`, if it is a whole number of at least `least` or one of the `others`."""
    if (value is None or isinstance(value, str)) and value in others:
        return value
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not whole or value < least:
        allowed = " or ".join([f"a whole number from {least} up", *map(repr, others)])
        raise (ValueError if whole or isinstance(value, str) else TypeError)(
            f"{name} must be {allowed}, not {value!r}."
        )
    return int(value)


def between(name: str, value: Any, low: float, high: float, *, or_high: bool = False) -> float:
    """`value`, if it is a number strictly between the bounds, or equal to the upper one with `or_high`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not (low < float(value) < high or (or_high and value == high)):
        allowed = f"above {low:g}" if high == np.inf else f"in ({low:g}, {high:g}{']' if or_high else ')'}"
        raise ValueError(f"{name} must be a finite number {allowed}, not {value!r}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return bool(value)
