"""Fits a background to patches of an archive, and applies it block by block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np

from daskdim.blocks.execution import in_threads
from daskdim.blocks.source import BLOCK_ELEMENTS, Source, as_table
from daskdim.blocks.windows import WindowMap, apply_windows
from daskdim.core.rows import Array, Rows, Sized
from daskdim.core.spectrum import EPSILON, Scaling
from daskdim.core.standardiser import RowMap, Standardiser
from daskdim.distance.background import LOOKOUT_AXES, Background, Residuals, Window
from daskdim.distance.detector import Detector, DistanceOptions
from daskdim.distance.metrics import scoring
from daskdim.distance.quadratic import Quadratic
from daskdim.distance.watch import Watch
from daskdim.survey.route import take_survey
from daskdim.survey.survey import Survey

PATCH_ROWS = (1 << 11, 1 << 18)  # the least and the most that a fit reads around its patches; between them, a block
PATCHES = (4, 128)  # the fewest, however wide the window, and the most, however narrow
COMPILED_ELEMENTS = 1 << 26  # on fewer values, loading numba takes longer than it saves
SUM_ROUNDING = 1e-11  # of a feature's deviation: a smaller residual comes from the rounding of the ring's sum


@dataclass(frozen=True, eq=False)
class Patches:
    """The `residuals` around some `windows` of a surveyed archive, and a few of its rows `uncentred`."""

    archive: Survey
    reach: tuple[int, ...]
    background: Background
    windows: list[Window]
    residuals: list[Residuals]
    uncentred: Array

    @staticmethod
    def of(archive: Survey, reach: tuple[int, ...]) -> Patches:
        """Reads the chunks that the patches touch."""
        source, main = archive.source, Quadratic.of(DistanceOptions("simplicial"), archive.spectrum)[0]
        count = min(LOOKOUT_AXES, archive.spectrum.rank, len(main.weights) - (archive.route != "tall"))
        root = main.spectrum.axes[:, :count] * np.sqrt(main.weights[:count])
        seen = archive.standardiser.encode_rows(archive.sample, float).values @ root
        lookout = archive.lift(root if archive.route == "tall" else root[:-1])
        background = Background.of(lookout, np.vecdot(seen, seen), archive.spectrum.trace)
        deviations = np.sqrt(archive.variances)
        windows = _windows_at(archive.sample.positions, source, reach)
        outers = [
            tuple(
                slice(max(0, s.start - 2 * h), min(n, s.stop + 2 * h)) for s, h, n in zip(window, reach, source.shape)
            )
            for window in windows
        ]

        def residuals(window: Window, outer: Window, patch: Array) -> Residuals:
            origin = tuple(span.start for span in outer)
            core = tuple(slice(span.start - first, span.stop - first) for span, first in zip(window, origin))
            with np.errstate(all="ignore"):
                found = background.residuals(
                    _standardised(archive.features, patch, float), origin, core, reach, is_large=_is_large(source)
                )
            found.values[np.abs(found.values) < SUM_ROUNDING * deviations] = 0
            return found

        patches = _read(archive, outers)
        tables = [patch.reshape(-1, source.n_features) for patch in patches]
        few = np.concatenate([table[:: 1 + len(table) * len(tables) // PATCH_ROWS[0]] for table in tables])
        found = in_threads(residuals, windows, outers, patches)
        return Patches(archive, reach, background, windows, found, archive.features.encode(few, float)[1])

    def survey(self, sample_size: int) -> Survey:
        """Of the residuals in the windows, as the rows to fit a detector to."""
        source, options, parts = self.archive.source, self.archive.options, []
        for window, found in zip(self.windows, self.residuals):
            weights = None if source.weights is None else _weights_in(source, window)
            values = found.values[found.local(window)].reshape(-1, found.values.shape[-1])
            rows = Rows(values, source.numbering.positions(window), weights)
            parts.append(rows.take((found.sizes[found.local(window)].ravel() > 0) & ~np.isnan(values[:, 0])))
        rows = Rows.concatenate(parts)
        if len(rows) == 0:
            raise ValueError(
                "No sample has another within its background. Widen the window, or choose other dimensions."
            )
        rows = rows.take(rows.ascending_order())
        kept = options.scaling.take(self.archive.features.columns)
        weights = kept.weights if kept.standardize else np.ones(len(kept.weights))  # or they would count twice
        scaling = Scaling(kept.standardize, weights, np.full(len(weights), EPSILON))
        wanted = replace(options, scaling=scaling, missing="omit", progress=False, sample_size=sample_size)
        return take_survey(Source.of(rows.values, rows.weights), wanted)

    def calibrated(self, standardiser: Standardiser, scorer: Detector) -> tuple[Background, Array]:
        """The background for a scorer of the residuals, and the ratios (rows, k) that it gives the windows."""
        score = scoring(standardiser, scorer)
        scores = in_threads(lambda found: score(found.rows).reshape(*found.sizes.shape, -1), self.residuals)

        def in_windows(arrays: Sequence[Array]) -> Array:
            parts = zip(arrays, self.residuals, self.windows)
            table = np.concatenate([each[found.local(at)].reshape(-1, each.shape[-1]) for each, found, at in parts])
            return np.minimum(table[~np.isnan(table[:, 0])], np.finfo(np.float32).max)

        uncentred = score(self.uncentred).reshape(-1, scores[0].shape[-1])
        background = self.background.calibrated(standardiser, in_windows(scores), uncentred)
        with np.errstate(all="ignore"):
            ratios = [background.ratios(found, each, self.reach) for found, each in zip(self.residuals, scores)]
        return background, in_windows(ratios)


@dataclass(frozen=True, eq=False)
class LocalScores(Sized):
    """The scores in the core of a patch. If it `explains`, they follow the features and the order that gave them."""

    features: Standardiser
    background: Background
    score: RowMap
    watch: Watch | None
    reach: tuple[int, ...]
    dtype: np.dtype[Any]
    is_large: bool
    explains: bool

    def __call__(self, patch: Array, origin: tuple[int, ...], core: Window) -> Array:
        with np.errstate(all="ignore"):  # from wild values
            rows = _standardised(self.features, patch, self.score.precision)
            found = self.background.residuals(rows, origin, core, self.reach, is_large=self.is_large)
            core = found.local(tuple(slice(span.start + at, span.stop + at) for span, at in zip(core, origin)))
            scores = self.score(found.rows).reshape(*found.sizes.shape, -1)
            ratios = self.background.ratios(found, scores, self.reach)[core]
            grid, ratios = ratios.shape[:-1], ratios.reshape(-1, ratios.shape[-1])
            levels = ratios.T if self.watch is None else self.watch.comparable(ratios)
            if not self.explains:
                return levels.max(axis=0).reshape(grid).astype(self.dtype)
            rows = self.background.standardiser.standardise(found.values[core].reshape(len(ratios), -1), ratios.dtype)
            table = np.column_stack([rows, levels.argmax(axis=0).astype(rows.dtype), levels.max(axis=0)])
            largest = np.finfo(self.dtype).max
            return np.clip(table, -largest, largest, out=table).reshape(*grid, -1)


def apply_background(
    source: Source,
    features: Standardiser,
    background: Background,
    scorer: Detector | Watch,
    reach: tuple[int, ...],
    *,
    explains: bool = False,
) -> Any:
    """The results of `LocalScores` on the source's grid."""
    watch = scorer if isinstance(scorer, Watch) else None
    score = scoring(background.standardiser, scorer if watch is None else watch.quadratic, source)
    function = LocalScores(
        features,
        background,
        replace(score, dtype=score.precision),
        watch,
        reach,
        source.dtype,
        _is_large(source),
        explains,
    )
    shape = (len(background.standardiser.mean) + 2,) if explains else ()
    halo = tuple(2 * half for half in reach)
    return apply_windows("score", source, WindowMap(None, function, halo, source.dtype, shape))


