import dask
import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import NearestNeighbors
from support import CountedReads, clustered, overlap, table

from daskdim.core.rows import Rows, draw
from daskdim.neighbours import probing, vectors
from daskdim.neighbours.cells import CellIndex, Cells, Lists
from daskdim.neighbours.exact import ExactIndex, TimeWindow
from daskdim.projection.nndim.plan import MOST_CANDIDATES, Plan
from daskdim.survey import tall


def numbered(values):
    return Rows(values, np.arange(len(values)))


@given(st.integers(1, 70), st.integers(1, 40) | st.integers(60, 200), st.integers(1, 9))
def test_exact_and_full_reach_searches_agree_with_scikit_learn(width, k, n_cells):
    values = np.random.default_rng(width).standard_normal((700, width)).astype("f4")
    distances = NearestNeighbors(n_neighbors=k, algorithm="ball_tree").fit(values).kneighbors()[0]
    rows = numbered(values)
    for index in ExactIndex(rows), CellIndex.of(Cells(np.eye(width), values[:n_cells].astype(float)), rows, k):
        found = index.search(rows, k)
        assert_allclose(np.sqrt(found.distances), distances, rtol=1e-5)
        assert_allclose(np.linalg.norm(values[found.targets] - values[:, None], axis=2), distances, rtol=1e-5)


@given(st.integers(1, 40), st.integers(1, 50), st.sampled_from(["f4", "f8"]))
def test_a_row_lies_in_the_cell_of_its_nearest_centre(width, n_cells, dtype):
    rng = np.random.default_rng([width, n_cells])
    values, centres = rng.standard_normal((101, width)).astype(dtype), rng.standard_normal((n_cells, width))
    origin, scale = rng.standard_normal(width), rng.uniform(0.5, 2, width)
    distances = np.linalg.norm(((values - origin) * scale)[:, None] - centres, axis=2)
    homes = Cells(np.eye(width), centres, origin=origin, scale=scale).homes(values)
    assert_allclose(distances[np.arange(101), homes], distances.min(axis=1), atol=1e-3)


@given(st.permutations(range(5)), st.integers(2, 90))
def test_winners_hold_the_nearest_rows_whatever_the_order_of_blocks(order, k):
    rng = np.random.default_rng(k)
    rows = numbered(rng.integers(6, size=(400, 3)).astype("f4"))  # with many ties
    origin, scale = np.array([1, 2, 3], "f4"), np.array([1, 2, 0.5], "f4")
    cells, queries = Cells(np.eye(3), np.zeros((1, 3)), origin=origin, scale=scale), rows.take(slice(30))
    probes = probing.Probes(cells, queries, Lists.of(np.zeros(30), np.arange(30), 1), np.full(30, np.inf), k)
    winners = probing.Winners(probes, keep=True)
    for block in order:
        winners.search(rows.take(slice(80 * block, 80 * block + 80)))
    coordinates = (rows.values - origin) * scale
    squares = ((coordinates[:30, None] - coordinates) ** 2).sum(axis=2) + np.where(np.eye(30, 400), np.inf, 0)
    nearest = np.argsort(squares, axis=1, kind="stable")[:, :k]
    assert_array_equal(winners.best().targets, nearest)
    assert_array_equal(winners.coordinates(slice(10, 30)), coordinates[nearest[10:].ravel()])


@given(st.integers(0, 2), st.integers(0, 40), st.integers(1, 30))
def test_rows_of_one_place_within_a_time_window_are_not_neighbours(axis, steps, k):
    shape, rng = (5, 60, 3), np.random.default_rng(steps)
    positions = rng.permutation(900)[:800]
    rows = Rows(rng.standard_normal((*shape, 4)).cumsum(axis).reshape(-1, 4).astype("f4")[positions], positions)
    apart = np.abs([index[:, None] - index for index in np.unravel_index(positions, shape)])
    barred = (apart[axis] <= steps) & (apart.sum(axis=0) == apart[axis])
    squares = np.where(barred, np.inf, ((rows.values[:, None] - rows.values) ** 2).sum(axis=2))
    window, cells = TimeWindow((180, 3, 1)[axis], shape[axis], steps), Cells(np.eye(4), rng.standard_normal((5, 4)))
    for index in ExactIndex(rows, window), CellIndex.of(cells, rows, k, window=window):
        assert_allclose(index.search(rows, k).distances, np.sort(squares, axis=1)[:, :k], rtol=1e-5)


