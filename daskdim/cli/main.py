"""The entry point, which turns every warning and error into one line on stderr."""

import atexit
import dataclasses
import gc
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from daskdim.cli.commands import app
from daskdim.cli.job import say
from daskdim.cli.options import Fit
from daskdim.io.messages import printable, without_secrets

# Libraries' advice to programmers, on which the user of a command cannot act.
_UNHELPFUL = "Failed to open Zarr store with consolidated|(Scales|Offsets) differ across|Dataset has no geotransform"


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    if arguments is None:  # the process is ours, and its last collection of garbage would take 0.3 s
        atexit.register(gc.freeze)
    arguments = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    # In MB. By default GDAL keeps tiles in 5% of the machine's memory, though a pass never returns to one.
    os.environ.setdefault("GDAL_CACHEMAX", "64")
    # As an exception, a scheduler's request to stop removes the unfinished output and ends the workers.
    before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}", arguments)
            warnings.filterwarnings("ignore", _UNHELPFUL)
            status = app(arguments, prog_name="daskdim", standalone_mode=False)
    except Exception as error:
        if os.environ.get("DASKDIM_TRACEBACK"):
            lines = without_secrets(traceback.format_exc(), arguments).split("\n")
            print(*map(printable, lines), sep="\n", file=sys.stderr)
        say(f"error: {_describe(error)}", arguments)
        status = getattr(error, "exit_code", 1)
    finally:
        signal.signal(signal.SIGTERM, before)
    sys.exit(status or 0)


def _describe(error: Any) -> str:
    if hasattr(error, "format_message"):  # a mistake in the arguments
        text = error.format_message()
        return f"{text} (See --help.{' Quote a glob, or the shell expands it.' if 'extra argument' in text else ''})"
    explained = isinstance(error, ValueError | TypeError | OSError | RuntimeError | ImportError) and str(error)
    text = explained or f"{type(error).__name__}: {error}"
    for field in dataclasses.fields(Fit):  # the library's messages name its own arguments
        text = text.replace(f"`{field.name}`", f"--{field.name.replace('_', '-')}")
    return text
