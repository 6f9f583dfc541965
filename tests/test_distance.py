import literal
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.signal import lfilter
from sklearn import covariance, datasets
from sklearn.neighbors import NearestNeighbors
from support import CountedReads, clustered, table

import daskdim
from daskdim.distance import tail

SETTINGS = [
    {},
    {"metric": "minimal_variance"},
    {"metric": "mahalanobis"},
    {"metric": "euclidean"},
    {"delta": 1, "order": 3, "n_simplices": 200},
    {"metric": "knn"},
    {"metric": "slof"},
]


@pytest.mark.parametrize(("metric", "mean"), [("simplicial", 1), ("minimal_variance", 13)])
def test_the_ends_of_the_orders_are_euclidean_and_mahalanobis(metric, mean):
    values = datasets.load_wine().data
    data = table(values, (50, 4))
    euclidean = np.sum(literal.standardised(values) ** 2, axis=1)
    mahalanobis = covariance.EmpiricalCovariance().fit(values).mahalanobis(values)
    assert_allclose(data.dim.score("sample", metric=metric, order=1), euclidean * mean / 13)
    assert_allclose(data.dim.score("sample", metric=metric, order=13), mahalanobis * mean / 13)
    assert_allclose(data.dim.score("sample", metric="euclidean"), euclidean)
    assert_allclose(data.dim.score("sample", metric="mahalanobis", standardize=False), mahalanobis)
    assert_allclose(data.dim.score("sample", metric=metric).mean(), mean)


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("delta", [1, 2, 3])
def test_scores_equal_those_from_every_determinant(rng, order, delta):
    rows, fresh = rng.standard_normal((9, 5)), rng.standard_normal((4, 5))

    def power(point):
        return literal.mean_volume_power(point, rows, order, delta)

    least = minimize(power, rows.mean(axis=0), method="BFGS", options={"gtol": 1e-9}).fun
    raw = np.array([(power(point) / least - 1) ** (2 / delta) for point in (*rows, *fresh)])
    model = table(rows).dim.fit_distance("sample", order=order, delta=delta, standardize=False)
    assert_allclose(model.score(table(np.vstack([rows, fresh]))), raw / raw[:9].mean(), rtol=1e-6)


def test_sampled_simplices_approach_the_closed_form():
    data = table(clustered(500, 8)[0], (100, 8))
    sampled = data.dim.score("sample", order=3, delta=2.0001)
    assert np.median(np.abs(sampled / data.dim.score("sample", order=3) - 1)) < 0.03


@pytest.mark.parametrize("delta", [0.3, 5])
def test_high_orders_and_extreme_units_stay_finite(rng, delta):
    data = table(1e30 * rng.standard_normal((200, 60)))
    assert_allclose(data.dim.score("sample", order=50, delta=delta, n_simplices=100, standardize=False).mean(), 1)


@pytest.mark.parametrize(
    ("name", "published"),
    [("iris", [4.2, 0.24, 0.08, 0.02]), ("wine", [99201.8, 172.5, 9.4, 5.0]), ("digits", [179.0, 163.7, 141.8, 101.1])],
)
def test_the_published_eigenvalues(name, published):
    values = getattr(datasets, f"load_{name}")().data
    eigenvalues = table(values).dim.fit_distance("sample", standardize=False).eigenvalues[:4].values
    found = eigenvalues * len(values) / (len(values) - 1)
    assert [round(value, 1 if value > 1 else 2) for value in found] == published


def test_only_mahalanobis_ignores_a_departure_from_a_constant(rng):
    values = np.column_stack([rng.standard_normal((100, 5)), np.full(100, 7.0)])
    probe = table(np.array([[0, 0, 0, 0, 0, 7.0], [0, 0, 0, 0, 0, 9.0]]))
    for metric in ("simplicial", "minimal_variance", "euclidean", "mahalanobis"):
        usual, departed = table(values).dim.fit_distance("sample", metric=metric).score(probe).values
        assert departed == pytest.approx(usual) if metric == "mahalanobis" else departed > usual + 0.5


