"""The follower's output: a zarr store of results that grows, and that shows only whole steps at any moment.

New steps are written beyond the arrays' ends, where no reader looks. Then the *record*, which is one attribute of the
group, takes the new length together with all that the follower must remember: that write commits them. Last, the
arrays are lengthened and the consolidated metadata changes, which the next run repeats if this one is killed first.
"""

import itertools
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
import zarr

from daskdim.io.datasets import portable, write_dataset
from daskdim.io.locations import Location
from daskdim.io.replacing import creating, recover

RECORD = "daskdim_follow"
CHUNK_BYTES = "1MiB"  # each append rewrites the chunks that it ends in
CHECKPOINTS = "checkpoints"  # a subgroup, which xarray does not show


class Output:
    """The store's `arrays` along `dim`."""

    def __init__(self, location: Location, dim: Hashable, empty: xr.Dataset, record: Mapping[str, Any]) -> None:
        """A new store gets the variables of `empty`, and `record`."""
        recover(location)
        if location.is_vacant():
            _create(location, empty, record)
        if "unfinished" in (group := _open(location)).attrs[RECORD]:
            for name in list(group.array_keys()):
                del group[name]
            _create(location, empty, record)
            group = _open(location)
        if location.is_local:  # zarr's own atomic writes leave these after a kill, and then it warns of them
            for folder in (Path(location.path), Path(location.path, CHECKPOINTS)):
                for leftover in folder.glob(".z*.partial"):
                    leftover.unlink()
        self.location, self.dim, self._group = location, dim, group
        self._all_arrays: dict[str, Any] = dict(group.arrays())
        self.arrays = {name: array for name, array in self._all_arrays.items() if dim in _dims(array)}

    @property
    def record(self) -> dict[str, Any]:
        record: Any = self._group.attrs[RECORD]
        return dict(record)

    @property
    def length(self) -> int:
        """Release 0.1 recorded none: there, the first array to be lengthened made the commit."""
        lengths = [array.shape[_dims(array).index(self.dim)] for array in self.arrays.values()]
        return max(self.record.get("length", 0), *lengths)

    def require_variables(self, empty: xr.Dataset) -> None:
        expected = {str(name): self._step_shape(each.dims, each.shape) for name, each in empty.variables.items()}
        found = {name: self._step_shape(_dims(array), array.shape) for name, array in self._all_arrays.items()}
        # Scalars, such as a CRS, hold no results, and which of them a result has differs between releases.
        scalars = {str(name) for name, each in (*empty.variables.items(), *self._all_arrays.items()) if not each.ndim}
        if any(found.get(name) != expected.get(name) for name in (found.keys() | expected.keys()) - scalars):
            raise ValueError(
                f"{self.location} holds {found}, but the source now gives {expected}. Choose a new output."
            )

    def finish_last_write(self) -> None:
        self._publish(self._lengthened(self.length))

    def remember(self, **facts: Any) -> None:
        if (record := self.record | facts) != self.record:
            self._group.attrs[RECORD] = record

    def read(self, names: list[Hashable], start: int, stop: int) -> xr.Dataset:
        arrays = {name: array for name, array in self._lengthened(self.length).items() if name in names}
        return xr.Dataset({name: (_dims(each), each[self._window(each, start, stop)]) for name, each in arrays.items()})

    def write(self, start: int, steps: xr.Dataset, **facts: Any) -> None:
        """Put results at `start`, over those that are there and beyond, and then commit them with `facts`."""
        steps = steps.drop_vars([name for name in steps.variables if name not in self.arrays]).compute()
        stop = start + steps.sizes[self.dim]
        length = max(stop, self.length)
        longer = self._lengthened(length)
        for name, array in longer.items():
            array[self._window(array, start, stop)] = steps.variables[name].transpose(*_dims(array)).to_numpy()
        self.remember(length=length, **facts)
        self._publish(longer)

    def define_every_chunk(self) -> None:
        """Release 0.1 left out chunks of zeros. Without a fill value, other readers take them for anything."""
        for array in (self._all_arrays | self._lengthened(self.length)).values():
            if array.fill_value is None:
                array = _resized(array, array.shape)
                for index in itertools.product(*map(range, array.cdata_shape)):
                    array.blocks[index] = array.blocks[index]

    def checkpoint(self) -> bytes | None:
        name = self.record.get("checkpoint")
        array: Any = None if name is None else self._group[f"{CHECKPOINTS}/{name}"]
        return None if array is None else array[:].tobytes()

    def new_checkpoint(self, contents: bytes) -> dict[str, str]:
        """Stores it beside the current one, and returns the fact that makes it current."""
        name = "b" if self.record.get("checkpoint") == "a" else "a"
        self._group.require_group(CHECKPOINTS).create_array(
            name, data=np.frombuffer(contents, np.uint8), overwrite=True, **self._dims_as_stored(f"{name}_byte")
        )
        return {"checkpoint": name}

    def _dims_as_stored(self, dim: str) -> dict[str, Any]:
        """With them, xarray can open the store as a tree."""
        is_format_2 = self._group.metadata.zarr_format == 2
        return {"attributes": {"_ARRAY_DIMENSIONS": [dim]}} if is_format_2 else {"dimension_names": [dim]}

    def _window(self, array: Any, start: int, stop: int) -> tuple[slice, ...]:
        return tuple(slice(start, stop) if dim == self.dim else slice(None) for dim in _dims(array))

    def _step_shape(self, dims: tuple[Hashable, ...], shape: tuple[int, ...]) -> dict[Hashable, int]:
        return {dim: size for dim, size in zip(dims, shape) if dim != self.dim}

    def _lengthened(self, length: int) -> dict[str, Any]:
        return {
            name: _resized(array, [length if dim == self.dim else size for dim, size in zip(_dims(array), array.shape)])
            for name, array in self.arrays.items()
        }

    def _publish(self, arrays: Mapping[str, Any]) -> None:
        for name, array in arrays.items():
            if array.shape != self.arrays[name].shape:
                self.arrays[name] = array.update_attributes({})  # saves all of its metadata
        if self._group.metadata.zarr_format == 2:  # format 3 has no standard for it
            zarr.consolidate_metadata(self._group.store_path, zarr_format=2)