@numba.njit
def vector_near_pairs(rows, row_terms, row, panels, query_terms, panel):
    return vectors.near_pairs(rows, row_terms, row, panels, query_terms, panel)


@numba.njit
def vector_lowest_products(rows, panels, out, panel):
    vectors.lowest_products(rows, panels, out, panel)


@given(st.integers(1, 40), st.integers(0, 4), st.integers(0, 1))
def test_the_vector_kernels_equal_their_plain_versions(words, row, panel):
    """Small integers and powers of two, so that nothing is rounded and some comparisons tie."""
    rng, lanes = np.random.default_rng([words, row]), vectors.LANES
    rows, panels = (
        rng.integers(-5, 6, shape, np.int16).view(np.int32) for shape in ((8, 2 * words), (2, words, 2 * lanes))
    )
    row_terms, query_terms = ((2.0 ** rng.integers(-2, 3, shape)).astype("f4") for shape in ((8, 2), (2, 2, lanes)))
    query_terms[:, 1, -1] = row_terms[-1, 1] = np.nan
    inputs = rows, row_terms, row, panels, query_terms, panel
    assert vector_near_pairs(*inputs) == vectors.plain_near_pairs(*inputs)
    centres, points = (rng.integers(-3, 4, shape).astype("f4") for shape in ((4 + 4 * row, words), (1, words, lanes)))
    fast, plain = np.zeros((2, 2, 1, lanes), np.int32)
    vector_lowest_products(centres, points, fast, panel)
    vectors.plain_lowest_products(centres, points, plain, panel)
    assert_array_equal(fast, plain)


def test_ties_go_to_the_first_row_of_the_archive():
    rows = Rows(np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]], "f4"), np.array([2, 9, 7, 1, 5]))
    for index in ExactIndex(rows), CellIndex.of(Cells(np.eye(2), np.array([[-1.0, 0], [1, 0]])), rows, 3):
        assert index.search(rows.take(slice(1)), 3).by_position(index.rows).targets.tolist() == [[1, 5, 7]]


@pytest.mark.parametrize(("steps", "used"), [(10, "pynndescent"), (100, "cells")])
def test_a_graph_is_searched_outside_the_time_window(monkeypatch, rng, steps, used):
    plan_of, window = Plan.of, TimeWindow(1, 1200, steps)
    monkeypatch.setattr(Plan, "of", lambda *arguments: plan_of(*arguments[:6], window))
    walk = table(rng.standard_normal((1200, 6)).cumsum(axis=0))
    exact, model = (walk.dim.fit_projection("sample", neighbors=name) for name in ("exact", "pynndescent"))
    assert model.report["neighbors"] == used
    assert_allclose(model.information, exact.information, atol=0.02 * float(exact.information.max()))


@given(st.permutations(range(6)))
def test_a_draw_does_not_depend_on_the_order_of_merging(order):
    rows = numbered(np.arange(600.0)[:, None])
    parts = [draw([rows.take(slice(100 * part, 100 * part + 100))], 50, 3) for part in order]
    merged = draw([draw(parts[:2], 50, 3), draw(parts[2:], 50, 3)], 50, 3)
    assert_array_equal(merged.positions, draw([rows], 50, 3).positions)


@pytest.fixture(scope="module")
def one_cluster_to_a_chunk():
    values, labels = clustered(20_000, 12)
    data = table(values[np.argsort(labels)].astype("f4"), (tuple(np.bincount(labels)), 12))
    return data, data.dim.fit_projection("sample", neighbors="exact").components[:2]


@pytest.mark.parametrize("queries", ["auto", 4000, "all"])
@pytest.mark.parametrize("neighbors", ["cells", "pynndescent"])
def test_approximate_searches_find_the_exact_axes(one_cluster_to_a_chunk, queries, neighbors):
    data, exact = one_cluster_to_a_chunk
    model = data.dim.fit_projection("sample", queries=queries, neighbors=neighbors)
    assert overlap(model.components[:2], exact) > 0.99
    assert model.report["neighbors"] == neighbors and 0.9 <= model.report["recall"] <= 1


