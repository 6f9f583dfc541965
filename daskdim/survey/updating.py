"""Adds a batch of rows to fitted moments."""

from dataclasses import replace
from functools import partial

import numpy as np

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import Source
from daskdim.core.imputers import CovarianceImputer
from daskdim.core.moments import Moments
from daskdim.core.rows import Array, Rows
from daskdim.core.standardiser import Standardiser
from daskdim.survey.fills import FlatFence
from daskdim.survey.summary import Summariser, Summary, fill_with
from daskdim.survey.wild import EFFECT, FILL_SHARE, WILD_DEVIATIONS, Fence, most_wild

UNKNOWN_TAIL = 1000  # standard deviations, for a model that has no record of its tails: a binary feature at 1e-6
BEYOND_ANY_REGIME = 1000  # times the fence. Many rows beyond the fence are a new regime, but none lies this far.


def add_batch(
    moments: Moments, standardiser: Standardiser, batch: Source, half_life: float
) -> tuple[Moments, dict[str, int]]:
    """The moments of all rows, older ones faded, and the counts that the batch adds to a report."""
    fill = standardiser.imputer or (partial(fill_with, standardiser.mean) if standardiser.fill else None)
    imputer, size = standardiser.imputer, len(moments.mean)
    reader = Summariser(standardiser.columns, 0, 0, fewest_known=standardiser.fewest_known if fill else None, fill=fill)
    fence = _fence(moments, standardiser)
    if np.isfinite(fence.limits).any():  # the rows of an undeclared fill count as masked
        batch = batch.keeping(FlatFence(fence.features, moments.mean, np.sqrt(moments.variance)))
    summary = every = _read(batch, reader, half_life)

    # A wild row shows in the batch's own spread, so a clean batch is read once.
    marginals = every.marginals
    with np.errstate(over="ignore", invalid="ignore"):
        reach = np.sqrt(marginals.variance * every.used) + np.abs(marginals.mean - standardiser.spread(moments.mean))
    if every.used and not (reach[standardiser.columns] <= fence.limits).all():
        summary = _read(batch.keeping(fence), reader, half_life)
        if every.used - summary.used > max(most_wild(moments.count + every.used), FILL_SHARE * every.used):
            summary = _read(batch.keeping(replace(fence, limits=BEYOND_ANY_REGIME * fence.limits)), reader, half_life)

    # Without one of the model's features, no row of the batch is complete.
    added = summary.moments.within if summary.moments.means.shape[1] == size else Moments.of(np.empty((0, size)))
    if summary.gaps and isinstance(imputer, CovarianceImputer):
        # Each estimate lacks at least the variance that no other feature explains.
        gaps = summary.used - np.minimum(summary.seen[standardiser.columns], summary.used)
        added = replace(added, scatter=added.scatter + np.diag(imputer.unexplained * gaps * added.weight / added.count))
    counts = {
        "rows_used": added.count,
        "rows_masked": batch.n_samples - every.rows,
        "rows_omitted": summary.rows - added.count,
        "rows_trimmed": every.rows - summary.rows,
        "rows_wild": every.rows - summary.rows,
        "values_filled": summary.gaps,
    }
    # Earlier rows never fade to nothing, or a long gap would leave no model.
    return moments.faded(max(0.5 ** (batch.n_samples / half_life), 1e-100 / moments.weight)) + added, counts


def _fence(moments: Moments, standardiser: Standardiser) -> Fence:
    """A value is wild if the fit's tail does not explain it, and it would set its feature's scale."""
    beyond: Array | float = UNKNOWN_TAIL if standardiser.wild_beyond is None else standardiser.wild_beyond
    beyond = np.maximum(beyond, max(WILD_DEVIATIONS, np.sqrt(EFFECT * min(moments.count, moments.weight))))
    deviations = np.sqrt(moments.variance)
    limits = np.multiply(beyond, deviations, out=np.full(len(deviations), np.inf), where=deviations > 0)
    return Fence(np.flatnonzero(standardiser.columns), moments.mean, limits)


def _read(batch: Source, reader: Summariser, half_life: float) -> Summary:
    kernel = partial(_summarise, batch.n_samples, half_life)
    if batch.is_local and len(windows := batch.windows()) == 1:  # a stream's small batch needs no scheduler
        return kernel(reader, batch.read_rows(windows[0]))
    return Blocks.of([batch], None).reduce("moments", kernel, partial(Summariser.merge, reader), reader)


def _summarise(n_samples: int, half_life: float, reader: Summariser, rows: Rows) -> Summary:
    if np.isfinite(half_life):
        rows = replace(rows, weights=rows.weights_or_ones() * 0.5 ** ((n_samples - 1 - rows.positions) / half_life))
    return reader(rows)
