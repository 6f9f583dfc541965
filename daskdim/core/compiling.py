"""How loops are compiled and cached. Importing this loads numba, so do that only where a loop is needed.

Compiled loops release the GIL. They index whole arrays, with unsigned offsets where it matters: slices cost
reference counts, and signed offsets a test for wrap-around that keeps a loop from being vectorised.
"""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np

from daskdim.core.rows import Array

# Sums may be reordered, so that they vectorise. NaN and infinity keep their meaning.
_OPTIONS: Any = {"nogil": True, "fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}

inlined: Any = numba.njit(forceinline=True, **_OPTIONS)


def compiled(function: Callable[..., Any]) -> Any:
    """Compile a function at its first call, and keep the machine code on disk if any cache folder is writable.

    It may call compiled and inlined functions of its own folder.
    """
    # numba checks only the function's own file for changes, but it names the cache after the function.
    function.__qualname__ += "_" + _digest_of_loops(Path(inspect.getfile(function)).parent)
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # site-packages and home are read-only, so each process compiles for itself
        return numba.njit(**_OPTIONS)(function)


@cache
def _digest_of_loops(folder: Path) -> str:
    """Stands for all the source that can end up in the machine code of this folder's loops."""
    sources = [path.read_bytes() for path in sorted(folder.glob("*.py"))]
    loops = [text for text in sources if any(mark in text for mark in (b"@compiled", b"@inlined", b"@intrinsic"))]
    return hashlib.sha256(b"".join([Path(__file__).read_bytes(), *loops])).hexdigest()[:12]


def read_only(array: Array) -> Array:
    """One kind of array, whatever the caller holds, so that numba compiles each loop only once."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view