def test_other_orders_need_no_data():
    reads = CountedReads(clustered(300, 7)[0], (100, 7))
    model = reads.array.dim.fit_distance("sample")
    efficiencies, other = model.efficiencies(), model.with_order(3, "minimal_variance")
    assert reads.most == 1
    eigenvalues = model.eigenvalues.values
    assert_allclose(efficiencies[[0, -1]], [7 * np.sum(eigenvalues**2) / eigenvalues.sum() ** 2, 1])
    assert_allclose(other.matrix, reads.array.dim.fit_distance("sample", metric="minimal_variance", order=3).matrix)


@pytest.mark.parametrize("count", [300, 12_000])
def test_neighbour_scores_agree_with_scikit_learn(count):
    values = literal.standardised(clustered(count, 4)[0])
    fresh = values[:50] + 0.05
    search = NearestNeighbors(n_neighbors=10).fit(values)
    own = search.kneighbors()
    distances, targets = (np.vstack(pair) for pair in zip(own, search.kneighbors(fresh)))
    slof = np.mean([distances[:, k] * np.mean(1 / own[0][targets[:, : k + 1], k], axis=1) for k in range(10)], axis=0)
    for metric, expected in (("knn", distances.sum(axis=1)), ("slof", slof)):
        model = table(values, (1000, 4)).dim.fit_distance("sample", metric=metric)
        assert_allclose(model.score(table(np.vstack([values, fresh]), (700, 4))), expected, rtol=1e-4)


def test_repeated_rows_keep_neighbour_scores_finite(rng):
    data = table(np.vstack([np.zeros((60, 3)), rng.standard_normal((100, 3))]))
    assert np.isfinite(data.dim.score("sample", metric="slof")).all()
    assert data.dim.fit_distance("sample", metric="knn", max_reference=50).report["reference_rows"] == 50


def test_the_projected_neighbour_workflow_finds_a_planted_outlier():
    values = clustered(600, 6)[0]
    values[17] = 9
    found = table(values, (200, 6)).dim.project("sample").dim.outliers("sample", metric="knn", contamination=1 / 600)
    assert np.flatnonzero(found.outlier).tolist() == [17]


@pytest.mark.parametrize("suffix", [".zarr", ".nc"])
@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_saved_models_score_alike_in_any_chunks(tmp_path, options, suffix):
    values = clustered(150, 5)[0]
    model = table(values).dim.fit_distance("sample", contamination=0.1, **options)
    table(values, (31, 2)).dim.fit_distance("sample", contamination=0.1, **options).save(tmp_path / f"m{suffix}")
    loaded, fresh = daskdim.load(tmp_path / f"m{suffix}"), table(values[::-1] * 1.1)
    xr.testing.assert_allclose(loaded.outliers(fresh.chunk(sample=7)), model.outliers(fresh), rtol=1e-6)
    assert loaded.report.keys() == model.report.keys()
    assert_allclose(model.score(fresh[3]), model.score(fresh)[3])


def test_contributions_sum_to_the_score_and_point_at_a_spike(rng):
    values = clustered(400, 8)[0]
    values[:, 7] = values[:, 0] + values[:, 1]
    model = table(values).dim.fit_distance("sample")
    spiked = table(values[:8] + 30 * np.eye(8), (3, 8))
    shares = model.contributions(spiked)
    assert (shares >= 0).all()
    assert_allclose(shares.sum("feature"), model.score(spiked))
    assert shares.argmax("feature").values.tolist() == list(range(8))


@given(st.integers(1, 2000), st.floats(0.001, 0.9))
def test_the_verb_flags_exactly_its_share(chunk, share):
    data = table(clustered(2000, 4)[0].astype("f4"), (max(chunk, 60), 4))
    assert data.dim.outliers("sample", contamination=share).outlier.sum() == np.floor(2000 * share + 0.5)


def test_tiny_shares_and_long_tails(monkeypatch):
    data = table(np.random.default_rng(0).standard_normal((1_000_000, 3), "f4"), (100_000, 3))
    assert data.dim.outliers("sample", contamination=1e-5).outlier.sum() == 10
    monkeypatch.setattr(tail, "EXACT_COUNT", 1000)
    assert abs(data.dim.outliers("sample", contamination=0.2).outlier.sum() - 200_000) < 20


