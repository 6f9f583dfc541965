"""K-means under each cluster's own distance, against literal formulas and scikit-learn."""

import itertools
import math
import pickle

import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import lfilter
from sklearn.cluster import KMeans
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.metrics import adjusted_rand_score
from support import CountedReads, clustered, table

import daskdim
from daskdim.clustering import passes
from daskdim.clustering.kmeans import KMeans as KMeansIteration
from daskdim.clustering.kmeans import Run
from daskdim.clustering.partition import Cluster, Partition
from daskdim.clustering.shapes import ClusterOptions, Shaper
from daskdim.core.rows import Rows
from daskdim.core.spectrum import Spectrum
from daskdim.survey import survey, tall

METRICS = ["simplicial", "minimal_variance", "mahalanobis", "euclidean"]
SCALINGS = ["volume", "paper"]


def blobs(n_rows, n_features=4, count=3, seed=0, gap=4.0):
    """Clusters that each have a covariance of their own, and their labels."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(count, size=n_rows)
    mixing = rng.standard_normal((count, n_features, n_features)) / np.sqrt(n_features)
    values = np.einsum("ni,nij->nj", rng.standard_normal((n_rows, n_features)), mixing[labels])
    return values + gap * rng.standard_normal((count, n_features))[labels], labels


def fit(values, count=3, chunks=None, **options):
    return table(values, chunks).dim.fit_clusters("sample", n_clusters=count, **{"n_init": 3} | options)


def labels_of(model, values):
    return model.predict(table(values)).to_numpy()


def shrink_sample(patch):
    patch.setattr(passes, "SAMPLE_ROWS", (100, 100))
    patch.setattr(passes, "SAMPLE_ROWS_PER_CLUSTER", 1)


@pytest.fixture
def small_sample(monkeypatch):
    """Makes a few hundred rows an archive that is larger than its sample."""
    shrink_sample(monkeypatch)


def literal_matrix(covariance, metric, order):
    eigenvalues, axes = np.linalg.eigh(covariance)
    width = len(eigenvalues)

    def symmetric(values, degree):
        return sum(map(math.prod, itertools.combinations(values, degree)))

    if metric == "simplicial":
        weights = [symmetric(np.delete(eigenvalues, index), order - 1) for index in range(width)]
        return axes * weights @ axes.T / (order * symmetric(eigenvalues, order))
    if metric == "minimal_variance":
        powers = eigenvalues[:, None] ** np.arange(1, order + 1)
        fitted = powers @ np.linalg.lstsq(powers, np.ones(width))[0]
        return axes * (fitted / eigenvalues * width / fitted.sum()) @ axes.T
    return np.linalg.inv(covariance) if metric == "mahalanobis" else np.eye(width)


@pytest.mark.parametrize("on_archive", [False, True])
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("metric", METRICS)
def test_the_result_is_a_fixed_point_of_the_literal_rule(request, rng, metric, scaling, on_archive):
    if on_archive:
        request.getfixturevalue("small_sample")
    values, weights = blobs(400, gap=1.5)[0], rng.uniform(0.2, 3, 400)
    order = {"simplicial": 3, "minimal_variance": 2}.get(metric, "auto")
    options = {"metric": metric, "order": order, "scaling": scaling, "tol": 0}
    model = fit(values, chunks=(150, -1), sample_weights=xr.DataArray(weights, dims="sample"), **options)
    labels = labels_of(model, values)
    assert model.report["ending"] == "stable" and model.report["converged"]
    assert (model.report["archive_iterations"] > 0) == on_archive

    scaled = values / np.sqrt(np.cov(values.T, aweights=weights, bias=True).diagonal())
    scores = []
    for label in range(3):
        own = labels == label
        matrix = literal_matrix(np.cov(scaled[own].T, aweights=weights[own], bias=True), metric, order)
        matrix /= np.linalg.det(matrix) ** (1 / 4) if scaling == "volume" else 1
        steps = scaled - np.average(scaled[own], 0, weights[own])
        scores.append(np.vecdot(steps @ matrix, steps))
        np.testing.assert_allclose(model.centers[label], np.average(values[own], 0, weights[own]))
    np.testing.assert_array_equal(labels, np.argmin(scores, axis=0))
    np.testing.assert_allclose(model.score(table(values)), np.min(scores, axis=0))
    assert model.report["cluster_sizes"] == tuple(np.bincount(labels)) == tuple(sorted(np.bincount(labels))[::-1])
    if scaling == "volume":
        assert model.report["objective"] == pytest.approx(np.average(np.min(scores, axis=0), weights=weights))


@pytest.mark.parametrize("options", [{"metric": "euclidean"}, {"order": 1}])
def test_round_clusters_are_scikit_learns(options):
    values = load_iris().data
    model, peer = fit(values, n_init=10, standardize=False, **options), KMeans(3, n_init=10, random_state=0).fit(values)
    assert adjusted_rand_score(peer.labels_, labels_of(model, values)) == 1
    assert model.score(table(values)).sum() == pytest.approx(peer.inertia_)
    assert model.order == 1


def test_own_shapes_find_the_iris_species_where_round_clusters_do_not():
    values, species = load_iris(return_X_y=True)
    assert adjusted_rand_score(species, labels_of(fit(values, n_init=10), values)) > 0.8
    assert adjusted_rand_score(species, labels_of(fit(values, n_init=10, metric="euclidean"), values)) < 0.7


def test_equal_volumes_cure_the_collapse_of_the_papers_rule():
    values, classes = load_breast_cancer(return_X_y=True)
    found = {
        scaling: labels_of(fit(values, 2, metric="minimal_variance", scaling=scaling), values) for scaling in SCALINGS
    }
    assert np.mean(found["paper"] == 0) > 0.9
    assert adjusted_rand_score(classes, found["volume"]) > 0.5


@pytest.mark.parametrize(("shape", "order"), [((300, 3), 3), ((300, 16), 8), ((300, 50), 15), ((60, 50), 5)])
def test_the_automatic_order_follows_the_rank_and_the_rows(shape, order):
    assert fit(blobs(*shape)[0], n_init=1).order == order


@given(st.integers(0, 50), st.integers(20, 300), st.integers(1, 4), st.sampled_from(METRICS), st.booleans())
def test_any_chunking_gives_the_same_clusters(seed, rows, columns, metric, whole_numbers):
    values = blobs(300, seed=seed, gap=1)[0]
    values = (values.round() if whole_numbers else values).astype(np.float32)  # whole numbers have many ties
    with pytest.MonkeyPatch.context() as patch:
        shrink_sample(patch)
        plain, chunked = (fit(values, 3, each, metric=metric, max_iter=3, n_init=2) for each in (None, (rows, columns)))
    np.testing.assert_array_equal(chunked.predict(table(values, (rows, columns))), labels_of(plain, values))
    np.testing.assert_allclose(chunked.centers, plain.centers, atol=1e-6)


def test_a_distributed_client_gives_the_same_clusters(small_sample):
    values = blobs(600, gap=1)[0]
    local = fit(values)
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **loopback) as cluster, Client(cluster):
        model = fit(values, chunks=(170, -1))
        labels = model.predict(table(values, (170, -1))).compute()
    np.testing.assert_array_equal(labels, labels_of(local, values))
    assert model.report["archive_iterations"] == local.report["archive_iterations"] > 0


@pytest.mark.parametrize("metric", ["simplicial", "euclidean"])
@pytest.mark.parametrize("missing", ["omit", "drop", "mean"])
def test_passes_leave_out_masked_and_empty_chunks(small_sample, missing, metric):
    values = blobs(600)[0]
    values[200:400], values[7, 1] = np.nan, np.nan
    model = fit(values, chunks=((200, 0, 200, 200), -1), missing=missing, metric=metric, tol=0)
    labels = labels_of(model, values)
    assert (labels[200:400] == -1).all() and (labels[7] == -1) == (missing == "omit")
    assert model.report["cluster_sizes"] == tuple(np.bincount(labels[labels >= 0]))
    np.testing.assert_allclose(model.centers[:, 0], [values[labels == each, 0].mean() for each in range(3)])


def test_each_iteration_is_one_pass_and_applying_is_lazy(monkeypatch, small_sample):
    monkeypatch.setattr(tall, "KEPT_BYTES", 0)  # as for an archive too large to stay in memory
    values, truth = blobs(3000)
    reads = CountedReads(values, (500, -1))
    model = reads.array.dim.fit_clusters("sample", n_clusters=3)
    labels, scores = model.predict(reads.array), model.score(reads.array)
    assert reads.most == 1 + model.report["archive_iterations"] <= 4
    assert labels.chunks == scores.chunks == ((500,) * 6,)
    assert adjusted_rand_score(truth, labels.to_numpy()) > 0.99


def test_the_report_says_how_the_iterations_ended(rng, small_sample):
    values = rng.standard_normal((2000, 3))
    cut, loose, exact = (fit(values, **each).report for each in ({"max_iter": 1}, {"tol": 0.01}, {"tol": 0}))
    assert [(each["ending"], each["converged"]) for each in (cut, loose, exact)] == [
        ("max_iter", False),
        ("tolerance", True),
        ("stable", True),
    ]
    assert 1 == cut["archive_iterations"] < loose["archive_iterations"] < exact["archive_iterations"]


def test_a_cycle_ends_the_fit(rng):
    # The pseudo-inverse ignores the null space, so each flat cluster prefers the other's rows.
    report = fit(rng.standard_normal((20, 30)), 3, metric="mahalanobis").report
    assert report["ending"] == "cycle" and not report["converged"] and report["sample_iterations"] < 100


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("metric", METRICS)
def test_tiny_flat_and_constant_clusters_have_finite_scores(rng, metric, scaling):
    line = np.outer(rng.standard_normal(30), [1, 2, 0, 0]) + 50
    values = np.vstack([rng.standard_normal((60, 4)), line, np.full((20, 4), -40), [[90, -90, 0, 0]]])
    values = np.column_stack([values, values[:, 0] + values[:, 1], np.full(len(values), 7)])
    model = fit(values, 4, metric=metric, scaling=scaling)
    scores = model.score(table(np.vstack([values, values + 1])))
    assert np.isfinite(scores).all() and scores.min() >= 0 and model.report["rank"] == 4
    if metric != "mahalanobis":
        np.testing.assert_array_equal(labels_of(model, values), np.repeat(range(4), [60, 30, 20, 1]))
        np.testing.assert_allclose(model.centers[3], values[-1], atol=1e-9)


def test_redundant_features_do_not_count_in_the_volume():
    values = blobs(200, gap=1)[0]
    padded = np.column_stack([values, np.zeros((200, 3))]) @ np.linalg.qr(blobs(7, 7)[0])[0]
    first, second = (fit(each, standardize=False).score(table(each)) for each in (values, padded))
    np.testing.assert_allclose(first, second)


def test_leaving_a_constant_feature_raises_the_score():
    values = np.column_stack([blobs(200)[0], np.ones(200)])
    model = fit(values)
    assert (model.score(table(values + [0, 0, 0, 0, 1])) > model.score(table(values)) + 0.1).all()


def test_empty_clusters_start_again_at_the_rows_served_worst():
    values, truth = blobs(300, gap=20)
    stranded = Partition(tuple(Cluster(np.full(4, at), np.zeros((4, 0)), np.zeros(0), 1.0) for at in (0, 1e4, 2e4)))

    def after(max_iter):
        shaper = Shaper(ClusterOptions(3, max_iter=max_iter), 3, 1, Spectrum(np.ones(4), np.eye(4), 4), 0.0)
        return KMeansIteration(Rows(values, np.arange(300)), 4, shaper).on_sample(Run(stranded, (), (), np.inf), 0)

    first, last = after(1), after(20)
    assert first.sizes == (300, 0, 0)
    np.testing.assert_array_equal(first.partition.means[1], values[((values - values.mean(0)) ** 2).sum(1).argmax()])
    assert last.ending == "stable" and adjusted_rand_score(truth, last.partition.labels(values)) == 1


@pytest.mark.parametrize("chunks", [None, (300, -1)])
def test_as_many_clusters_as_distinct_rows_and_no_more(small_sample, chunks):
    values = np.zeros((2000, 3))
    values[[5, 700, 1999]] = np.eye(3)  # too rare for the sample
    model = fit(values, 4, chunks)
    assert model.report["cluster_sizes"] == (1997, 1, 1, 1)
    assert model.score(table(values)).max() < 1e-20
    with pytest.raises(ValueError, match="only 4 distinct"):
        fit(values, 5, chunks)


def test_one_cluster_is_the_distance():
    values = blobs(100)[0]
    expected = table(values).dim.score("sample", order=2)
    np.testing.assert_allclose(fit(values, 1, order=2, scaling="paper").score(table(values)), expected)


@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_units_beyond_float32_squares_change_nothing(unit):
    values = blobs(200, gap=1)[0]
    first, second = (labels_of(fit(each, standardize=False), each) for each in (values, values * unit))
    np.testing.assert_array_equal(first, second)


def test_rows_a_hair_from_the_border_get_the_exact_label():
    model = fit(blobs(300)[0], 2, metric="mahalanobis")
    near, far = model.centers.to_numpy()
    start = near
    for _ in range(60):  # the two scores cross on the way from one centre to the other
        middle = (near + far) / 2
        near, far = (middle, far) if labels_of(model, middle[None]) == 0 else (near, middle)
    rows = near + np.outer([-1e-8, 1e-8], near - start)
    assert list(labels_of(model, rows)) == [0, 1]
    assert np.ptp(model.score(table(np.array([near, far]))).to_numpy()) < 1e-8 * model.score(table(rows)).max()


@pytest.mark.parametrize("unit", [1, 1e-21, 1e19])
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("metric", METRICS)
def test_bounds_never_change_a_label(rng, metric, scaling, unit):
    values = blobs(300, 24, gap=0.5)[0]
    values = unit * np.column_stack([values, values[:, 0]])  # new rows then leave the span of the fitted ones
    model = fit(values, 4, metric=metric, scaling=scaling, standardize=False, n_init=1, max_iter=3)
    first, second = values[rng.integers(300, size=(2, 7000))]
    rows = first + rng.uniform(-0.2, 1.2, (7000, 1)) * (second - first) + unit * rng.normal(0, 0.1, first.shape)
    rows[:3, 2] = unit * np.array([1e6, 1e19, -1e30])
    coordinates = model._standardiser.encode(rows, float)[1]
    exact = np.argmin([cluster(coordinates) for cluster in model._partition.clusters], axis=0)
    assert model._partition.for_rows(len(rows)).screen is not None
    np.testing.assert_array_equal(labels_of(model, rows)[3:], exact[3:])
    np.testing.assert_array_equal(labels_of(model, rows)[:100], labels_of(model, rows[:100]))


def test_bounds_settle_most_rows_of_clusters_that_differ_in_few_directions():
    values = clustered(7000, 24)[0].astype(np.float32)
    model = fit(values, 4, n_init=1)
    screen = model._partition.for_rows(len(values)).screen
    assert len(screen.labels(model._standardiser.encode(values, np.float32)[1])[1]) < 700


@pytest.fixture
def scene(rng):
    """Two variables on a grid with a mask, and with one band that is missing everywhere."""
    values = blobs(12 * 15, 5)[0].reshape(12, 15, 5).astype(np.float32)
    values[:2], values[..., 3] = np.nan, np.nan
    variables = {
        "radiance": (("y", "x", "band"), 100 + values[..., :4], {"units": "W"}),
        "height": (("y", "x"), values[..., 4]),
    }
    return xr.Dataset(variables, {"y": np.arange(12.0), "band": [4, 5, 6, 7]})


def test_labels_and_centers_come_in_the_form_of_the_data(scene):
    model = scene.chunk(y=5).dim.fit_clusters(("y", "x"), n_clusters=3)
    labels, scores = model.predict(scene), model.score(scene)
    xr.testing.assert_identical(scene.dim.cluster(feature_dims="band", n_clusters=3), labels)
    assert (labels.dtype, scores.dtype) == (np.int32, np.float32)
    assert (labels[:2] == -1).all() and (labels[2:] >= 0).all() and (scores.isnull() == (labels == -1)).all()
    xr.testing.assert_allclose(model.centers, scene.groupby(labels).mean().drop_sel(cluster=-1))
    assert model.centers["radiance"].dims == ("cluster", "band") and model.centers["radiance"].units == "W"
    assert model.predict(scene.isel(y=5, x=3)) == labels[5, 3]
    assert model.score(scene.isel(y=slice(0))).shape == (0, 15)
    assert "3, of" in repr(model)


@pytest.mark.parametrize("metric", ["simplicial", "euclidean"])
@pytest.mark.parametrize("name", ["model.zarr", "model.nc"])
def test_a_saved_or_pickled_model_is_the_same(scene, tmp_path, name, metric):
    model = scene.dim.fit_clusters(("y", "x"), n_clusters=3, metric=metric)
    model.save(tmp_path / name)
    for copy in (daskdim.load(tmp_path / name), pickle.loads(pickle.dumps(model))):
        assert copy.report == model.report
        xr.testing.assert_identical(copy.score(scene), model.score(scene))
        xr.testing.assert_identical(copy.centers, model.centers)


@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("metric", ["simplicial", "minimal_variance", "euclidean"])
def test_the_wide_route_equals_the_tall_one(monkeypatch, rng, metric, scaling):
    values = blobs(70, 90, gap=0.3)[0]
    values[3], values[:, 8] = np.nan, np.nan
    weights = {
        "sample_weights": xr.DataArray(rng.uniform(0.5, 2, 60), dims="sample"),
        "feature_weights": xr.DataArray(rng.uniform(0.5, 2, 90), dims="feature"),
    }
    by_rows = fit(values[:60], metric=metric, scaling=scaling, **weights)
    monkeypatch.setattr(survey, "WIDE", 10)
    wide = fit(values[:60], chunks=(-1, 40), metric=metric, scaling=scaling, **weights)
    assert (by_rows.report["route"], wide.report["route"]) == ("tall", "wide")
    np.testing.assert_array_equal(labels_of(wide, values), labels_of(by_rows, values))
    np.testing.assert_allclose(wide.score(table(values)), by_rows.score(table(values)), rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(wide.centers, by_rows.centers, atol=1e-8)


def test_few_rows_in_many_dimensions_score_as_their_own_distance_does():
    values, truth = blobs(45, 60)
    model = fit(values, order=3, scaling="paper", standardize=False)
    assert adjusted_rand_score(truth, labels_of(model, values)) == 1
    own = values[truth == 0]
    new = own + blobs(len(own), 60, seed=1, gap=0)[0] / 4
    distance = table(own).dim.fit_distance("sample", order=3, standardize=False)
    np.testing.assert_allclose(model.score(table(new)), distance.score(table(new)))


@pytest.mark.parametrize("shape", [(300, 60), (80, 120)])
def test_data_that_is_large_on_both_sides_is_clustered_in_its_leading_axes(monkeypatch, small_sample, shape):
    for name, value in {"WIDE": 10, "LARGEST_SQUARE": 40, "SKETCH_RANK": 12}.items():
        monkeypatch.setattr(survey, name, value)
    values, truth = blobs(*shape, gap=1)
    model = fit(values, chunks=(50, 50))
    labels = labels_of(model, values)
    assert model.report["randomized_svd_rank"] == 12 and adjusted_rand_score(truth, labels) == 1
    np.testing.assert_allclose(model.centers, [values[labels == each].mean(axis=0) for each in range(3)], atol=0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_clusters": 0}, "n_clusters must be"),
        ({"n_clusters": "many"}, "or 'auto'"),
        ({"n_clusters": 2.5}, "n_clusters must be"),
        ({"n_clusters": 51}, "only 50 samples"),
        ({"metric": "knn"}, "Choose one of 'simplicial'"),
        ({"metric": "euclidean", "order": 2}, "has no order"),
        ({"order": 0}, "order must be"),
        ({"scaling": "none"}, "'volume', 'paper'"),
        ({"n_init": 0}, "n_init must be"),
        ({"max_iter": 0}, "max_iter must be"),
        ({"tol": -1}, "tol must be"),
    ],
)
def test_bad_arguments_are_refused_before_any_read(options, message):
    reads = CountedReads(blobs(50)[0], (25, -1))
    with pytest.raises((ValueError, TypeError), match=message):
        reads.array.dim.fit_clusters("sample", **{"n_clusters": 2} | options)
    assert reads.most == 0


def test_an_order_above_the_rank_is_refused():
    with pytest.raises(ValueError, match="choose 1 to 4"):
        fit(blobs(50)[0], order=5)


def test_more_clusters_than_memory_holds_are_refused(monkeypatch):
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", 10**8)
    with pytest.raises(ValueError, match="2,000 clusters in 2 dimensions needs about"):
        fit(blobs(10_000, 2)[0], 2000)


@pytest.mark.parametrize("seed", range(3))
def test_regimes_that_return_are_found_in_a_short_persistent_record(seed):
    rng, spreads = np.random.default_rng(seed), np.arange(1, 201) ** -0.5
    regimes = rng.integers(3, size=22).repeat(6)
    red = lfilter([np.sqrt(1 - 0.92**2)], [1, -0.92], rng.normal(size=(232, 200)), axis=0)[100:] * spreads
    modes = red + 0.35 * np.sqrt(spreads) * rng.normal(size=(3, 200))[regimes]
    field = xr.DataArray(modes @ rng.normal(size=(200, 3000)), dims=("time", "cell"))
    assert adjusted_rand_score(regimes, field.dim.cluster("time", n_clusters=3)) > 0.95
