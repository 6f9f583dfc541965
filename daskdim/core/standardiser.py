"""The map from raw rows to the coordinates in which a model works."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from daskdim.core.imputers import Imputer, imputer_from_state
from daskdim.core.rows import (
    TILE_ELEMENTS,
    Array,
    Rows,
    Sized,
    State,
    by_column,
    complete_rows,
    count_known,
    take_rows,
    tiles,
    zero_gaps,
)

FAR_OFF = 300  # standard deviations from the origin; float32 products of such rows keep under five digits
FLOAT32_STEP = 2e-7  # between float32 values near 2, where most standardised ones lie below
ROUNDING = 1e-13  # of a difference of two sums of float64 squares, with room for their length


@dataclass(frozen=True, eq=False)
class Standardiser(Sized):
    """Keeps the features marked in `columns`, subtracts `mean` and multiplies by `scale`.

    A gap makes the row unusable, unless it counts as the mean (`fill`), or the row has `fewest_known` features
    from which an `imputer` estimates it. With a `draw_seed`, `encode_rows` draws it about that estimate.

    A `basis` (kept features, r) then reduces the row. With `residual`, the length of what the basis misses is
    one more coordinate, so that distances to rows within the basis' span stay exact.

    Two more facts of the fit travel with it. `offsets` (groups, all features) are taken off each group's rows
    before they come here, and are NaN for a group that the fit did not see. A value more than `wild_beyond`
    standard deviations from its mean is wild.
    """

    columns: Array
    mean: Array
    scale: Array
    fill: bool = False
    basis: Array | None = None
    residual: bool = False
    imputer: Imputer | None = None
    fewest_known: int = 1
    draw_seed: int | None = None
    offsets: Array | None = None
    wild_beyond: Array | None = None

    @staticmethod
    def identity(width: int) -> Standardiser:
        return Standardiser(np.ones(width, bool), np.zeros(width), np.ones(width))

    def state(self) -> State:
        return {
            "columns": self.columns,
            "mean": self.mean,
            "scale": self.scale,
            "fill": self.fill,
            "basis": self.basis,
            "residual": self.residual,
            "imputer": self.imputer and self.imputer.state(),
            "fewest_known": self.fewest_known,
            "offsets": self.offsets,
            "wild_beyond": self.wild_beyond,
        }

    @staticmethod
    def from_state(state: State) -> Standardiser:
        plain = ("columns", "mean", "scale", "fill", "basis", "residual", "fewest_known", "offsets", "wild_beyond")
        imputer = state["imputer"] and imputer_from_state(state["imputer"])
        return Standardiser(**{name: state[name] for name in plain}, imputer=imputer)

    @property
    def width(self) -> int:
        """The number of coordinates."""
        return len(self.mean) if self.basis is None else self.basis.shape[1] + self.residual

    def reduced(self, basis: Array | None, *, residual: bool = False) -> Standardiser:
        return replace(self, basis=basis, residual=residual)

    def postponed(self, dtype: DTypeLike) -> tuple[Standardiser, Array, Array]:
        """A standardiser, and the origin and scale that then give this one's coordinates in float32.

        Where rows of `dtype` can wait for both, the standardiser only selects, and so seldom needs to copy them.
        """
        zeros, ones = np.zeros(self.width, np.float32), np.ones(self.width, np.float32)
        is_far_off = np.linalg.norm(self.mean * self.scale) > FAR_OFF
        if dtype != np.float32 or self.fill or self.basis is not None or is_far_off:
            return self, zeros, ones
        return replace(self, mean=zeros, scale=ones), self.mean.astype(np.float32), self.scale.astype(np.float32)

    def part(self, features: Array) -> Standardiser:
        """The standardiser of just these features, which are indices among all of them."""
        slots = self._slots[features[self.columns[features]]]
        basis = None if self.basis is None else self.basis[slots]
        return Standardiser(self.columns[features], self.mean[slots], self.scale[slots], self.fill, basis)

    def standardise(self, values: Array, dtype: DTypeLike) -> Array:
        """The kept features, centred and scaled, with their gaps."""
        if len(self.mean) < len(self.columns):
            values = values.compress(self.columns, axis=1)
        return self._scaled(values, dtype)

    def _scaled(self, values: Array, dtype: DTypeLike) -> Array:
        single = values.dtype == np.dtype(dtype) == np.float32
        mean, remainder, scale = self._in_float32 if single else (self.mean, None, self.scale)
        scaled = np.empty_like(values, dtype=mean.dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            by_column(np.subtract, values, mean, scaled)
            if remainder is not None:
                by_column(np.subtract, scaled, remainder, scaled)
            return by_column(np.multiply, scaled, scale, scaled).astype(dtype, copy=False)

    def encode(self, values: Array, dtype: DTypeLike, positions: Array | None = None) -> tuple[Array | slice, Array]:
        """An index of the usable rows, and their coordinates."""
        scaled = self.standardise(values, dtype)
        usable: Array | slice = slice(None)
        complete = complete_rows(scaled)
        if not complete.all():
            suspects = np.flatnonzero(~complete)
            complete[suspects] = self._mend(scaled, suspects, values, positions)
            if not complete.all():
                usable = np.flatnonzero(complete)
                scaled = take_rows(scaled, usable)
        if self.basis is None:
            return usable, scaled
        reduced = scaled @ (self._float32_basis if scaled.dtype == np.float32 else self.basis)
        return usable, with_residual(reduced, np.vecdot(scaled, scaled)) if self.residual else reduced

    def _mend(self, scaled: Array, suspects: Array, values: Array, positions: Array | None) -> Array:
        """Fill the gaps of those rows of `scaled`, and bound what overflowed in them. Says which are now usable."""
        values = values if len(suspects) == len(values) else take_rows(values, suspects)
        values = values if len(self.mean) == len(self.columns) else values.compress(self.columns, axis=1)
        counts = count_known(values)[0]
        is_usable = counts >= (self.fewest_known if self.fill or self.imputer else len(self.mean))
        rows = suspects[is_usable]
        values = values if is_usable.all() else take_rows(values, np.flatnonzero(is_usable))
        if self.imputer is not None and (counts[is_usable] < len(self.mean)).any():
            seeded = None if positions is None or self.draw_seed is None else positions[rows]
            mended = self._scaled(self.imputer(values, seeded, self.draw_seed or 0), scaled.dtype)
        else:
            mended = zero_gaps(take_rows(scaled, rows), np.isfinite(values))
        scaled[rows] = mended if complete_rows(mended).all() else np.nan_to_num(mended)
        return is_usable

    def encode_rows(self, rows: Rows, dtype: DTypeLike) -> Rows:
        """The usable rows, in this standardiser's coordinates."""
        if self._changes_nothing and rows.values.dtype == dtype and rows.values.flags.c_contiguous:
            complete = complete_rows(rows.values)
            if self.imputer is None or complete.all():
                return rows.take(complete)
        values, usable = np.empty((len(rows), self.width), dtype), np.zeros(len(rows), bool)
        filled = 0
        for tile in tiles(*rows.values.shape, least=64):
            index, coordinates = self.encode(rows.values[tile], dtype, rows.positions[tile])
            usable[tile][index] = True
            values[filled : filled + len(coordinates)] = coordinates
            filled += len(coordinates)
        return rows.with_values(rows.values[:, :0]).take(usable).with_values(values[:filled])

    def partial_sums(self, values: Array, features: Array) -> Array:
        """What some `features` add to each row's coordinates, squared length, gaps and values seen."""
        part = self.part(features)
        basis = part.basis
        assert basis is not None
        sums = np.empty((len(values), basis.shape[1] + 3))
        for tile in tiles(*values.shape, least=64):
            scaled = part.standardise(values[tile], float)
            known = np.isfinite(scaled)
            missed = len(basis) - np.count_nonzero(known, axis=1)
            zero_gaps(scaled, known)
            sums[tile] = np.column_stack([scaled @ basis, np.vecdot(scaled, scaled), missed, len(basis) - missed])
        return sums

    def encode_sums(self, sums: Array) -> tuple[Array, Array]:
        """As `encode`, from the total of `partial_sums` over all features."""
        usable = np.flatnonzero(sums[:, -1] > 0 if self.fill else sums[:, -2] == 0)
        reduced = sums[usable, :-3]
        return usable, with_residual(reduced, sums[usable, -3]) if self.residual else reduced

    def needs_estimate(self, sums: Array) -> Array:
        """The rows that `encode_sums` cannot finish, as the imputer needs all their values at once."""
        return (sums[:, -2] > 0) & (sums[:, -1] >= self.fewest_known) & (self.imputer is not None)

    def spread(self, values: Array) -> Array:
        """Values over the kept features (last axis) put back among all features, with NaN between."""
        if len(self.mean) == len(self.columns):
            return values
        full = np.full((*values.shape[:-1], len(self.columns)), np.nan, values.dtype)
        full[..., self.columns] = values
        return full

    @cached_property
    def _changes_nothing(self) -> bool:
        only_selects = self.basis is None and not self.fill and not self.mean.any() and (self.scale == 1).all()
        return bool(only_selects and self.columns.all())

    @cached_property
    def _in_float32(self) -> tuple[Array, Array | None, Array]:
        """The mean in float32, what that rounding lost (where it matters), and the scale."""
        mean = self.mean.astype(np.float32)
        remainder = (self.mean - mean).astype(np.float32)
        matters = np.abs(remainder * self.scale).max() > FLOAT32_STEP
        return mean, remainder if matters else None, self.scale.astype(np.float32)

    @cached_property
    def _float32_basis(self) -> Array:
        return np.asarray(self.basis, np.float32)

    @cached_property
    def _slots(self) -> Array:
        return np.cumsum(self.columns) - 1


