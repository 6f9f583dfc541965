import itertools

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from support import clustered, sensors, table

import daskdim

DATA = table(clustered(400, 6)[0] + 1000)
FRESH = table(clustered(50, 6, seed=1)[0] + 1000)
FIRST = 40


def fit(data, weights=None, **options):
    weights = None if weights is None else xr.DataArray(weights, dims="sample")
    return daskdim.fit_distance(data, "sample", sample_weights=weights, **options)


def updated(model, data, cuts, **options):
    for start, stop in itertools.pairwise([FIRST, *sorted(cuts), len(data)]):
        model = model.update(data[start:stop], **options)
    return model


def assert_same(model, expected):
    assert model.order == expected.order
    xr.testing.assert_allclose(model.score(FRESH), expected.score(FRESH), rtol=1e-9, atol=0)


cuts = st.lists(st.integers(FIRST, 400), max_size=6).map(lambda cuts: [FIRST, FIRST + 1, *cuts])  # sizes 0 and 1


@given(cuts, st.sampled_from(["simplicial", "minimal_variance", "mahalanobis", "euclidean"]), st.booleans())
def test_updates_equal_a_fit_on_all_rows(cuts, metric, standardize):
    options = {"metric": metric, "standardize": standardize}
    model = updated(fit(DATA[:FIRST], **options), DATA, cuts)
    assert_same(model, fit(DATA, **options))
    assert model.report["rows_used"] == 400


@given(cuts)
def test_a_half_life_weighs_rows_by_age_however_they_are_cut(cuts):
    ages = 399 - np.maximum(np.arange(400), FIRST - 1)
    assert_same(updated(fit(DATA[:FIRST]), DATA, cuts, half_life=90), fit(DATA, 0.5 ** (ages / 90)))


def test_forgetting_fades_all_earlier_rows_once_a_batch():
    model = updated(fit(DATA[:FIRST]), DATA, [200], forget=0.5)
    assert_same(model, fit(DATA, np.repeat([0.25, 0.5, 1], [FIRST, 200 - FIRST, 200])))


def test_lazy_and_weighted_batches(rng):
    weights = np.append(np.ones(FIRST), rng.uniform(0, 2, 400 - FIRST))
    own = xr.DataArray(weights[FIRST:], dims="sample")
    assert_same(fit(DATA[:FIRST]).update(DATA[FIRST:].chunk(sample=70), sample_weights=own), fit(DATA, weights))


def test_gaps_are_left_out_and_counted():
    data = DATA.copy()
    data[50], data[60, 2], data[100:110, 4] = np.nan, np.inf, np.nan
    model, expected = updated(fit(data[:FIRST], missing="omit"), data, [50, 51, 100, 110]), fit(data, missing="omit")
    assert_same(model, expected)
    for key in ("rows_used", "rows_masked", "rows_omitted"):
        assert model.report[key] == expected.report[key]


def test_a_batch_with_gaps_loses_no_row(rng):
    clear = table(sensors(6000, seed=1))
    cloudy = clear[500:].where(rng.random((5500, 12)) > 0.2)
    model = fit(clear[:500]).update(cloudy)
    assert (model.report["rows_used"], model.report["values_filled"]) == (6000, cloudy.isnull().sum())
    np.testing.assert_allclose(model.eigenvalues, fit(clear).eigenvalues, rtol=0.15)


@pytest.mark.parametrize("wild", [-9999, 1e20, np.finfo(float).max])
@pytest.mark.parametrize("size", [1, 10, 300])
def test_a_wild_row_in_a_batch_is_left_out(wild, size):
    batch = DATA[100 : 100 + size].copy()
    batch[0, 2] = wild
    model = fit(DATA[:100]).update(batch)
    assert_same(model, fit(DATA[: 100 + size].drop_isel(sample=100)))
    assert model.report["rows_trimmed"] == 1


def test_heavy_tails_and_a_new_regime_are_learnt(rng):
    values = np.column_stack([rng.lognormal(0, 2, 5000), rng.random(5000) < 0.001, rng.normal(size=(5000, 4))])
    values[4000:, 3] += 200
    model = fit(table(values[:2000])).update(table(values[2000:4000])).update(table(values[4000:]))
    assert_same(model, fit(table(values), trim=0))


def test_rows_age_along_time_whatever_the_order_of_dimensions(rng):
    values = rng.normal(size=(5, 80, 3)) + np.arange(80)[:, None] / 10
    data = xr.DataArray(values, dims=("buoy", "time", "f"))
    model = data.dim.fit_distance(feature_dims="f")
    ages = (79 - np.arange(80)) * 5 + (4 - np.arange(5))[:, None]
    weights = 0.5 ** (400 / 50) + 0.5 ** (ages / 50)
    for order in (("buoy", "time", "f"), ("f", "time", "buoy")):
        mean = model.update(data.transpose(*order), half_life=50).mean
        np.testing.assert_allclose(mean, np.average(values, (0, 1), weights))


def test_a_feature_that_was_constant_counts_once_it_varies():
    data = DATA.copy()
    data[:FIRST, 0] = 1000
    assert_same(updated(fit(data[:FIRST]), data, []), fit(data))


def test_a_saved_model_goes_on(tmp_path):
    fit(DATA[:FIRST]).update(DATA[FIRST:100]).save(tmp_path / "model.nc")
    assert_same(daskdim.load(tmp_path / "model.nc").update(DATA[100:]), fit(DATA))


def test_an_update_drops_the_threshold_and_recent_rows_set_a_new_one():
    first = fit(DATA[:200], contamination=0.05)
    before = first.score(FRESH)
    model = first.update(DATA[200:300])
    assert model.threshold is None and "contamination" not in model.report
    with pytest.raises(ValueError, match="with_threshold"):
        model.flag(FRESH)
    assert model.with_threshold(DATA[300:], 0.1).outliers(DATA[300:])["outlier"].sum() == 10
    assert first.threshold is not None
    xr.testing.assert_identical(first.score(FRESH), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"forget": 0}, r"\(0, 1\]"), ({"forget": 1.5}, r"\(0, 1\]"), ({"half_life": 0}, "above 0")],
)
def test_bad_rates_give_the_range(options, message):
    with pytest.raises(ValueError, match=message):
        fit(DATA).update(FRESH, **options)


def test_other_metrics_say_that_they_cannot_update():
    with pytest.raises(ValueError, match="quadratic metrics"):
        fit(DATA, metric="knn").update(FRESH)
