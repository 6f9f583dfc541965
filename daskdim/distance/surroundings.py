"""Fits a background to patches of an archive, and applies it block by block."""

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
from daskdim.distance.background import LOOKOUT_AXES, USUAL, Background, Patch, Residuals, Window
from daskdim.distance.detector import DistanceOptions
from daskdim.distance.features import Scorer
from daskdim.distance.metrics import scoring
from daskdim.distance.quadratic import Quadratic
from daskdim.distance.watch import Watch
from daskdim.survey.route import take_survey
from daskdim.survey.survey import Survey

PATCH_ROWS = (1 << 11, 1 << 18)  # the least and the most that a fit reads around its patches; between them, a block
PATCHES = (4, 128)  # the fewest, however wide the window, and the most, however narrow
COMPILED_ELEMENTS = 1 << 24  # on fewer values, loading numba takes longer than it saves
SUM_ROUNDING = 1e-11  # of a feature's deviation: a smaller residual comes from the rounding of the ring's sum


@dataclass(frozen=True, eq=False)
class Patches:
    """The `residuals` around some `windows` of a surveyed archive, and a few of its rows `uncentred`.

    `features` standardises the archive's rows. `steps` holds, for each axis, a few changes of the rings' means from
    one sample to the next, taken over a window's width.
    """

    archive: Survey
    features: Standardiser
    reach: tuple[int, ...]
    background: Background
    windows: list[Window]
    residuals: list[Residuals]
    uncentred: Array
    steps: list[Array]

    @staticmethod
    def of(archive: Survey, reach: tuple[int, ...]) -> Patches:
        """Reads the chunks that the patches touch."""
        source, features, background = archive.source, archive.features, _weighting(archive)
        if archive.route != "tall" and archive.options.estimates_gaps:  # the rings and the residuals estimate them
            features = replace(features, imputer=None, fill=True)
        windows = _windows_at(archive.sample.positions, source, reach)
        outers = [_widened(window, reach, source.shape) for window in windows]
        rounding = SUM_ROUNDING * np.sqrt(archive.variances)

        def residuals(window: Window, outer: Window, raw: Array) -> tuple[Residuals, list[Array]]:
            origin = tuple(span.start for span in outer)
            core = tuple(slice(span.start - first, span.stop - first) for span, first in zip(window, origin))
            with np.errstate(all="ignore"):
                patch = Patch.of(features, raw, origin, core, float)
                found = background.residuals(patch, reach, is_large=_is_large(source))
            found.values[np.abs(found.values) < rounding] = 0
            for is_tame in source.numbering.keeps:  # a wild row is no part of the fit
                tame = is_tame(raw.reshape(-1, raw.shape[-1])).reshape(raw.shape[:-1])
                found.sizes[~tame[patch.near(reach)]] = 0
            centres = patch.rows[patch.near(reach)] - found.values
            return found, [_few(each, len(windows)) for each in (patch.rows, *_changes(centres, reach))]

        found, few = zip(*in_threads(residuals, windows, outers, _read(archive, outers)))
        uncentred, *steps = (np.concatenate(parts) for parts in zip(*few))
        return Patches(archive, features, reach, background, windows, list(found), uncentred, steps)

    def survey(self, sample_size: int) -> Survey:
        """Of the residuals in the windows, as the rows to fit a detector to."""
        source, options = self.archive.source, self.archive.options
        if not self._has_ring.any():
            raise ValueError("No sample has another in its background. Widen the window, or choose other dimensions.")
        values = self._in_windows([found.values for found in self.residuals])
        weights = None if source.weights is None else np.concatenate([_weights_in(source, at) for at in self.windows])
        order = np.flatnonzero(self._has_ring)
        order = order[np.argsort(np.concatenate([source.numbering.positions(at) for at in self.windows])[order])]
        rows = Rows(values, np.arange(len(values)), weights).take(order)
        kept = options.scaling.take(self.features.columns)
        weights = kept.weights if kept.standardize else np.ones(len(kept.weights))  # or they would count twice
        scaling = Scaling(kept.standardize, weights, np.full(len(weights), EPSILON))
        wanted = replace(options, scaling=scaling, progress=False, sample_size=sample_size)
        return take_survey(Source.of(rows.values, rows.weights), wanted)

    def calibrated(self, survey: Survey, scorer: Scorer) -> tuple[Background, Array]:
        """The background for a scorer of the `survey`'s residuals, and the ratios (rows, k) in the windows."""
        score, usual = scoring(scorer), self._has_ring
        scores = in_threads(lambda found: score(found.rows).reshape(*found.sizes.shape, -1), self.residuals)
        usual = usual & ~np.isnan(self._in_windows(scores)[:, 0])
        for is_tame in survey.source.numbering.keeps:
            usual &= is_tame(self._in_windows([found.values for found in self.residuals]))
        raw = scoring(
            replace(
                scorer,
                standardiser=replace(scorer.standardiser, mean=0 * scorer.standardiser.mean),
                allows_for_gaps=False,
            )
        )

        def quantile(rows: Array, share: float) -> Array:
            found = raw(rows).reshape(len(rows), scores[0].shape[-1])
            return np.nanquantile(found, share, axis=0) if np.isfinite(found).any() else np.zeros(found.shape[1])

        # Only a quadratic score grows with the square of a step.
        slopes = np.array([quantile(rows, USUAL) * isinstance(scorer.detector, Quadratic) for rows in self.steps])
        background = self.background.calibrated(
            scorer.standardiser, self._in_windows(scores)[usual], quantile(self.uncentred, 0.5), slopes
        )
        with np.errstate(all="ignore"):
            ratios = [background.ratios(found, each, self.reach) for found, each in zip(self.residuals, scores)]
        return background, self._in_windows(ratios)[usual]

    @property
    def _has_ring(self) -> Array:
        return self._in_windows([found.sizes[..., None] for found in self.residuals])[:, 0] > 0

    def _in_windows(self, arrays: Sequence[Array]) -> Array:
        """One table from an array (*grid, k) for each of the residuals' grids."""
        parts = zip(arrays, self.residuals, self.windows)
        return np.concatenate([each[found.local(at)].reshape(-1, each.shape[-1]) for each, found, at in parts])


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

    def __call__(self, raw: Array, origin: tuple[int, ...], core: Window) -> Array:
        with np.errstate(all="ignore"):  # from wild values
            patch = Patch.of(self.features, raw, origin, core, self.score.precision)
            found = self.background.residuals(patch, self.reach, is_large=self.is_large)
            core = found.local(tuple(slice(span.start + at, span.stop + at) for span, at in zip(core, origin)))
            scores = self.score(found.rows).reshape(*found.sizes.shape, -1)
            ratios = self.background.ratios(found, scores, self.reach)[core]
            grid, ratios = ratios.shape[:-1], ratios.reshape(-1, ratios.shape[-1])
            levels = ratios.T if self.watch is None else self.watch.comparable(ratios)
            if not self.explains:
                return levels.max(axis=0).reshape(grid).astype(self.dtype)
            rows = Patch.of(self.score.standardiser.reduced(None), found.values[core], origin, core, ratios.dtype).rows
            table = np.column_stack([rows.reshape(len(ratios), -1), levels.argmax(axis=0), levels.max(axis=0)])
            largest = np.finfo(self.dtype).max
            return np.clip(table, -largest, largest, out=table).reshape(*grid, -1)


