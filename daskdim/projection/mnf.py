"""Minimum noise fraction (Green, Berman, Switzer and Craig, 1988), with the noise taken from adjacent samples."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter

import numpy as np

from daskdim.blocks.execution import in_threads, on_one_core
from daskdim.core.rows import Array, Rows, tiles
from daskdim.labelled.windows import grid_axes
from daskdim.model.fitting import FitInput
from daskdim.projection.grid import Line, slots_of
from daskdim.projection.method import Axes, ProjectionOptions
from daskdim.projection.nndim.information import principal_range
from daskdim.projection.nndim.plan import SAMPLE_ROWS
from daskdim.projection.steps import ridge_of, separating_axes, signal_axes, uncorrelated
from daskdim.survey.survey import Survey

EIGENVALUE = "variance / noise"
SEEKS_NEIGHBOURS = False
STEPS = 32_768  # more changed nothing on scenes of 200 bands
PILOT_STEPS = 8192  # enough for the leading axes, by which edges are told
# The next two were chosen on the scenes of docs/evidence-projections.md, and checked on a Landsat pair of Taizhou.
LARGEST_RIDGE = 0.1  # of the mean noise; among r directions it is 1 / r, since their faintest are then far fainter
EDGE_AXES = 3  # a step that is long along this many leading axes crosses an edge


def take_survey(given: FitInput, options: ProjectionOptions) -> Survey:
    grid_axes("method='mnf'", given.samples, " For a table, use method='discriminant'.")
    return given.survey(sample_size=SAMPLE_ROWS, residual=False, rank=options.rank, draws_gaps=True)


def find_axes(survey: Survey, options: ProjectionOptions) -> Axes:
    steps = adjacent_steps(survey, options.grid.lines)
    if not len(steps):
        raise ValueError(
            "method='mnf' takes the noise from adjacent samples of the grid, and no two usable ones that differ "
            "are adjacent. Coarsen the grid, or use method='discriminant'."
        )
    return on_one_core(_solve, survey, steps)


def _solve(survey: Survey, steps: Rows) -> Axes:
    variances, principal = principal_range(survey.spectrum)
    ratios, axes = mnf_axes(variances, grid_noise(survey, steps))
    return Axes(ratios, principal @ uncorrelated(variances, axes), report={"steps": len(steps)})


def adjacent_steps(survey: Survey, lines: Sequence[Line]) -> Rows:
    """The steps from sampled rows to the next along each line, in the spectrum's unit. At most one pass.

    A step has the weight of its start. Steps of length 0, as within saturated areas, say nothing about noise.
    """
    origins = survey.sample.take(slice(STEPS // len(lines)))
    origins = origins.take(origins.ascending_order())
    ends = [
        np.where(line.along(origins.positions) + 1 < line.length, origins.positions + line.stride, -1)
        for line in sorted(lines, key=attrgetter("stride"))
    ]
    reached = survey.sample
    if len(reached) < survey.n_rows:
        wanted = np.sort(np.concatenate(ends))
        reached = survey.blocks.reduce("adjacent", _rows_at, Rows.concatenate, wanted[np.diff(wanted, prepend=-1) > 0])
    standardiser = replace(survey.standardiser, scale=survey.standardiser.scale / survey.spectrum.unit)
    starts, reached = in_threads(lambda rows: standardiser.encode_rows(rows, np.float32), (origins, reached))

    def steps_to(positions: Array) -> Rows:
        slots = slots_of(positions, reached)
        steps = starts.take(slots >= 0)
        values = reached.values.take(slots[slots >= 0], axis=0)
        values -= steps.values
        return steps.with_values(values).take(np.vecdot(values, values) > 0)

    return Rows.concatenate(in_threads(steps_to, ends))


def grid_noise(survey: Survey, steps: Rows) -> Array:
    """The noise of the `adjacent_steps`, in principal coordinates. Steps across edges count less.

    An edge between two fields is signal. Counted as noise, it would hide the very axes that tell the fields apart.
    """
    variances, principal = principal_range(survey.spectrum)

    def noise_of(values: Array, weights: Array) -> Array:
        roots = np.sqrt(weights / weights.mean()).astype(np.float32)[:, None]
        parts = tiles(*values.shape, least=4096)  # long sums in float32 would lose digits
        outer = np.sum(in_threads(lambda part: _outer(values[part] * roots[part]), parts), axis=0, dtype=float)
        return principal.T @ outer @ principal * (survey.spectrum.unit**2 / 2 / len(values))

    pilot = steps.take(slice(None, None, max(1, len(steps) // max(PILOT_STEPS, 16 * len(variances)))))
    leading = principal @ signal_axes(*mnf_axes(variances, noise_of(pilot.values, pilot.weights_or_ones())), EDGE_AXES)
    along = steps.values @ (leading / np.abs(leading).max()).astype(np.float32)
    squares = np.vecdot(along, along).astype(float)
    return noise_of(steps.values, steps.weights_or_ones() / np.maximum(squares, np.median(squares[squares > 0])))


def mnf_axes(variances: Array, noise: Array) -> tuple[Array, Array]:
    """The ratios of variance to noise, and their axes."""
    return separating_axes(variances, noise, ridge_of(variances, noise, min(LARGEST_RIDGE, 1 / len(variances))))


def _outer(steps: Array) -> Array:
    return steps.T @ steps


def _rows_at(wanted: Array, rows: Rows) -> Rows:
    if len(rows):
        wanted = wanted[slice(*np.searchsorted(wanted, (rows.positions.min(), rows.positions.max() + 1)))]
    slots = slots_of(wanted, rows)
    return rows.take(slots[slots >= 0])
