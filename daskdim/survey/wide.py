"""The survey by strips of features, for few samples with very many features. No p x p matrix is formed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import KEPT_BYTES, Source
from daskdim.core.imputers import FactorImputer, factor_count
from daskdim.core.rows import Array, Rows, draw
from daskdim.core.spectrum import descending_eigh, leading_eigh, range_of, without_noise
from daskdim.core.standardiser import Standardiser, with_residual
from daskdim.survey import survey
from daskdim.survey.gaps import Census, Missing, fewest_known, require_rows
from daskdim.survey.gram import Statistic, StripReader, StripSummary, combine, first_copies
from daskdim.survey.groups import centred
from daskdim.survey.survey import Survey, SurveyOptions, reduced_spectrum, scaled_variances, sketch_report
from daskdim.survey.tall import survey_tall
from daskdim.survey.wild import FILL_SHARE, GAP, too_many_wild

Read = Callable[[StripReader, Array | None], StripSummary]

FREE_MEAN = 10  # the loading of a factor that stands for a feature's mean, which is ten times the noise, and so free


def survey_wide(source: Source, options: SurveyOptions) -> Survey:
    strips = Blocks.of(source.transposed(), options.progress)
    positions, weights, members = _samples(source)
    count, sketch = len(positions), None
    if count > survey.LARGEST_SQUARE:
        sketch = np.random.default_rng(options.seed).standard_normal((count, options.sketch_rank(count)))[positions]

    def read(reader: StripReader, sketch: Array | None) -> StripSummary:
        return strips.reduce("gram", StripReader.summarise, StripSummary.merge, reader, sketch)

    first_policy: Missing = "omit" if options.missing in ("omit", "raise") else "estimate"
    reader = StripReader(options.scaling.weights > 0, weights, options.scaling, first_policy, members=members)
    # A distance weighs a residual, which is what the axes miss, and so needs them orthonormal to the last digits.
    reader = replace(reader, quick=options.is_quick(source) and not options.residual)
    ends = tuple(accumulate(source.widths)) if options.trims_wild else ()
    summary = read(replace(reader, variable_ends=ends), sketch)
    seen = np.zeros(source.n_features, int)
    seen[summary.features] = summary.statistics[Statistic.SEEN]
    if 0 < np.count_nonzero(seen) <= survey.WIDE and source.bytes_to_keep <= KEPT_BYTES:  # wide only by its mask
        return survey_tall(source, _without_features(options, seen == 0))
    census = Census(int(np.count_nonzero(summary.counts)), int(summary.complete.sum()), seen)
    policy, columns = census.choose(options.missing)
    require_rows(census.rows, source.n_samples)
    if (tamed := _without_wild_values(source, options, summary, positions)) is not None:
        return tamed

    # Dropped features count towards a sample's share here, since a strip cannot know of the others.
    least = fewest_known(options.missing, int(columns.sum()))
    used = summary.complete if policy == "omit" else summary.counts >= (1 if policy == "drop" else least)
    require_rows(int(used.sum()), source.n_samples)
    reader = replace(reader, columns=columns, weights=weights * used, policy=policy)
    if census.has_gaps and policy == "estimate":
        reader = replace(reader, imputer=_imputer_across_samples(summary, sketch is not None, options.seed))
    if census.has_gaps or not summary.consistent:
        summary = read(reader, sketch)
    filled = int(used.sum() * columns.sum() - summary.counts.sum())
    report = census.report(policy, columns, source.n_samples, int(used.sum()), filled)

    statistics = summary.statistics[:, np.argsort(summary.features)]
    mean, variance = statistics[Statistic.MEAN].copy(), statistics[Statistic.VARIANCE]
    scaling = options.scaling.take(columns)
    n_varying = scaling.count_varying(mean, variance)
    features = Standardiser(columns, mean, scaling.factors(mean, variance), policy == "mean", fewest_known=least)
    noise = scaling.noise(mean, variance).mean()
    eigenvalues, mixture, coordinates = _decompose(summary, reader, None if sketch is None else read, noise)
    trace = float(reader.weights @ summary.lengths / reader.weights.sum())
    if sketch is not None:
        report |= sketch_report(eigenvalues, trace)
    if options.residual:
        coordinates = with_residual(coordinates, summary.lengths if sketch is not None else np.zeros(count))
    rows = Rows(coordinates, positions, None if source.weights is None else weights).take(used)
    if members is not None:
        offsets = np.zeros((members.shape[1], source.n_features))
        offsets[:, columns] = statistics[Statistic.OFFSETS :]
        offsets[used @ members == 0] = np.nan
        features, source = replace(features, offsets=offsets), centred(source, offsets)

    directions = 0 if sketch is None else min(n_varying, len(rows) - 1)
    return Survey(
        source=source,
        options=options,
        route="wide",
        n_rows=len(rows),
        blocks=Blocks.holding([rows], options.progress),
        standardiser=Standardiser.identity(coordinates.shape[1]),
        spectrum=reduced_spectrum(eigenvalues, trace, directions, len(mean), options.residual),
        sample=draw([rows], max(options.sample_size, len(rows)), options.seed),
        features=features,
        lift=partial(_lift, strips, reader, features, mixture),
        n_varying=n_varying,
        report=report | {"route": "wide"},
        variances=scaled_variances(scaling, mean, variance),
    )


def _samples(source: Source) -> tuple[Array, Array, Array | None]:
    """Each sample's position, weight and marks (n, groups) of its group, in the order of the strips' columns."""
    positions = source.numbering.positions([slice(0, size) for size in source.shape])
    weights = np.broadcast_to(1.0 if source.weights is None else np.asarray(source.weights), source.shape).ravel()
    includes, members = source.numbering.includes, None
    if source.groups is not None:
        members = np.eye(int(source.groups.max()) + 1)[np.broadcast_to(source.groups, source.shape).ravel()]
    return positions, weights if includes is None else weights * includes(positions), members


def _without_features(options: SurveyOptions, unwanted: Array) -> SurveyOptions:
    return replace(options, scaling=replace(options.scaling, weights=options.scaling.weights * ~unwanted))


def _without_wild_values(
    source: Source, options: SurveyOptions, summary: StripSummary, positions: Array
) -> Survey | None:
    """The survey without the samples that have wild values, or without the features where many samples have."""
    if not summary.wildest.any():
        return None
    variables = np.searchsorted(np.cumsum(source.widths), summary.features, "right")
    limits = np.array([_limit_of(summary.statistics[:, variables == index]) for index in range(len(source.widths))])
    is_wild, options = (summary.wildest > limits[:, None]).any(axis=0), replace(options, trims_wild=False)
    if not is_wild.any():
        return None
    if is_wild.sum() <= FILL_SHARE * np.count_nonzero(summary.counts):
        kept = positions[~is_wild & (summary.counts > 0)]
        return survey_wide(source.only(kept), options).with_trimmed(int(is_wild.sum()))
    spoilt = summary.features[summary.statistics[Statistic.WILDEST] > limits[variables]]
    if len(spoilt) > FILL_SHARE * len(summary.features):
        raise too_many_wild(f"{is_wild.sum():,} samples, in {len(spoilt):,} features,")
    tamed = survey_wide(source, _without_features(options, np.isin(np.arange(source.n_features), spoilt)))
    changes = {"features_masked": -len(spoilt), "features_dropped": len(spoilt)}
    return replace(tamed, report=tamed.report | {key: tamed.report[key] + by for key, by in changes.items()})


def _limit_of(statistics: Array) -> float:
    """How far out a wild value of one variable must lie.

    Among so many features, some quiet one always has a value that is far out for it alone. So it must be far
    beyond the tame values of the whole field too. Where many features are wild, the others have just missed it.
    """
    edges, is_wild = statistics[Statistic.EDGE], statistics[Statistic.WILDEST] > 0
    return GAP * (edges[is_wild] if is_wild.sum() > FILL_SHARE * len(edges) else edges).max(initial=0)


def _imputer_across_samples(summary: StripSummary, is_sketch: bool, seed: int) -> FactorImputer:
    """Estimates a feature in some samples from the others, given the Gram matrix with its gaps at the mean.

    An entry of that matrix sums over the features that both samples have: about the product of their shares.
    """
    shares = np.maximum(summary.counts / len(summary.features), 1e-3)
    count, lengths = factor_count(int(np.count_nonzero(summary.counts)), len(shares)), summary.lengths / shares
    if is_sketch:
        axes, sizes, _ = np.linalg.svd(summary.product / shares[:, None], full_matrices=False)
        variances, axes = sizes[:count] / np.sqrt(len(sizes)) / shares.mean(), axes[:, :count]
    else:
        covariance = summary.product / shares / shares[:, None]
        np.fill_diagonal(covariance, lengths)
        variances, axes = leading_eigh(partial(np.matmul, covariance), len(shares), count, seed)
    ones = np.ones(len(shares))
    imputer = FactorImputer.of(0 * ones, ones, axes, variances, max(lengths.sum(), 1e-300))
    return replace(imputer, loadings=np.column_stack([imputer.loadings, FREE_MEAN * ones]))


def _decompose(
    summary: StripSummary, reader: StripReader, read: Read | None, noise: float
) -> tuple[Array, Array, Array]:
    """The eigenvalues, the mixtures of the samples that are their axes, and the samples' coordinates along those.

    With `read`, the summary holds a sketch, which more passes refine.
    """
    shares = reader.weights / reader.weights.sum()
    roots = np.sqrt(shares)[:, None]
    if read is None:
        eigenvalues, vectors = descending_eigh(summary.product * roots * roots.T)
        images = summary.product @ (roots * vectors)
    else:
        basis, product = range_of(lambda q: roots * read(reader, roots * q).product, roots * summary.product)
        eigenvalues, rotation = descending_eigh(basis.T @ product)
        vectors, images = basis @ rotation, product @ rotation / np.where(roots > 0, roots, 1)
    real = without_noise(eigenvalues, noise, len(summary.features), int(np.count_nonzero(shares))) > 0
    eigenvalues = eigenvalues[real]
    mixture, coordinates = roots * vectors[:, real] / np.sqrt(eigenvalues), images[:, real] / np.sqrt(eigenvalues)
    if read is None:
        return eigenvalues, mixture, coordinates[first_copies(summary.product)]
    eigenvalues, rotation = descending_eigh(coordinates.T * shares @ coordinates)
    return eigenvalues, mixture @ rotation, coordinates @ rotation


def _lift(strips: Blocks, reader: StripReader, features: Standardiser, mixture: Array, directions: Array) -> Array:
    """The `directions` among the features, in one pass."""
    strips.runner.require_memory(
        3 * 8 * len(features.mean) * directions.shape[1],
        f"A model with {directions.shape[1]:,} directions among {len(features.mean):,} features",
        "Project the data on fewer components (n_components), or coarsen it.",
    )
    is_plain = reader.imputer is None and reader.members is None
    kernel, how = (combine, features) if is_plain else (StripReader.combine, reader)
    lifted = strips.reduce("loadings", kernel, Rows.concatenate, how, mixture @ directions)
    return lifted.values[lifted.ascending_order()]