def with_residual(reduced: Array, squared_lengths: Array) -> Array:
    """Append the length that `reduced` lacks, taking what rounding alone leaves as zero."""
    lacking = squared_lengths - np.vecdot(reduced, reduced)
    return np.column_stack([reduced, np.sqrt(np.where(lacking > ROUNDING * squared_lengths, lacking, 0))])


@dataclass(frozen=True, eq=False)
class RowMap(Sized):
    """A `function` of each usable row's coordinates, with results of `shape`; `missing` for other rows.

    The coordinates come in `precision`, about `tile_elements` at a time. A function that `is_costly`
    repays threads even for a few rows. Where rows had gaps that were estimated, `with_gaps` is called in its
    place, with the coordinates and the marks (rows, kept features) of the gaps.
    """

    standardiser: Standardiser
    function: Callable[[Array], Array]
    dtype: DTypeLike
    precision: DTypeLike = float
    shape: tuple[int, ...] = ()
    missing: Any = np.nan
    tile_elements: int = TILE_ELEMENTS
    is_costly: bool = False
    with_gaps: Callable[[Array, Array], Array] | None = None

    def __call__(self, values: Array) -> Array:
        out = np.empty((len(values), *self.shape), self.dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # from values as wild as an unmasked fill value
            for tile in tiles(*values.shape, elements=self.tile_elements, least=self._fewest_rows):
                usable, coordinates = self.standardiser.encode(values[tile], self.precision)
                self._write(out[tile], usable, coordinates, self._gaps_in(values[tile], usable))
        return out

    def from_sums(self, sums: Array) -> Array:
        out = np.empty((len(sums), *self.shape), self.dtype)
        self._write(out, *self.standardiser.encode_sums(sums))
        return out

    @property
    def _fewest_rows(self) -> int:
        """Enough rows to repay streaming a large matrix through the cache."""
        return min(512, max(16, (1 << 22) // len(self.standardiser.columns)))

    def _gaps_in(self, values: Array, usable: Array | slice) -> Array | None:
        if self.with_gaps is None or self.standardiser.imputer is None or complete_rows(values)[usable].all():
            return None
        gaps = ~np.isfinite(values)[usable].compress(self.standardiser.columns, axis=1)
        return gaps if gaps.any() else None

    def _write(self, out: Array, usable: Array | slice, coordinates: Array, gaps: Array | None = None) -> None:
        if len(coordinates) < len(out):
            out[...] = self.missing
        if gaps is not None and self.with_gaps is not None:
            out[usable] = self.with_gaps(coordinates, gaps)
        elif len(coordinates):
            out[usable] = self.function(coordinates)
