"""Approximate neighbours from the k-means cells around each query.

A query visits its own cell, and each cell whose wall is within `reach` times its search radius.
A reach of 1 misses nothing. In many dimensions a far smaller one finds most neighbours, so it is
chosen from the recall measured on a sample.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from daskdim.core.compiling import read_only
from daskdim.core.kmeans import lloyd
from daskdim.core.rows import Array, Rows, Sized, by_column, tiles
from daskdim.core.spectrum import Spectrum
from daskdim.neighbours.compiled import NO_ROW, nearest_centres, sort_by_cell
from daskdim.neighbours.exact import NO_WINDOW, Neighbours, TimeWindow, first_of_copies
from daskdim.neighbours.scan import scan_cells
from daskdim.neighbours.vectors import HEIGHT, LANES

AUDIT_ROWS = 512  # rows of the sample on which recall is measured; the centres never see them
ROWS_PER_CENTRE = 48  # that k-means is run on; FAISS asks for at least 39
CHEAP_WORK = 1.5e10  # multiplications that take a fraction of a second, and so are not worth saving
PAIR_OVERHEAD = 16  # testing a pair of rows costs about as much as multiplying so many more features
MOST_CELLS = 2048  # the table of the gaps between their centres then takes 16 MB


@dataclass(frozen=True, eq=False)
class Lists(Sized):
    """For each cell c, the indices `entries[starts[c]:starts[c + 1]]`."""

    entries: Array
    starts: Array

    @staticmethod
    def of(cells: Array, entries: Array, count: int) -> Lists:
        return Lists(*sort_by_cell(cells.astype(np.int32, copy=False), entries.astype(np.int32), count))


@dataclass(frozen=True, eq=False)
class Shortlists:
    """Each query's `k` best rows so far, as descending `keys`: the bits of the squared distance, then the row.

    Free entries come first. Negative ones pad each list to whole vectors and one more, which for a long list
    is the complement of the number that are free.
    """

    keys: Array
    k: int

    @staticmethod
    def within(bounds: Array, k: int) -> Shortlists:
        """Empty lists that admit no row beyond the squared distances `bounds`."""
        keys = np.empty((len(bounds), -(-k // LANES) * LANES + 1), np.int64)
        keys[:, k:] = ~k
        keys[:, :k] = bounds.astype(np.float32).view(np.int32).astype(np.int64)[:, None] << 32 | NO_ROW
        return Shortlists(keys, k)

    @property
    def bounds(self) -> Array:
        """The squared distance that a row must beat."""
        return distances_in(self.keys[:, 0])

    @property
    def has_any(self) -> Array:
        return self.keys[:, self.k - 1] & NO_ROW != NO_ROW

    def found(self) -> Neighbours:
        keys = self.keys[:, self.k - 1 :: -1]
        targets = keys.astype(np.int32).astype(np.int64)  # NO_ROW becomes -1
        return Neighbours(np.where(targets < 0, np.float32(np.inf), distances_in(keys)), targets)


def distances_in(keys: Array) -> Array:
    return (keys >> 32).astype(np.int32).view(np.float32)


@dataclass(frozen=True, eq=False)
class Cells(Sized):
    """The cells around `centres` (c, m), which lie in the span of the leading `axes` (p, m).

    The coordinates of a row are (row - `origin`) * `scale`.
    """

    axes: Array
    centres: Array
    reach: float = 1.0
    origin: Array | float = 0.0
    scale: Array | float = 1.0

    @staticmethod
    def fit(sample: Array, spectrum: Spectrum, count: int) -> Cells:
        """A few rounds of k-means on a sample in random order, in float64 so that it is repeatable."""
        count = max(1, min(count, MOST_CELLS, len(sample) // 32))
        shares = np.cumsum(spectrum.eigenvalues) / spectrum.eigenvalues.sum()
        fewest = max(8, 2 * np.log2(count) - 6)  # more cells can use more axes. These figures were the fastest tried.
        leading = int(np.clip(np.searchsorted(shares, 0.8) + 1, fewest, 48))
        axes = spectrum.axes[:, : min(leading, spectrum.rank)]
        points = sample[AUDIT_ROWS if len(sample) > 2 * AUDIT_ROWS else 0 :][: ROWS_PER_CENTRE * count] @ axes

        def assign(centres: Array) -> Array:
            return Cells(np.eye(axes.shape[1]), centres).homes(points)

        centres, homes = lloyd(points, np.ones(len(points)), points[:count], assign, 6)
        return Cells(axes, centres[np.unique(homes)])

    def __len__(self) -> int:
        return len(self.centres)

    def homes(self, values: Array) -> Array:
        """The cell that each row lies in."""
        homes = np.empty(len(values), np.int32)
        targets = read_only(np.pad(self._targets.astype(values.dtype), ((0, -len(self) % HEIGHT), (0, 0)), "edge"))
        for tile, points in self._points(values, values.shape[1]):
            homes[tile] = nearest_centres(points, targets)
        return homes

    def walls(self, values: Array, homes: Array) -> Iterator[tuple[slice, Array]]:
        """In tiles, the distance from each row to the wall between its home and each cell."""
        targets = self._targets.T.astype(values.dtype)
        for tile, points in self._points(values, 4 * len(self)):
            ranks = np.column_stack([points, np.ones(len(points), points.dtype)]) @ targets
            ranks -= ranks[np.arange(len(ranks)), homes[tile], None]
            ranks *= self._inverse_gaps[homes[tile]]
            yield tile, ranks

    def visits(self, values: Array, homes: Array, radii: Array, *, at_home: bool) -> Lists:
        """The rows that visit each cell, given their squared search `radii`."""
        limits = self.reach * np.sqrt(radii) * 1.001
        pairs = [np.empty(0, np.intp)]
        for tile, walls in self.walls(values, homes):
            near = walls <= limits[tile, None]
            near[np.arange(len(near)), homes[tile]] = at_home
            pairs.append(np.flatnonzero(near) + tile.start * len(self))
        visitors, cells = np.divmod(np.concatenate(pairs), len(self))
        return Lists.of(cells, visitors, len(self))

    def _points(self, values: Array, width: int) -> Iterator[tuple[slice, Array]]:
        """The rows' coordinates along the axes, in tiles for rows of this `width`."""
        axes = (self.axes.T * self.scale).T
        single, start = axes.astype(values.dtype), (self.origin * axes.T).sum(axis=1).astype(values.dtype)
        for tile in tiles(len(values), width, least=256):
            points = values[tile] @ single
            yield tile, by_column(np.subtract, points, start, points)

    @property
    def _targets(self) -> Array:
        """A row for each centre. Its product with (x, 1) is half their squared distance, less a constant for x."""
        return np.column_stack([-self.centres, np.vecdot(self.centres, self.centres) / 2])

    @cached_property
    def _inverse_gaps(self) -> Array:
        # For the usual few hundred cells, importing `cdist` would take longer than this.
        gaps = np.array([np.linalg.norm(self.centres - centre, axis=1) for centre in self.centres])
        return np.divide(1, gaps, out=np.zeros_like(gaps), where=gaps > 1e-30).astype(np.float32)

    def __getstate__(self) -> dict[str, object]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # without the large cache


