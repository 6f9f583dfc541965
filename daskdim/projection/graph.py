"""A sample of rows in memory, and the links from each to its nearest ones, for LPP and the discriminant."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from dask.system import CPU_COUNT

from daskdim.blocks.execution import in_threads
from daskdim.core.rows import Array, Rows
from daskdim.model.fitting import FitInput
from daskdim.neighbours.exact import ExactIndex, TimeWindow
from daskdim.projection.method import ProjectionOptions
from daskdim.projection.nndim.dither import Dither
from daskdim.projection.nndim.information import principal_range
from daskdim.projection.nndim.plan import SAMPLE_ROWS
from daskdim.survey.survey import Survey

if TYPE_CHECKING:
    from scipy.sparse import csr_array

EIGENVALUE = "variance / variance between neighbours"
SEEKS_NEIGHBOURS = True
# A quarter of the rows are searched, within these bounds, so that the fit takes about as long as nnDIM's.
SEARCHED_SHARE, FEWEST_SEARCHED, MOST_SEARCHED = 0.25, 4096, 8192
LARGEST_SEARCH = 1 << 17  # rows that a user may ask for; so many take minutes
REACH, MOST_NEIGHBOURS = 0.3, 150  # neighbours span this share of each axis, which finds a gap among 2 to 5 of them
QUERIES_IN_BATCH = 256  # enough to repay a thread


def take_survey(given: FitInput, options: ProjectionOptions) -> Survey:
    size = _searched_rows(options, given.source.n_samples)
    if size > LARGEST_SEARCH:
        raise ValueError(
            f"queries={options.queries!r} would compare {size:,} rows with each other, and this method allows "
            f"{LARGEST_SEARCH:,}. Lower `queries`, or leave it at 'auto'."
        )
    # One neighbour that a rounding error swaps would change the later rounds.
    return given.survey(
        sample_size=max(size, SAMPLE_ROWS), residual=False, rank=options.rank, is_chaotic=True, draws_gaps=True
    )


@dataclass(frozen=True, eq=False)
class Graph:
    """Distinct `rows` in principal coordinates, in an order that does not depend on the archive's."""

    rows: Rows
    window: TimeWindow
    all_ask: bool

    @staticmethod
    def of(survey: Survey, options: ProjectionOptions) -> Graph:
        size, sample = _searched_rows(options, survey.n_rows), survey.sample
        sample = _distinct(sample, survey)
        if len(sample) > size:
            sample = sample.take(_evenly(len(sample), size))
        if survey.moments is not None:
            k = int(np.log(len(sample))) + 1
            dither = Dither.of(
                sample.take(_shuffled(len(sample))), survey.standardiser, len(sample), k, survey.options.seed
            )
            sample = sample if dither is None else dither(sample)
        rows = survey.standardiser.encode_rows(sample, float)
        rows = rows.with_values(rows.values @ principal_range(survey.spectrum)[1])
        return Graph(rows, options.window, options.queries != "auto")

    @property
    def fewest_neighbours(self) -> int:
        """In few dimensions, the very nearest rows are as near along one axis as along any other, gap or not."""
        count, rank = self.rows.values.shape
        return int(np.clip(count * REACH**rank, 1, MOST_NEIGHBOURS))

    def links(self, coordinates: Array, k: int, n_queries: int) -> csr_array:
        """From `n_queries` rows, or all, to the k nearest in these `coordinates`, with the queries' weights."""
        from scipy.sparse import csr_array

        count = len(self.rows)
        index = ExactIndex(self.rows.with_values(coordinates), self.window)
        asking, k = _evenly(count, count if self.all_ask else min(n_queries, count)), max(1, min(k, count // 2))
        batches = map(index.rows.take, np.array_split(asking, min(CPU_COUNT, -(-len(asking) // QUERIES_IN_BATCH))))
        targets = np.concatenate(in_threads(lambda batch: index.search(batch, k).targets, batches)).ravel()
        starts, targets = asking.repeat(k)[targets >= 0], targets[targets >= 0]
        if not len(targets):
            raise ValueError("Too few rows differ from each other to have neighbours. Use method='pca'.")
        return csr_array((self.rows.weights_or_ones()[starts], (starts, targets)), (count, count))


def _searched_rows(options: ProjectionOptions, n_rows: int) -> int:
    if options.queries == "auto":
        return int(np.clip(SEARCHED_SHARE * n_rows, FEWEST_SEARCHED, MOST_SEARCHED))
    return n_rows if options.queries == "all" else min(n_rows, int(options.queries))


def _distinct(sample: Rows, survey: Survey) -> Rows:
    """The sample by rising distance from the mean, without exact copies, which show no direction."""
    values = survey.standardiser.encode_rows(sample, float).values
    lengths = (np.vecdot(values, values) / survey.spectrum.trace).round(10)
    order = np.lexsort((sample.positions, lengths))
    tied = np.flatnonzero(np.diff(lengths[order]) == 0)
    copies = tied[(values[order[tied]] == values[order[tied + 1]]).all(axis=1)] + 1
    return sample.take(np.delete(order, copies))


def _evenly(count: int, size: int) -> Array:
    return (np.arange(size) * 2 + 1) * count // (2 * size)


def _shuffled(count: int) -> Array:
    return np.random.default_rng(0).permutation(count)
