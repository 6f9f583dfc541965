"""Finds the steps that may hold zarr's fill values in place of data, and remembers those that were scored so.

An append first lengthens the arrays, and then writes their chunks, each at once and in any order. Until then, a step's
*part* of a chunk is *blank*: it reads as fill values, and so does the rest of that chunk.
"""

import functools
import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import dask
import numpy as np
import xarray as xr

from daskdim.core.rows import Array
from daskdim.labelled.decoding import decoded
from daskdim.streams.source import Snapshot

JOINED_BYTES = 1 << 22  # reading so much takes about as long as setting up one more read


@dataclass(frozen=True)
class Doubt:
    """The first `step` that cannot be scored, and the `variable` to blame. Waiting cannot settle a `lasting` one."""

    step: int
    variable: Hashable
    lasting: bool


@dataclass(frozen=True, eq=False)
class Batch:
    """Undecoded steps from `start`, and for each variable whether each part is `blank`, as (steps, chunks across)."""

    source: Snapshot
    start: int
    data: xr.Dataset
    blank: dict[Hashable, Array]

    @staticmethod
    def read(source: Snapshot, start: int, stop: int) -> Batch:
        """Inspection comes first, so a second reading of a batch too large to hold is at least as complete."""
        batch = Batch(source, start, source.held(start, stop), {})
        (blank,) = dask.compute({name: _blank_parts(batch.values(name), source.fill(name)) for name in source.arrays})
        return replace(batch, blank={name: parts.reshape(stop - start, -1) for name, parts in blank.items()})

    @property
    def stop(self) -> int:
        return self.start + self.data.sizes[self.source.dim]

    def until(self, stop: int) -> Batch:
        kept = slice(stop - self.start)
        blank = {name: parts[kept] for name, parts in self.blank.items()}
        return replace(self, data=self.data.isel({self.source.dim: kept}), blank=blank)

    def widened(self, start: int, stop: int) -> xr.Dataset:
        """These steps, which include the batch."""
        return self.data if (start, stop) == (self.start, self.stop) else self.source.held(start, stop)

    def values(self, name: Hashable) -> Any:
        """A variable's Dask array, with the steps first."""
        return self.data.variables[name].transpose(self.source.dim, ...).data

    def first_doubt(self, settled: int) -> Doubt | None:
        """No append still writes before the step `settled`."""
        steps, features = np.arange(self.start, self.stop), self.source.features
        wholly_blank = np.all([self.blank[name].all(axis=1) for name in features], axis=0)
        doubts = []
        for name, blank in self.blank.items():
            if not blank.any():
                continue
            chunks = self.values(name).chunks
            awaited = _to_chunk_end(blank, chunks[0]).any(axis=1) & (steps >= settled)
            false_data = np.zeros(len(steps), bool)
            if name not in features:
                awaited &= steps > 0  # labels often count from 0, and no append writes the first
            elif not _reads_as_missing(self.source.fill(name), self.data.variables[name]):
                # One zero among other values is ordinary data. A run of them is what a failed append leaves.
                sizes = functools.reduce(np.multiply.outer, chunks[1:], np.ones(1, int)).ravel()
                false_data = (blank & (sizes > 1)).any(axis=1) | wholly_blank
            doubts += [Doubt(int(steps[at]), name, not awaited[at]) for at in np.flatnonzero(awaited | false_data)[:1]]
        return min(doubts, key=lambda doubt: (doubt.step, doubt.lasting), default=None)

    def has_fill_values(self) -> bool:
        found = [is_fill(self.values(name), self.source.fill(name)).any() for name in self.source.features]
        return any(dask.compute(*found)) or bool(self.blank_counts().any())

    def blank_counts(self) -> Array:
        """For each step, how many parts of the features are blank, and one more if its label is."""
        counts = np.sum([self.blank[name].sum(axis=1) for name in self.source.features], axis=0)
        if self.source.dim in self.blank:
            counts += self.blank[self.source.dim][:, 0] & (np.arange(self.start, self.stop) > 0)
        return counts


class Hole(NamedTuple):
    """A run of steps that was scored with `excess` more blank parts than usual, and still had them at `stamp`."""

    start: int
    stop: int
    excess: int = -(1 << 53)  # unknown, and negative still after any addition
    stamp: str | None = None


