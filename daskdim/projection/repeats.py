"""Finds out whether a grid was enlarged by repeating its samples, as resampling to the nearest pixel does.

Each row's neighbours would then be its own copies and those of one or two other rows, which look like tight clusters.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from daskdim.blocks.source import as_table
from daskdim.core.rows import Array, Rows, scramble
from daskdim.model.fitting import FitInput
from daskdim.projection.grid import Line
from daskdim.survey.survey import Survey

REPEATED = 0.05  # of the distinct slices of an image, as an enlargement by a twentieth repeats
FEWEST_REPEATED = 3  # distinct slices; a blank border or dry days repeat just one
NEARLY_ALL = 0.9  # must be repeated where there is no image, since a sorted table has adjacent copies by chance
FEWEST_PAIRS = 64  # of adjacent sampled rows, to show a share as small as `REPEATED`
GLANCE, GLANCE_ELEMENTS = 64, 1 << 22  # the most samples along a line, and the most values, of a first look

Slices = list[tuple[Array, Array]]  # for each line, the indices that hold rows, and a hash of each one's rows


def without_repeats(survey: Survey, lines: Sequence[Line]) -> dict[Hashable, Array]:
    """For each dimension that was enlarged, the indices of its slices without their repeats.

    Three tests in turn, each dearer than the last: the sample, a glance at one spot, and one pass.
    """
    if not len(survey.sample) or not any(_may_repeat(survey, line) for line in lines):
        return {}
    if len(survey.sample) < survey.n_rows and not _kept(lines, _slices(lines, _glance(survey, lines))):
        return {}
    return _kept(lines, survey.usable.reduce("repeats", _slices, _merge, list(lines)))


def shrunk(given: FitInput, kept: dict[Hashable, Array]) -> FitInput:
    """The fit's input with just the `kept` indices along some sample dimensions."""
    samples = given.layout.match(given.samples.data.isel(kept), given.facts["dims"])

    def taken(array: Any) -> Any:
        for axis, dim in enumerate(samples.dims):
            if array is not None and dim in kept and array.shape[axis] > 1:
                array = np.take(array, kept[dim], axis)
        return array

    source = replace(samples.source, weights=taken(given.source.weights), groups=taken(given.source.groups))
    return replace(given, samples=samples, source=source)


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
    starts = [max(0, min(line.index(centre) - side // 2, line.length - side)) for line in lines]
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
        index = line.index(rows.positions)
        places = (rows.positions - index * line.stride).astype(np.uint64)
        slices.append(_sums(index, scramble(hashes + scramble(places, 0), 0)))
    return slices


def _merge(parts: Sequence[Slices]) -> Slices:
    return [_sums(*map(np.concatenate, zip(*of_line))) for of_line in zip(*parts)]


def _sums(index: Array, hashes: Array) -> tuple[Array, Array]:
    present, slots = np.unique(index, return_inverse=True)
    sums = np.zeros(len(present), np.uint64)
    np.add.at(sums, slots, hashes)
    return present, sums


def _kept(lines: Sequence[Line], slices: Slices) -> dict[Hashable, Array]:
    kept, is_image = {}, sum(line.length > 1 for line in lines) > 1
    for line, (index, hashes) in zip(lines, slices):
        is_repeat = np.append(False, (hashes[1:] == hashes[:-1]) & (np.diff(index) == 1))[: len(index)]
        repeated = len(np.unique(hashes[is_repeat]))
        share = repeated / max(1, len(np.unique(hashes)))
        if share >= NEARLY_ALL or (is_image and repeated >= FEWEST_REPEATED and share >= REPEATED):
            kept[line.dim] = np.delete(np.arange(line.length), index[is_repeat])
    return kept
