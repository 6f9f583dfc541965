"""The survey by strips of features, for few samples with very many features. No p x p matrix is formed."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import KEPT_BYTES, Source
from daskdim.core.rows import Array, Rows, draw
from daskdim.core.spectrum import descending_eigh, without_noise
from daskdim.core.standardiser import Standardiser, with_residual
from daskdim.survey import survey
from daskdim.survey.gaps import Census
from daskdim.survey.gram import StripReader, StripSummary, combine, first_copies
from daskdim.survey.survey import Survey, SurveyOptions, range_of, reduced_spectrum, sketch_report
from daskdim.survey.tall import survey_tall


def survey_wide(source: Source, options: SurveyOptions) -> Survey:
    strips = Blocks.of(source.transposed(), options.progress)
    positions, weights = _samples(source)
    count, sketch = len(positions), None
    if count > survey.LARGEST_SQUARE:
        sketch = np.random.default_rng(options.seed).standard_normal((count, options.sketch_rank(count)))[positions]

    def read(reader: StripReader, sketch: Array | None) -> StripSummary:
        return strips.reduce("gram", StripReader.summarise, StripSummary.merge, reader, sketch)

    reader = StripReader(options.scaling.weights > 0, weights, options.scaling)
    summary = read(reader, sketch)
    seen = np.zeros(source.n_features, int)
    seen[summary.features] = summary.statistics[0]
    if 0 < np.count_nonzero(seen) <= survey.WIDE and source.bytes_to_keep <= KEPT_BYTES:  # wide only by its mask
        unmasked = replace(options.scaling, weights=options.scaling.weights * (seen > 0))
        return survey_tall(source, replace(options, scaling=unmasked))
    census = Census(int(summary.unmasked.sum()), int(summary.complete.sum()), seen)
    policy = census.choose(options.missing)
    report, columns = census.report(policy, source.n_samples), census.columns(policy)
    used = summary.complete if policy == "omit" else summary.unmasked
    gaps = census.complete < census.rows
    reader = replace(reader, columns=columns, weights=weights * used, fill=gaps and policy == "mean")
    if gaps or not summary.consistent:
        summary = read(reader, sketch)

    mean, variance = summary.statistics[1:, np.argsort(summary.features)]
    scaling = options.scaling.take(columns)
    n_varying = scaling.count_varying(mean, variance)
    features = Standardiser(columns, mean, scaling.factors(mean, variance), policy == "mean")
    shares = reader.weights / reader.weights.sum()
    roots, trace = np.sqrt(shares)[:, None], float(shares @ summary.lengths)
    if sketch is None:
        eigenvalues, vectors = descending_eigh(summary.product * roots * roots.T)
        images = summary.product @ (roots * vectors)
    else:
        basis, product = range_of(lambda q: roots * read(reader, roots * q).product, roots * summary.product)
        eigenvalues, rotation = descending_eigh(basis.T @ product)
        vectors, images = basis @ rotation, product @ rotation / np.where(roots > 0, roots, 1)
    real = without_noise(eigenvalues, scaling.noise(mean, variance).mean(), len(mean), report["rows_used"]) > 0
    eigenvalues = eigenvalues[real]
    # The principal axes are these mixtures of the samples, and the coordinates are their images.
    mixture = roots * vectors[:, real] / np.sqrt(eigenvalues)
    coordinates = images[:, real] / np.sqrt(eigenvalues)
    if sketch is None:
        coordinates = coordinates[first_copies(summary.product)]
    else:
        eigenvalues, rotation = descending_eigh(coordinates.T * shares @ coordinates)
        mixture, coordinates = mixture @ rotation, coordinates @ rotation
        report |= sketch_report(eigenvalues, trace)
    if options.residual:
        coordinates = with_residual(coordinates, summary.lengths if sketch is not None else np.zeros(count))

    def lift(directions: Array) -> Array:
        strips.runner.require_memory(
            3 * 8 * len(mean) * directions.shape[1],
            f"A model with {directions.shape[1]:,} directions among {len(mean):,} features",
            "Project the data on fewer components (n_components), or coarsen it.",
        )
        lifted = strips.reduce("loadings", combine, Rows.concatenate, features, mixture @ directions)
        in_order = (np.diff(lifted.positions) > 0).all()
        return lifted.values if in_order else lifted.values[np.argsort(lifted.positions)]

    rows = Rows(coordinates, positions, None if source.weights is None else weights).take(used)
    directions = 0 if sketch is None else min(n_varying, len(rows) - 1)
    return Survey(
        source,
        options,
        "wide",
        len(rows),
        Blocks.holding([rows], options.progress),
        Standardiser.identity(coordinates.shape[1]),
        reduced_spectrum(eigenvalues, trace, directions, len(mean), options.residual),
        draw([rows], max(options.sample_size, len(rows)), options.seed),
        features,
        lift,
        n_varying,
        report | {"route": "wide"},
    )


def _samples(source: Source) -> tuple[Array, Array]:
    """Each sample's position and weight, in the order of the strips' columns."""
    positions = source.numbering.positions([slice(0, size) for size in source.shape])
    weights = np.broadcast_to(1.0 if source.weights is None else np.asarray(source.weights), source.shape).ravel()
    includes = source.numbering.includes
    return positions, weights if includes is None else weights * includes(positions)
