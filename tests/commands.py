"""Runs the command line in this process."""

import io
from collections import namedtuple
from contextlib import redirect_stderr, redirect_stdout

import pytest

from daskdim.cli.main import main

Printed = namedtuple("Printed", "out err")


def run(line, status=0):
    """Checks the exit status, unless that is None, and gives what was printed."""
    with (
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as stop,
    ):
        main(line.split() if isinstance(line, str) else line)
    assert status in (None, stop.value.code), err.getvalue()
    return Printed(out.getvalue(), err.getvalue())
