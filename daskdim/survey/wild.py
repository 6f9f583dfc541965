"""Finds wild rows: the few that lie so far beyond all others that they would set a scale or an axis.

Sort a feature's deviations from its median. Wild values stand above a gap that the feature's own tail does not
explain. In a tail of index xi, the log of the ratio of the j-th largest value to the next is xi / j times an
exponential variable (Renyi, 1953), and Hill's (1975) estimate of xi comes from the values below the gap. So a heavy
tail needs a wider gap, and a feature with nothing below, such as a rare binary one, has no wild values.
"""

from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Sized, complete_rows, tiles

GAP = 8  # some 30 standard deviations of a Gaussian. Rare groups that are nearer are what the methods look for.
WILD_DEVIATIONS = 30  # the same in standard deviations, where no tail is at hand
FILL_GAP, FILL_SHARE = 100, 1 / 3  # one repeated value this far out is an undeclared fill, also in many rows
MOST_FILLS = 3  # distinct ones in a feature, such as for no data, for saturation and for cloud
CERTAIN_GAP = 1e6  # no measurement has a tail that explains this
ROW_GAP = 1.5  # for a row that is out in most features, if it is flat or also beyond the next gap
MAHALANOBIS_GAP = 30  # garbage among correlated features lies this far out, and a shifted group does not
FEW_SHARE, FEW_ROWS = 0.02, 10  # but never above a tenth of the rows
FALSE_ALARMS = 1e-3  # the chance that a tail of any index shows such a gap in any feature
TAIL_ROWS = 100  # for Hill's estimate, which then errs by a tenth
WHOLE_ELEMENTS = 1 << 22  # a scene of 20,000 pixels in 200 bands, which takes milliseconds to copy
ROUNDING = 1e-4  # of a value: what a decomposition in float32 may leave
EFFECT = 0.1  # rows set a scale if they add this share to a variance
UNSEEN_EFFECT = 0.25  # the same for rows that the sample missed, and so above the error of its variance