def _standardised(features: Standardiser, patch: Array, precision: Any) -> Array:
    """A patch of raw rows as standardised features, with gaps filled, and NaN for unusable rows."""
    usable, rows = features.encode(patch.reshape(-1, patch.shape[-1]), precision)
    if not isinstance(usable, slice):
        known, rows = rows, np.full((patch[..., 0].size, rows.shape[1]), np.nan, rows.dtype)
        rows[usable] = known
    return rows.reshape(*patch.shape[:-1], -1)


def _is_large(source: Source) -> bool:
    return source.n_samples * source.n_features >= COMPILED_ELEMENTS


def _windows_at(positions: Array, source: Source, reach: Sequence[int]) -> list[Window]:
    """The whole grid if it is small, and else the tiles of a fixed lattice that hold the first of these samples."""
    budget = int(np.clip(BLOCK_ELEMENTS // source.n_features, *PATCH_ROWS))
    if source.n_samples <= budget:
        return [tuple(slice(0, size) for size in source.shape)]
    sides = [min(2 * half + 1, size) for half, size in zip(reach, source.shape)]

    def rows_read() -> int:
        return math.prod(min(side + 4 * half, size) for side, half, size in zip(sides, reach, source.shape))

    for axis in np.argsort(source.numbering.strides):  # in the order of `dims`, whichever way the data is stored
        while sides[axis] < source.shape[axis] and rows_read() * PATCHES[1] < budget:
            sides[axis] *= 2
    places = positions[:, None] // np.array(source.numbering.strides) % np.array(source.shape)
    corners = list(dict.fromkeys(map(tuple, (places // sides * sides).tolist())))
    return [
        tuple(slice(first, min(first + side, size)) for first, side, size in zip(corner, sides, source.shape))
        for corner in corners[: np.clip(budget // rows_read(), *PATCHES)]
    ]


def _read(archive: Survey, windows: Sequence[Window]) -> list[Array]:
    """The raw rows (*grid, features) in each window, from one reading of the chunks that they touch."""
    source, runner = archive.source, archive.blocks.runner
    shapes = [tuple(span.stop - span.start for span in window) for window in windows]
    runner.require_memory(
        (24 * sum(map(math.prod, shapes)) + 48 * max(map(math.prod, shapes))) * source.n_features,
        f"A background that spans {max(map(math.prod, shapes)):,} samples of {source.n_features:,} features",
        "Narrow the window, or project the data first.",
    )
    pieces = [[array[window] for array in source.arrays] for window in windows]
    if not source.is_local:
        pieces = dask.compute(pieces)[0]
    return [as_table(each, len(shape), source.dtype).reshape(*shape, -1) for each, shape in zip(pieces, shapes)]


def _weights_in(source: Source, window: Window) -> Array:
    weights = (
        source.weights if dask.is_dask_collection(source.weights) else np.broadcast_to(source.weights, source.shape)
    )
    return np.asarray(weights[window]).ravel()
