"""The survey by blocks of rows: one pass, and another only where gaps change which values count."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from daskdim.kernels.frame import Frame
from daskdim.kernels.rows import Array, Rows, tiles
from daskdim.kernels.spectrum import EPSILON, Spectrum, falling_eigh, without_noise
from daskdim.kernels.summary import Summariser, Summary
from daskdim.passes import survey
from daskdim.passes.source import KEPT_BYTES, Source
from daskdim.passes.survey import Needs, Settings, Survey, range_of, reduced_spectrum, sketch_report
from daskdim.passes.table import Table

QUICK_ELEMENTS = 1 << 25  # on fewer values, float32 products would save no time that anyone notices


def survey_tall(source: Source, settings: Settings, needs: Needs) -> Survey:
    table = Table.of([source], settings.progress)
    width = int(np.count_nonzero(settings.scaling.weights))
    cross = width <= survey.LARGEST_SQUARE
    side = width if cross else needs.sketch_rank(width)
    table.runner.require_memory(
        8 * (12 * width * side + source.n_features * min(needs.sample_size, source.n_samples)),
        f"A fit of {source.n_samples:,} samples with {width:,} features",
        "Select or coarsen the features.",
    )
    is_rounded = source.rounding.min() > EPSILON  # integers are exact, and so should their moments be
    reader = Summariser(
        settings.scaling.weights > 0,
        needs.sample_size,
        settings.seed,
        cross,
        with_totals=settings.missing == "mean",
        quick=is_rounded and not needs.is_chaotic and source.n_samples * width >= QUICK_ELEMENTS,
    )
    is_reread = source.n_samples > needs.sample_size > 0
    summary, table = _summarise(table, reader, KEPT_BYTES / source.bytes_to_keep if is_reread else 0)
    census = summary.census
    policy = census.choose(settings.missing)
    report, columns = census.report(policy, source.n_samples), census.columns(policy)
    if policy != "omit" and census.complete < census.rows:
        fill = summary.totals[0, columns] / summary.totals[1, columns] if policy == "mean" else None
        summary, _ = _summarise(table, replace(reader, columns=columns, with_totals=False, fill=fill), 0)
    moments, scaling = summary.moments, settings.scaling.take(columns)
    features = Frame(columns, moments.mean, scaling.factors(moments.mean, moments.variance), policy == "mean")
    n_varying = scaling.count_varying(moments.mean, moments.variance)
    if cross:
        spectrum, report["route"] = Spectrum.of(moments, scaling), "tall"
        return Survey(table, features, spectrum, summary.sample, features, np.array, n_varying, report, moments)

    def multiply(sketch: Array) -> Array:
        return table.reduce("sketch", _scatter_times, partial(np.sum, axis=0), features, sketch) / moments.weight

    kept = len(moments.mean)
    noise = np.random.default_rng(settings.seed).standard_normal((kept, needs.sketch_rank(kept)))
    basis, product = range_of(multiply, multiply(noise))
    eigenvalues, rotation = falling_eigh(basis.T @ product)
    basis = basis @ rotation
    rounding = scaling.noise(moments.mean, moments.variance) @ basis**2
    real = without_noise(eigenvalues, rounding, kept, moments.count) > 0
    eigenvalues, basis, trace = eigenvalues[real], basis[:, real], float(moments.variance @ features.scale**2)
    return Survey(
        table,
        features.reduced(basis, residual=needs.residual),
        reduced_spectrum(eigenvalues, trace, min(n_varying, moments.count - 1), kept, needs.residual),
        summary.sample,
        features,
        partial(np.matmul, basis),
        n_varying,
        report | {"route": "sketch"} | sketch_report(eigenvalues, trace),
    )


def _summarise(table: Table, reader: Summariser, share_kept: float) -> tuple[Summary, Table]:
    return table.reduce_and_keep(share_kept, "moments", Summariser.__call__, partial(Summariser.merge, reader), reader)


def _scatter_times(frame: Frame, sketch: Array, rows: Rows) -> Array:
    product = np.zeros_like(sketch)
    for tile in tiles(*rows.values.shape, least=1024):
        scaled = frame.encode_rows(rows.take(tile), float)
        product += scaled.values.T @ (scaled.values @ sketch * scaled.weights_or_ones()[:, None])
    return product