@pytest.mark.parametrize("estimator", ["robust", "paper"])
def test_kept_rows_give_the_same_sums_as_another_pass(monkeypatch, estimator):
    values = clustered(60_000, 10)[0].astype("f4")
    values[::7] = np.nan
    options = {"dims": "sample", "estimator": estimator, "queries": 2000}
    kept = table(values, (7000, 10)).dim.fit_projection(**options)
    monkeypatch.setattr("daskdim.projection.nndim.probes.WINNERS_BYTES", 0)
    with dask.config.set(scheduler="synchronous"):
        fetched = table(values, (11_000, 3)).dim.fit_projection(**options)
    assert_allclose(fetched.information, kept.information, atol=1e-4)


@pytest.mark.parametrize("scheduler", ["threads", "processes"])
@pytest.mark.parametrize("options", [{"queries": 2000}, {"queries": "all"}])
def test_keeping_a_part_of_the_archive_changes_nothing(monkeypatch, scheduler, options):
    data = table(clustered(40_000, 8)[0].astype("f4"), (2500, 8))
    whole = data.dim.fit_projection("sample", **options)
    monkeypatch.setattr(tall, "KEPT_BYTES", data.nbytes // 2)
    monkeypatch.setattr("daskdim.blocks.blocks.CPU_COUNT", 2)
    with dask.config.set(scheduler=scheduler, num_workers=1):
        assert_allclose(data.dim.fit_projection("sample", **options).information, whole.information, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"queries": "all"}])
@pytest.mark.parametrize("rounded", [False, True])
def test_kept_blocks_are_read_once(monkeypatch, options, rounded):
    values = clustered(40_000, 6)[0]
    reads = CountedReads(np.round(values) if rounded else values, (2500, 6))
    monkeypatch.setattr(tall, "KEPT_BYTES", 40_000 * 8 * 4)  # half the rows, with their positions
    monkeypatch.setattr("daskdim.blocks.blocks.CPU_COUNT", 2)
    model = reads.array.dim.fit_projection("sample", **options)
    assert bool(model.report["features_dithered"]) == rounded
    assert sorted(reads.counts.values()) == [1] * 8 + [2] * 8


def one_bimodal_direction(n_rows, width):
    """Rows of unit variance, and the one direction in which they are not Gaussian."""
    rng = np.random.default_rng(0)
    values, axes = rng.standard_normal((n_rows, width), "f4"), np.linalg.qr(rng.normal(size=(width, width)))[0]
    values[:, 0] = (values[:, 0] + rng.choice(np.float32([-2.5, 2.5]), n_rows)) / np.hypot(1, 2.5)
    return values @ axes.astype("f4"), axes[0]


@pytest.mark.parametrize(("n_rows", "width"), [(3_000_000, 2), (10_000_000, 3), (8_000_000, 4)])
def test_a_long_archive_of_few_features_shows_no_false_structure(n_rows, width):
    values, direction = one_bimodal_direction(n_rows, width)
    model = table(values).dim.fit_projection("sample")
    assert abs(model.components.values[0] @ direction) > 0.995
    assert model.eigenvalues[0] > 5 and model.eigenvalues[1] < 1.4  # the truth is 6.5, and then 1


@pytest.mark.parametrize("redundant", ["copies", "sum", "rounded sum"])
@pytest.mark.parametrize("n_rows", [3000, 60_000])
def test_redundant_features_hide_no_structure(redundant, n_rows):
    values, direction = one_bimodal_direction(n_rows, 5)
    total = values[:, 1] + values[:, 2]
    data = table(np.column_stack([values, {"copies": values, "sum": total, "rounded sum": total.round(3)}[redundant]]))
    model = data.dim.fit_projection("sample")
    assert abs(np.corrcoef(model.transform(data)[:, 0], values @ direction)[0, 1]) > 0.95
    assert model.eigenvalues[0] > 2 and model.eigenvalues[1] < 1.3


def test_no_neighbour_is_missed_among_few_features(monkeypatch):
    monkeypatch.setattr("daskdim.neighbours.cells.CHEAP_WORK", 0)  # as for a large archive
    data = table(one_bimodal_direction(12_000, 3)[0])
    found, exact = (data.dim.fit_projection("sample", neighbors=search) for search in ("cells", "exact"))
    assert_allclose(found.information, exact.information, atol=1e-3)


