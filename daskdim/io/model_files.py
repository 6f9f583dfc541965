"""Saving and opening models, on any fsspec file system, so that a failed save loses nothing.

A save writes beside the target, moves the earlier model to "<path>.previous", moves the new one in,
and then removes the earlier one. If it is cut short in between, `load` opens the earlier one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import xarray as xr

from daskdim.core.rows import State
from daskdim.io.datasets import open_dataset, write_dataset
from daskdim.io.locations import Location, PathOrUrl, without_credentials
from daskdim.io.model_format import FORMAT_VERSION, from_dataset, is_intact, to_dataset


class _NewerFormatError(ValueError):
    pass


def save(kind: str, state: State, location: PathOrUrl, storage_options: Mapping[str, Any] | None) -> None:
    target = Location.of(location, storage_options)
    previous = target.beside(".previous")
    target.clear_unfinished_move()
    if _holds_the_model(previous, instead_of=target):  # an earlier save was cut short
        refuse_other_data(target, unreadable_is_ours=True)
        previous.move_to(target)
    refuse_other_data(target)
    refuse_other_data(previous, unreadable_is_ours=target.exists())
    with target.draft() as fresh:
        write_dataset(to_dataset(kind, state), fresh)
        try:
            if target.exists():
                target.move_to(previous)
            fresh.move_to(target)
        except BaseException:
            with suppress(Exception):
                target.clear_unfinished_move()
                if _holds_the_model(previous, instead_of=target):
                    previous.move_to(target)
            raise
    previous.remove()


def load(
    location: PathOrUrl, storage_options: Mapping[str, Any] | None, readers: Mapping[str, Callable[[State], Any]]
) -> Any:
    """The model, from the one of `readers` for its kind."""
    target = Location.of(location, storage_options)
    previous = target.beside(".previous")
    place = previous if _holds_the_model(previous, instead_of=target) else target
    if not place.exists():
        raise FileNotFoundError(f"There is no model at {target}.")
    try:
        with _open(place) as dataset:
            if not is_model(dataset):
                raise ValueError("it has no 'daskdim_model' attribute")
            if (version := dataset.attrs["format_version"]) > FORMAT_VERSION:
                raise _NewerFormatError(
                    f"The model at {target} has format_version {version}, which is newer than the "
                    f"{FORMAT_VERSION} that this release reads. Upgrade daskdim."
                )
            return readers[dataset.attrs["daskdim_model"]](from_dataset(dataset))
    except (_NewerFormatError, PermissionError):
        raise
    except Exception as error:  # each codec and file library has its own way to report damage
        reason = without_credentials(str(error))
        raise ValueError(f"{target} is damaged or is not a daskdim model: {reason}") from error


def is_model(dataset: xr.Dataset) -> bool:
    return "daskdim_model" in dataset.attrs


def _open(place: Location) -> xr.Dataset:
    if place.is_netcdf and not place.is_local:  # a model is read whole, so one request will do
        return xr.open_dataset(place.fs.cat_file(place.path), engine="netcdf4", decode_cf=False)
    return open_dataset(place, decode_cf=False, **({} if place.is_netcdf else {"consolidated": False}))


def _holds_the_model(previous: Location, instead_of: Location) -> bool:
    return previous.exists() and not _is_whole(instead_of) and _is_whole(previous)


def _is_whole(place: Location) -> bool:
    try:
        with _open(place) as dataset:
            return is_intact(dataset)
    except Exception:
        return False


def refuse_other_data(place: Location, *, unreadable_is_ours: bool = False) -> None:
    if place.is_vacant():
        return
    try:
        with _open(place) as dataset:
            ours = is_model(dataset)
    except Exception:
        ours = unreadable_is_ours
    if not ours:
        raise FileExistsError(f"{place} exists and is not a daskdim model. Remove it, or save to another path.")