def _resized(array: Any, shape: Any) -> Any:
    """The array in another shape, of which the store is not told yet. It writes chunks of zeros too."""
    config: Any = {"write_empty_chunks": True}
    return zarr.Array(zarr.AsyncArray(array.metadata.update_shape(tuple(shape)), array.store_path, config))


def _open(location: Location) -> Any:
    group = zarr.open_group(location.zarr_store(), mode="r+", use_consolidated=False) if location.is_store() else None
    if group is None or RECORD not in group.attrs:
        raise FileExistsError(f"{location} exists and was not written by follow. Remove it, or choose a new output.")
    return group


def _create(location: Location, empty: xr.Dataset, record: Mapping[str, Any]) -> None:
    """A store object cannot be renamed into place, so the record says when all arrays are there."""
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
            shape = tuple(size or 1 << 20 for size in variable.shape)  # as if it were long
            chunks = da.core.normalize_chunks("auto", shape, limit=CHUNK_BYTES, dtype=float)
            variable.encoding["chunks"] = tuple(axis[0] for axis in chunks)
    with creating(location) as draft:
        write_dataset(empty.assign_attrs({RECORD: {"unfinished": True}}), draft, mode="a")
        _open(draft).attrs[RECORD] = {**record, "length": 0}


def _dims(array: Any) -> tuple[Hashable, ...]:
    if array.metadata.zarr_format == 2:
        return tuple(array.attrs["_ARRAY_DIMENSIONS"])
    return tuple(array.metadata.dimension_names or ())
