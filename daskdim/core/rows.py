"""Blocks of rows, and uniform draws from them that do not depend on how the archive is cut."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
State = dict[str, Any]  # what a model stores, under the names of docs/model-format.md

TILE_ELEMENTS = 1 << 19  # a tile stays in the cache, yet is long enough that threads seldom wait for the GIL


class Sized:
    """Reports the bytes of its arrays, which is how Dask decides what to move between workers."""

    def __sizeof__(self) -> int:
        return sum(map(_bytes_in, vars(self).values()))


def _bytes_in(value: object) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, tuple | list):
        return sum(map(_bytes_in, value))
    return value.__sizeof__() if isinstance(value, Sized) else 8


@dataclass(frozen=True, eq=False)
class Rows(Sized):
    """Rows `values` (n, p), their `positions` in the whole archive and their positive `weights`."""

    values: Array
    positions: Array
    weights: Array | None = None

    def __len__(self) -> int:
        return len(self.positions)

    def take(self, index: Array | slice) -> Rows:
        if isinstance(index, np.ndarray) and index.dtype == bool:
            index = slice(None) if index.all() else np.flatnonzero(index)
        weights = None if self.weights is None else self.weights[index]
        return Rows(take_rows(self.values, index), self.positions[index], weights)

    def ascending_order(self) -> Array | slice:
        """The index that sorts the rows by position."""
        return slice(None) if (np.diff(self.positions) > 0).all() else np.argsort(self.positions)

    def with_values(self, values: Array) -> Rows:
        return Rows(values, self.positions, self.weights)

    def weights_or_ones(self) -> Array:
        return np.ones(len(self)) if self.weights is None else self.weights

    @staticmethod
    def concatenate(parts: Sequence[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        weighted = any(part.weights is not None for part in parts)
        return Rows(
            np.concatenate([part.values for part in parts]),
            np.concatenate([part.positions for part in parts]),
            np.concatenate([part.weights_or_ones() for part in parts]) if weighted else None,
        )


def take_rows(values: Array, index: Array | slice) -> Array:
    """`values[index]`. `take` is the faster way, but copies the whole of a strided array first."""
    if isinstance(index, slice) or not values.flags.forc:
        return values[index]
    return values.take(index, axis=0) if values.flags.c_contiguous else values.T.take(index, axis=-1).T


def float_type(*dtypes: DTypeLike) -> np.dtype[Any]:
    """The narrowest float that holds all of these types: float32 for float32 and small integers."""
    return np.result_type(np.float32, *dtypes) if np.result_type(*dtypes).itemsize < 8 else np.dtype(float)


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def tiles(count: int, width: int, *, elements: int = TILE_ELEMENTS, least: int = 1) -> Iterator[slice]:
    """Slices that cut `count` rows of `width` columns into pieces of about `elements`."""
    return spans(0, count, max(least, elements // max(width, 1)))


def by_column(operation: np.ufunc, values: Array, vector: Array, out: Array) -> Array:
    """`operation(values, vector, out)`, with short rows joined so that NumPy's inner loop is long."""
    count, width = values.shape
    joined = 1024 // max(width, 1)
    if joined < 2 or count < 4 * joined or not (values.flags.c_contiguous and out.flags.c_contiguous):
        return operation(values, vector, out=out)
    head, shape = count - count % joined, (-1, joined * width)
    operation(values[:head].reshape(shape), vector[None].repeat(joined, 0).ravel(), out=out[:head].reshape(shape))
    operation(values[head:], vector, out=out[head:])
    return out


def complete_rows(values: Array) -> Array:
    """Which rows are finite throughout. A sum by BLAS is the quickest way to see NaN and infinity."""
    with np.errstate(all="ignore"):
        return np.isfinite(values @ np.full(values.shape[1], 2.0**-24, values.dtype))


def zero_gaps(values: Array, known: Array) -> Array:
    """Set all but the `known` values to 0, in place. `np.where` would branch, and random gaps make that slow."""
    bits = values.view(f"i{values.itemsize}")
    bits *= known
    return values


def count_known(values: Array) -> tuple[Array, Array]:
    """How many finite values each row has, and each column. Products count faster than `np.count_nonzero`."""
    in_rows, in_columns = np.empty(len(values), np.int32), np.zeros(values.shape[1], int)
    for tile in tiles(*values.shape):
        known = np.isfinite(values[tile]).astype(np.float32 if values.shape[1] < 1 << 24 else float)
        in_rows[tile] = known @ np.ones(known.shape[1], known.dtype)
        in_columns += (np.ones(len(known), known.dtype) @ known).astype(int)
    return in_rows, in_columns


def scramble(positions: Array, seed: int) -> Array:
    """A distinct pseudo-random uint64 for each position (the SplitMix64 finaliser)."""
    hashes, offset = positions.astype(np.uint64), np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for tile in tiles(len(hashes), 4):
        state = hashes[tile]
        state *= np.uint64(0x9E3779B97F4A7C15)
        state += offset
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
        state ^= state >> np.uint64(31)
    return hashes


def thin(share: float, seed: int, rows: Rows) -> Rows:
    """About this share of the rows: those with the smallest hashes, and so those that a draw takes first."""
    return rows.take(scramble(rows.positions, seed) <= _hash_at(share))


def surely_enough(count: int) -> float:
    """How many rows to expect of a thinning that must leave `count`: ten standard deviations more."""
    return count + 10 * count**0.5 + 10


def _hash_at(share: float) -> np.uint64:
    return np.uint64(min(int(share * 2**64), 2**64 - 1))


def draw_order(positions: Array, size: int, seed: int) -> Array:
    """Indices of the `size` positions with the smallest hashes, smallest first."""
    keys = scramble(positions, seed)
    if size >= len(keys):
        return np.argsort(keys)
    chosen = np.flatnonzero(keys <= _hash_at(surely_enough(size) / len(keys)))
    chosen = chosen if len(chosen) >= size else np.arange(len(keys))
    return chosen[np.argsort(keys[chosen])[:size]]


def draw(parts: Sequence[Rows], size: int, seed: int) -> Rows:
    """A uniform sample in random order. Drawing from draws gives the draw from all their rows."""
    labels = Rows.concatenate([part.with_values(part.values[:, :0]) for part in parts])
    order, start = draw_order(labels.positions, size, seed), 0
    values = np.empty((len(order), parts[0].values.shape[1]), parts[0].values.dtype)
    for part in parts:  # only the rows that are drawn get copied
        slots = np.flatnonzero((start <= order) & (order < start + len(part)))
        for tile in tiles(len(slots), values.shape[1]):
            values[slots[tile]] = take_rows(part.values, order[slots[tile]] - start)
        start += len(part)
    return labels.take(order).with_values(values)
