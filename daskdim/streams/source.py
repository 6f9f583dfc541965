"""One look at the follower's source: a zarr store that another process appends to."""

import bisect
import hashlib
import itertools
import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import xarray as xr

from daskdim.blocks.execution import new_key
from daskdim.io.locations import Location

BATCH_BYTES = 1 << 28  # of input: enough to keep some dozen cores busy, and little beside a laptop's memory
BATCH_CHUNKS = 1024  # Dask's overhead for so many is about a second, which is the most that a kill should cost
MOST_REQUESTS = 8  # about files in an object store. They are made one by one, and zarr reads ten chunks at once.


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The first `length` steps, which every array has, as undecoded `data` of which nothing is read yet.

    `arrays` holds the zarr array of each variable along `dim`.
    """

    location: Location
    data: xr.Dataset
    dim: Hashable
    arrays: dict[Hashable, Any]

    @staticmethod
    def of(location: Location, dim: Hashable, features: Sequence[Hashable], by: str | None) -> Snapshot:
        """`by` names the variable that a model's groups come from, which counts as a coordinate."""
        # xr.open_zarr would refuse the unequal lengths of an append under way, and read every label.
        store = xr.backends.ZarrStore.open_group(location.zarr_store(read_only=True), mode="r", consolidated=False)
        variables, attrs = store.load()
        lengths = [variable.sizes[dim] for variable in variables.values() if dim in variable.dims]
        if not lengths:
            known = tuple(dict.fromkeys(each for variable in variables.values() for each in variable.dims))
            raise ValueError(f"{location} has no dimension {dim!r} to follow. It has {known}.")
        common = {dim: slice(min(lengths))}
        cut = {name: variable.isel(common, missing_dims="ignore") for name, variable in variables.items()}
        listed = [attrs, *(variable.attrs for variable in cut.values())]
        named = {name for each in listed for name in str(each.get("coordinates", "")).split()} | {by}
        labels = {name: variable for name, variable in cut.items() if name in named or name in variable.dims}
        measured = {name: variable for name, variable in cut.items() if name not in labels}
        if measured.keys() >= set(features):  # otherwise the model says what it lacks
            measured = {name: each for name, each in measured.items() if name in features or not each.dims}
        data = xr.Dataset(measured, xr.Coordinates(labels, indexes={}), attrs)
        arrays = {name: store.zarr_group[name] for name, variable in data.variables.items() if dim in variable.dims}
        return Snapshot(location, data, dim, arrays)

    @property
    def length(self) -> int:
        return self.data.sizes.get(self.dim, 0)

    @property
    def features(self) -> list[Hashable]:
        """The variables along `dim` that are not coordinates."""
        return sorted((name for name in self.arrays if name in self.data.data_vars), key=str)

    @property
    def step_bytes(self) -> int:
        return max(1, sum(self._step_bytes(name) for name in self.arrays))

    def fill(self, name: Hashable) -> Any:
        """The value that an unwritten chunk of this variable reads as."""
        array = self.arrays[name]
        return np.zeros((), array.dtype)[()] if array.fill_value is None else array.fill_value

    def announced(self, attribute: str) -> int | None:
        """The steps that the producer declares complete. xarray's append removes the attribute for a while."""
        count = self.data.attrs.get(attribute)
        if count is not None and (isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 0):
            raise ValueError(
                f"The attribute {attribute!r} of {self.location} must be a number of steps, not {count!r}."
            )
        return None if count is None else min(int(count), self.length)

    def chunk_end(self, start: int) -> int:
        """Where the stored chunk that holds this step ends."""
        return self._step_edges[bisect.bisect_right(self._step_edges, start)]

    def batch_end(self, start: int) -> int:
        """Where a batch of bounded size ends, at the edge of a stored chunk."""
        edges = self._step_edges
        first = bisect.bisect_right(edges, start)
        by_bytes = bisect.bisect_right(edges, edges[first - 1] + BATCH_BYTES // self.step_bytes) - 1
        by_count = first - 1 + BATCH_CHUNKS // self._chunks_across
        return edges[max(first, min(by_bytes, by_count))]

    def steps(self, start: int, stop: int) -> xr.Dataset:
        """These steps as Dask arrays in the stored chunks."""
        part = self.data.isel({self.dim: slice(start, stop)})
        for name in self.arrays:
            variable, edges = part.variables[name], self._edges_of(name, self.dim)
            inner = edges[bisect.bisect_right(edges, start) : bisect.bisect_left(edges, stop)]
            chunks = variable.encoding["preferred_chunks"] | {self.dim: tuple(np.diff([start, *inner, stop]).tolist())}
            # A name of its own, as a cluster may still hold an earlier reading of the same steps.
            variable.data = variable.chunk(chunks, name=new_key("steps")).data
        return part

    def held(self, start: int, stop: int) -> xr.Dataset:
        """As `steps`, but read once and for all, unless single chunks make them too large for that."""
        part = self.steps(start, stop)
        return part.persist() if (stop - start) * self.step_bytes <= 4 * BATCH_BYTES else part

    def stamp(self, start: int, stop: int) -> str | None:
        """A digest of the paths, sizes and times of the files that hold these steps: while it stays, so do they.

        It is None where the store does not tell, or where asking would take longer than reading.
        """
        location = self.location
        keys = [key for name in sorted(self.arrays, key=str) for key in self._keys(name, start, stop)]
        if location.store_object is not None or (not location.is_local and len(keys) > MOST_REQUESTS):
            return None
        digest = hashlib.sha256(location.path.encode())
        for key in keys:
            with suppress(FileNotFoundError):
                digest.update(location.fs.ukey(f"{location.path}/{key}").encode())
        return digest.hexdigest()[:16]

    def _keys(self, name: Hashable, start: int, stop: int) -> list[str]:
        variable, array, indices = self.data.variables[name], self.arrays[name], []
        stored = variable.encoding.get("shards") or variable.encoding["chunks"]
        for dim, size, lengths in zip(variable.dims, variable.shape, stored):
            edges, (first, last) = _edges(lengths, size), (start, stop) if dim == self.dim else (0, size)
            indices.append(range(bisect.bisect_right(edges, first) - 1, bisect.bisect_left(edges, last)))
        return [f"{array.path}/{array.metadata.encode_chunk_key(index)}" for index in itertools.product(*indices)]

    @cached_property
    def _widest(self) -> Hashable:
        return max(self.arrays, key=self._step_bytes)

    @cached_property
    def _step_edges(self) -> Sequence[int]:
        return self._edges_of(self._widest, self.dim)

    @cached_property
    def _chunks_across(self) -> int:
        others = [dim for dim in self.data.variables[self._widest].dims if dim != self.dim]
        return max(1, math.prod(len(self._edges_of(self._widest, dim)) - 1 for dim in others))

    def _step_bytes(self, name: Hashable) -> int:
        variable = self.data.variables[name]
        return variable.dtype.itemsize * math.prod(size for dim, size in variable.sizes.items() if dim != self.dim)

    def _edges_of(self, name: Hashable, dim: Hashable) -> Sequence[int]:
        return _edges(self.data.variables[name].encoding["preferred_chunks"][dim], self.data.sizes[dim])


def _edges(lengths: int | tuple[int, ...], size: int) -> Sequence[int]:
    """Where an axis' chunks begin, and then where the last ends. A rectilinear grid lists every chunk's length."""
    if isinstance(lengths, tuple):
        return [0, *itertools.accumulate(lengths)]
    return range(0, size + max(lengths, 1), max(lengths, 1))
