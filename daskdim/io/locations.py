"""Where something is stored: a path, an fsspec URL or a zarr store object."""

from __future__ import annotations

import os
import posixpath
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from daskdim.io.messages import public_url, without_secrets

if TYPE_CHECKING:
    from zarr.abc.store import Store

type PathOrStore = str | os.PathLike[str] | Store

NETCDF_ENDINGS = (".nc", ".nc3", ".nc4", ".cdf", ".netcdf")
GROUP_KEYS = {".zgroup": 2, "zarr.json": 3}  # with their zarr formats; without its own, a store does not open
_HTTP = ("http://", "https://")


@dataclass(frozen=True, repr=False)
class Location:
    """Either a `path` on the file system `fs`, which `url` and `storage_options` name, or a `store_object`."""

    url: str = ""
    storage_options: dict[str, Any] | None = None
    fs: Any = None
    path: str = ""
    store_object: Any = None

    @staticmethod
    def of(where: PathOrStore, storage_options: Mapping[str, Any] | None = None) -> Location:
        if not isinstance(where, str | os.PathLike):
            return _of_store_object(where)
        if not (url := os.fspath(where)):
            raise ValueError("The path is empty. Name a file or a zarr store.")
        # zarr and other processes write through other file system objects, which would leave listings stale.
        options = {"use_listings_cache": False, **(storage_options or {})}
        with Location(url).hiding_secrets():
            _require_valid_address(url)
            fs, path = fsspec.url_to_fs(url, **options)
        if type(fs) is LocalFileSystem:
            return Location(path, None, fs, os.path.realpath(path))  # a link stays, and what it points to is replaced
        return Location(url if url.endswith("://") else url.rstrip("/"), options, fs, path.rstrip("/"))

    def __str__(self) -> str:
        # A store object's own text may hold its keys.
        return public_url(self.url) if self.store_object is None else f"the {type(self.store_object).__name__}"

    __repr__ = __str__

    @property
    def is_local(self) -> bool:
        return type(self.fs) is LocalFileSystem

    @property
    def is_chained(self) -> bool:
        """Whether this is seen through a cache or inside an archive, as with "simplecache::s3://"."""
        return not self.is_local and "::" in self.url

    @property
    def name(self) -> str:
        """The path as it was given: before links are followed, and without a query."""
        return self.url if self.is_local else self.path.partition("?")[0] if self.has_query else self.path

    @property
    def ending(self) -> str:
        """The name's extension in lower case, such as ".nc"."""
        return posixpath.splitext(self.name)[1].lower()

    @property
    def has_query(self) -> bool:
        """Whether this is a signed HTTP address or the like, which names one file and has nothing below it."""
        return "://" in self.path and "?" in self.path.rpartition("/")[2]

    @property
    def is_netcdf(self) -> bool:
        return self.ending in NETCDF_ENDINGS

    def beside(self, suffix: str) -> Location:
        """The same name with `suffix` added. A store object has nothing beside it."""
        return replace(self, path=self.path + suffix, url=self.url + suffix)

    def zarr_store(self, *, read_only: bool = False) -> Any:
        """The store to hand to zarr or xarray, with no further options."""
        from zarr.storage import FsspecStore, LocalStore

        if self.store_object is not None:
            return self.store_object
        if self.is_local:
            return LocalStore(self.path, read_only=read_only)
        if self.url.startswith(("filecache:", "blockcache:", "cached:")):
            raise OSError(f"The cache in {self} fails when zarr reads keys in parallel. Use 'simplecache::' instead.")
        return FsspecStore.from_url(self.url, self.storage_options, read_only=read_only)

    def stored_format(self) -> Any:
        """The zarr format of the group that is here, or None. Nothing is listed to find out."""
        if self.store_object is not None:
            return None if (group := self._root_group()) is None else group.metadata.zarr_format
        found = (version for key, version in GROUP_KEYS.items() if self.fs.exists(f"{self.path}/{key}"))
        return None if self.has_query else next(found, None)

    def zarr_format(self) -> Any:
        """The format to write: 2, where consolidated metadata is standard, unless a store object needs 3."""
        if self.store_object is None:
            return 2
        return self.stored_format() or (2 if self.store_object.supports_consolidated_metadata else 3)

    def is_file(self) -> bool:
        return self.store_object is None and bool(self.fs.isfile(self.path))

    def is_store(self) -> bool:
        return self.stored_format() is not None

    def is_vacant(self) -> bool:
        """Whether nothing is here but, at most, an empty directory, or a store object's empty group."""
        if self.store_object is not None:
            from zarr.core.sync import sync  # a store's methods run on zarr's own event loop

            group = self._root_group()
            return sync(self.store_object.is_empty("")) if group is None else not (group.attrs or group.nmembers())
        if self.is_local:
            return not (os.listdir(self.path) if os.path.isdir(self.path) else os.path.exists(self.path))
        return not (self.is_store() or self.contents())  # some servers still list directories that hold nothing

    def contents(self) -> list[str]:
        """What follows `path` in the name of each file here: "" for the file itself, or such as "/.zgroup"."""
        found = self.fs.find(self.path, detail=True)
        return [name.removeprefix(self.path) for name, facts in found.items() if facts["type"] != "directory"]

    def overlaps(self, other: Location) -> bool:
        """Whether the two are plainly the same, or one lies inside the other. A mount can hide that they do."""
        if self.store_object is not None or other.store_object is not None:
            return self.store_object is other.store_object
        first, second = self._unchained(), other._unchained()
        paths = first.path + "/", second.path + "/"
        return type(first.fs) is type(second.fs) and (paths[0].startswith(paths[1]) or paths[1].startswith(paths[0]))

    def require_writable(self) -> None:
        if self.is_chained:
            raise ValueError(
                f"{self} is a chained URL, which can only be read: a cache or an archive cannot be changed safely. "
                "Write to a plain path or URL."
            )
        if self.store_object is not None and self.store_object.read_only:
            raise ValueError(f"Cannot write to {self}, which is read-only. Pass a store that is open for writing.")
        if self.url.startswith(_HTTP):
            raise ValueError(f"Cannot write to {self}: HTTP can only be read. Write to a path or an object store.")

    def make_parent(self) -> None:
        if self.is_local:  # on an object store this would create the bucket
            os.makedirs(os.path.dirname(self.path), exist_ok=True)

    @contextmanager
    def hiding_secrets(self) -> Iterator[None]:
        """Keeps this URL's password and query out of any error, and out of the errors that led to it."""
        try:
            yield
        except Exception as error:
            told = "".join(traceback.format_exception(error))
            if public_url(self.url) == self.url or without_secrets(told, [self.url]) == told:
                raise
            kinds = (FileNotFoundError, FileExistsError, PermissionError, ImportError, TypeError, ValueError)
            kind = next((kind for kind in kinds if isinstance(error, kind)), OSError)
            raise kind(without_secrets(str(error), [self.url])) from None

    def _root_group(self) -> Any:
        import zarr

        try:
            return zarr.open_group(self.store_object, mode="r", use_consolidated=False)
        except FileNotFoundError:
            return None

    def _unchained(self) -> Location:
        """The last link of a chain, where that is a local file. To open a remote one could need other options."""
        last = self.url.rpartition("::")[2]
        return Location.of(last) if self.is_chained and "://" not in last.removeprefix("file://") else self


def _require_valid_address(url: str) -> None:
    """Otherwise a server that was never asked would seem to lack the file."""
    if url.startswith(_HTTP):
        try:
            _ = urlsplit(url).port
        except ValueError:
            raise ValueError(f"{public_url(url)} is not a valid URL. Percent-encode a password's symbols.") from None


def _of_store_object(store: Any) -> Location:
    from zarr.abc.store import Store
    from zarr.storage import LocalStore, ObjectStore

    if type(store).__module__.startswith("obstore."):
        store = ObjectStore(store)
    if type(store) is LocalStore and not store.read_only:  # as a path, it can be locked and renamed
        return Location.of(store.root)
    if not isinstance(store, Store):
        raise TypeError(
            f"Expected a path, a URL or a zarr store, not {type(store).__name__}. For Icechunk, pass `session.store`."
        )
    return Location(store_object=store)