def most_wild(n_rows: int) -> int:
    return max(int(FEW_SHARE * n_rows), min(FEW_ROWS, n_rows // 10), 1)


def rows_to_confirm(n_features: int, n_rows: int) -> int:
    """All rows of a small archive, since a sample can skip the rows that would bridge a gap."""
    return n_rows if n_rows * max(n_features, 128) <= WHOLE_ELEMENTS else rows_to_sample(n_features)


def rows_to_sample(n_features: int) -> int:
    """Enough to hold the tails below 2% of wild rows: about a million values, and at most 32 MB of them."""
    width = max(n_features, 1)
    return int(np.clip(max((1 << 20) // width, min(2048, (1 << 22) // width)), 512, 8192))


@dataclass(frozen=True, eq=False)
class Tails:
    """For each of c features: its `centre`, how many of its values are wild, the furthest other value's deviation
    (`edge`), the `variance` of those others, and the `limit` beyond which a deviation is wild."""

    centre: Array
    n_wild: Array
    edge: Array
    variance: Array
    limit: Array

    @staticmethod
    def of(features: Array, n_features: int, thinning: float = 1.0, unit: float = 0.0) -> Tails:
        """From `features` (c, m), with NaN for gaps: m rows of an archive that has `thinning` times as many.

        A feature that is nearly constant has no tail to be judged by. Its level stands in, or a `unit` that all share.
        """
        parts = [_tails(features[tile], n_features, thinning, unit) for tile in tiles(*features.shape)]
        return Tails(*np.concatenate(parts or [np.empty((5, 0))], axis=1))


def _tails(features: Array, n_features: int, thinning: float, unit: float) -> Array:
    ordered, each = np.array(features, order="C"), np.arange(len(features))
    seen, has_gaps = np.full(len(ordered), ordered.shape[1]), not complete_rows(ordered).all()
    if has_gaps:
        ordered[np.isinf(ordered)] = np.nan
        seen -= np.count_nonzero(np.isnan(ordered), axis=1)
    ordered.sort(axis=1)
    centre = np.nan_to_num(ordered[each, np.maximum(seen - 1, 0) // 2])
    signed = _deviations(ordered, centre[:, None])
    deviations = np.abs(signed)
    deviations.sort(axis=1)
    deviations = deviations[:, ::-1]

    count = ordered.shape[1]
    most, most_filled = most_wild(count), max(1, int(FILL_SHARE * count))
    constant = deviations[:, min(most, count - 1)] == 0
    # A rare binary feature that was centred has its other value up to n levels away.
    levels = np.abs(centre[constant], dtype=float) * max(FILL_GAP, GAP * count * thinning)
    stand_in = np.where(unit > 0, FILL_GAP * unit, levels) / GAP
    deviations[constant] = np.maximum(deviations[constant], stand_in[:, None].clip(max=np.finfo(deviations.dtype).max))
    above, below = deviations[:, :most_filled], deviations[:, 1 : most_filled + 1]
    feature, rank = np.nonzero((above / GAP > below) & (below > 0))
    ratio = np.log(above[feature, rank]) - np.log(below[feature, rank])
    suspects, slots = np.unique(feature, return_inverse=True)
    distinct = np.cumsum(above[suspects] != below[suspects], axis=1)[slots, rank]
    is_fill = (distinct <= MOST_FILLS) & (ratio > np.log(FILL_GAP))
    explained = _explained_gap(deviations, feature, rank + 1, n_features, 1.0)
    is_wild = ((rank < most) | is_fill) & (ratio > explained)
    n_wild = np.zeros(len(ordered), int)
    np.maximum.at(n_wild, feature[is_wild], rank[is_wild] + 1)

    edge = deviations[each, n_wild].astype(float)
    with np.errstate(over="ignore", invalid="ignore"):
        limit = edge * np.exp(np.maximum(_explained_gap(deviations, each, n_wild, n_features, thinning), np.log(GAP)))
        halfway = np.sqrt(edge) * np.sqrt(deviations[each, n_wild - 1])
        limit = np.where(n_wild > 0, np.minimum(limit, halfway), np.where(edge > 0, limit, np.inf))
        if n_wild.any():
            signed[np.abs(signed) > limit[:, None]] = 0
        others = np.maximum(seen - n_wild, 1)
        signed = signed.astype(float)
        variance = np.vecdot(signed, signed) / others - (signed.sum(axis=1) / others) ** 2
    return np.array([centre, n_wild, edge, variance, limit])


def _explained_gap(deviations: Array, features: Array, ranks: Array, n_features: int, thinning: float) -> Array:
    """For each of the `features`, the log of the widest gap above its value at `ranks` that its tail explains."""
    count = deviations.shape[1]
    length = int(np.clip(count // 8, 8, TAIL_ROWS))
    places = ranks[:, None] + np.arange(length + 1)
    tail = np.where(places < count, deviations[features[:, None], np.minimum(places, count - 1)], 0)
    size = np.maximum(np.count_nonzero(tail, axis=1) - 1, 0)
    logs = np.log(np.where(tail > 0, tail, 1), dtype=float)
    excess = np.where(tail > 0, logs - logs[np.arange(len(tail)), size, None], 0).sum(axis=1)
    # The excess is a sum of `size` exponentials, which gives this quantile. Ties must not pass for a thin tail.
    surprise = np.log(n_features * thinning / FALSE_ALARMS) / np.sqrt(np.maximum(ranks, 1))
    explained = np.maximum(excess, 1) * np.expm1(surprise / np.maximum(size, 1))
    # Few rows leave the index so uncertain that it would explain anything, even where they are all alike in size.
    is_short = (count <= TAIL_ROWS) & (size >= min(length, count // 2))
    return np.minimum(explained, np.log(np.where(is_short, FILL_GAP * np.sqrt(n_features), CERTAIN_GAP)))


@dataclass(frozen=True, eq=False)
class Fence(Sized):
    """Marks the rows whose `features` lie within `limits` of `centre`.

    With a `scale`, the median of their scaled deviations must also be at most 1.
    """

    features: Array
    centre: Array
    limits: Array
    scale: Array | None = None

    def __call__(self, values: Array) -> Array:
        inside = np.empty(len(values), bool)
        for tile in tiles(len(values), len(self.features)):
            deviations = _deviations(values[tile][:, self.features], self.centre)
            inside[tile] = ~(np.abs(deviations) > self.limits).any(axis=1)
            if self.scale is not None:
                inside[tile] &= 2 * np.count_nonzero(np.abs(deviations) * self.scale > 1, axis=1) <= len(self.scale)
        return inside


def find_fence(
    sample: Array, features: Array, variance: Array, n_rows: int, *, share_unit: bool
) -> tuple[Fence | None, Tails]:
    """What keeps the wild rows out of an archive of `n_rows`, if it has any, and the tails of its `features`.

    `sample` is uniform, and `variance` is that of those features in the whole archive. Features that are not
    standardised `share_unit`.
    """
    sample = sample if len(features) == sample.shape[1] else sample.take(features, axis=1)
    tails = Tails.of(sample.T, len(features), n_rows / len(sample))
    if share_unit and (tails.edge > FILL_GAP * np.median(tails.edge)).any():  # some may be constants with a wild value
        tails = Tails.of(sample.T, len(features), n_rows / len(sample), float(np.median(tails.edge)))
    with np.errstate(over="ignore", invalid="ignore"):
        added = np.where(np.isfinite(variance), variance - tails.variance, np.inf)
        is_seen = (tails.n_wild > 0) & (added > EFFECT * tails.variance)
        # Rows that the sample missed show only in the variance, which says how far out one of them could lie.
        is_unseen = (added > UNSEEN_EFFECT * tails.variance) & (np.sqrt(np.abs(added) * n_rows) > tails.limit)
    wild = is_seen | (is_unseen & (len(sample) < n_rows))
    tame = _tame_rows(sample, wild, tails)
    if 2 * len(tame) < len(sample):  # no few rows, so perhaps each has one of many rare binary features
        wild &= ~_is_centred_binary(tails, variance, n_rows)
        tame = _tame_rows(sample, wild, tails)
    with np.errstate(over="ignore", invalid="ignore"):
        scale = _scale_against_whole_rows(tame, tails) if len(tame) else None
    if scale is not None:
        return Fence(features, tails.centre, np.where(wild, tails.limit, np.inf), scale), tails
    return Fence(features[wild], tails.centre[wild], tails.limit[wild]) if wild.any() else None, tails


def _tame_rows(sample: Array, wild: Array, tails: Tails) -> Array:
    """Those within the limits of the features marked `wild`."""
    return sample[Fence(np.flatnonzero(wild), tails.centre[wild], tails.limit[wild])(sample)] if wild.any() else sample


def _is_centred_binary(tails: Tails, variance: Array, n_rows: int) -> Array:
    """Whether a feature's common value differs only by rounding, and its others are up to n such levels away."""
    level = np.abs(tails.centre)
    return (tails.edge < ROUNDING * level) & (np.sqrt(variance / (GAP * n_rows)) < level)


def too_many_wild(what: str) -> ValueError:
    return ValueError(
        f"{what} hold a wild value, such as an undeclared fill. Mask those values with `where`, or declare them in the "
        "attribute _FillValue, so that they are estimated. To fit them as they are, pass trim=0."
    )


def _scale_against_whole_rows(sample: Array, tails: Tails) -> Array | None:
    """The scale for a `Fence`, if a few rows are far out as a whole, and flat or in a direction that the others avoid.

    A pixel that is saturated in all bands need not be wild in any one of them.
    """
    scale = np.divide(1, np.sqrt(np.abs(tails.variance)), out=np.zeros(len(tails.limit)), where=tails.variance > 0)
    factors = scale.astype(sample.dtype)
    lengths = np.concatenate([_medians(_deviations(sample[t], tails.centre) * factors) for t in tiles(*sample.shape)])
    order = np.argsort(-lengths)
    top = lengths[order[: most_wild(len(sample)) + 1]]
    counts = np.flatnonzero((top[:-1] > ROW_GAP * top[1:]) & (top[1:] > 0)) + 1
    if len(counts) == 0 or len(sample) < 4 * len(scale):  # with fewer rows, each has an axis to itself
        return None
    count, scaled = counts[-1], _deviations(sample[order], tails.centre) * scale
    scaled -= scaled[count:].mean(axis=0)
    variances, axes = np.linalg.eigh(scaled[count:].T @ scaled[count:])
    varying = variances > 1e-10 * variances[-1]  # a rare binary feature is constant among the others
    distances = np.linalg.norm(scaled @ (axes[:, varying] / np.sqrt(variances[varying])), axis=1)
    is_apart = distances[:count].min() > MAHALANOBIS_GAP * distances[count:].max()
    is_flat = len(scale) > 2 and not np.ptp(sample[order[:count]], axis=1).any()  # one value in every feature
    return scale / np.sqrt(top[count - 1] * top[count]) if is_apart or is_flat else None


def _deviations(values: Array, centre: Array) -> Array:
    """With 0 for gaps."""
    with np.errstate(over="ignore"):
        deviations = values - centre.astype(values.dtype)
    return deviations if complete_rows(deviations).all() else np.where(np.isfinite(values), deviations, 0)


def _medians(deviations: Array) -> Array:
    """The size that most of each row's deviations reach."""
    middle = (deviations.shape[1] - 1) // 2
    return np.partition(np.abs(deviations), middle, axis=1)[:, middle]
