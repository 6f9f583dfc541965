"""The survey by blocks of rows: one pass, and another only where wild rows or gaps change which values count."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from daskdim.blocks.blocks import Blocks
from daskdim.blocks.execution import on_one_core
from daskdim.blocks.source import KEPT_BYTES, Source
from daskdim.core.imputers import CovarianceImputer, FactorImputer, Imputer, factor_count
from daskdim.core.moments import GroupedMoments, Moments
from daskdim.core.rows import Array, Rows, tiles
from daskdim.core.spectrum import Spectrum, leading_eigh, without_noise
from daskdim.core.standardiser import Standardiser
from daskdim.survey import survey
from daskdim.survey.estimation import fit_imputer
from daskdim.survey.fills import find_customary_fill, find_margin
from daskdim.survey.gaps import Missing, fewest_known, require_rows
from daskdim.survey.groups import Centring, centred, groups_of
from daskdim.survey.summary import Summariser, Summary, fill_with
from daskdim.survey.survey import (
    Route,
    Survey,
    SurveyOptions,
    reduced_spectrum,
    scaled_variances,
    sketch_report,
    with_factors,
)
from daskdim.survey.wild import Fence, Tails, find_fence, rows_to_confirm, rows_to_sample, too_many_wild

SPARE_SAMPLES = 8  # on a cluster, blocks send this many samples in all: enough unless 7/8 of the archive is masked
SMALL_SQUARE = 1000  # below this side, a decomposition gains less from threads than their spinning costs the next pass


def survey_tall(source: Source, options: SurveyOptions, tails: Tails | None = None) -> Survey:
    """`tails` are those of a first look, after which the source was rid of its wild rows."""
    blocks = Blocks.of([source], options.progress)
    reader = _first_reader(source, blocks, options)
    is_reread = source.n_samples > options.sample_size > 0
    summary, blocks = _summarise(blocks, reader, KEPT_BYTES / source.bytes_to_keep if is_reread else 0)
    census = summary.census
    policy, columns = census.choose(options.missing)
    require_rows(summary.used, source.n_samples)

    if options.trims_wild and tails is None:
        fence: Callable[[Array], Array] | None
        if (fence := _find_fill(summary.sample.values, columns, is_image=len(source.shape) > 1)) is None:
            fence, tails = _find_wild(summary, columns, options)
        if fence is not None:
            del blocks  # with the rows that it keeps in memory
            tamed = survey_tall(source.keeping(fence), options, tails)
            return tamed.with_trimmed(tamed.report["rows_masked"] - (source.n_samples - census.rows))

    reader = replace(reader, columns=columns, fewest_known=fewest_known(options.missing, int(columns.sum())))
    offsets, imputer = np.zeros((reader.n_groups, source.n_features)), None
    if census.has_gaps and policy != "omit":
        summary, offsets, imputer = _summarise_gaps(blocks, source, reader, summary, policy)
        require_rows(summary.used, source.n_samples)
    moments, sample = summary.moments.within, summary.sample.take(slice(options.sample_size))
    features = _standardiser(summary, options, columns, imputer)
    features = replace(features, fill=policy == "mean", wild_beyond=_wild_beyond(tails, moments))
    # Where the archive has no gap to estimate, its passes need not look for any.
    draw_seed = options.seed + 1 if options.draws_gaps else None
    for_passes = replace(features, imputer=features.imputer if imputer else None, draw_seed=draw_seed)

    if (lookup := groups_of(source)) is not None:
        last = _offsets(summary.moments, columns)
        features, source = replace(features, offsets=offsets + last), centred(source, offsets + last)
        blocks, sample = blocks.changed("centre", Centring(lookup, offsets + last)), Centring(lookup, last)(sample)

    scaling = options.scaling.take(columns)
    n_varying = scaling.count_varying(moments.mean, moments.variance)
    report = census.report(policy, columns, source.n_samples, summary.used, summary.gaps)
    if reader.cross:
        decompose = partial(on_one_core, Spectrum.of) if len(moments.mean) < SMALL_SQUARE else Spectrum.of
        spectrum, basis = decompose(moments, scaling), None
    else:
        eigenvalues, basis, trace = _leading_axes(blocks, for_passes, moments, options)
        directions = min(n_varying, moments.count - 1)
        spectrum = reduced_spectrum(eigenvalues, trace, directions, len(basis), options.residual)
        for_passes, report = (
            for_passes.reduced(basis, residual=options.residual),
            report | sketch_report(eigenvalues, trace),
        )
        if options.estimates_gaps:
            features = with_factors(
                features, basis[:, : factor_count(moments.count, len(eigenvalues))], eigenvalues, trace
            )
    route: Route = "tall" if basis is None else "sketch"
    return Survey(
        source=source,
        options=options,
        route=route,
        n_rows=moments.count,
        blocks=blocks,
        standardiser=for_passes,
        spectrum=spectrum,
        sample=sample,
        features=features,
        lift=np.array if basis is None else partial(np.matmul, basis),
        n_varying=n_varying,
        report=report | {"route": route},
        variances=scaled_variances(scaling, moments.mean, moments.variance),
        moments=moments if basis is None else None,
    )


def _first_reader(source: Source, blocks: Blocks, options: SurveyOptions) -> Summariser:
    width = int(np.count_nonzero(options.scaling.weights))
    cross = width <= survey.LARGEST_SQUARE
    n_groups = 1 if source.groups is None else int(source.groups.max()) + 1
    omits = options.missing in ("omit", "raise")
    size = max(options.sample_size, 0 if omits else rows_to_sample(width))
    size = max(size, rows_to_confirm(width, source.n_samples) if options.trims_wild else 0)
    side = width if cross else options.sketch_rank(width)
    blocks.runner.require_memory(
        8 * (12 * width * (side + n_groups) + source.n_features * min(size, source.n_samples)),
        f"A fit of {source.n_samples:,} samples with {width:,} features" + f" in {n_groups:,} groups" * (n_groups > 1),
        "Select or coarsen the features.",
    )
    return Summariser(
        options.scaling.weights > 0,
        size,
        options.seed,
        cross,
        quick=options.is_quick(source),
        fewest_known=None if omits else 1,
        quota=1.0 if blocks.runner.client is None else min(1.0, SPARE_SAMPLES * size / source.n_samples),
        groups=groups_of(source),
        n_groups=n_groups,
    )


def _summarise(blocks: Blocks, reader: Summariser, share_kept: float = 0) -> tuple[Summary, Blocks]:
    merge = partial(Summariser.merge, replace(reader, fill=reader.fill and np.array, groups=None))  # all it needs
    summary, blocks = blocks.reduce_and_keep(share_kept, "moments", Summariser.__call__, merge, reader)
    return (summary, blocks) if reader.has_whole_sample(summary) else _summarise(blocks, replace(reader, quota=1.0))


def _find_fill(sample: Array, columns: Array, *, is_image: bool) -> Callable[[Array], Array] | None:
    """A margin holds no measurement, and so may be of any size. Other rows with a fill would be lost with it."""
    if (margin := find_margin(sample, np.flatnonzero(columns), is_image=is_image)) is not None:
        return margin
    fence = find_customary_fill(sample, np.flatnonzero(columns))
    _require_most_rows(fence, sample)
    return fence


def _find_wild(summary: Summary, columns: Array, options: SurveyOptions) -> tuple[Fence | None, Tails]:
    """From a quick look at a part of the sample, and from a full one if that finds any."""
    features, variance = np.flatnonzero(columns), summary.marginals.variance[columns]
    few, many = rows_to_sample(len(features)), rows_to_confirm(len(features), summary.used)
    find = partial(find_fence, share_unit=not options.scaling.standardize)
    fence, tails = find(summary.sample.values[:few], features, variance, summary.used)
    if fence is not None and len(summary.sample) >= many > few:
        fence, tails = find(summary.sample.values, features, variance, summary.used)
    _require_most_rows(fence, summary.sample.values)
    return fence, tails


def _require_most_rows(fence: Callable[[Array], Array] | None, sample: Array) -> None:
    if fence is not None and (share := 1 - fence(sample).mean()) > 0.5:
        raise too_many_wild(f"About {share:.0%} of the samples")


def _standardiser(summary: Summary, options: SurveyOptions, columns: Array, imputer: Imputer | None) -> Standardiser:
    """With an imputer from all rows' covariance, unless the `imputer` of the fit had to do with factors."""
    moments = summary.moments.within
    scale = options.scaling.take(columns).factors(moments.mean, moments.variance)
    if options.estimates_gaps and moments.scatter.ndim == 2 and not isinstance(imputer, FactorImputer):
        imputer = CovarianceImputer(moments.mean, moments.covariance, int(summary.seen[columns].min()))
    least = fewest_known(options.missing, len(scale))
    return Standardiser(columns, moments.mean, scale, imputer=imputer, fewest_known=least)


