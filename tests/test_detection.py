"""What a threshold adds to a distance, and the methods that say where and why."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import CountedReads, table

import daskdim
from daskdim.distance import metrics, tail, thresholds, top
from daskdim.distance.neighbour_scores import NeighbourScore

MIXING = np.random.default_rng(5).standard_normal((3, 12))
NOISE = 0.1


def plant(rng, count):
    """Twelve gauges that follow three factors."""
    return rng.standard_normal((count, 3)) @ MIXING + rng.normal(50, NOISE, (count, 12))


def image(rng, shape=(40, 50)):
    coords = {"y": 100.0 - np.arange(shape[0]), "x": 2.0 * np.arange(shape[1]), "band": list("abcdefghijkl")}
    return xr.DataArray(plant(rng, shape[0] * shape[1]).reshape(*shape, 12), coords, name="light")


@pytest.mark.parametrize("count", [400, 3000, 40_000])
@pytest.mark.parametrize("metric", ["simplicial", "minimal_variance"])
def test_a_small_bias_is_flagged_at_the_asked_rate_of_false_alarms(rng, count, metric):
    model = table(plant(rng, count)).dim.fit_distance("sample", metric=metric, contamination=0.02)
    fresh = plant(rng, 12_000)
    assert 0.008 < model.flag(table(fresh)).mean() < 0.035
    assert model.flag(table(fresh + 9 * NOISE * np.tile(np.eye(12), (1000, 1)))).mean() > 0.95


def test_only_the_automatic_order_with_a_threshold_departs_from_the_paper(rng):
    data = table(plant(rng, 1000))
    plain = data.dim.fit_distance("sample")
    paper = plain.score(data)
    assert_allclose(data.dim.outliers("sample", order=plain.order).score, paper)
    for watching in data.dim.fit_distance("sample", contamination=0.01, trim=0), plain.with_threshold(data, 0.01):
        assert watching.report["orders_watched"] == sorted({1, 2, 4, 8, 12, plain.order})
        assert (watching.score(data) >= paper * (1 - 1e-9)).all() and (watching.score(data) > 2 * paper).any()
        assert_allclose(watching.matrix, plain.matrix)
        assert_allclose(watching.with_order().score(data), paper)
    detector = data.dim.fit_distance("sample", contamination=0.01)
    assert_allclose(detector.update(data[:0]).score(data), paper)


@pytest.mark.parametrize("count", [2000, 40_000])
def test_a_crowd_of_outliers_does_not_hide_itself(rng, count):
    values, odd = rng.standard_normal((count, 6)), np.arange(count) % 8 == 0
    values[odd, 0] += 7
    data = table(values, (count // 3, 6))
    found = {trim: data.dim.outliers("sample", contamination=1 / 8, trim=trim).outlier[odd] for trim in ("auto", 0)}
    assert found["auto"].mean() > 0.93 and found[0].mean() < 0.7
    report = data.dim.fit_distance("sample", contamination=0.01).report
    assert 0.12 < report["rows_trimmed"] / count <= 0.151 and report["rows_trimmed"] + report["rows_used"] == count


@pytest.mark.parametrize("shape", [(600, 5), (40_000, 5), (60, 1500)])
def test_a_share_to_trim_gives_the_fit_of_the_other_rows(rng, shape):
    values, odd = rng.standard_normal(shape), np.arange(shape[0]) % 10 == 3
    values[odd] *= 3
    values[odd, :2] += 8
    model = table(values, (shape[0] // 4, 700)).dim.fit_distance("sample", trim=0.1, order=2)
    assert model.report["rows_trimmed"] == pytest.approx(odd.sum(), rel=0.05)
    assert_allclose(model.mean, values[~odd].mean(axis=0), atol=0.02)
    assert_allclose(model.scale, values[~odd].std(axis=0), rtol=0.03)
    assert np.isfinite(model.score(table(values))).all()


def test_a_rare_binary_feature_keeps_a_scale_in_any_unit(rng):
    values = np.column_stack([plant(rng, 2000), np.arange(2000) % 100 == 0])
    scores = [table(values * np.append(np.ones(12), unit)).dim.outliers("sample").score for unit in (1, 1e-6)]
    assert_allclose(*scores, rtol=1e-6)


@pytest.mark.parametrize("tied", [25, 45, 600])
@pytest.mark.parametrize("above", [0, 2])
def test_a_tie_at_the_top_is_flagged(rng, tied, above):
    values = plant(rng, 2000)
    values[:tied], values[tied : tied + above] = 58, 90
    flags = table(values, (301, 12)).dim.outliers("sample", metric="euclidean").outlier.values
    assert_array_equal(flags, np.arange(2000) < tied + above)


def test_a_tie_that_is_the_bulk_of_the_data_is_not_flagged(rng):
    values = np.vstack([rng.standard_normal((5, 3)), np.zeros((995, 3))])
    assert_array_equal(np.flatnonzero(table(values).dim.outliers("sample", contamination=0.05).outlier), range(5))


@pytest.mark.parametrize("chunk", [7, 333, 4000])
@pytest.mark.parametrize("in_float32", [False, True])
def test_identical_rows_get_one_flag(rng, monkeypatch, chunk, in_float32):
    monkeypatch.setattr(metrics, "FLOAT32_ELEMENTS", 0 if in_float32 else np.inf)
    data = table(np.tile(rng.standard_normal((101, 40), "f4"), (13, 1)), (chunk, 40))
    for share in (0.03, 0.105, 0.255):
        flags = data.dim.outliers("sample", contamination=share).outlier.values.reshape(13, 101)
        assert (flags == flags[0]).all() and abs(flags.mean() - share) < 0.01


def test_infinite_scores_at_the_threshold_are_flagged():
    scores = np.append(np.arange(100.0), [np.inf] * 5)
    for share in (0.02, 5 / 105):
        assert 99 <= tail.Tail.of(scores, 30).threshold(share, new_rows=False) < np.inf


def test_a_threshold_beyond_the_fitted_rows_holds_or_is_refused(rng):
    levels = [tail.Tail.of(rng.exponential(size=100), 30).threshold(1e-3, new_rows=True) for _ in range(1000)]
    assert np.exp(-np.array(levels)).mean() == pytest.approx(1e-3, rel=0.2)
    with pytest.raises(ValueError, match="at least 1,000 rows"):
        table(plant(rng, 100)).dim.fit_distance("sample", contamination=1e-6)


def test_the_verb_reads_twice_within_its_budget(rng, monkeypatch):
    results = []
    for budget, readings in ((1 << 20, 2), (1000, 3)):
        monkeypatch.setattr(thresholds, "KEPT_BYTES", budget)
        reads = CountedReads(plant(np.random.default_rng(0), 900), (200, 12))
        found = reads.array.dim.outliers("sample")
        assert found.score.chunks == reads.array.chunks[:1]
        results.append(found.compute())
        assert reads.most == readings
    xr.testing.assert_identical(*results)


def test_a_drifting_model_keeps_its_orders_and_its_rate_of_false_alarms(rng):
    model = table(plant(rng, 3000)).dim.fit_distance("sample", contamination=0.02)
    fresh = table(plant(rng, 5000))
    assert_allclose(model._drifted(fresh[:0], forget=1, sample_weights=None).score(fresh), model.score(fresh))
    moved = model._drifted(table(2 * plant(rng, 3000)), forget=1e-9, sample_weights=None)
    assert moved.report["orders_watched"] == model.report["orders_watched"]
    assert 0.005 < moved.flag(2 * fresh).mean() < 0.04
    assert moved.flag(2 * (fresh + 9 * NOISE * np.eye(12)[4])).mean() > 0.9
    assert model._median_score == pytest.approx(np.median(model.score(fresh)), rel=0.05)


@pytest.mark.parametrize("options", [{"metric": "mahalanobis"}, {"contamination": 0.01}], ids=str)
def test_signed_contributions_name_a_fault_and_its_direction(rng, options):
    model = table(plant(rng, 2000)).dim.fit_distance("sample", **options)
    faults = np.vstack([np.eye(12), -np.eye(12)])
    data = table(plant(rng, 24) + 20 * NOISE * faults, (5, 12))
    shares = model.contributions(data, signed=True).values
    assert_array_equal(np.sign(shares) * (np.abs(shares) == np.abs(shares).max(axis=1, keepdims=True)), faults)
    assert_allclose(np.abs(shares), model.contributions(data))
    assert_allclose(np.abs(shares).sum(axis=1), model.score(data))


def test_the_top_table_has_one_row_for_each_peak(rng):
    scene = image(rng)
    model = scene.dim.fit_distance(("y", "x"), contamination=0.01)
    scene[18:23, 9:14, 3] += rng.uniform(25, 30, (5, 5))  # it lies in four chunks, and has several local maxima
    scene[19, 12, 3] += 8
    scene[0, 49, 7] -= 12
    scene[1, 0, 1] += 9  # the next position, but no neighbour
    scene[30] = np.nan
    scene = scene.assign_coords(height=scene.x + scene.y).chunk(y=20, x=11)
    found = model.top(scene, 5)
    assert found[["y", "x", "samples", "feature_1"]][:3].values.tolist() == [
        [81, 24, 25, "light[band=d]"],
        [100, 98, 1, "light[band=h]"],
        [99, 0, 1, "light[band=b]"],
    ]
    assert len(found) == 5 and found.score.is_monotonic_decreasing and (found.height == found.x + found.y).all()
    places = scene.sel(y=xr.DataArray(found.y), x=xr.DataArray(found.x))
    assert_allclose(found.score, model.score(places))
    shares = model.contributions(places, signed=True).values
    assert_allclose(found.share_1, shares[range(5), np.abs(shares).argmax(axis=1)])


@settings(max_examples=6, phases=[Phase.generate])
@given(st.integers(3, 20), st.integers(8, 25), st.sampled_from([{}, {"metric": "knn"}, {"background": 5}]))
def test_the_top_table_does_not_depend_on_chunks_or_on_the_order_of_dimensions(rows, columns, options):
    scene = image(np.random.default_rng(0), (20, 25))
    model = scene.dim.fit_distance(("y", "x"), **options)
    wanted, found = model.top(scene, 7), model.top(scene.chunk(y=rows, x=columns).transpose("band", "x", "y"), 7)
    pd.testing.assert_frame_equal(found, wanted, check_like=True)
    assert wanted.score.iloc[0] == pytest.approx(model.score(scene).max())


def test_the_rows_of_a_table_are_no_neighbours_and_the_steps_of_a_series_are(rng):
    values = plant(rng, 500)
    model = table(values).dim.fit_distance("sample")
    values[100:104] += 30
    reads = CountedReads(values, (102, 12))
    assert sorted(model.top(reads.array, 4)["sample"]) == [100, 101, 102, 103] and reads.most == 1
    series = table(values).assign_coords(sample=pd.date_range("2001", periods=500))
    assert model.top(series, 4).samples.tolist()[0] == 4
    assert [len(model.top(data, 9)) for data in (table(values[:3]), table(values[:0]), table(values)[0])] == [3, 0, 1]
    with pytest.raises(ValueError, match="from 1 up"):
        model.top(series, 0)


def test_a_peak_larger_than_the_rows_kept_hides_no_other(rng, monkeypatch):
    scene = image(rng)
    model = scene.dim.fit_distance(("y", "x"))
    scene[:20], scene[33, 8] = 90, 80
    monkeypatch.setattr(top, "KEPT_ROWS", 100)
    assert model.top(scene, 2)[["y", "x", "samples"]].values.tolist() == [[100, 0, 1000], [67, 16, 1]]


@pytest.mark.parametrize(
    "options", [{}, {"metric": "mahalanobis"}, {"contamination": 0.01}, {"background": 7}], ids=str
)
def test_a_match_is_the_cosine_under_the_matrix(rng, options):
    scene = image(rng, (20, 15))
    model = scene.dim.fit_distance(("y", "x"), **options)
    rows, matrix = ((scene - model.mean) / model.scale).values, model.matrix.values
    lengths = np.sqrt(np.vecdot(rows @ matrix, rows))
    found = model.match(scene.chunk(y=7), scene.isel(y=3, x=5, band=slice(None, None, -1)))
    assert found.chunks and found.dims == ("y", "x") and (found.x == scene.x).all()
    assert_allclose(found, rows @ matrix @ rows[3, 5] / lengths / lengths[3, 5], atol=1e-9)


def test_several_targets_give_a_match_each_also_on_wide_data(rng):
    data = table(rng.standard_normal((20, 1100)))
    model, targets = data.dim.fit_distance("sample"), data[:6].values.reshape(2, 3, -1)
    targets = xr.DataArray(targets, {"kind": ["ore", "clay"]}, ("kind", "copy", "feature"))
    found = model.match(data.chunk(sample=6), targets)
    assert found.dims == ("sample", "kind", "copy") and set(found.coords) == {"kind"}
    assert_allclose(found.values.reshape(20, 6).diagonal(), 1)
    # The law of cosines, from the scores of the two rows and of their difference.
    first, second, between = (model.score(row) for row in (data[9], data[0], data[9] - data[0] + model.mean))
    assert_allclose(found[9, 0, 0], (first + second - between) / 2 / np.sqrt(first * second))


def test_a_target_that_lacks_features_is_refused(rng):
    scene = image(rng, (9, 9))
    model, target = scene.dim.fit_distance(("y", "x")), scene[0, 0]
    for bad, words in [
        (target[:5], "every feature"),
        (target.where(target.band != "c"), "band=c"),
        (scene[0], "rename"),
        (target.values, "every feature"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            model.match(scene, bad)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4000, 20_000_000), {}),
        ((10**8, 300), {"metric": "knn", "max_reference": 10**8}),
        ((100_000, 5), {"metric": "knn", "n_neighbors": 50_000}),
        ((10**8, 5), {"metric": "slof", "n_neighbors": 2000, "max_reference": 10**8}),
    ],
    ids=str,
)
def test_a_job_that_is_too_large_is_refused_unread(shape, options):
    reads = CountedReads(np.broadcast_to(np.float32(0), shape), (shape[0] // 10, shape[1]))
    with pytest.raises(ValueError, match="GB"):
        reads.array.dim.fit_distance("sample", **options)
    assert reads.most == 0


def test_a_new_detector_needs_one_line_of_registration(rng, monkeypatch, tmp_path):
    class Farthest:
        """The largest standardised deviation."""

        tile_elements, precision = 1000, NeighbourScore.precision
        plan = staticmethod(lambda options, n_rows, width, require_memory: 0)
        fit = staticmethod(lambda options, baseline: (Farthest(), {"metric": options.name}))
        from_state = staticmethod(lambda state: Farthest())

        def __call__(self, coordinates):
            return np.abs(coordinates).max(axis=1)

        def state(self):
            return {}

    monkeypatch.setitem(metrics.DETECTORS, "farthest", Farthest)
    values = plant(rng, 200)
    table(values).dim.fit_distance("sample", metric="farthest", contamination=0.1).save(tmp_path / "model.nc")
    found = daskdim.load(tmp_path / "model.nc").outliers(table(values))
    assert_allclose(found.score, np.abs((values - values.mean(axis=0)) / values.std(axis=0)).max(axis=1))
    assert 0.05 < found.outlier.mean() < 0.15


@pytest.mark.parametrize("options", [{}, {"metric": "mahalanobis"}, {"background": {"sample": 41}}], ids=str)
@pytest.mark.parametrize("gaps_in_fit", [0, 2])
def test_samples_with_gaps_are_flagged_at_about_the_asked_rate(rng, options, gaps_in_fit):
    def gappy(count, gaps):
        values = plant(rng, count)
        return table(np.where(np.argsort(rng.random(values.shape)) < gaps, np.nan, values))

    model = gappy(6000, gaps_in_fit).dim.fit_distance("sample", contamination=0.05, **options)
    for gaps in (0, 1, 3, 6):
        fresh = gappy(4000, gaps)
        assert 0.03 < model.flag(fresh).mean() < 0.08
    assert_allclose(model.contributions(fresh).sum("feature"), model.score(fresh))


def test_on_wide_data_both_a_large_event_and_a_local_one_rank_high(rng):
    factors = rng.standard_normal((120, 5)) / 4
    factors[20, 0] = 1.2
    values = factors @ rng.standard_normal((5, 1500)) + rng.standard_normal((120, 1500))
    values[50, :100] += 2
    assert set(np.argsort(-table(values).dim.outliers("sample").score.values)[:4]) >= {20, 50}
