"""The survey by blocks of rows: one pass, and another only where gaps change which values count."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import KEPT_BYTES, Source
from daskdim.core.rows import Array, Rows, tiles
from daskdim.core.spectrum import EPSILON, Spectrum, descending_eigh, without_noise
from daskdim.core.standardiser import Standardiser
from daskdim.survey import survey
from daskdim.survey.summary import Summariser, Summary
from daskdim.survey.survey import Survey, SurveyOptions, range_of, reduced_spectrum, sketch_report

QUICK_ELEMENTS = 1 << 25  # on fewer values, float32 products would save no time that anyone notices


def survey_tall(source: Source, options: SurveyOptions) -> Survey:
    blocks = Blocks.of([source], options.progress)
    width = int(np.count_nonzero(options.scaling.weights))
    cross = width <= survey.LARGEST_SQUARE
    side = width if cross else options.sketch_rank(width)
    blocks.runner.require_memory(
        8 * (12 * width * side + source.n_features * min(options.sample_size, source.n_samples)),
        f"A fit of {source.n_samples:,} samples with {width:,} features",
        "Select or coarsen the features.",
    )
    is_rounded = source.rounding.min() > EPSILON  # integers are exact, and so should their moments be
    reader = Summariser(
        options.scaling.weights > 0,
        options.sample_size,
        options.seed,
        cross,
        with_totals=options.missing == "mean",
        quick=is_rounded and not options.is_chaotic and source.n_samples * width >= QUICK_ELEMENTS,
    )
    is_reread = source.n_samples > options.sample_size > 0
    summary, blocks = _summarise(blocks, reader, KEPT_BYTES / source.bytes_to_keep if is_reread else 0)
    census = summary.census
    policy = census.choose(options.missing)
    report, columns = census.report(policy, source.n_samples), census.columns(policy)
    if policy != "omit" and census.complete < census.rows:
        fill = summary.totals[0, columns] / summary.totals[1, columns] if policy == "mean" else None
        summary, _ = _summarise(blocks, replace(reader, columns=columns, with_totals=False, fill=fill), 0)
    moments, scaling = summary.moments, options.scaling.take(columns)
    features = Standardiser(columns, moments.mean, scaling.factors(moments.mean, moments.variance), policy == "mean")
    n_varying = scaling.count_varying(moments.mean, moments.variance)
    if cross:
        spectrum, report["route"] = Spectrum.of(moments, scaling), "tall"
        return Survey(
            source,
            options,
            "tall",
            moments.count,
            blocks,
            features,
            spectrum,
            summary.sample,
            features,
            np.array,
            n_varying,
            report,
            moments,
        )

    def multiply(sketch: Array) -> Array:
        return blocks.reduce("sketch", _scatter_times, partial(np.sum, axis=0), features, sketch) / moments.weight

    kept = len(moments.mean)
    noise = np.random.default_rng(options.seed).standard_normal((kept, options.sketch_rank(kept)))
    basis, product = range_of(multiply, multiply(noise))
    eigenvalues, rotation = descending_eigh(basis.T @ product)
    basis = basis @ rotation
    rounding = scaling.noise(moments.mean, moments.variance) @ basis**2
    real = without_noise(eigenvalues, rounding, kept, moments.count) > 0
    eigenvalues, basis, trace = eigenvalues[real], basis[:, real], float(moments.variance @ features.scale**2)
    return Survey(
        source,
        options,
        "sketch",
        moments.count,
        blocks,
        features.reduced(basis, residual=options.residual),
        reduced_spectrum(eigenvalues, trace, min(n_varying, moments.count - 1), kept, options.residual),
        summary.sample,
        features,
        partial(np.matmul, basis),
        n_varying,
        report | {"route": "sketch"} | sketch_report(eigenvalues, trace),
    )


def _summarise(blocks: Blocks, reader: Summariser, share_kept: float) -> tuple[Summary, Blocks]:
    return blocks.reduce_and_keep(share_kept, "moments", Summariser.__call__, partial(Summariser.merge, reader), reader)


def _scatter_times(standardiser: Standardiser, sketch: Array, rows: Rows) -> Array:
    product = np.zeros_like(sketch)
    for tile in tiles(*rows.values.shape, least=1024):
        scaled = standardiser.encode_rows(rows.take(tile), float)
        product += scaled.values.T @ (scaled.values @ sketch * scaled.weights_or_ones()[:, None])
    return product