def _summarise_gaps(
    blocks: Blocks, source: Source, reader: Summariser, summary: Summary, policy: Missing
) -> tuple[Summary, Array, Imputer | None]:
    """The summary with the gaps dropped or filled, the groups' offsets that its rows lack, and the imputer."""
    columns, lookup = reader.columns, groups_of(source)
    sample, offsets = summary.sample, np.zeros((reader.n_groups, len(columns)))
    if lookup is not None:  # a fill is right only among centred rows, so start from the sample's means
        offsets = _sampled_offsets(sample, lookup(sample.positions), summary.marginals.mean, reader.n_groups)
        blocks, sample = blocks.changed("centre", Centring(lookup, offsets)), Centring(lookup, offsets)(sample)
    if policy != "estimate":
        reader = replace(reader, fill=partial(fill_with, summary.marginals.mean[columns]))
        return _summarise(blocks, reader)[0], offsets, None

    sample = sample.take(slice(rows_to_sample(int(columns.sum()))))
    sample = sample.with_values(sample.values[:, columns])
    sample = sample.take(np.count_nonzero(np.isfinite(sample.values), axis=1) >= (reader.fewest_known or 1))
    require_rows(len(sample), source.n_samples)
    imputer, lacking = fit_imputer(sample, int(summary.seen[columns].min()), cross=reader.cross)
    summary = _summarise(blocks, replace(reader, fill=imputer))[0]
    moments = summary.moments
    lacking = np.diag(lacking) if lacking.ndim < moments.scatter.ndim else lacking
    moments = replace(moments, scatter=moments.scatter + moments.weights.sum() * lacking)
    return replace(summary, moments=moments), offsets, imputer


