"""Adds a batch of rows to fitted moments."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import Source
from daskdim.core.moments import Moments
from daskdim.core.rows import Rows
from daskdim.core.standardiser import Standardiser
from daskdim.survey.summary import Summariser, Summary


def add_batch(
    moments: Moments, standardiser: Standardiser, batch: Source, half_life: float
) -> tuple[Moments, dict[str, int]]:
    """The moments of all rows, older ones faded, and the counts that the batch adds to a report."""
    reader = Summariser(standardiser.columns, 0, 0, fill=standardiser.mean if standardiser.fill else None)
    kernel = partial(_summarise, batch.n_samples, half_life)
    if batch.is_local and len(windows := batch.windows()) == 1:  # a stream's small batch needs no scheduler
        summary = kernel(reader, batch.read_rows(windows[0]))
    else:
        summary = Blocks.of([batch], None).reduce("moments", kernel, partial(Summariser.merge, reader), reader)
    # Without one of the model's features, no row of the batch is complete.
    whole = len(summary.moments.mean) == len(standardiser.mean)
    used = summary.moments.count if whole else 0
    counts = {
        "rows_used": used,
        "rows_masked": batch.n_samples - summary.rows,
        "rows_omitted": summary.rows - used,
        "values_filled": used * len(standardiser.mean) - int(summary.seen.sum()) if standardiser.fill else 0,
    }
    # Earlier rows never fade to nothing, or a long gap would leave no model.
    moments = moments.faded(max(0.5 ** (batch.n_samples / half_life), 1e-100 / moments.weight))
    return moments + summary.moments if whole else moments, counts


def _summarise(n_samples: int, half_life: float, reader: Summariser, rows: Rows) -> Summary:
    if np.isfinite(half_life):
        rows = replace(rows, weights=rows.weights_or_ones() * 0.5 ** ((n_samples - 1 - rows.positions) / half_life))
    return reader(rows)
