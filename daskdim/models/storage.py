"""Saving and opening models, on any fsspec file system, so that a failed save loses nothing.

A save writes beside the target, moves the earlier model to "<path>.previous", moves the new one in,
and then removes the earlier one. If it is cut short in between, `load` opens the earlier one.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

import fsspec
import xarray as xr

from daskdim.models.encoding import FORMAT_VERSION, from_dataset, is_intact, to_dataset

Location = str | os.PathLike[str]


class _NewerFormatError(ValueError):
    pass


@dataclass(frozen=True)
class Place:
    """A zarr store, or a NetCDF file if its name ends in ".nc", on a file system."""

    fs: Any
    path: str
    is_netcdf: bool
    storage_options: dict[str, Any] | None

    @staticmethod
    def of(location: Location, storage_options: Mapping[str, Any] | None = None) -> Place:
        options = dict(storage_options or {})
        fs, path = fsspec.url_to_fs(os.fspath(location), **options)
        return Place(fs, path.rstrip("/"), path.lower().endswith((".nc", ".nc4")), options or None)

    @property
    def url(self) -> str:
        return self.path if "file" in self.fs.protocol else self.fs.unstrip_protocol(self.path)

    def beside(self, suffix: str) -> Place:
        return replace(self, path=self.path + suffix)

    def exists(self) -> bool:
        self.fs.invalidate_cache()  # zarr writes through a file system object of its own
        return bool(self.fs.exists(self.path))

    def remove(self) -> None:
        if self.exists():
            self.fs.rm(self.path, recursive=True)

    def move_to(self, other: Place) -> None:
        other.remove()
        self.fs.mv(self.path, other.path, recursive=True)

    def write(self, dataset: xr.Dataset) -> None:
        if self.is_netcdf:
            self.fs.makedirs(self.path.rpartition("/")[0], exist_ok=True)
            self.fs.pipe_file(self.path, bytes(dataset.to_netcdf(engine="netcdf4")))
        else:  # in format 2, consolidated metadata is standard, so neither writing nor reading warns
            dataset.to_zarr(self.url, zarr_format=2, consolidated=True, storage_options=self.storage_options)

    def open(self) -> xr.Dataset:
        if self.is_netcdf:
            return xr.open_dataset(self.fs.cat_file(self.path), engine="netcdf4", decode_cf=False)
        options: dict[str, Any] = {"consolidated": False, "storage_options": self.storage_options}
        return xr.open_dataset(self.url, engine="zarr", decode_cf=False, **options)


def save(model: Any, location: Location, storage_options: Mapping[str, Any] | None) -> None:
    target = Place.of(location, storage_options)
    previous, fresh = target.beside(".previous"), target.beside(f".partial-{uuid4().hex[:8]}")
    if previous.exists() and not _is_whole(target) and _is_whole(previous):
        _refuse_other_data(target, location, unreadable_is_ours=True)
        previous.move_to(target)  # an earlier save was cut short
    _refuse_other_data(target, location, unreadable_is_ours=False)
    _refuse_other_data(previous, previous.path, unreadable_is_ours=target.exists())
    try:
        fresh.write(to_dataset(model))
        if target.exists():
            target.move_to(previous)
        fresh.move_to(target)
    except BaseException:
        with suppress(Exception):
            if previous.exists() and not _is_whole(target):
                previous.move_to(target)
        with suppress(Exception):
            fresh.remove()
        raise
    previous.remove()


def load(location: Location, storage_options: Mapping[str, Any] | None, classes: Iterable[type]) -> Any:
    target = Place.of(location, storage_options)
    previous = target.beside(".previous")
    if previous.exists() and not _is_whole(target):
        target = previous
    if not target.exists():
        raise FileNotFoundError(f"There is no model at {location}.")
    try:
        with target.open() as dataset:
            if "daskdim_model" not in dataset.attrs:
                raise ValueError("it has no 'daskdim_model' attribute")
            if (version := dataset.attrs["format_version"]) > FORMAT_VERSION:
                raise _NewerFormatError(
                    f"The model at {location} has format_version {version}, which is newer than the "
                    f"{FORMAT_VERSION} that this release reads. Upgrade daskdim."
                )
            return from_dataset(dataset, classes)
    except (_NewerFormatError, PermissionError):
        raise
    except Exception as error:  # each codec and file library has its own way to report damage
        raise ValueError(f"{location} is damaged or is not a daskdim model: {error}") from error


def _is_whole(place: Place) -> bool:
    try:
        with place.open() as dataset:
            return is_intact(dataset)
    except Exception:
        return False


def _refuse_other_data(place: Place, name: Location, *, unreadable_is_ours: bool) -> None:
    if not place.exists() or (place.fs.isdir(place.path) and not place.fs.ls(place.path)):
        return
    try:
        with place.open() as dataset:
            ours = "daskdim_model" in dataset.attrs
    except Exception:
        ours = unreadable_is_ours
    if not ours:
        raise FileExistsError(f"{name} exists and is not a daskdim model. Remove it, or save to another path.")