def _sampled_offsets(sample: Rows, groups: Array, mean: Array, n_groups: int) -> Array:
    known = np.isfinite(sample.values)
    totals, weights = np.zeros((2, n_groups, len(mean))), sample.weights_or_ones()[:, None]
    np.add.at(totals[0], groups, np.where(known, sample.values - mean, 0) * weights)
    np.add.at(totals[1], groups, known * weights)
    return totals[0] / np.where(totals[1] > 0, totals[1], 1)


def _offsets(moments: GroupedMoments, columns: Array) -> Array:
    offsets = np.zeros((len(moments.weights), len(columns)))
    offsets[:, columns] = moments.means - moments.within.mean
    offsets[moments.weights == 0] = np.nan
    return offsets


def _wild_beyond(tails: Tails | None, moments: Moments) -> Array:
    beyond = np.full(len(moments.mean), np.inf)
    if tails is not None and len(tails.limit) == len(beyond):
        np.divide(tails.limit, np.sqrt(moments.variance), out=beyond, where=moments.variance > 0)
    return beyond


def _leading_axes(
    blocks: Blocks, standardiser: Standardiser, moments: Moments, options: SurveyOptions
) -> tuple[Array, Array, float]:
    """The leading eigenvalues and principal axes, from a randomised SVD, and the total variance."""
    width = len(moments.mean)

    def multiply(sketch: Array) -> Array:
        return blocks.reduce("sketch", _scatter_times, partial(np.sum, axis=0), standardiser, sketch) / moments.weight

    eigenvalues, basis = leading_eigh(multiply, width, options.sketch_rank(width), options.seed)
    rounding = options.scaling.take(standardiser.columns).noise(moments.mean, moments.variance) @ basis**2
    real = without_noise(eigenvalues, rounding, width, moments.count) > 0
    return eigenvalues[real], basis[:, real], float(moments.variance @ standardiser.scale**2)


def _scatter_times(standardiser: Standardiser, sketch: Array, rows: Rows) -> Array:
    product = np.zeros_like(sketch)
    for tile in tiles(*rows.values.shape, least=1024):
        scaled = standardiser.encode_rows(rows.take(tile), float)
        product += scaled.values.T @ (scaled.values @ sketch * scaled.weights_or_ones()[:, None])
    return product
