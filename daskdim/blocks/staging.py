"""A temporary copy on disk, for an array whose chunks each hold a little of very many rows."""

import math
import os
import re
import shutil
import socket
import tempfile
import warnings
from pathlib import Path
from typing import Any

import dask
import dask.array as da

from daskdim.blocks.execution import Runner
from daskdim.blocks.source import BLOCK_ELEMENTS, join

ADVICE = (
    "Set Dask's option 'temporary-directory' to another folder, or store the data in chunks that hold all features."
)


def staged(array: da.Array, block: list[int], runner: Runner) -> tuple[da.Array, tempfile.TemporaryDirectory[str]]:
    """Copy the array once to an uncompressed store whose pieces suit both its chunks and blocks of this shape.

    Gives the copy, and the folder that lasts as long as it is referred to.
    """
    import zarr

    ndim = len(block)
    spans = [min(-(-max(own) // size) * size, sum(own)) for own, size in zip(array.chunks, block)]
    groups = [max(axis) for axis in join(array.chunks[ndim:], BLOCK_ELEMENTS // math.prod(spans))]
    padded = [-(-size // piece) * piece for size, piece in zip(array.shape, (*block, *groups))]  # pieces are whole
    folder = _new_folder(math.prod(padded) * array.dtype.itemsize)
    try:
        store: Any = zarr.create_array(
            folder.name,
            shape=array.shape,
            chunks=(*block, *groups),
            dtype=array.dtype,
            compressors=None,
            config={"write_empty_chunks": True},
        )
        runner.compute("rechunk", da.store(array.rechunk((*spans, *groups)), store, lock=False, compute=False))
    except BaseException:
        folder.cleanup()  # at once, since a notebook keeps the traceback, and with it the folder
        raise
    return da.from_zarr(store, chunks=(*block, *array.shape[ndim:])), folder


def _new_folder(needed: int) -> tempfile.TemporaryDirectory[str]:
    """One with room for `needed` bytes. Its name says which process it belongs to."""
    parent = Path(dask.config.get("temporary-directory", None) or tempfile.gettempdir())
    parent.mkdir(parents=True, exist_ok=True)
    prefix = f"daskdim-staged-{socket.gethostname()}-"
    _remove_orphans(parent, prefix)
    reason = (
        f"The data's chunks split its features, so the fit needs a temporary copy of {needed / 1e9:,.1f} GB in {parent}"
    )
    if needed > (free := shutil.disk_usage(parent).free):
        raise ValueError(f"{reason}, where only {free / 1e9:,.1f} GB are free. {ADVICE}")
    warnings.warn(f"{reason}. {ADVICE}", stacklevel=2)
    return tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=parent)


def _remove_orphans(parent: Path, prefix: str) -> None:
    """Remove the copies of this host's processes that were killed."""
    import psutil

    for path in parent.glob("daskdim-staged-*"):
        owner = re.fullmatch(re.escape(prefix) + r"(\d{1,9})-\w+", path.name)
        if owner and not psutil.pid_exists(int(owner[1])):
            shutil.rmtree(path, ignore_errors=True)
