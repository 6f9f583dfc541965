"""A zarr store or NetCDF file on any fsspec file system, and ways to change it that never show half of it."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any
from uuid import uuid4

import fsspec
from fsspec.implementations.local import LocalFileSystem

PathOrUrl = str | os.PathLike[str]

NETCDF_ENDINGS = (".nc", ".nc3", ".nc4", ".cdf", ".netcdf")
_GROUP_KEYS = {".zgroup", "zarr.json"}  # without its own, a store does not open
_METADATA_KEYS = {*_GROUP_KEYS, ".zarray", ".zattrs", ".zmetadata"}
_PARTIAL = ".partial-"


def without_credentials(text: str) -> str:
    """`text` without the user, password and query of its URLs."""
    return re.sub(r"(://[^\s?'\"]*)\?[^\s'\"]+", r"\1", re.sub(r"://[^\s'\"]*@", "://", text))


@dataclass(frozen=True)
class Location:
    """A zarr store, or a NetCDF file if its name ends like one. `url` and `storage_options` open it in zarr."""

    fs: Any = field(repr=False)
    path: str = field(repr=False)
    is_netcdf: bool
    url: str = field(repr=False)
    storage_options: dict[str, Any] | None = field(repr=False)

    @staticmethod
    def of(location: PathOrUrl, storage_options: Mapping[str, Any] | None = None) -> Location:
        # zarr and other processes write through other file system objects, which would leave listings stale.
        options = {"use_listings_cache": False, **(storage_options or {})}
        url = os.fspath(location)
        if not url:
            raise ValueError("The path is empty. Name a zarr store or a NetCDF file.")
        fs, path = fsspec.url_to_fs(url, **options)
        path = path.rstrip("/")
        is_netcdf = path.lower().endswith(NETCDF_ENDINGS)
        if isinstance(fs, LocalFileSystem):
            path = os.path.realpath(path)  # a link stays, and what it points to is replaced
            return Location(fs, path, is_netcdf, path, None)
        in_memory = url.startswith("memory://")  # for which zarr refuses any options
        return Location(fs, path, is_netcdf, url.rstrip("/"), None if in_memory else options)

    def __str__(self) -> str:
        return without_credentials(self.url)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    def beside(self, suffix: str) -> Location:
        return replace(self, path=self.path + suffix, url=self.url + suffix)

    def exists(self) -> bool:
        if self.is_local or self.is_netcdf:
            return bool(self.fs.exists(self.path))
        return self.is_store() or bool(self._keys())  # some servers still list directories that hold nothing

    def is_vacant(self) -> bool:
        """Whether nothing is here but, at most, an empty directory."""
        return not self.exists() or (self.is_local and os.path.isdir(self.path) and not os.listdir(self.path))

    def is_store(self) -> bool:
        return any(self.fs.exists(f"{self.path}/{key}") for key in _GROUP_KEYS)

    def overlaps(self, other: Location) -> bool:
        """Whether the two are the same, or one lies inside the other."""
        first, second = self.path + "/", other.path + "/"
        return type(self.fs) is type(other.fs) and (first.startswith(second) or second.startswith(first))

    def make_parent(self) -> None:
        if self.is_local:  # on an object store this would create the bucket
            os.makedirs(os.path.dirname(self.path), exist_ok=True)

    @contextmanager
    def draft(self) -> Iterator[Location]:
        """A new place beside this one, to write to and then move here. It is removed if the writing fails."""
        draft = self.beside(_PARTIAL + uuid4().hex[:8])
        self.make_parent()
        try:
            yield draft
        except BaseException:
            with suppress(Exception):
                draft.remove()
            raise

    def remove(self) -> None:
        """Metadata goes first, so that an interrupted removal leaves nothing that reads as fill values."""
        if not self.exists():
            return
        if self.is_local:
            doomed = self.beside(f".removed-{uuid4().hex[:8]}")
            os.rename(self.path, doomed.path)
            self.fs.rm(doomed.path, recursive=True)
            return
        for keys in reversed(self._stages()):
            self.fs.rm([glob.escape(self.path + key) for key in keys])

    def move_to(self, other: Location) -> None:
        """Replace `other`. An object store cannot rename, so there the metadata is copied last."""
        other.remove()
        if self.is_local:
            os.rename(self.path, other.path)
            return
        if not (stages := self._stages()):
            raise FileNotFoundError(f"{self} vanished before it could be moved.")
        for keys in stages:
            self.fs.copy([self.path + key for key in keys], [other.path + key for key in keys])
        self.remove()

    def clear_unfinished_move(self) -> None:
        """Remove what a draft's interrupted move left here. The draft still holds every key of it."""
        if self.is_local or self.is_netcdf or self.is_store() or not (keys := set(self._keys())):
            return
        for sibling in self.fs.ls(self.path.rpartition("/")[0], detail=False):
            suffix = sibling.rstrip("/").removeprefix(self.path)
            if suffix.startswith(_PARTIAL) and keys <= set(self.beside(suffix)._keys()):
                self.remove()
                return

    def _keys(self) -> list[str]:
        found = self.fs.find(self.path, detail=True)
        return [name.removeprefix(self.path) for name, facts in found.items() if facts["type"] != "directory"]

    def _stages(self) -> list[list[str]]:
        """The keys of chunks, of metadata, and of the root group."""
        stages: list[list[str]] = [[], [], []]
        for key in self._keys():
            stages[(key.rpartition("/")[2] in _METADATA_KEYS) + (key[1:] in _GROUP_KEYS)].append(key)
        return [keys for keys in stages if keys]
