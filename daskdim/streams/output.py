"""A zarr store of results that grows, and that shows only whole steps at any moment.

New steps are written beyond the arrays' ends, where no reader looks. Only then are the arrays lengthened,
and last the consolidated metadata, which is one key. So the length of any array says how far the work has come.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import locket
import numpy as np
import xarray as xr
import zarr

from daskdim.io.datasets import portable, write_dataset
from daskdim.io.locations import Location

RECORD = "daskdim_follow"
CHUNK_BYTES = "1MiB"  # each append rewrites the chunks that it ends in


@contextmanager
def sole_writer(place: Location) -> Iterator[None]:
    """Keeps out a second follower. The system drops the lock of a killed one. Object stores have no locks."""
    if not place.is_local:
        yield
        return
    place.make_parent()
    lock = locket.lock_file(place.path + ".lock", timeout=0)
    try:
        lock.acquire()
    except locket.LockError:
        raise RuntimeError(f"Another follower is writing to {place}. Stop it first.") from None
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True, eq=False)
class Results:
    """The store's `group`, and its `arrays` along `dim`."""

    group: zarr.Group
    dim: Hashable
    arrays: dict[str, Any]

    @staticmethod
    def open(place: Location, dim: Hashable, empty: xr.Dataset, identity: Mapping[str, str]) -> Results:
        """Resume the store that `identity` describes, or begin it with the variables of `empty`."""
        place.clear_unfinished_move()
        if place.is_vacant():
            _create(place, empty.assign_attrs({RECORD: dict(identity)}))
        group = _resumed(place, identity)
        if place.is_local:
            for leftover in Path(place.path).glob(".z*.partial"):  # of zarr's own atomic writes
                leftover.unlink()
        arrays = {name: array for name, array in group.arrays() if dim in _dims(array)}
        expected = {str(name): _step_shape(each.dims, each.shape, dim) for name, each in empty.variables.items()}
        found = {name: _step_shape(_dims(array), array.shape, dim) for name, array in group.arrays()}
        if found != expected:
            raise ValueError(f"{place} holds {found}, but the source now gives {expected}. Choose a new output.")
        results = Results(group, dim, arrays)
        results._publish(results._lengthened(results.length))  # a kill may have left some arrays behind
        return results

    @property
    def length(self) -> int:
        return max(array.shape[_dims(array).index(self.dim)] for array in self.arrays.values())

    @property
    def record(self) -> dict[str, Any]:
        record: Any = self.group.attrs[RECORD]
        return dict(record)

    def remember(self, **facts: Any) -> None:
        if (record := self.record | facts) != self.record:
            self.group.attrs[RECORD] = record

    def append(self, steps: xr.Dataset) -> None:
        start = self.length
        steps = steps.drop_vars([name for name in steps.variables if name not in self.arrays]).compute()
        longer = self._lengthened(start + steps.sizes[self.dim])
        for name, array in longer.items():
            window = tuple(slice(start if dim == self.dim else 0, None) for dim in _dims(array))
            array[window] = steps.variables[name].transpose(*_dims(array)).to_numpy()
        self._publish(longer)

    def _lengthened(self, length: int) -> dict[str, Any]:
        """The arrays at another length, of which the store is not told yet."""
        longer = {}
        for name, array in self.arrays.items():
            shape = tuple(length if dim == self.dim else size for dim, size in zip(_dims(array), array.shape))
            longer[name] = zarr.Array(zarr.AsyncArray(array.metadata.update_shape(shape), array.store_path))
        return longer

    def _publish(self, arrays: Mapping[str, Any]) -> None:
        for name, array in arrays.items():
            self.arrays[name] = array.update_attributes({})  # saves all of its metadata
        zarr.consolidate_metadata(self.group.store_path, zarr_format=2)


def _create(place: Location, empty: xr.Dataset) -> None:
    empty = portable(empty).compute()
    # xarray would size text by its longest value, and there is none yet.
    any_length = np.dtype(object, metadata={"element_type": str})
    texts = {
        name: xr.Variable(variable.dims, np.empty(variable.shape, any_length), variable.attrs)
        for name, variable in empty.coords.variables.items()
        if variable.size == 0 and variable.dtype.kind in "OT"
    }
    empty = empty.drop_vars(list(texts)).assign_coords(xr.Coordinates(texts, indexes={}))
    for variable in empty.variables.values():
        if variable.size == 0:
            shape = tuple(size or 1 << 20 for size in variable.shape)
            chunks = da.core.normalize_chunks("auto", shape, limit=CHUNK_BYTES, dtype=float)
            variable.encoding["chunks"] = tuple(axis[0] for axis in chunks)
    with place.draft() as draft:
        write_dataset(empty, draft)
    draft.move_to(place)


def _resumed(place: Location, identity: Mapping[str, str]) -> zarr.Group:
    options: dict[str, Any] = {"mode": "r+", "use_consolidated": False, "storage_options": place.storage_options}
    group = zarr.open_group(place.url, **options) if place.is_store() else None
    record: Any = None if group is None else group.attrs.get(RECORD)
    if group is None or record is None:
        raise FileExistsError(f"{place} exists and was not written by follow. Remove it, or choose a new output.")
    for key, value in identity.items():
        if record[key] != value:
            raise ValueError(
                f"{place} was begun with a different {key} ({record[key][:16]}, not {value[:16]}). "
                "Resume with that one, or choose a new output."
            )
    return group


def _dims(array: Any) -> tuple[Hashable, ...]:
    return tuple(array.attrs["_ARRAY_DIMENSIONS"])


def _step_shape(dims: tuple[Hashable, ...], shape: tuple[int, ...], along: Hashable) -> dict[Hashable, int]:
    return {dim: size for dim, size in zip(dims, shape) if dim != along}
