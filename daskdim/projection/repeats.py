"""Finds out whether rows were multiplied, as resampling an image to the nearest pixel does, and undoes it.

Each row's neighbours would be its own copies and those of one or two other rows, which look like tight clusters.
Whole slices that repeat are found in flat memory, and leave a grid. Copies that lie anywhere, as in a warped or a
stacked image, take a hash of each distinct row.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from daskdim.blocks.source import as_table
from daskdim.core.rows import Array, Rows, scramble
from daskdim.model.fitting import FitInput
from daskdim.projection.grid import Line, lines_of
from daskdim.survey.gaps import FEWEST_ROWS
from daskdim.survey.survey import Survey

REPEATED = 0.05  # of the distinct slices of an image, as an enlargement by a twentieth repeats
FEWEST_REPEATED = 3  # distinct slices; a blank border or dry days repeat just one
FEWEST_PAIRS = 64  # of adjacent sampled rows, to show a share as small as `REPEATED`
GLANCE, GLANCE_ELEMENTS = 64, 1 << 22  # the most samples along a line, and the most values, of a first look
MOST_COPIES = 1024  # of each row, that are looked for outside whole slices: an enlargement by 32
UNEVEN = 2.5  # counts within this factor are about equal; an enlargement by 1.5 gives from 2 to 4 copies
COUNTED_ROWS = 1 << 20  # whose copies are counted in full, before all are

Slices = list[tuple[Array, Array]]  # for each line, the indices that hold rows, and a hash of each one's rows


class Copies(NamedTuple):
    """For each distinct row: its hash, the position at which it first comes, and how often it comes."""

    hashes: Array
    firsts: Array
    counts: Array


def with_slices_once(given: FitInput, survey: Survey) -> FitInput | None:
    """The input without its repeated slices, if it is an enlarged image.

    Three tests in turn, each dearer than the last: the sample, a glance at one spot, and one pass.
    """
    lines = lines_of(given.samples)
    if sum(line.length > 1 for line in lines) < 2 or not any(_may_repeat(survey, line) for line in lines):
        return None
    if len(survey.sample) < survey.n_rows and not _kept(lines, _slices(lines, _glance(survey, lines))):
        return None
    if not (kept := _kept(lines, survey.usable.reduce("repeats", _slices, _merge_slices, lines))):
        return None
    samples = given.layout.match(given.samples.data.isel(kept), given.facts["dims"])

    def taken(array: Any) -> Any:
        for axis, dim in enumerate(samples.dims):
            if array is not None and dim in kept and array.shape[axis] > 1:
                array = np.take(array, kept[dim], axis)
        return array

    source = replace(samples.source, weights=taken(given.source.weights), groups=taken(given.source.groups))
    return replace(given, samples=samples, source=source)


def with_rows_once(given: FitInput, survey: Survey) -> FitInput | None:
    """The input with the first of each row's copies, if all rows have about equally many.

    Leaving those out keeps the distribution. Copies by chance, as among coarsely rounded values, are most where the
    density is highest, and so stay.
    """
    if not _may_be_multiplied(survey):
        return None
    share = min(1.0, COUNTED_ROWS / survey.n_rows)
    copies = survey.usable.reduce("copies", _copies, _merge_copies, share)
    if len(copies.counts) < FEWEST_ROWS:
        return None
    few, many = np.quantile(copies.counts, (0.2, 0.8))
    if few < 2 or many > UNEVEN * few:
        return None
    if share < 1:
        distinct = int(len(copies.counts) / share)
        survey.blocks.runner.require_memory(
            100 * distinct,
            f"Telling {distinct:,} rows from their copies",
            "The data was resampled by repeating its samples: fit the original.",
        )
        copies = survey.usable.reduce("copies", _copies, _merge_copies, 1.0)
    return replace(given, source=given.source.only(np.sort(copies.firsts)))


def _may_be_multiplied(survey: Survey) -> bool:
    """Whether the sample has as many copies as if most rows had some, and few rows that are all but copies."""
    values = survey.sample.values
    enough = max(FEWEST_ROWS, min(len(values) ** 2 / survey.n_rows / 4, len(values) / MOST_COPIES))
    some_features = values[:, :: 1 + values.shape[1] // 8]  # which are quick to hash, and settle most cases
    if _count(some_features)[1] < enough:
        return False
    distinct, copied = _count(values)
    finest = np.argmax([len(np.unique(feature)) for feature in values[:256].T])
    nearly_copied = distinct - _count(np.delete(values, finest, axis=1))[0]
    return copied >= enough and nearly_copied < copied / 2


def _count(values: Array) -> tuple[int, int]:
    """The distinct rows, and those of them that come more than once."""
    counts = np.unique(_hashes(values), return_counts=True)[1]
    return len(counts), int(np.count_nonzero(counts > 1))


def _copies(share: float, rows: Rows) -> Copies:
    """Of about this share of the distinct rows, which is the same in every block."""
    hashes = scramble(_hashes(rows.values), 0)
    drawn = hashes <= share * 2.0**64
    return _merge_copies([Copies(hashes[drawn], rows.positions[drawn], np.ones(np.count_nonzero(drawn), int))])


def _merge_copies(parts: Sequence[Copies]) -> Copies:
    hashes, positions, counts = map(np.concatenate, zip(*parts))
    order = np.lexsort((positions, hashes))
    distinct, starts = np.unique(hashes[order], return_index=True)
    return Copies(distinct, positions[order][starts], np.add.reduceat(counts[order], starts))


def _may_repeat(survey: Survey, line: Line) -> bool:
    """Whether adjacent sampled rows are often equal, or are too few to tell."""
    values = survey.sample.values
    first, second = (end[:: 1 + len(end) // 1024] for end in line.pairs(survey.sample.positions, 1, 1))
    if len(first) < FEWEST_PAIRS and len(values) < survey.n_rows:
        return line.length > 1
    return bool(np.count_nonzero(_hashes(values[first]) == _hashes(values[second])) > REPEATED / 2 * len(first))


def _glance(survey: Survey, lines: Sequence[Line]) -> Rows:
    """The rows around a sampled row that is no heap of copies, such as a blank area."""
    source, sample = survey.source, survey.sample.take(slice(256))
    _, firsts, counts = np.unique(_hashes(sample.values), return_index=True, return_counts=True)
    centre = sample.positions[firsts[np.argmin(counts)]]
    side = min(GLANCE, max(2, int((GLANCE_ELEMENTS / source.n_features) ** (1 / len(lines)))))
    starts = [max(0, min(int(line.along(centre)) - side // 2, line.length - side)) for line in lines]
    window = tuple(slice(start, min(start + side, line.length)) for start, line in zip(starts, lines))
    values = as_table([np.asarray(array[window]) for array in source.arrays], len(lines), source.dtype)
    return Rows(values, source.numbering.positions(window))


def _hashes(values: Array) -> Array:
    """One uint64 for each row, which is the same for equal rows."""
    bits = values.view(f"u{values.itemsize}").astype(np.uint64)
    bits ^= bits >> np.uint64(32)  # round numbers differ only in their upper bits, which a product would lose
    return bits @ (scramble(np.arange(values.shape[1]), 0) | np.uint64(1))


def _slices(lines: Sequence[Line], rows: Rows) -> Slices:
    hashes, slices = _hashes(rows.values), []
    for line in lines:
        index = line.along(rows.positions)
        places = (rows.positions - index * line.stride).astype(np.uint64)
        slices.append(_sums(index, scramble(hashes + scramble(places, 0), 0)))
    return slices


def _merge_slices(parts: Sequence[Slices]) -> Slices:
    return [_sums(*map(np.concatenate, zip(*of_line))) for of_line in zip(*parts)]


def _sums(index: Array, hashes: Array) -> tuple[Array, Array]:
    present, slots = np.unique(index, return_inverse=True)
    sums = np.zeros(len(present), np.uint64)
    np.add.at(sums, slots, hashes)
    return present, sums


def _kept(lines: Sequence[Line], slices: Slices) -> dict[Hashable, Array]:
    kept = {}
    for line, (index, hashes) in zip(lines, slices):
        is_repeat = np.append(False, (hashes[1:] == hashes[:-1]) & (np.diff(index) == 1))[: len(index)]
        repeated = len(np.unique(hashes[is_repeat]))
        if repeated >= max(FEWEST_REPEATED, REPEATED * len(np.unique(hashes))):
            kept[line.dim] = np.delete(np.arange(line.length), index[is_repeat])
    return kept
