"""The entry point, which turns every warning and error into one line on stderr."""

from __future__ import annotations

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from daskdim.cli.commands import app
from daskdim.io.locations import without_credentials


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # As an exception, a scheduler's request to stop removes the unfinished output and ends the workers.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            warnings.filterwarnings("ignore", "Failed to open Zarr store with consolidated metadata")
            status = app(
                (sys.argv[1:] if arguments is None else arguments) or ["--help"],
                prog_name="daskdim",
                standalone_mode=False,
            )
    except Exception as error:
        if os.environ.get("DASKDIM_TRACEBACK"):
            raise
        _say("error", _describe(error))
        status = getattr(error, "exit_code", 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    sys.exit(status or 0)


def _describe(error: Any) -> str:
    if hasattr(error, "format_message"):  # a mistake in the arguments
        return f"{error.format_message()} (See --help.)"
    explained = isinstance(error, ValueError | TypeError | OSError | RuntimeError | ImportError) and str(error)
    return explained or f"{type(error).__name__}: {error}"


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    _say("warning", str(message))


def _say(kind: str, text: str) -> None:
    print(f"daskdim: {kind}: {without_credentials(' '.join(text.split()))}", file=sys.stderr)
