"""Smoothed labels and the automatic count, against the truth of simulated data and scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import generic_filter
from sklearn.datasets import load_iris
from sklearn.metrics import adjusted_rand_score, pairwise_distances, silhouette_score
from support import CountedReads, table

import daskdim
from daskdim.clustering import counting, smoothing

GRID = ("y", "x")


def fields(noise=1.0, seed=0, side=12, bands=5, count=3):
    """A scene of 4 x 5 square fields, and their classes."""
    rng = np.random.default_rng(seed)
    y, x = np.indices((4 * side, 5 * side))
    classes = rng.permutation(np.arange(20) % count).reshape(4, 5)[y // side, x // side]
    values = 1.5 * np.eye(count, bands)[classes] + noise * rng.standard_normal((*classes.shape, bands))
    return xr.DataArray(values, {"y": y[:, 0], "x": x[0], "band": range(bands)}, (*GRID, "band")), classes


def fit(scene, count=3, **options):
    return scene.dim.fit_clusters(GRID, n_clusters=count, **{"smooth": 5, "n_init": 3} | options)


def index(classes, labels):
    return adjusted_rand_score(np.ravel(classes), np.ravel(labels))


@pytest.fixture(scope="module")
def scene():
    values = fields()[0]
    return values.where(np.hypot(values.y - 20, values.x - 30) > 6)


@pytest.fixture(scope="module")
def model(scene):
    return fit(scene)


@pytest.mark.parametrize("options", [{}, {"metric": "euclidean"}, {"scaling": "paper"}, {"order": 2}])
def test_fields_that_noise_hides_are_found_without_speckle(options):
    noisy, classes = fields()
    labels = fit(noisy, **options).predict(noisy).to_numpy()
    assert index(classes, labels) > 0.85
    alone = generic_filter(labels, lambda window: np.count_nonzero(window == window[4]) == 1, 3)
    assert alone.mean() < 0.002


def test_those_fields_are_hidden_from_single_samples():
    noisy, classes = fields()
    assert index(classes, fit(noisy, smooth=None).predict(noisy)) < 0.45


def test_a_smooth_gradient_does_not_pass_for_fields():
    clean, classes = fields(0.2)
    clean[..., 4] = clean.x / 10
    assert index(classes, fit(clean).predict(clean)) > 0.95


def test_clear_samples_take_the_majority_of_their_window_and_their_own_side_in_a_tie(rng):
    model = fit(fields(0.05, count=2)[0], 2, smooth={"x": 5})
    classes = rng.integers(-1, 2, (6, 40))
    speckled = model.centers.isel(cluster=xr.DataArray(classes, dims=GRID)).where(classes[..., None] >= 0)
    signs = np.select([classes == 1, classes == 0], [1, -1])
    lead = generic_filter(signs, np.sum, (1, 5), mode="constant")
    expected = np.where((classes < 0) | (lead == 0), classes, lead > 0)
    np.testing.assert_array_equal(model.predict(speckled.drop_vars("cluster")), expected)


@settings(max_examples=8)
@given(st.integers(3, 48), st.integers(14, 60), st.booleans())
def test_chunks_and_the_order_of_dimensions_do_not_show(scene, model, rows, columns, transposed):
    chunked = (scene.T if transposed else scene).chunk(y=rows, x=columns, band=3)
    labels = model.predict(chunked)
    assert labels.chunksizes == {dim: chunked.chunksizes[dim] for dim in GRID}
    xr.testing.assert_identical(labels.transpose(*GRID).compute(), model.predict(scene))


def test_a_fit_on_drawn_patches_is_right_and_the_same_for_any_chunks(monkeypatch):
    monkeypatch.setattr(smoothing, "PATCH_ROWS", (2000, 2000))
    noisy, classes = fields(side=20)
    local, chunked = fit(noisy), fit(noisy.T.chunk(y=23, x=37))
    assert 1000 < local.report["sample_rows"] < 3000 and index(classes, local.predict(noisy)) > 0.9
    np.testing.assert_allclose(chunked.centers, local.centers, atol=1e-9)
    xr.testing.assert_identical(chunked.predict(noisy), local.predict(noisy))


def test_a_distributed_client_gives_the_same_map(scene, model):
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **loopback) as cluster, Client(cluster):
        labels = scene.chunk(y=20, x=30).dim.cluster(GRID, n_clusters=3, smooth=5, n_init=3).compute()
    xr.testing.assert_identical(labels, model.predict(scene))


def test_a_mask_acts_as_an_edge(scene, model):
    labels, scores = model.predict(scene), model.score(scene)
    assert ((labels == -1) == scene.isnull().all("band")).all() and (scores.isnull() == (labels == -1)).all()
    np.testing.assert_array_equal(model.predict(scene.where(scene.x > 9))[:, 10:], model.predict(scene[:, 10:]))


@pytest.mark.parametrize("wild", [1e20, 9.97e36, -1e300])
def test_a_wild_sample_has_one_vote(model, wild):
    clean = fields(0.1)[0]
    spoilt = clean.copy()
    spoilt[5, 5, 1] = wild
    xr.testing.assert_identical(model.predict(spoilt), model.predict(clean))


def test_centres_are_in_the_units_of_the_data_and_scores_show_the_overruled_samples():
    clean, classes = fields(0.1, bands=30)
    clean = 100 + 7 * clean
    model = fit(clean)
    labels = model.predict(clean)
    np.testing.assert_allclose(model.centers, clean.groupby(labels).mean().transpose("cluster", ...), atol=0.2)
    clean[5, 5] = clean.to_numpy()[classes != classes[5, 5]][0]
    assert model.predict(clean)[5, 5] == labels[5, 5] and model.score(clean)[5, 5] > 5 * model.score(clean).median()


@pytest.mark.parametrize("name", ["model.zarr", "model.nc"])
def test_a_saved_model_smooths_alike(scene, tmp_path, name):
    model = fit(scene, "auto", smooth={"y": 3, "x": 6})
    model.save(tmp_path / name)
    loaded = daskdim.load(tmp_path / name)
    assert loaded.report == model.report and loaded.report["smooth"] == {"y": 3, "x": 7} and "x: 7" in repr(loaded)
    xr.testing.assert_identical(loaded.score(scene), model.score(scene))
    xr.testing.assert_identical(loaded.centers, model.centers)


def test_a_model_applies_to_lines_points_nothing_and_more_dimensions(scene, model):
    xr.testing.assert_equal(model.predict(scene.isel(y=3)), model.predict(scene.isel(y=[3])).squeeze())
    assert model.predict(scene.isel(y=3, x=4)) in range(3)
    assert model.predict(scene.isel(y=slice(0)).chunk()).compute().shape == (0, 60)
    dates = model.predict(xr.concat([scene, -scene], "time").chunk(time=1))
    xr.testing.assert_equal(dates[0].compute(), model.predict(scene))


@pytest.mark.parametrize("n_features", [4, 1500])
def test_regimes_of_a_series_are_found(rng, n_features):
    regimes = np.arange(240) // 30 % 2
    values = rng.standard_normal((240, n_features)) + np.outer(regimes, rng.choice([-1, 1], n_features))
    series = xr.DataArray(values, {"when": pd.date_range("2000", periods=240)}, ("when", "sensor"))
    assert index(regimes, series.dim.cluster("when", n_clusters=2, smooth=7)) > 0.85


def test_exact_fields_and_more_clusters_than_fields_give_finite_results():
    exact, classes = fields(0)
    assert index(classes, fit(exact, smooth=3).predict(exact)) > 0.97
    with pytest.raises(ValueError, match="only 3 distinct"):
        fit(exact, 4)
    noisy = fields(0.3)[0]
    model = fit(noisy, 9)
    assert np.isfinite(model.centers).all() and np.isfinite(model.score(noisy)).all()


@pytest.mark.parametrize(("smooth", "message"), [(5, "needs a grid"), (1, "from 3 up"), ({"feature": 3}, "a feature")])
def test_a_window_without_a_grid_is_refused_before_any_read(rng, smooth, message):
    reads = CountedReads(rng.random((50, 3)), (25, -1))
    with pytest.raises(ValueError, match=message):
        reads.array.dim.cluster("sample", n_clusters=2, smooth=smooth)
    assert reads.most == 0


def test_samples_without_neighbours_are_refused(scene):
    with pytest.raises(ValueError, match="no two usable samples are adjacent"):
        fit(scene.where((scene.y % 2 == 0) & (scene.x % 2 == 0)))


def round_clusters(count, n_features, n_rows=600):
    rng = np.random.default_rng(count)
    classes = rng.integers(count, size=n_rows)
    centres = 9 * (np.eye(count, n_features) if count <= n_features else np.column_stack(np.divmod(range(count), 3)))
    return centres[classes] + rng.standard_normal((n_rows, n_features)), classes


@pytest.mark.parametrize(("count", "n_features"), [(2, 2), (5, 2), (4, 8), (17, 40)])
def test_the_automatic_count_finds_distinct_clusters(count, n_features):
    values, classes = round_clusters(count, n_features)
    model = table(values).dim.fit_clusters("sample", n_clusters="auto", standardize=False)
    report = model.report
    assert model.n_clusters == report["n_clusters"] == count == report["counts_tried"][np.argmax(report["criterion"])]
    assert report["counts_tried"] == tuple(range(2, 31)) and report["start_agreement"][count - 2] > 0.99
    assert index(classes, model.predict(table(values))) > 0.99


def test_the_automatic_count_leaves_streaks_whole(rng):
    materials = rng.integers(3, size=900)
    values = rng.uniform(0.2, 0.5, (3, 6))[materials] * rng.normal(1, 0.15, (900, 1)) + rng.normal(0, 0.01, (900, 6))
    assert index(materials, table(values).dim.cluster("sample", n_clusters="auto")) > 0.99


def test_the_automatic_count_gives_the_fit_at_that_count_for_any_chunks():
    values = load_iris().data  # rounded, and so with many ties
    chosen, chunked, given = (
        table(values, chunks).dim.fit_clusters("sample", n_clusters=count)
        for chunks, count in ((None, "auto"), ((37, 3), "auto"), (None, 3))
    )
    xr.testing.assert_identical(chosen.centers, given.centers)
    np.testing.assert_allclose(chunked.report["criterion"], chosen.report["criterion"], rtol=1e-6)


def test_the_automatic_count_of_a_noisy_scene_comes_from_its_windows():
    assert fit(fields()[0], "auto").n_clusters == 3


@pytest.mark.parametrize(("distinct", "copies", "count"), [(4, 1, 2), (2, 100, 2), (5, 100, 5)])
def test_the_automatic_count_copes_with_few_distinct_rows(distinct, copies, count):
    values = np.repeat(np.eye(distinct), copies, axis=0)
    assert table(values).dim.fit_clusters("sample", n_clusters="auto").n_clusters == count


def test_weights_count_in_the_choice():
    values, classes = round_clusters(4, 4)
    weights = xr.DataArray(np.where(classes == 3, 0.0, 1 + classes), dims="sample")
    model = table(values).dim.fit_clusters("sample", n_clusters="auto", sample_weights=weights, standardize=False)
    assert model.n_clusters == 3


def test_the_silhouette_and_the_rand_index_are_scikit_learns(rng):
    values, first, second = rng.random((60, 3)), rng.integers(3, size=60), rng.integers(4, size=60)
    first[0] = 4  # alone in its cluster, and cluster 3 is empty
    found = counting._silhouette(first, 5, pairwise_distances(values), np.full(60, 1 / 60))
    assert found == pytest.approx(silhouette_score(values, first))
    assert counting._adjusted_rand(first, second, 5) == pytest.approx(adjusted_rand_score(first, second))
