"""`by=` equals taking off each group's mean by hand, and is one model."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import CountedReads, overlap, sensors

import daskdim

pytestmark = pytest.mark.filterwarnings("ignore::daskdim.LeftOutWarning")


def seasonal(n_steps=240, n_features=12, seed=0, start="2001"):
    time = pd.date_range(start, periods=n_steps, freq="MS")
    cycle = np.random.default_rng(9).normal(0, 10, (12, n_features))[time.month - 1]
    return xr.DataArray(sensors(n_steps, n_features, seed) + cycle, {"time": time}, ("time", "cell"), "sst")


def anomalies(data, baseline=None):
    means = (data if baseline is None else baseline).groupby("time.month").mean()
    return (data.groupby("time.month") - means).drop_vars("month")


@pytest.mark.parametrize("n_features", [12, 1100])
@pytest.mark.parametrize("chunks", [None, {"time": 50, "cell": 400}])
def test_every_fit_equals_that_of_the_anomalies(tmp_path, n_features, chunks):
    data, later = seasonal(120, n_features), seasonal(7, n_features, 1, "2030-05")
    given = data if chunks is None else data.chunk(chunks)
    for fit, method, options in [
        ("fit_projection", "transform", {"n_components": 2}),
        ("fit_distance", "score", {}),
        ("fit_clusters", "predict", {"n_clusters": 2}),
    ]:
        getattr(given.dim, fit)("time", by="time.month", **options).save(tmp_path / "model.nc")
        model = daskdim.load(tmp_path / "model.nc")
        wanted = getattr(getattr(anomalies(data).dim, fit)("time", **options), method)(anomalies(later, data))
        xr.testing.assert_allclose(getattr(model, method)(later.chunk(chunks) if chunks else later), wanted, atol=1e-6)
        xr.testing.assert_allclose(getattr(model, method)(later[3]), wanted[3], atol=1e-6)
        xr.testing.assert_allclose(model.mean, data.groupby("time.month").mean())


@pytest.mark.parametrize("n_features", [12, 1100])
def test_it_takes_no_further_reading(n_features):
    data = seasonal(120, n_features)
    reads = CountedReads(data.values, (60, 12) if n_features == 12 else (120, 400))
    reads.array.dim.fit_projection("sample", method="pca", by=xr.DataArray(np.arange(120) % 12, dims="sample"))
    assert reads.most == (1 if n_features == 12 else 2)


@given(st.permutations(["time", "y", "band"]), st.integers(1, 24), st.integers(1, 5))
def test_groups_along_one_of_several_sample_dimensions(order, steps, lines):
    data = seasonal(24, 20)
    cube = xr.DataArray(data.values.reshape(24, 5, 4), {"time": data.time}, ("time", "y", "band"))
    weights = xr.DataArray([1.0, 2, 3, 4, 5], dims="y")
    means = cube.weighted(weights).mean("y").groupby("time.month").mean()
    wanted = (cube.groupby("time.month") - means).dim.score(("time", "y"), sample_weights=weights)
    got = (
        cube.transpose(*order)
        .chunk(time=steps, y=lines)
        .dim.score(("time", "y"), by="time.month", sample_weights=weights)
    )
    assert_allclose(got.transpose("time", "y"), wanted)


def test_an_array_of_dates_parts_holds_for_other_dates(tmp_path):
    data, later = seasonal(), seasonal(5, seed=1, start="2030")
    data.dim.fit_distance("time", by=data.time.dt.season).save(tmp_path / "model.zarr")
    wanted = data.dim.fit_distance("time", by="time.season").score(later)
    xr.testing.assert_allclose(daskdim.load(tmp_path / "model.zarr").score(later), wanted)


def test_a_map_of_groups_holds_for_other_data_on_its_grid(tmp_path, rng):
    coords = {"y": np.arange(20), "x": np.arange(30)}
    cover = xr.DataArray(rng.integers(3, size=(20, 30)), coords).where(lambda each: each.y > 0)
    noise = xr.DataArray(sensors(600, 4).reshape(20, 30, 4), coords, ("y", "x", "band"))
    scene = noise + 5 * cover.fillna(0)
    scene.dim.fit_distance(("y", "x"), by=cover).save(tmp_path / "model.nc")
    model = daskdim.load(tmp_path / "model.nc")
    scores = model.score(scene)
    assert scores[0].isnull().all() and xr.corr(scores, noise.dim.score(("y", "x"))) > 0.98
    xr.testing.assert_allclose(model.score(scene[::-2, 4]), scores[::-2, 4])
    with pytest.raises(ValueError, match="Give it that coordinate"):
        model.score(scene.assign_coords(y=scene.y + 100))


def test_a_variable_of_groups_is_no_feature():
    data = seasonal().to_dataset()
    data["month"] = data.time.dt.month
    model = data.dim.fit_distance("time", by="month")
    assert model.report["features_used"] == 12
    assert_allclose(model.score(data), data.sst.dim.score("time", by="time.month"))


def test_a_group_that_the_fit_never_saw_is_named():
    data = seasonal()
    for fitted in data[data.time.dt.month != 7], data.where(data.time.dt.month != 7):
        with pytest.raises(ValueError, match=r"time\.month = 7"):
            fitted.dim.fit_distance("time", by="time.month").score(data)


def test_a_group_that_is_always_masked_has_no_answer():
    data = seasonal()
    scores = data.where(data.time.dt.month != 7).dim.score("time", by="time.month")
    assert (scores.isnull() == (data.time.dt.month == 7)).all()


@pytest.mark.parametrize(("by", "words"), [("month", "not a coordinate"), ("cell", "sample dimensions"), (3, "name")])
def test_bad_groups_are_refused(by, words):
    with pytest.raises((ValueError, TypeError), match=words):
        seasonal().dim.score("time", by=by)


@pytest.mark.parametrize("n_features", [12, 1100])
def test_gaps_and_wild_rows_among_groups(rng, n_features):
    data = seasonal(480 if n_features == 12 else 180, n_features)
    dirty = data.where(rng.random(data.shape) > 0.1)
    dirty[5] = 1e20
    clear, model = (
        each.dim.fit_projection("time", method="pca", n_components=3, by="time.month") for each in (data, dirty)
    )
    assert model.report["rows_trimmed"] == 1 and overlap(model.components, clear.components) > 0.995
    assert abs(xr.corr(model.transform(dirty)[6:, 0], clear.transform(data)[6:, 0])) > 0.99


@pytest.mark.parametrize("n_features", [12, 1100])
def test_a_threshold_holds_though_each_group_has_few_rows(n_features):
    rates = []
    for seed in range(3):
        model = seasonal(120, n_features, seed).dim.fit_distance("time", by="time.month", contamination=0.1)
        rates.append(model.flag(seasonal(600, n_features, 10 + seed)).mean())
    assert 0.04 < np.mean(rates) < 0.17


def test_reconstructions_get_their_groups_means_back():
    data = seasonal()
    model = data.dim.fit_projection("time", method="pca", n_components=12, by="time.month")
    xr.testing.assert_allclose(model.inverse_transform(model.transform(data.chunk(time=100))), data)


def test_a_feature_that_is_constant_in_each_group_is_constant():
    data = seasonal()
    data[:, 0] = data.time.dt.month * 0.1
    assert data.dim.fit_distance("time", by="time.month").report["rank"] == 11


def test_an_update_keeps_the_seasons_and_follows_a_drift():
    data = seasonal()
    model = data.dim.fit_distance("time", by="time.month")
    assert_allclose(model.update(data + 2).mean, model.mean + 1)
    assert model.score(data[:0]).size == 0