def apply_background(
    source: Source,
    features: Standardiser,
    background: Background,
    scorer: Scorer,
    reach: tuple[int, ...],
    explains: bool,
) -> Any:
    """The results of `LocalScores` on the source's grid."""
    score = scoring(replace(scorer, watch=None), source)
    score = replace(score, dtype=score.precision)
    function = LocalScores(features, background, score, scorer.watch, reach, source.dtype, _is_large(source), explains)
    shape = (len(background.standardiser.mean) + 2,) if explains else ()
    halo = tuple(2 * half for half in reach)
    return apply_windows("score", source, WindowMap(None, function, halo, source.dtype, shape))


def _weighting(archive: Survey) -> Background:
    """A background that weighs neighbours by their simplicial distance along the archive's leading axes."""
    main, is_reduced = Quadratic.of(DistanceOptions("simplicial"), archive.spectrum)[0], archive.route != "tall"
    count = min(LOOKOUT_AXES, archive.spectrum.rank, len(main.weights) - is_reduced)
    root = main.spectrum.axes[:, :count] * np.sqrt(main.weights[:count])
    seen = archive.standardiser.encode_rows(archive.sample, float).values @ root
    return Background.of(archive.lift(root[:-1] if is_reduced else root), np.vecdot(seen, seen), archive.spectrum.trace)


def _changes(centres: Array, reach: Sequence[int]) -> list[Array]:
    """Along each axis, the change of the `centres` (*grid, features) over a window's width, in some places."""
    changes = []
    for axis, half in enumerate(reach):
        lines = np.moveaxis(centres, axis, 0)
        lag = min(2 * half + 1, len(lines) - 1) if half else 0
        changes.append((lines[lag::3] - lines[: len(lines) - lag : 3]) / max(lag, 1))
    return changes


def _few(rows: Array, n_patches: int) -> Array:
    """A patch's part of a small table of `rows` (*grid, features)."""
    rows = rows.reshape(-1, rows.shape[-1])
    return rows[:: 1 + len(rows) * n_patches // PATCH_ROWS[0]].copy()


def _widened(window: Window, reach: Sequence[int], shape: Sequence[int]) -> Window:
    """With the two rings that its scores depend on."""
    sides = zip(window, reach, shape)
    return tuple(slice(max(0, span.start - 2 * half), min(size, span.stop + 2 * half)) for span, half, size in sides)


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
    places = positions[: 8 * PATCHES[1], None] // np.array(source.numbering.strides) % np.array(source.shape)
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