@pytest.mark.parametrize(
    ("n_rows", "width", "options"),
    [
        (150, 500, {}),
        (150, 1500, {}),
        (200, 100, {}),
        (200, 100, {"metric": "mahalanobis"}),
        (200, 160, {"metric": "mahalanobis"}),
        (200, 400, {"metric": "minimal_variance"}),
        (200, 400, {"metric": "knn"}),
        (5200, 600, {"metric": "mahalanobis"}),
        (5200, 500, {"metric": "minimal_variance"}),
        (200, 199, {}),
    ],
    ids=str,
)
def test_a_threshold_holds_for_new_rows(n_rows, width, options):
    rng, flagged = np.random.default_rng(1), []
    for _ in range(
        1 if n_rows > 1000 else 4 if width > n_rows else 10
    ):  # one threshold from 200 rows is itself uncertain by 0.03
        model = table(rng.standard_normal((n_rows, width))).dim.fit_distance("sample", contamination=0.1, **options)
        flagged.append(model.flag(table(rng.standard_normal((2000, width)))).mean())
    assert 0.06 < np.mean(flagged) < 0.14


def test_a_share_too_small_for_the_rows_warns():
    with pytest.warns(UserWarning, match="1 in 101"):
        table(clustered(100, 3)[0]).dim.fit_distance("sample", contamination=1e-4)


def test_a_spike_towards_the_mean_among_correlated_features_is_found(rng):
    values = rng.standard_normal((500, 1)) + rng.standard_normal((500, 6)) * np.geomspace(0.01, 0.1, 6)
    model = table(values).dim.fit_distance("sample", metric="mahalanobis")
    assert model.contributions(table(-3 + 2 * np.eye(6))).argmax("feature").values.tolist() == list(range(6))


def test_a_threshold_holds_for_a_persistent_time_series(rng):
    steps = lfilter([1], [1, -0.5], rng.standard_normal((2350, 400)), axis=0)[50:]
    model = table(steps[:300]).dim.fit_distance("sample", contamination=0.05)
    assert 0.01 < model.flag(table(steps[300:])).mean() < 0.15


@pytest.mark.parametrize("width", [45, 49, 60, 100])
@pytest.mark.parametrize("job", [daskdim.fit_distance, daskdim.outliers])
def test_a_threshold_on_a_nearly_singular_covariance_is_refused(rng, job, width):
    data = table(rng.standard_normal((50, width)))
    for options in {"metric": "mahalanobis"}, {"order": min(width, 49)}:
        with pytest.raises(ValueError, match="Mahalanobis"):
            job(data, "sample", contamination=0.1, **options)


def test_fitted_rows_that_all_score_alike_set_no_threshold(rng):
    data = table(rng.standard_normal((30, 200)))
    with pytest.raises(ValueError, match="Mahalanobis"):
        data.dim.outliers("sample", metric="mahalanobis")
    with pytest.raises(ValueError, match="same score"):
        data.dim.fit_distance("sample", metric="mahalanobis").with_threshold(data, 0.1)


@pytest.mark.parametrize("options", SETTINGS, ids=str)
def test_values_that_overflow_are_flagged(rng, options):
    values = rng.standard_normal((300, 3), "f4") / 100
    model = table(values).dim.fit_distance("sample", contamination=0.01, **options)
    assert model.flag(table(np.float32([[9.97e36, 0, 0], [9.97e36, -9.97e36, 9.97e36], [1e30, 0, 0]]))).all()


@pytest.mark.parametrize("order", [3, 8])
def test_sampled_simplices_in_float32_agree_with_float64(order):
    values = (clustered(400, 8)[0] * np.geomspace(1, 1e-3, 8)).astype("f4")
    model = table(values).dim.fit_distance("sample", delta=1, order=order, n_simplices=500, standardize=order == 3)
    assert_allclose(model.score(table(values)), model.score(table(values.astype(float))), rtol=1e-4)


@pytest.mark.parametrize("metric", ["knn", "slof"])
def test_enlarging_an_image_changes_no_neighbour_score(rng, metric):
    small = xr.DataArray(rng.standard_normal((15, 18, 4)), dims=("y", "x", "band"))
    large = small.isel(y=np.arange(15).repeat(4), x=np.arange(18).repeat(4))
    assert_allclose(large.dim.score(("y", "x"), metric=metric)[::4, ::4], small.dim.score(("y", "x"), metric=metric))
