"""What one reading of a block of rows tells: its gaps, its moments and a uniform sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskdim.core.moments import Moments
from daskdim.core.rows import Array, Rows, Sized, complete_rows, draw, draw_order
from daskdim.survey.gaps import Census


@dataclass(frozen=True, eq=False)
class Summary(Sized):
    """`moments` and `sample` of the rows that have every feature seen so far.

    Of `rows` unmasked rows, `seen` have each feature. `totals` (2, p) are the weighted sums of each
    feature's values and of their weights.
    """

    rows: int
    seen: Array
    totals: Array
    moments: Moments
    sample: Rows

    @property
    def census(self) -> Census:
        return Census(self.rows, self.moments.count, self.seen)


@dataclass(frozen=True, eq=False)
class Summariser(Sized):
    """Summarises the features marked in `columns`, after filling their gaps with `fill` if given."""

    columns: Array
    sample_size: int
    seed: int
    cross: bool = True
    with_totals: bool = False
    fill: Array | None = None
    quick: bool = False

    def __call__(self, rows: Rows) -> Summary:
        values = rows.values if self.columns.all() else rows.values.compress(self.columns, axis=1)
        complete = complete_rows(values)
        unmasked, seen = len(rows), np.full(values.shape[1], len(rows))
        if not complete.all():
            finite = np.isfinite(values)
            counts, seen = np.count_nonzero(finite, axis=1), np.count_nonzero(finite, axis=0)
            unmasked = int(np.count_nonzero(counts))
            if self.fill is None:
                complete = (counts == np.count_nonzero(seen)) & (counts > 0)
            else:
                values, complete = np.where(finite, values, self.fill), counts > 0
        totals = self._totals(rows.with_values(values))
        if self.fill is None and not seen.all():
            values = values.compress(seen > 0, axis=1)
        usable = rows.with_values(values).take(complete)
        chosen = draw_order(usable.positions, self.sample_size, self.seed) if self.sample_size else np.arange(0)
        all_seen = np.zeros(len(self.columns), int)
        all_seen[self.columns] = seen
        moments = Moments.of(usable.values, usable.weights, cross=self.cross, quick=self.quick)
        return Summary(unmasked, all_seen, totals, moments, rows.take(np.flatnonzero(complete)[chosen]))

    def merge(self, parts: Sequence[Summary]) -> Summary:
        seen = np.sum([part.seen for part in parts], axis=0)
        # A part that never saw one of the features has no complete row after all.
        width = np.count_nonzero(seen if self.fill is None else self.columns)
        whole = [part for part in parts if len(part.moments.mean) == width]
        return Summary(
            sum(part.rows for part in parts),
            seen,
            np.sum([part.totals for part in parts], axis=0),
            Moments.merge([part.moments for part in whole] or [Moments.of(np.empty((0, width)), cross=self.cross)]),
            draw([part.sample for part in whole] or [parts[0].sample.take(slice(0))], self.sample_size, self.seed),
        )

    def _totals(self, rows: Rows) -> Array:
        totals = np.zeros((2, len(self.columns)))
        if self.with_totals:
            finite, weights = np.isfinite(rows.values), rows.weights_or_ones()
            totals[0, self.columns] = np.einsum("i,ij->j", weights, np.where(finite, rows.values, 0))
            totals[1, self.columns] = np.einsum("i,ij->j", weights, finite)
        return totals
