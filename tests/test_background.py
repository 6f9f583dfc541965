"""Scores against each sample's surroundings."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import average_precision_score
from support import CountedReads, sensors

import daskdim
from daskdim.distance import background, surroundings

PIXELS = ("y", "x")
TARGETS = ([8, 20, 45, 52], [10, 55, 12, 60])


@pytest.fixture(autouse=True)
def scenes_too_large_to_hold(monkeypatch):
    monkeypatch.setattr("daskdim.distance.fit.KEPT_BYTES", 0)


def landscape(seed=0, shape=(60, 70), bands=6):
    """Bands that change smoothly across the scene, and four targets that would be ordinary elsewhere in it."""
    rng = np.random.default_rng(seed)
    y, x = np.indices(shape)
    waves = np.stack([np.sin(y / 40), np.cos(x / 50)], axis=-1) * 6
    mixing = np.random.default_rng(9).standard_normal((2, bands))
    waves[TARGETS] += [1.5, -1.5]
    return xr.DataArray(waves @ mixing + rng.normal(100, 0.2, (*shape, bands)), dims=(*PIXELS, "band"), name="light")


def series(rng, steps=3000, width=5):
    season = 30 * np.sin(np.arange(steps)[:, None] / 200 + np.arange(width))
    values = season + rng.standard_normal((steps, width))
    return xr.DataArray(values, {"time": pd.date_range("2000", periods=steps)}, ("time", "gauge"))


@pytest.mark.parametrize("compiled_from", [0, np.inf])
def test_scores_equal_those_from_a_loop_over_each_ring(monkeypatch, compiled_from):
    monkeypatch.setattr(surroundings, "COMPILED_ELEMENTS", compiled_from)
    scene = landscape()[:14, :17].copy()
    scene[3:6, 4] = np.nan
    model = scene.dim.fit_distance(PIXELS, background={"y": 7, "x": 5})
    parts, matrix = model._background, model.matrix.values
    rows = (scene - model.mean).values * model._standardiser.scale
    weights = np.minimum(1, parts.usual / np.sum((rows @ parts.lookout) ** 2, axis=-1)) ** 2
    y, x = np.indices(weights.shape)
    known = list(zip(*np.nonzero(~np.isnan(weights))))
    rings, (raw, pull, wanted) = {}, np.full((3, *y.shape), np.nan)
    for i, j in known:
        up, across = abs(y - i), abs(x - j)
        ring = rings[i, j] = (up <= 3) & (across <= 2) & ((up > 1) | (across > 1)) & ~np.isnan(weights)
        residual = rows[i, j] - np.average(rows[ring], axis=0, weights=weights[ring])
        residual = (residual - parts.standardiser.mean) * parts.standardiser.scale
        raw[i, j], pull[i, j] = (
            residual @ matrix @ residual,
            min(1, weights[i, j] / weights[ring].sum()) ** 2 * ring.sum(),
        )
    levels, typical = np.minimum(raw, parts.caps[0]) + pull * raw, parts.typical[0]
    for place, ring in rings.items():
        lopsided = (np.array([y[ring].mean(), x[ring].mean()]) - place) ** 2 @ parts.slopes[:, 0]
        wanted[place] = raw[place] / (np.append(levels[ring], typical).mean() + background.FLOOR * typical + lopsided)
    assert_allclose(model.score(scene), wanted)


@pytest.mark.parametrize("options", [{}, {"metric": "mahalanobis"}, {"metric": "knn"}, {"trim": 0.05}], ids=str)
@pytest.mark.parametrize("in_patches", [False, True])
def test_targets_stand_out_only_beside_their_surroundings(monkeypatch, options, in_patches):
    monkeypatch.setattr(surroundings, "PATCH_ROWS", (100, 3000 if in_patches else 10**6))
    scene = landscape().chunk(y=25)
    found = scene.dim.outliers(PIXELS, background=7, contamination=4 / scene[..., 0].size, **options)
    assert_array_equal(np.nonzero(found.outlier.values), TARGETS)
    assert found.score.chunks == scene.chunks[:2]


def test_the_same_targets_hide_among_the_whole_scene():
    assert not landscape().dim.outliers(PIXELS, contamination=0.002).outlier.values[TARGETS].any()


@settings(max_examples=5, phases=[Phase.generate])
@given(st.integers(7, 60), st.integers(19, 70), st.integers(3, 6), st.booleans(), st.booleans())
def test_chunks_and_the_order_of_dimensions_do_not_show(rows, columns, bands, flipped, in_patches):
    scene = landscape()
    other = scene.chunk(y=rows, x=columns, band=bands).transpose(*scene.dims[:: -1 if flipped else 1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(surroundings, "PATCH_ROWS", (100, 3000 if in_patches else 10**6))
        wanted, found = (data.dim.outliers(PIXELS, background=5) for data in (scene, other))
    xr.testing.assert_allclose(found.transpose(*PIXELS), wanted, rtol=1e-7)


@pytest.mark.parametrize("window", [{"y": 9, "x": 5}, {"y": 7}, {"x": 201}], ids=str)
def test_the_compiled_sums_equal_the_plain_ones_also_beside_wild_values(monkeypatch, window):
    stack = xr.concat([landscape(), landscape(1)], "member")
    stack[..., 5] = 3
    model = stack.dim.fit_distance(feature_dims="band", background=window, contamination=0.01)
    stack[0, 9, 9], stack[1, 30, 31, 5], stack[1, :12, 40:], stack[0, 40:] = 1e20, 1e15, np.nan, stack[0, 40:] + 100
    inputs = stack.chunk(y=25, x=40), stack.isel(member=1, x=31) if "y" in window else stack.isel(member=1, y=30)
    plain = [model.score(data).values for data in inputs]
    monkeypatch.setattr(surroundings, "COMPILED_ELEMENTS", 0)
    for data, wanted in zip(inputs, plain):
        assert_allclose(model.score(data), wanted, rtol=1e-6)


def test_a_noisy_half_raises_no_more_alarms_than_a_quiet_one(rng):
    noise = rng.standard_normal((100, 120, 5)) * np.where(np.arange(120) < 60, 1, 2)[:, None]
    flags = xr.DataArray(noise, dims=(*PIXELS, "band")).dim.outliers(PIXELS, background=15, contamination=0.05).outlier
    assert 0.025 < flags[:, :50].mean() < 0.075 and 0.025 < flags[:, 70:].mean() < 0.075


@pytest.mark.parametrize("suffix", [".nc", ".zarr"])
def test_a_saved_threshold_holds_for_another_scene(tmp_path, suffix):
    model = landscape().dim.fit_distance(PIXELS, background=9, contamination=0.02)
    model.save(tmp_path / f"model{suffix}")
    loaded, later = daskdim.load(tmp_path / f"model{suffix}"), landscape(1)
    xr.testing.assert_identical(loaded.outliers(later), model.outliers(later))
    assert 0.01 < loaded.flag(later).mean() < 0.035 and loaded.flag(later).values[TARGETS].all()
    assert "y: 9, x: 9" in repr(loaded) and loaded.with_threshold(later, 0.01).flag(later).sum() == 42


@pytest.mark.parametrize("spike", [15, 60, 1e4, 1e30])
def test_a_spike_in_a_series_is_flagged_and_its_neighbours_are_not(rng, spike):
    clean = series(rng)
    model, spiked = clean.dim.fit_distance("time", background=21, contamination=0.002), clean.copy()
    spiked[500::500, 2] += spike
    extra = model.flag(spiked) & ~model.flag(clean)
    assert extra[500::500].all() and extra.sum() <= 7
    shares = model.contributions(spiked.chunk(time=700), signed=True)
    assert (shares[500::500].argmax("gauge") == 2).all()
    assert_allclose(abs(shares).sum("gauge"), model.score(spiked))


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("wild", [-9999, 65535, 1e20, 3e38])
def test_wild_pixels_are_flagged_and_change_no_ranking(rng, window, wild):
    scene, truth = landscape().astype("f4"), np.zeros((60, 70), bool)
    scene.values[TARGETS] += 1.5
    truth[TARGETS] = True
    spoilt, places = scene.copy(), (np.arange(3, 59, 7), np.arange(5, 69, 8))
    spoilt.values[places[0][:4], places[1][:4]] = wild
    spoilt.values[places[0][4:], places[1][4:], 2] = wild
    before, after = (data.dim.outliers(PIXELS, background=window) for data in (scene, spoilt))
    others = np.ones_like(truth)
    others[places] = False
    assert after.outlier.values[places].all()
    precisions = [average_precision_score(truth[others], found.score.values[others]) for found in (before, after)]
    assert abs(precisions[0] - precisions[1]) < 0.02
    assert np.corrcoef(before.score.values[others], after.score.values[others])[0, 1] > 0.99


def test_masks_shorten_the_window_and_a_lone_pixel_is_scored(rng):
    scene = landscape().where(xr.DataArray(rng.random((60, 70)) > 0.3, dims=PIXELS))
    scene[25:40, 25:45], scene[32, 35] = np.nan, landscape()[32, 35]
    found = scene.chunk(x=20).dim.outliers(PIXELS, background=7)
    assert_array_equal(found.score.notnull(), scene.notnull().all("band"))
    assert not found.outlier[32, 35]


def test_a_trend_raises_no_alarm_at_the_ends_of_a_series_or_beside_a_hole(rng):
    steep = series(rng, 2000) + np.arange(2000)[:, None] * np.array([0.5, -0.3, 0.1, 0, 1])
    steep[700:760] = np.nan
    steep[[300, 900, 1500], 2] += 12
    found = steep.dim.outliers("time", background=31, contamination=3 / 1940)
    assert np.flatnonzero(found.outlier).tolist() == [300, 900, 1500]


def test_a_window_over_time_leaves_places_apart(rng):
    stack = xr.concat([series(rng, 200) + 100 * rng.standard_normal(5) for _ in range(6)], "site")
    stack = xr.Dataset({"level": stack, "altitude": 7.3 * xr.ones_like(stack[..., 0]) * rng.random((6, 1))})
    stack.level[4, 120, 1] += 15
    model = stack.dim.fit_distance(("site", "time"), background=11, contamination=0.01)
    assert model.report["background"] == {"time": 11}
    assert_allclose(model.score(stack.isel(site=4)), model.score(stack)[4])
    assert model.top(stack, 1)[["site", "time", "feature_1"]].values.tolist() == [
        [4, pd.Timestamp("2000-04-30"), "level[gauge=1]"]
    ]
    assert [model.score(stack.isel(time=steps)).shape for steps in (slice(0), slice(1), 0)] == [(6, 0), (6, 1), (6,)]


def test_a_window_over_time_on_wide_data(rng):
    field = series(rng, 90, 1100)
    field[40, :200] += 3
    model = field.chunk(gauge=400).dim.fit_distance("time", background=13, contamination=0.05)
    assert model.score(field).argmax("time") == 40
    assert abs(model.contributions(field)[40, :200]).sum() > 0.5 * model.score(field)[40]


def test_a_window_over_three_dimensions(rng):
    cube = xr.DataArray(rng.standard_normal((9, 20, 20, 3)), dims=("time", *PIXELS, "band"))
    cube[4, 7, 9] += 6
    scores = cube.chunk(time=2, y=9).dim.score(feature_dims="band", background={"time": 3, "y": 5, "x": 5})
    assert scores.max() == scores[4, 7, 9]


@pytest.mark.parametrize(
    ("widths", "words"),
    [({"band": 5}, "feature dimension"), (2, "from 3 up"), ({"x": 1}, "from 3 up"), ({"x": 501}, "Narrow|Widen")],
)
def test_a_bad_window_names_its_fix(widths, words):
    with pytest.raises(ValueError, match=words):
        landscape().dim.outliers(PIXELS, background=widths)


def test_what_a_background_cannot_do_is_refused():
    model = landscape().dim.fit_distance(PIXELS, background=5)
    for call in lambda: model.update(landscape()), lambda: model.with_order(2):
        with pytest.raises(ValueError, match="background"):
            call()


@pytest.mark.parametrize("compiled_from", [0, np.inf])
def test_a_gap_raises_no_alarm_where_the_whole_archive_would_estimate_it_badly(rng, monkeypatch, compiled_from):
    monkeypatch.setattr(surroundings, "COMPILED_ELEMENTS", compiled_from)
    drifting = series(rng) + rng.standard_normal((3000, 5)).cumsum(axis=0) / 5
    model = drifting.dim.fit_distance("time", background=21, contamination=0.02)
    drifting[1500, 1] += 15
    flags = model.flag(drifting.where((rng.random(drifting.shape) > 0.1) | (np.arange(5) == 1)))
    assert flags[1500] and 0.01 < flags.mean() < 0.035


def test_a_scene_that_fits_in_memory_is_read_once_for_the_same_result(monkeypatch):
    reads = CountedReads(sensors(900), (200, 12))
    wanted = reads.array.dim.outliers("sample", background={"sample": 9})
    monkeypatch.undo()
    reads = CountedReads(sensors(900), (200, 12))
    found = reads.array.dim.outliers("sample", background={"sample": 9})
    assert found.chunks == wanted.chunks
    xr.testing.assert_allclose(found, wanted)
    assert reads.most == 1
