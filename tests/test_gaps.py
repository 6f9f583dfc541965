"""Gaps are estimated from a sample's other features, in the fit and when a model is applied."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.metrics import adjusted_rand_score
from support import CountedReads, clustered, overlap, sensors, table

import daskdim
from daskdim.blocks import chunked, lazy
from daskdim.core.imputers import FactorImputer
from daskdim.survey import survey

pytestmark = pytest.mark.filterwarnings("ignore::daskdim.LeftOutWarning")


def cloudy(values, share=0.2, seed=5):
    return np.where(np.random.default_rng(seed).random(values.shape) < share, np.nan, values)


def pca(data, **options):
    return data.dim.fit_projection("sample", method="pca", **{"n_components": 3} | options)


def conditional_means(rows, mean, covariance):
    rows = rows.copy()
    for row in rows:
        gap = np.isnan(row)
        row[gap] = mean[gap] + covariance[gap][:, ~gap] @ np.linalg.solve(covariance[~gap][:, ~gap], (row - mean)[~gap])
    return rows


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_every_model_answers_as_for_the_conditional_mean(tmp_path, dtype):
    fitted, fresh = sensors(2000).astype(dtype), cloudy(sensors(200, seed=1)).astype(dtype)
    filled = conditional_means(fresh, fitted.mean(axis=0, dtype=float), np.cov(fitted.T))
    data = table(fitted).dim
    for model, method in [
        (data.fit_projection("sample"), "transform"),
        (data.fit_distance("sample", metric="mahalanobis"), "score"),
        (data.fit_distance("sample", metric="knn"), "score"),
        (data.fit_clusters("sample", n_clusters=3), "predict"),
    ]:
        model.save(tmp_path / "model.nc")
        got = getattr(daskdim.load(tmp_path / "model.nc"), method)(table(fresh, (70, 5)))
        assert_allclose(got, getattr(model, method)(table(filled)), rtol=1e-3, atol=1e-4)


def test_the_factor_model_gives_its_conditional_mean(rng):
    loadings = np.linalg.qr(rng.normal(size=(40, 4)))[0] * [20, 9, 4, 2]
    rows = cloudy(rng.normal(size=(30, 4)) @ loadings.T + rng.normal(size=(30, 40)), 0.4)
    wanted = conditional_means(rows, np.zeros(40), loadings @ loadings.T + np.eye(40))
    assert_allclose(FactorImputer(np.zeros(40), np.ones(40), loadings)(rows), wanted, atol=0.03)


def test_the_fit_is_that_of_maximum_likelihood(rng):
    """With one feature missing at random, the estimate has a closed form (Anderson, 1957)."""
    values = sensors(1500, 4, noise=0.5)
    seen = values[:, 0] < 20.5  # not completely at random, so the complete rows alone are biased
    design = np.column_stack([np.ones(1500), values[:, :3]])
    slopes, (squares,), *_ = np.linalg.lstsq(design[seen], values[seen, 3])
    values[~seen, 3] = np.nan
    model = pca(table(values))
    assert_allclose(model.mean[3], (design @ slopes).mean(), atol=0.02 * values[seen, 3].std())
    assert_allclose(model.scale[3] ** 2, (design @ slopes).var() + squares / seen.sum(), rtol=0.03)


@pytest.mark.parametrize(("shape", "route"), [((20_000, 12), "tall"), ((400, 300), "tall"), ((100, 3000), "wide")])
def test_a_cloudy_stack_gives_the_clear_answer(shape, route):
    values = sensors(*shape)
    reads = CountedReads(cloudy(values), (shape[0] // 2, shape[1]) if route == "tall" else (shape[0], 1000))
    clear, model = pca(table(values)), pca(reads.array)
    assert reads.most == (2 if route == "tall" else 3) and model.report["route"] == route
    assert (model.report["rows_used"], model.report["features_used"]) == shape
    assert overlap(model.components, clear.components) > 0.9995
    assert_allclose(model.eigenvalues[:3], clear.eigenvalues[:3], rtol=0.03)
    assert_allclose(model.components @ model.components.rename(component="other"), np.eye(3), atol=1e-9)
    assert (abs(xr.corr(model.transform(reads.array), clear.transform(table(values)), "sample")) > 0.995).all()


def test_thin_directions_keep_their_variance():
    values = sensors(20_000)
    assert_allclose(pca(table(cloudy(values))).eigenvalues, pca(table(values)).eigenvalues, rtol=0.06)


@pytest.mark.parametrize("shape", [(400, 150), (150, 400)])
def test_the_sketched_routes(monkeypatch, shape):
    values = sensors(*shape)
    clear = pca(table(values))
    for name, value in {"WIDE": 10, "LARGEST_SQUARE": 100, "SKETCH_RANK": 30}.items():
        monkeypatch.setattr(survey, name, value)
    data = table(cloudy(values), (50, 70))
    model = pca(data)
    assert model.report["randomized_svd_rank"] == 30 and overlap(model.components, clear.components) > 0.998
    assert (abs(xr.corr(model.transform(data), clear.transform(table(values)), "sample")) > 0.99).all()


@pytest.mark.parametrize("shape", [(128, 12), (128, 2000)])
def test_a_flaky_feature_costs_no_sample_and_one_gap_no_feature(shape):
    values = sensors(*shape)
    values[:60, 0], values[77, 5] = np.nan, np.nan
    model = pca(table(values))
    assert (model.report["rows_used"], model.report["features_used"], model.report["values_filled"]) == (*shape, 61)
    assert model.transform(table(values)).notnull().all()


def test_what_is_nearly_all_gaps_is_left_out_unless_asked_for():
    values = sensors(500)
    values[20:, 0], values[7, 3:] = np.nan, np.nan
    model = pca(table(values))
    assert (model.report["rows_omitted"], model.report["features_dropped"]) == (1, 1)
    assert np.flatnonzero(model.transform(table(values))[:, 0].isnull()).tolist() == [7]
    asked = pca(table(values), missing="estimate")
    assert asked.report["features_used"] == 12 and asked.transform(table(values)).notnull().all()


def test_explicit_policies_estimate_nothing():
    values = sensors(300)
    for missing in ("omit", "drop", "raise"):
        model = pca(table(values), missing=missing)
        assert model.transform(table(np.where(np.arange(12) == 4, np.nan, values))).isnull().all()


@pytest.mark.parametrize("n_features", [12, 1500])
def test_dead_sensors_raise_no_alarm_and_hide_no_spike(n_features):
    model = table(sensors(3000 if n_features == 12 else 200, n_features)).dim.fit_distance("sample", contamination=0.05)
    later = sensors(1000, n_features, seed=1)
    later[:, : n_features // 12] = np.nan
    later[800:, -1] += 100
    flags = model.flag(table(later))
    assert 0.01 < flags[:800].mean() < 0.1 and flags[800:].all()


def test_exact_relations_and_constants_are_kept():
    values = sensors(500, 3)
    values = np.column_stack([values, values.sum(axis=1), np.full(500, 7.0)])
    gappy = values.copy()
    gappy[np.arange(200), np.arange(200) % 5] = np.nan
    model = pca(table(gappy))
    assert_allclose(model.inverse_transform(model.transform(table(gappy))), values, atol=1e-3)


def test_estimates_form_no_false_structure(rng):
    values = rng.normal(size=(4000, 6))
    values[:2000, 0] = np.nan
    assert table(values).dim.fit_projection("sample").eigenvalues[0] < 2


def test_clusters_are_found_under_clouds():
    values, labels = clustered(3000, 10)
    assert adjusted_rand_score(labels, table(cloudy(values, 0.1)).dim.cluster("sample", n_clusters=4)) > 0.9


@given(st.integers(30, 300), st.integers(1, 12), st.integers(0, 9))
def test_chunks_and_the_order_of_rows_and_features_do_not_matter(rows, columns, seed):
    values, rng = cloudy(sensors(300)), np.random.default_rng(seed)
    order = rng.permutation(300)
    mixed = table(values[order][:, rng.permutation(12)], (rows, columns))
    assert_allclose(mixed.dim.score("sample"), table(values).dim.score("sample")[order], rtol=1e-6)


@pytest.mark.parametrize("shape", [(300, 12), (40, 1100)])
def test_gaps_in_chunks_that_cut_across_the_rows(monkeypatch, shape):
    values = sensors(*shape)
    model, values[10:20] = pca(table(values)), cloudy(values[10:20])
    for module in (chunked, lazy):
        monkeypatch.setattr(module, "SLAB_BYTES", values.nbytes // 6)
    assert_allclose(
        model.transform(table(values, (shape[0], shape[1] // 4))), model.transform(table(values)), atol=1e-9
    )