def test_thinning_depends_neither_on_chunks_nor_on_memory(monkeypatch):
    monkeypatch.setitem(MOST_CANDIDATES, 6, 70_000)
    values = clustered(150_000, 6)[0].astype("f4")
    values[::9] = np.nan
    held = table(values).dim.fit_projection("sample")
    monkeypatch.setattr("daskdim.projection.nndim.candidates.KEPT_BYTES", 0)
    streamed = table(values, (17_000, 4)).dim.fit_projection("sample")
    assert held.report["candidates"] == 70_000
    assert_allclose(streamed.information, held.information, atol=1e-3)


def test_threads_give_the_same_bits_each_time():
    data = table(clustered(60_000, 20)[0].astype("f4"), (3000, 20))
    first, *others = (data.dim.fit_projection("sample").information for _ in range(3))
    for other in others:
        assert_array_equal(other, first)


@pytest.mark.parametrize("change", ["none", "transposed", "offset", "constant", "masked", "weighted"])
def test_float32_rows_give_the_information_of_float64_ones(change):
    values, options = clustered(40_000, 9)[0].astype("f4") * np.geomspace(1e-3, 1e3, 9, dtype="f4"), {}
    if change == "transposed":
        values = np.asfortranarray(values)
    elif change == "offset":
        values[:, 4] += 1e4
    elif change == "constant":
        values[:, 4] = 9.97e36
    elif change == "masked":
        values[::5], values[:, 2] = np.nan, np.nan
    elif change == "weighted":
        options["sample_weights"] = table(values[:, :1]).squeeze().copy(data=np.linspace(1e-60, 2e-60, 40_000))
    narrow, wide = (table(values.astype(kind)).dim.fit_projection("sample", queries=3000, **options) for kind in "fd")
    assert_allclose(narrow.information, wide.information, atol=1e-3 * float(wide.information.max()))


def test_probes_find_what_the_exact_search_finds():
    data = table(clustered(60_000, 6)[0], (9000, 6))
    cells, exact = (data.dim.fit_projection("sample", queries=600, neighbors=name) for name in ("cells", "exact"))
    assert_allclose(cells.information, exact.information, atol=0.01 * float(exact.information.max()))


@pytest.mark.parametrize("seed", range(2))
def test_one_bimodal_direction_among_three_leads(seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((1_000_000, 3), "f4")
    values[:, 1] = 0.4 * values[:, 1] + rng.choice([-1, 1], len(values))
    model = table(values).dim.fit_projection("sample", random_state=seed)
    assert model.report["plan"] == "probes"
    assert model.components[0, 1] ** 2 > 0.95


def test_more_probes_ask_while_the_halves_disagree(monkeypatch):
    from daskdim.projection.nndim import probes

    monkeypatch.setattr(probes, "AGREEMENT", 2)
    data = table(clustered(70_000, 6)[0], (20_000, 6))
    grown, counted = data.dim.fit_projection("sample"), data.dim.fit_projection("sample", queries=16_384)
    assert (grown.report["queries"], counted.report["queries"]) == (70_000, 16_384)
    every = data.dim.fit_projection("sample", queries="all")
    assert_allclose(grown.information, every.information, atol=0.01 * float(every.information.max()))


def test_a_later_sample_is_the_draw_from_all_usable_rows(monkeypatch):
    from daskdim.projection.nndim import probes

    values, drawn = clustered(150_000, 6)[0], []
    values[::3] = np.nan
    larger_sample = probes._larger_sample
    monkeypatch.setattr(probes, "AGREEMENT", 2)
    monkeypatch.setattr(probes, "MOST_PROBES", 40_000)
    monkeypatch.setattr(probes, "_larger_sample", lambda *given: drawn.append(larger_sample(*given)) or drawn[0])
    table(values, (20_000, 6)).dim.fit_projection("sample", n_neighbors=8)
    assert_array_equal(drawn[0].positions, draw([numbered(values).take(~np.isnan(values[:, 0]))], 40_000, 0).positions)


@pytest.mark.parametrize("queries", ["all", 2000])
@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_units_beyond_the_squares_of_float32(unit, queries):
    plain = table(clustered(11_000, 4)[0].astype("f4"))
    scaled, options = plain * np.float32(unit), {"dims": "sample", "standardize": False}
    large, small = (data.dim.fit_projection(queries=queries, **options).components for data in (scaled, plain))
    assert_allclose(large, small, atol=1e-3)
    assert_allclose(
        scaled.dim.score(metric="knn", **options) / unit, plain.dim.score(metric="knn", **options), rtol=1e-4
    )
