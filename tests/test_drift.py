"""`follow(half_life=)`."""

import dataclasses

import numpy as np
import pytest
import xarray as xr
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from zarr.storage import MemoryStore

import daskdim

MIXING = np.random.default_rng(0).standard_normal((2, 6))


def sensors(count, seed, dtype=float):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal((count, 2)) @ MIXING + rng.normal(0, 0.1, (count, 6))
    return xr.DataArray(values.astype(dtype), {"time": np.arange(count)}, ("time", "sensor"), "level")


MODEL = daskdim.fit_distance(sensors(3000, 1), "time", contamination=0.01)


def followed(data, cuts=(), model=MODEL, output=None, **options):
    """The output after the data has come in pieces that end at `cuts`."""
    source, output, start = MemoryStore(), MemoryStore() if output is None else output, 0
    for stop in sorted({*cuts, data.sizes["time"]}):
        piece = data.isel(time=slice(start, start := stop))
        piece.to_zarr(source, zarr_format=2, **({} if stop == piece.sizes["time"] else {"append_dim": "time"}))
        daskdim.follow(model, source, output, "time", **options)
    return xr.load_dataset(output, engine="zarr")


@pytest.mark.parametrize("from_release", [False, True])
def test_drift_is_followed_and_faults_are_still_flagged(from_release):
    model = dataclasses.replace(MODEL, _median_score=None) if from_release else MODEL
    data, kind = sensors(6000, 2), np.full(6000, "sound")
    data[:, 0] += np.linspace(0, 3, 6000)
    kind[25::50], kind[5000:] = "spike", "stuck"
    data[kind != "sound", 3] += 1.5
    assert model.flag(data)[kind == "sound"].mean() > 0.5
    output = followed(data, model=model, half_life=400)
    flagged = output["outlier"].to_series().groupby(kind).mean()
    assert 0.003 < flagged["sound"] < 0.025 and flagged["spike"] > 0.95 and flagged["stuck"] > 0.95
    np.testing.assert_array_equal(output["outlier"], output["score"] > output["threshold"])


def test_the_baseline_is_the_faded_moments_of_the_unflagged_rows():
    history, data = sensors(100, 1), sensors(50, 2)
    data[7] += 5
    model = daskdim.fit_distance(history, "time", metric="mahalanobis", contamination=0.05, trim=0)
    output = followed(data, model=model, half_life=160)
    learnt = ~output["outlier"][:40].to_numpy()
    rows = np.concatenate([history, data[:40][learnt]])
    weights = 0.5 ** (np.concatenate([[40] * 100, np.repeat([20, 0], 20)[learnt]]) / 160)
    centred = data[40:].to_numpy() - np.average(rows, axis=0, weights=weights)
    squares = np.vecdot(centred @ np.linalg.inv(np.cov(rows.T, aweights=weights, ddof=0)), centred)
    ratios = output["score"][40:] / squares
    assert not learnt[7]
    np.testing.assert_allclose(ratios, ratios[0].item(), rtol=1e-8)


def test_a_grid_with_seasons_gaps_and_weights_drifts():
    values = sensors(1200 * 20, 2, "f4").to_numpy().reshape(1200, 20, 6)
    time = xr.date_range("2000-01-01", periods=1200)
    data = xr.DataArray(values, {"time": time}, ("time", "x", "sensor"), "level").transpose("x", "time", "sensor")
    data[..., 0] += data["time.month"]
    weights = xr.DataArray(np.full(20, 1e-6), dims="x")
    options = {"by": "time.month", "contamination": 0.01, "sample_weights": weights}
    model = daskdim.fit_distance(data[:, :400], ("time", "x"), **options)
    later = data[:, 400:].copy()
    later[..., 1] += np.linspace(0, 3, 800)
    later[:5], later[7, ::3, 2] = np.nan, np.nan
    output = followed(later, [333], model=model, half_life=160)
    assert output["score"][5:].notnull().all() and 0.002 < output["outlier"][5:].mean() < 0.025


