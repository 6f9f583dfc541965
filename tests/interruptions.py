"""Stops the renames, copies and removals of a file system at a chosen step."""

import os
import shutil
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest


class Crash(OSError):
    pass


@contextmanager
def crashes(location, step, *, lasting, error=Crash):
    """Fails the operation number `step`, halfway if it has several keys. If `lasting`, all later ones fail too."""
    state = SimpleNamespace(count=0, happened=False)

    def failing(operation):
        def call(*paths, **options):
            if threading.current_thread() is not threading.main_thread():  # zarr, renaming each key into place
                return operation(*paths, **options)
            state.count += 1
            if state.count == step + 1:
                state.happened = True
                if isinstance(paths[0], list) and (half := len(paths[0]) // 2):
                    operation(*(each[:half] for each in paths), **options)
                raise error
            if state.happened and lasting:
                raise error
            return operation(*paths, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        for owner, name in [
            (os, "replace"),
            (os, "remove"),
            (shutil, "rmtree"),
            (location.fs, "copy"),
            (location.fs, "rm"),
        ]:
            patch.setattr(owner, name, failing(getattr(owner, name)))
        yield state