@dataclass(frozen=True, eq=False)
class CellIndex(Sized):
    """float32 `rows` by ascending position, so that ties go to the first, listed by the cell that they lie in."""

    cells: Cells
    rows: Rows
    members: Lists
    window: TimeWindow = NO_WINDOW

    @staticmethod
    def of(cells: Cells, rows: Rows, k: int, homes: Array | None = None, window: TimeWindow = NO_WINDOW) -> CellIndex:
        """An index for searches of up to `k` neighbours."""
        order = rows.ascending_order()
        rows = rows.take(order)
        homes = cells.homes(rows.values) if homes is None else homes[order]
        kept = np.ones(len(rows), bool)
        crowded = np.bincount(homes, minlength=len(cells)) > max(1024, len(rows) // 32, 8 * len(rows) // len(cells))
        if crowded.any():
            suspects = np.flatnonzero(crowded[homes])
            kept[suspects] = first_of_copies(rows.take(suspects), k + window.size, cells.origin, cells.scale)
        return CellIndex(cells, rows, Lists.of(homes[kept], np.flatnonzero(kept), len(cells)), window)

    def search(self, queries: Rows, k: int) -> Neighbours:
        homes, best = self.search_homes(queries, k)
        return self.scan(queries, self.cells.visits(queries.values, homes, best.bounds, at_home=False), best).found()

    def search_homes(self, queries: Rows, k: int) -> tuple[Array, Shortlists]:
        """Each query's cell and its neighbours there. The k-th of them sets its search radius."""
        homes = self.cells.homes(queries.values)
        visits = Lists.of(homes, np.arange(len(queries)), len(self.cells))
        return homes, self.scan(queries, visits, Shortlists.within(np.full(len(queries), np.inf), k))

    def scan(self, queries: Rows, visits: Lists, best: Shortlists) -> Shortlists:
        """Improve `best`, in place, with the rows of the cells visited."""
        inputs = (
            *(self.rows.values, self.rows.positions, self.members.entries, self.members.starts),
            *(queries.values, queries.positions, visits.entries, visits.starts),
            np.full(queries.values.shape[1], self.cells.scale, np.float32),
            np.array(self.window, np.int64),
        )
        scan_cells(*map(read_only, inputs), best.keys)
        return best

    def calibrated(self, sample: Rows, k: int, k_true: int, wanted: float, load: float) -> tuple[CellIndex, float]:
        """The index with a reach that finds the share `wanted` of the `k_true` nearest, and that recall.

        The radius comes from `k` neighbours. In the job, each row of this index stands for `load` pairs of a
        query and a row.
        """
        reach, recall = self.audit(sample.take(slice(AUDIT_ROWS)), k, k_true).calibrate(self.cells, wanted, load)
        return replace(self, cells=replace(self.cells, reach=reach)), recall

    def audit(self, queries: Rows, k: int, k_true: int) -> Audit:
        """Find the `k_true` nearest without missing any, and the radii that `k` neighbours at home would set."""
        truth = replace(self, cells=replace(self.cells, reach=1.0)).search(queries, k_true)
        radii, found = self.search_homes(queries, k)[1].bounds, truth.targets >= 0
        true_cells = np.zeros(truth.targets.shape, np.int32)
        true_cells[found] = self.cells.homes(self.rows.values[truth.targets[found]])
        return Audit(queries.values, truth.distances, true_cells, radii, np.diff(self.members.starts))


@dataclass(frozen=True, eq=False)
class Audit(Sized):
    """For a few `queries`, the squared `distances` and the `cells` of their true neighbours, and their squared `radii`.

    `sizes` counts the rows of each cell.
    """

    queries: Array
    distances: Array
    cells: Array
    radii: Array
    sizes: Array

    @staticmethod
    def merge(parts: Sequence[Audit]) -> Audit:
        """Of the same queries, in indexes that each hold the rows of other cells."""
        distances, cells = np.hstack([part.distances for part in parts]), np.hstack([part.cells for part in parts])
        nearest = np.argsort(distances, axis=1, kind="stable")[:, : parts[0].distances.shape[1]]
        distances, cells = np.take_along_axis(distances, nearest, 1), np.take_along_axis(cells, nearest, 1)
        radii, sizes = np.min([part.radii for part in parts], axis=0), np.sum([part.sizes for part in parts], axis=0)
        return Audit(parts[0].queries, distances, cells, radii, sizes)

    def calibrate(self, cells: Cells, wanted: float, load: float) -> tuple[float, float]:
        """The least reach that finds the share `wanted` of the neighbours, or more if that is cheap, and its recall."""
        walls = np.concatenate([walls for _, walls in cells.walls(self.queries, cells.homes(self.queries))])
        needs = np.clip(walls / np.maximum(np.sqrt(self.radii[:, None]), 1e-30), 0, 1)  # the reach to visit each cell
        needed = np.take_along_axis(needs, self.cells, axis=1) * np.isfinite(self.distances)
        costs = self.sizes * load * (self.queries.shape[1] + PAIR_OVERHEAD)

        def work(reach: float) -> float:
            return float(np.mean(needs < reach, axis=0) @ costs)

        least = 1.0 if wanted == 1 else max(float(np.quantile(needed, wanted, method="higher")), 1e-3)
        affordable = max(CHEAP_WORK, 1.1 * work(least))
        reach = next((r for r in np.geomspace(1, least, 12)[:-1] if work(r) <= affordable), least)
        return float(reach), float(np.mean(needed <= reach))


def cell_count(n_rows: int, n_queries: int, k: int) -> int:
    """More cells make each query cheaper and each row dearer. A query's own must hold well over its k neighbours."""
    return int(min(0.6 * np.sqrt(n_rows), 2 * np.sqrt(n_queries), n_rows / (8 * k)))
