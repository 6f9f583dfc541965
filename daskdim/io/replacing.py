"""The one way in which models, results and rasters replace what was there, so that no stop loses both.

The new output is written to "<name>.partial-<id>". A file then takes its name in one step. A zarr store takes
three: the old one moves to "<name>.daskdim-previous", the new one moves in, and the old one is removed.
Wherever that stops, `recover` leaves the old or the new output, whole, under its name.
"""

import glob
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from uuid import uuid4

import locket

from daskdim.io.locations import GROUP_KEYS, Location

PREVIOUS = ".daskdim-previous"  # not a name that people give to their own backups
_METADATA_KEYS = {*GROUP_KEYS, ".zarray", ".zattrs", ".zmetadata"}

Check = Callable[[Location], None]  # raises unless what is at the location may be replaced


@contextmanager
def replacing(target: Location, check: Check) -> Iterator[Location]:
    """Gives a draft to write to, which becomes `target` if the writing ends without an error."""
    require_room(target, check)
    with _draft(target) as draft:
        yield draft
        with _no_follower(target):
            if not target.is_vacant():  # another job may have ended in the meantime
                check(target)
            _install(draft, target)


@contextmanager
def creating(target: Location) -> Iterator[Location]:
    """As `replacing`, for a vacant `target` whose `sole_writer` the caller is. A store object is its own draft."""
    if target.store_object is not None:
        yield target
        return
    with _draft(target) as draft:
        yield draft
        _move(draft, target)


def require_room(target: Location, check: Check) -> None:
    """Refuse, before any work is done, a target that could not be replaced afterwards."""
    target.require_writable()
    with _no_follower(target):
        recover(target)
        if not target.is_vacant():
            check(target)


def recover(target: Location) -> None:
    """Undo a replacement that stopped before the new store was in, or finish one that stopped later."""
    if target.store_object is not None:
        return
    previous = target.beside(PREVIOUS)
    if _is_half_copied(target):
        remove(target)
    if previous.is_store() and target.is_vacant():
        _move(previous, target)
    elif target.is_store() or not previous.is_store():
        remove(previous)


@contextmanager
def sole_writer(location: Location) -> Iterator[None]:
    """Holds "<name>.lock", which the system frees when its holder dies. Only a disk has such locks."""
    if not location.is_local:
        yield
        return
    location.make_parent()
    lock = locket.lock_file(location.path + ".lock", timeout=0)
    try:
        lock.acquire()
    except locket.LockError:
        raise RuntimeError(f"Another follower is writing to {location}. Stop it first.") from None
    try:
        yield
    finally:
        lock.release()


def remove(location: Location) -> None:
    """A store stops opening before it loses a chunk, so that no part of one ever reads as fill values."""
    if not location.is_local:
        for keys in reversed(_stages(location)):
            location.fs.rm([glob.escape(location.path + key) for key in keys])
    elif os.path.isdir(location.path):
        for key in (*GROUP_KEYS, ".zmetadata"):
            with suppress(FileNotFoundError):
                os.remove(f"{location.path}/{key}")
        shutil.rmtree(location.path)
    elif os.path.exists(location.path):
        os.remove(location.path)


def _no_follower(target: Location) -> AbstractContextManager[None]:
    """Only a follower creates the lock file, so other outputs get none beside them."""
    return sole_writer(target) if target.is_local and os.path.exists(target.path + ".lock") else nullcontext()


@contextmanager
def _draft(target: Location) -> Iterator[Location]:
    draft = target.beside(f".partial-{uuid4().hex[:8]}")
    target.make_parent()
    try:
        yield draft
    except BaseException:
        with suppress(Exception):
            remove(draft)
        raise


def _install(draft: Location, target: Location) -> None:
    previous = target.beside(PREVIOUS)
    try:
        if target.is_store():
            _move(target, previous)
        _move(draft, target)
        remove(previous)
    except BaseException:
        with suppress(Exception):
            recover(target)
        raise


def _move(source: Location, target: Location) -> None:
    """Onto a vacant place, or a file onto a file. An object store cannot rename, so there the keys are copied."""
    if source.is_local:
        if os.path.isdir(target.path):
            os.rmdir(target.path)
        os.replace(source.path, target.path)
        return
    if not (stages := _stages(source)):
        raise FileNotFoundError(f"{source} vanished before it could be moved.")
    for keys in stages:
        source.fs.copy([source.path + key for key in keys], [target.path + key for key in keys])
    remove(source)


def _stages(location: Location) -> list[list[str]]:
    """The keys in the order of copying, which is the reverse of that of removal.

    The root's attributes say whose keys these are, so they come first. Its group key says that all are there.
    """
    stages: list[list[str]] = [[], [], [], []]
    mark, chunks, metadata, group = stages
    for key in location.contents():
        if key == "/.zattrs":
            mark.append(key)
        elif key[1:] in GROUP_KEYS:
            group.append(key)
        else:
            (metadata if key.rpartition("/")[2] in _METADATA_KEYS else chunks).append(key)
    return [keys for keys in stages if keys]


def _is_half_copied(location: Location) -> bool:
    """Whether an object store holds some keys of a daskdim output here, and not all."""
    attributes = f"{location.path}/.zattrs"
    if location.is_local or location.is_store() or not location.fs.exists(attributes):
        return False
    return any(name.startswith("daskdim_") for name in json.loads(location.fs.cat_file(attributes)))
