import dask
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.neighbors import NearestNeighbors
from support import clustered, overlap, table

from daskdim.kernels.rows import Rows, draw
from daskdim.kernels.search import probing
from daskdim.kernels.search.cells import CellIndex, Cells
from daskdim.kernels.search.exact import ExactIndex


def numbered(values):
    return Rows(values, np.arange(len(values)))


@given(st.integers(1, 70), st.integers(1, 40), st.integers(1, 9))
def test_exact_and_full_reach_searches_agree_with_scikit_learn(width, k, n_cells):
    values = np.random.default_rng(width).standard_normal((700, width)).astype("f4")
    distances = NearestNeighbors(n_neighbors=k, algorithm="ball_tree").fit(values).kneighbors()[0]
    rows = numbered(values)
    for index in ExactIndex(rows), CellIndex.of(Cells(np.eye(width), values[:n_cells].astype(float)), rows, k):
        found = index.search(rows, k)
        assert_allclose(np.sqrt(found.distances), distances, rtol=1e-5)
        assert_allclose(np.linalg.norm(values[found.targets] - values[:, None], axis=2), distances, rtol=1e-5)


def test_ties_go_to_the_first_row_of_the_archive():
    rows = Rows(np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]], "f4"), np.array([2, 9, 7, 1, 5]))
    for index in ExactIndex(rows), CellIndex.of(Cells(np.eye(2), np.array([[-1.0, 0], [1, 0]])), rows, 3):
        assert index.search(rows.take(slice(1)), 3).by_position(index.rows).targets.tolist() == [[1, 5, 7]]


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
    monkeypatch.setattr(probing, "KEPT_BYTES", 0)
    with dask.config.set(scheduler="synchronous"):
        fetched = table(values, (11_000, 3)).dim.fit_projection(**options)
    assert_allclose(fetched.information, kept.information, atol=1e-4)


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
    from daskdim.passes import probes

    monkeypatch.setattr(probes, "AGREEMENT", 2)
    data = table(clustered(70_000, 6)[0], (20_000, 6))
    grown, counted = data.dim.fit_projection("sample"), data.dim.fit_projection("sample", queries=16_384)
    assert (grown.report["queries"], counted.report["queries"]) == (70_000, 16_384)
    every = data.dim.fit_projection("sample", queries="all")
    assert_allclose(grown.information, every.information, atol=0.01 * float(every.information.max()))


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_units_beyond_the_squares_of_float32(unit):
    plain = table(clustered(11_000, 4)[0].astype("f4"))
    scaled, options = plain * np.float32(unit), {"dims": "sample", "standardize": False}
    assert_allclose(
        scaled.dim.fit_projection(**options).components, plain.dim.fit_projection(**options).components, atol=1e-3
    )
    assert_allclose(
        scaled.dim.score(metric="knn", **options) / unit, plain.dim.score(metric="knn", **options), rtol=1e-4
    )