def test_flagged_rows_teach_nothing():
    outputs = []
    for size in (3, 1e30):
        data = sensors(200, 2)
        data[5::20, 1] += size
        outputs.append(followed(data, half_life=160))
    sound = ~outputs[0]["outlier"]
    xr.testing.assert_allclose(*(output.sel(time=sound) for output in outputs), rtol=1e-9)


@pytest.fixture(scope="module")
def unbroken():
    return followed(sensors(70, 2), half_life=160)


@settings(max_examples=4)
@given(st.lists(st.integers(1, 70), min_size=2, max_size=4))
def test_the_output_is_the_same_however_the_steps_come(unbroken, cuts):
    output = followed(sensors(70, 2), cuts, half_life=160)
    xr.testing.assert_allclose(output, unbroken, rtol=1e-12)


def test_blocks_too_large_for_memory_give_the_same(unbroken, monkeypatch):
    monkeypatch.setattr("daskdim.streams.drift.IN_MEMORY_BYTES", 0)
    xr.testing.assert_allclose(followed(sensors(70, 2), [23, 31], half_life=160), unbroken, rtol=1e-12)


def test_a_rerun_after_any_single_write_gives_the_same_output(unbroken, monkeypatch):
    keys, states, write = {}, [], MemoryStore.set
    output, source = MemoryStore(keys), MemoryStore()

    async def write_and_copy(store, key, *args, **kwargs):
        await write(store, key, *args, **kwargs)
        if store is output and "checkpoints/a/0" in keys and not key.endswith((".zgroup", "/.zattrs")):
            states.append(dict(keys))

    with monkeypatch.context() as patch:
        patch.setattr(MemoryStore, "set", write_and_copy)
        followed(sensors(70, 2), [25], output=output, half_life=160)
    sensors(70, 2).to_zarr(source, zarr_format=2)
    assert len(states) > 10
    for state in map(MemoryStore, states):
        daskdim.follow(MODEL, source, state, "time", half_life=160)
        xr.testing.assert_allclose(xr.load_dataset(state, engine="zarr"), unbroken, rtol=1e-12)


def test_a_filled_hole_gets_scores_and_the_others_stay():
    data, source, output = sensors(70, 2), MemoryStore(), MemoryStore()
    data.where(~data["time"].isin([30, 33])).to_zarr(source, zarr_format=2)
    daskdim.follow(MODEL, source, output, "time", half_life=160)
    before = xr.load_dataset(output, engine="zarr")
    data[33, 2] += 5
    zarr.open_array(source, path="level")[[30, 33]] = data[[30, 33]].to_numpy()
    daskdim.follow(MODEL, source, output, "time", half_life=160)
    after = xr.load_dataset(output, engine="zarr")
    xr.testing.assert_equal(*(each.drop_sel(time=[30, 33]) for each in (before, after)))
    assert after["score"].notnull().all() and after["outlier"][[30, 33]].values.tolist() == [False, True]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda data: daskdim.fit_projection(data, "time", n_components=2), {}, "needs a distance"),
        (lambda data: daskdim.fit_distance(data, "time"), {}, "contamination"),
        (lambda data: daskdim.fit_distance(data, "time", metric="knn", contamination=0.1), {}, "quadratic"),
        (lambda data: daskdim.fit_distance(data, "time", background=9, contamination=0.1), {}, "background"),
        (lambda data: MODEL, {"method": "contributions"}, "'outliers' and 'score'"),
        (lambda data: MODEL, {"half_life": 5}, "too few samples .* Choose 60 or more"),
        (lambda data: MODEL, {"half_life": 0}, "half_life must be"),
    ],
)
def test_what_cannot_drift_is_refused(model, options, message):
    data = sensors(100, 2)
    with pytest.raises(ValueError, match=message):
        followed(data, model=model(data), **{"half_life": 100} | options)


@pytest.mark.parametrize(("first", "second"), [(None, 100), (100, None), (100, 200)])
def test_another_half_life_is_refused(first, second):
    output = MemoryStore()
    followed(sensors(5, 2), output=output, half_life=first)
    with pytest.raises(ValueError, match="different half_life"):
        followed(sensors(5, 2), output=output, half_life=second)
