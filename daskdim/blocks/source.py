"""An archive as unlabelled arrays, and how a block of it becomes rows."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed
from dask.system import CPU_COUNT

from daskdim.core.rows import Array, Rows, float_type

BLOCK_ELEMENTS = 1 << 24  # what one task should hold: 64 MB of float32, within Dask's advice for chunks
KEPT_BYTES = 1 << 28  # of an archive stay in memory between passes: about what one thread takes to read a block
NARROWEST = 16  # a row's position, hash and cell cost about as much as this many features


@dataclass(frozen=True, eq=False)
class Block:
    """`read` makes some rows from the results of the tasks `needs`.

    It `stands_alone` if those are all constants, such as a store's address, so that it can be read anywhere.
    """

    read: Callable[..., Rows]
    needs: tuple[Delayed, ...] = ()
    stands_alone: bool = True


@dataclass(frozen=True)
class Numbering:
    """Numbers the points of a grid, and says which take part: by position (`includes`), and by value (`keeps`)."""

    strides: tuple[int, ...]
    offset: int = 0
    includes: Callable[[Array], Array] | None = None
    keeps: tuple[Callable[[Array], Array], ...] = ()

    def positions(self, window: Sequence[slice]) -> Array:
        positions = np.array(self.offset, np.int64)
        for span, stride in zip(window, self.strides):
            positions = np.add.outer(positions, np.arange(span.start, span.stop, dtype=np.int64) * stride)
        return positions.ravel()

    def rows(self, window: Sequence[slice], values: Array, weights: Array | None) -> Rows:
        """The rows of a window that are included and have a positive weight."""
        rows = Rows(values, self.positions(window), None if weights is None else np.asarray(weights).ravel())
        if rows.weights is not None:
            rows = rows.take(rows.weights > 0)
        if self.includes is not None:
            rows = rows.take(self.includes(rows.positions))
        for keep in self.keeps:
            rows = rows.take(keep(rows.values))
        return rows


@dataclass(frozen=True, eq=False)
class Source:
    """`arrays` whose leading axes, of `shape`, are the samples and whose other axes are the features.

    Either all are Dask arrays, or all can be sliced into NumPy arrays and transposed.
    `weights` is a NumPy array that broadcasts to `shape`, or a Dask array of that shape.
    `groups` has integer codes that broadcast to `shape`, where each group is centred on its own mean.
    """

    arrays: tuple[Any, ...]
    shape: tuple[int, ...]
    numbering: Numbering
    weights: Any = None
    groups: Array | None = None

    @staticmethod
    def of(values: Array, weights: Array | None = None, groups: Array | None = None) -> Source:
        """A table in memory."""
        return Source((values,), values.shape[:1], Numbering((1,)), weights, groups)

    def only(self, positions: Array) -> Source:
        """With just the samples at these positions."""
        return replace(self, numbering=replace(self.numbering, includes=partial(np.isin, test_elements=positions)))

    def keeping(self, keep: Callable[[Array], Array]) -> Source:
        """With just the rows that `keep` marks, from their values."""
        return replace(self, numbering=replace(self.numbering, keeps=(*self.numbering.keeps, keep)))

    @property
    def is_local(self) -> bool:
        return not dask.is_dask_collection(self.arrays[0])

    @property
    def n_samples(self) -> int:
        return math.prod(self.shape)

    @property
    def widths(self) -> list[int]:
        return [math.prod(array.shape[len(self.shape) :]) for array in self.arrays]

    @property
    def n_features(self) -> int:
        return sum(self.widths)

    @property
    def dtype(self) -> np.dtype[Any]:
        return float_type(*(array.dtype for array in self.arrays))

    @property
    def bytes_to_keep(self) -> int:
        """The memory that the rows take with their positions, which count where the rows are narrow."""
        return self.n_samples * max(self.n_features, NARROWEST // 2) * self.dtype.itemsize

    @property
    def rounding(self) -> Array:
        """Each feature's relative precision. Integers are exact, up to float64, and float16 counts as float32."""
        steps = [np.finfo(array.dtype if array.dtype.kind == "f" else float).eps for array in self.arrays]
        return np.repeat(np.minimum(np.array(steps, float), np.finfo(np.float32).eps), self.widths)

    def read(self, window: tuple[slice, ...]) -> Array:
        """A window of a local source as a table."""
        return as_table([array[window] for array in self.arrays], len(self.shape), self.dtype)

    def read_rows(self, window: tuple[slice, ...]) -> Rows:
        weights = None if self.weights is None else np.broadcast_to(self.weights, self.shape)[window]
        return self.numbering.rows(window, self.read(window), weights)

    def windows(self, worth_a_thread: int = 1 << 20, cores: int = CPU_COUNT) -> list[tuple[slice, ...]]:
        """Blocks of a local source: bounded in size, and enough of them to use the `cores`."""
        width = max(self.n_features, NARROWEST)
        share = int(1.1 * self.n_samples * width / cores) + 1  # with room to round up to whole lines of a grid
        elements = min(BLOCK_ELEMENTS, max(worth_a_thread, share))
        return list(windows_of(split([(size,) for size in self.shape], max(1, elements // width))))

    def transposed(self) -> list[Source]:
        """For each array, a source whose rows are its features, each with the values of every sample."""
        sources, offset, ndim = [], 0, len(self.shape)
        for array, width in zip(self.arrays, self.widths):
            flipped = array.transpose((*range(ndim, len(array.shape)), *range(ndim)))
            shape = tuple(array.shape[ndim:])
            sources.append(Source((flipped,), shape, Numbering(strides_of(shape), offset)))
            offset += width
        return sources


def as_table(pieces: Sequence[Array], ndim: int, dtype: np.dtype[Any]) -> Array:
    """Join the arrays' pieces, whose first `ndim` axes are samples, without a copy where that is possible."""
    pieces = [as_plain_array(piece, dtype) for piece in pieces]
    flat = [piece.reshape(math.prod(piece.shape[:ndim]), math.prod(piece.shape[ndim:])) for piece in pieces]
    if len(flat) == 1:
        return flat[0].astype(dtype, copy=False)
    return np.concatenate([piece.T for piece in flat], dtype=dtype).T


def as_plain_array(piece: Any, dtype: np.dtype[Any]) -> Array:
    """A chunk in NumPy's own form: dense if it was sparse, and with NaN of this `dtype` where it was masked."""
    if hasattr(piece, "todense"):
        return np.asarray(piece.todense())
    return np.ma.filled(piece.astype(dtype), np.nan) if np.ma.isMA(piece) else piece


def strides_of(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def windows_of(chunks: Sequence[Sequence[int]]) -> Iterator[tuple[slice, ...]]:
    spans = [itertools.starmap(slice, itertools.pairwise(itertools.accumulate(axis, initial=0))) for axis in chunks]
    return itertools.product(*spans)


def largest_block(chunks: Sequence[Sequence[int]]) -> int:
    return math.prod(max(axis) for axis in chunks)


def split(chunks: Sequence[Sequence[int]], limit: int) -> list[tuple[int, ...]]:
    """Cut chunks, along the leading axes first, until none has more than `limit` points."""
    result = [tuple(axis) for axis in chunks]
    for axis, sizes in enumerate(result):
        if largest_block(result) > limit:
            longest = max(1, limit // largest_block(result[axis + 1 :]))
            result[axis] = tuple(piece for size in sizes for piece in _even_pieces(size, longest))
    return result


def _even_pieces(size: int, longest: int) -> list[int]:
    step = -(-size // max(1, -(-size // longest)))
    return [min(step, size - start) for start in range(0, size, step)] if size else [0]


def join(chunks: Sequence[Sequence[int]], limit: int) -> list[tuple[int, ...]]:
    """Join neighbouring chunks, along the trailing axes first, while none has more than `limit` points."""
    result = [tuple(axis) for axis in chunks]
    for axis in reversed(range(len(result))):
        group = max(1, limit // max(1, largest_block(result)))
        sizes = result[axis]
        result[axis] = tuple(sum(sizes[start : start + group]) for start in range(0, len(sizes), group))
    return result