@dataclass(frozen=True)
class Holes:
    """The `runs` to look at again, in order.

    A tile of land is blank at every step, and must not make a hole of the whole archive. So only the blank parts
    beyond the `usual` number count, which is the fewest that any step has had.
    """

    runs: tuple[Hole, ...] = ()
    usual: int | None = None

    @staticmethod
    def of(record: dict[str, Any]) -> Holes:
        return Holes(tuple(Hole(*run) for run in record.get("holes", ())), record.get("usual_blanks"))

    def facts(self) -> dict[str, Any]:
        return {"holes": [list(run) for run in self.runs], "usual_blanks": self.usual}

    def excess(self, batch: Batch) -> Array:
        return np.maximum(batch.blank_counts() - self.usual, 0)

    def after(self, batch: Batch) -> Holes:
        """With those of a batch of new steps."""
        n_parts = sum(batch.blank[name].shape[1] for name in batch.source.features)
        usual = min(n_parts - 1, int(batch.blank_counts().min()))  # a wholly blank step is never usual
        holes = self
        if self.usual is None or usual < self.usual:
            holes = self._lowered(usual, batch)
        return replace(holes, runs=holes.runs[:-1] + joined([*holes.runs[-1:], *holes._in(batch)], batch.source))

    def seen_in(self, batch: Batch, stamp: str | None) -> Holes:
        """With the steps of one run as they are now.

        A part that is half filled is no longer blank. Where a `stamp` will show the next change, the run stays
        as long as it has any fill value.
        """
        runs = joined(self._in(batch), batch.source)
        if stamp is not None and batch.has_fill_values():
            runs = (Hole(batch.start, batch.stop, int(self.excess(batch).sum()), stamp),)
        others = [run for run in self.runs if run.start != batch.start]
        return replace(self, runs=tuple(sorted([*others, *runs])))

    def stamped(self, stamps: dict[int, str | None]) -> Holes:
        """`stamps` are by the runs' starts."""
        return replace(self, runs=tuple(run._replace(stamp=stamps.get(run.start, run.stamp)) for run in self.runs))

    def _in(self, batch: Batch) -> list[Hole]:
        """One for each chunk that has any."""
        excess = self.excess(batch)
        steps, runs = batch.start + np.flatnonzero(excess), []
        while len(steps):
            in_chunk, steps = np.split(steps, [np.searchsorted(steps, batch.source.chunk_end(int(steps[0])))])
            runs.append(Hole(int(in_chunk[0]), int(in_chunk[-1]) + 1, int(excess[in_chunk - batch.start].sum())))
        return runs

    def _lowered(self, usual: int, batch: Batch) -> Holes:
        """Parts that were always blank now hold data, so every earlier step had some in excess."""
        if self.usual is None:
            return Holes(self.runs, usual)
        known = {run.start: run for run in self.runs}
        edges = sorted({0, batch.start, *known, *(run.stop for run in self.runs)})
        runs = []
        for start, end in itertools.pairwise(edges):
            while start < end:
                run = known.get(start, Hole(start, min(end, batch.source.batch_end(start)), 0))
                runs.append(run._replace(excess=run.excess + (self.usual - usual) * (run.stop - start)))
                start = run.stop
        return Holes(tuple(runs), usual)


def joined(runs: Iterable[Hole], source: Snapshot) -> tuple[Hole, ...]:
    """Runs in the same chunk are read together, and so are short ones in adjacent chunks."""
    kept: list[Hole] = []
    for run in runs:
        end = source.chunk_end(kept[-1].stop - 1) if kept else 0
        is_short = bool(kept) and (run.stop - kept[-1].start) * source.step_bytes <= JOINED_BYTES
        if run.start < end or (is_short and run.start < source.chunk_end(end)):
            kept[-1] = Hole(kept[-1].start, run.stop, kept[-1].excess + run.excess)
        else:
            kept.append(run)
    return tuple(kept)


def is_fill(values: Array, fill: Any) -> Array:
    return values != values if fill != fill else values == fill


def _blank_parts(array: Any, fill: Any) -> Any:
    chunks = (array.chunks[0], *((1,) * count for count in array.numblocks[1:]))
    meta = np.empty((0,) * array.ndim, bool)
    return array.map_blocks(functools.partial(_is_blank, fill=fill), chunks=chunks, meta=meta)


def _is_blank(block: Array, fill: Any) -> Array:
    """Only the steps that begin with the fill value are looked at further."""
    blank = is_fill(block[(slice(None), *[slice(1)] * (block.ndim - 1))], fill)
    suspects = np.flatnonzero(blank)
    blank[suspects] = is_fill(block[suspects], fill).all(axis=tuple(range(1, block.ndim)), keepdims=True)
    return blank


def _to_chunk_end(blank: Array, lengths: tuple[int, ...]) -> Array:
    """Whether each part is blank, and so are all that follow it in its chunk."""
    chunks = np.split(blank, list(itertools.accumulate(lengths))[:-1])
    return np.concatenate([np.logical_and.accumulate(chunk[::-1])[::-1] for chunk in chunks])


def _reads_as_missing(fill: Any, variable: xr.Variable) -> bool:
    return not np.isfinite(decoded(xr.Variable((), fill, variable.attrs, {"dtype": variable.dtype})).to_numpy())
