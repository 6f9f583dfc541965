"""Saving and opening models, so that a failed save loses nothing."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import xarray as xr

from daskdim.core.rows import State
from daskdim.io.datasets import UNDECODED, open_netcdf, write_dataset
from daskdim.io.locations import Location, PathOrStore
from daskdim.io.model_format import FORMAT_VERSION, from_stored, to_dataset
from daskdim.io.replacing import PREVIOUS, replacing

_MARK = "daskdim_model"
_SPARE = "daskdim_spare"  # the group that holds a whole model while a store object's root is rewritten
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, zlib.error)


class _NewerFormatError(ValueError):
    pass


def save(kind: str, state: State, path: PathOrStore, storage_options: Mapping[str, Any] | None) -> None:
    target, dataset = Location.of(path, storage_options), to_dataset(kind, state)
    if target.store_object is not None:
        _save_in_store_object(dataset, target)
        return
    with target.hiding_secrets(), replacing(target, require_model) as draft:
        write_dataset(dataset, draft, netcdf=target.is_netcdf)


def load(
    path: PathOrStore, storage_options: Mapping[str, Any] | None, readers: Mapping[str, Callable[[State], Any]]
) -> Any:
    """The model, from the one of `readers` for its kind."""
    target = Location.of(path, storage_options)
    with target.hiding_secrets():
        try:
            kind, state = _read_whole_copy(target)
            return readers[kind](state)
        except _NewerFormatError:
            raise
        except _DAMAGE as error:  # each codec and file library has its own way to report it
            raise ValueError(f"{target} is damaged or is not a daskdim model: {error}") from error


def is_model(location: Location) -> bool:
    """Whether what is here says that it is a model."""
    if not (location.is_file() if location.is_netcdf else location.is_store()):
        return False
    try:
        with _opened(location, location.is_netcdf) as (attrs, _):
            return _MARK in attrs
    except _DAMAGE:
        return False


def require_model(location: Location) -> None:
    if not is_model(location):
        raise FileExistsError(f"{location} exists and is not a daskdim model. Remove it, or save to another path.")


def _save_in_store_object(dataset: xr.Dataset, target: Location) -> None:
    """A store object has no place beside it and cannot rename, so the copy to fall back on lies within it."""
    import zarr

    target.require_writable()
    if not target.is_vacant():
        require_model(target)
    options: dict[str, Any] = {"zarr_format": target.zarr_format(), "use_consolidated": False}
    root = zarr.open_group(target.zarr_store(), mode="a", **options)
    if _is_whole(target):  # otherwise the spare of an unfinished save may be the only model, and must stay
        write_dataset(dataset, target, group=_SPARE, mode="w", consolidated=False)
    root.attrs.put(dataset.attrs)  # from here on the root is marked, and fails its checksum until it is whole
    for name in list(root.array_keys()):
        del root[name]
    write_dataset(dataset, target, mode="a", consolidated=False)
    if _SPARE in root:
        del root[_SPARE]
    if options["zarr_format"] == 2:
        zarr.consolidate_metadata(target.zarr_store(), zarr_format=2)


def _is_whole(target: Location) -> bool:
    with suppress(*_DAMAGE, FileNotFoundError):
        return bool(_read(target, netcdf=False))
    return False


def _read_whole_copy(target: Location) -> tuple[str, State]:
    """The model at `target`, or else the one that an unfinished save has set aside."""
    if target.store_object is not None and target.is_store():
        try:
            return _read(target, netcdf=False)
        except _DAMAGE:
            with suppress(*_DAMAGE):
                return _read(target, netcdf=False, group=_SPARE)
            raise
    try:
        return _read(target, target.is_netcdf)
    except (FileNotFoundError, NotADirectoryError) as error:
        for suffix in (PREVIOUS, ".previous") if target.store_object is None else ():  # the latter is format 1's
            with suppress(*_DAMAGE, OSError):
                return _read(target.beside(suffix), target.is_netcdf)
        if target.is_local and not target.is_vacant():
            raise ValueError("it is not a zarr group") from error
        raise FileNotFoundError(f"There is no model at {target}.") from error


def _read(location: Location, netcdf: bool, group: str = "") -> tuple[str, State]:
    with _opened(location, netcdf, group) as (attrs, open_array):
        if _MARK not in attrs:
            raise ValueError(f"it has no {_MARK!r} attribute")
        if (version := attrs["format_version"]) > FORMAT_VERSION:
            raise _NewerFormatError(
                f"The model at {location} has format_version {version}, which is newer than the "
                f"{FORMAT_VERSION} that this release reads. Upgrade daskdim."
            )
        return attrs[_MARK], from_stored(attrs, open_array)


@contextmanager
def _opened(location: Location, netcdf: bool, group: str = "") -> Iterator[tuple[Any, Callable[[str], Any]]]:
    """The attributes, and a way to open an array. Nothing is listed, as plain HTTP cannot be."""
    if not netcdf:
        import zarr

        # Told the format and the kind of each node, zarr asks for no absent key, which some servers forbid.
        store, version = location.zarr_store(read_only=True), location.stored_format()
        root = zarr.open_group(store, path=group, mode="r", zarr_format=version, use_consolidated=False)

        def open_array(name: str) -> Any:
            try:
                return zarr.open_array(store, path=f"{group}/{name}", mode="r", zarr_format=version)
            except FileNotFoundError:
                raise ValueError(f"its array {name!r} is missing") from None

        yield dict(root.attrs), open_array
        return
    try:
        with open_netcdf(location, whole=True, create_default_indexes=False, **UNDECODED) as dataset:
            yield dataset.attrs, dataset.variables.__getitem__
    except OSError as error:
        if (error.errno or 0) >= 0:  # netCDF-C numbers its own errors below zero
            raise
        raise ValueError(error.strerror) from error
