"""The discriminant, LPP and MNF, and what all methods that use neighbours share."""

import literal
import numpy as np
import pytest
import xarray as xr
from distributed import Client
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.linalg import eigh
from scipy.ndimage import gaussian_filter, rotate
from sklearn import datasets
from sklearn.neighbors import kneighbors_graph
from support import CountedReads, clustered, overlap, table

import daskdim
from daskdim.projection import repeats
from daskdim.projection.grid import Line
from daskdim.survey import survey

NEW = ["discriminant", "lpp", "mnf"]
PIXELS = ("y", "x")


def image(values):
    return xr.DataArray(values, dims=(*PIXELS, "band"))


def scene(rng, side=40, bands=8):
    """A smooth field and two covers, mixed into bands with noise that is far stronger. Also gives the two signals."""
    field, other = gaussian_filter(rng.standard_normal((2, side, side)), (0, 4, 4))
    signals = np.stack([field / field.std(), np.sign(other - np.median(other))], axis=-1)
    sources = rng.standard_normal((side, side, bands)) * np.r_[0.1, 0.1, np.full(bands - 2, 2.0)]
    sources[..., :2] += signals
    return image(sources @ np.linalg.qr(rng.standard_normal((bands, bands)))[0]), signals.reshape(-1, 2)


def recovered(coordinates, signals):
    """The overlap of the coordinates with the signals, over the samples that have coordinates."""
    found = coordinates.transpose(*PIXELS, ...).to_numpy().reshape(len(signals), -1)
    known = np.isfinite(found).all(axis=1)
    return overlap(*((each[known] - each[known].mean(axis=0)).T for each in (found, signals)))


def test_lpp_solves_the_eigenproblem_of_its_graph():
    values = literal.standardised(datasets.load_wine().data)
    (count, width), model = values.shape, table(values).dim.fit_projection("sample", method="lpp")
    graph = kneighbors_graph(values, int(np.log(count))).toarray()
    steps = np.subtract(*values[np.array(np.nonzero(np.maximum(graph, graph.T)))])
    noise = steps.T @ steps / len(steps) / 2
    ridge = np.trace(noise) / count * np.eye(width)
    ratios, axes = eigh(values.T @ values / count + ridge, noise + ridge)
    assert_allclose(model.eigenvalues, ratios[::-1], rtol=1e-8)
    assert_allclose(abs(model.components[0]), abs(axes[:, -1]), rtol=1e-6)
    assert overlap(model.components[:3], axes.T[-3:]) > 1 - 1e-9


def test_mnf_finds_what_is_smooth_beneath_stronger_noise(rng):
    data, signals = scene(rng)
    found = {name: data.dim.project(PIXELS, n_components=2, method=name) for name in ("mnf", "discriminant", "pca")}
    assert recovered(found["mnf"], signals) > 0.97 and recovered(found["discriminant"], signals) > 0.9
    assert recovered(found["pca"], signals) < 0.1
    assert data.dim.fit_projection(PIXELS, method="mnf").n_significant == 2


def test_mnf_does_not_take_spikes_for_signal(rng):
    data, signals = scene(rng)
    data[..., 3] = 10.0 * (rng.random((40, 40)) < 0.03)
    model = data.dim.fit_projection(PIXELS, method="mnf", n_components=2)
    assert abs(model.correlations.sel(band=3)).max() < 0.15


def test_mnf_orders_a_series_by_its_autocorrelation(rng):
    phi, values = np.array([0.0, 0.8, 0.5]), rng.standard_normal((6000, 3))
    for step in range(1, 6000):
        values[step] += phi * values[step - 1]
    model = xr.DataArray(values, dims=("time", "sensor")).dim.fit_projection("time", method="mnf", n_components=3)
    assert abs(model.correlations).argmax("sensor").values.tolist() == [1, 2, 0]


def test_mnf_needs_a_grid(rng):
    data = scene(rng, 10)[0]
    for rows, dims in ((table(data.values.reshape(100, -1)), "sample"), (data.stack(pixel=PIXELS), "pixel")):
        with pytest.raises(ValueError, match="grid"):
            rows.dim.project(dims, method="mnf")
    with pytest.raises(ValueError, match="adjacent"):
        data.where((data.y + data.x) % 2 == 0).dim.project(PIXELS, method="mnf")


def test_the_discriminant_finds_clusters_behind_five_wide_directions(rng):
    angles = np.pi / 3 * rng.integers(6, size=8000)
    values = rng.standard_normal((8000, 24)) * np.r_[0.05, 0.05, np.full(5, 1.5), np.full(17, 0.05)]
    values[:, :2] += np.column_stack([np.cos(angles), np.sin(angles)])
    model = table(values).dim.fit_projection("sample", method="discriminant", n_components=2, standardize=False)
    assert overlap(model.components, np.eye(24)[:2]) > 0.95


@pytest.mark.parametrize("method", ["discriminant", "lpp"])
def test_a_coarsely_rounded_band_of_noise_does_not_lead(rng, method):
    values = rng.normal(100, (1.5, 20, 8), (20_000, 3))
    values[::2, 2] += 50
    model = table(np.rint(values).astype("u1")).dim.fit_projection("sample", method=method)
    assert abs(model.correlations[0]).argmax("feature") == 2


@settings(max_examples=10)
@given(st.sampled_from(NEW), st.integers(4, 24), st.integers(4, 24), st.integers(3, 8))
def test_chunks_and_the_order_of_dimensions_change_nothing(method, rows, columns, bands):
    data = scene(np.random.default_rng(0), 24)[0].where(lambda data: data.x + data.y > 6)
    cut = data.chunk(y=rows, x=columns, band=bands).transpose("band", "x", "y")
    whole, other = (each.dim.fit_projection(PIXELS, method=method).components for each in (data, cut))
    assert_allclose(other, whole, atol=1e-4)


@pytest.mark.parametrize("method", ["discriminant", "lpp"])
def test_the_order_of_rows_and_features_changes_nothing(rng, method):
    values = clustered(1500, 6)[0]
    first, second = (
        table(rows).dim.fit_projection("sample", method=method).components.values
        for rows in (values, rng.permutation(values)[:, ::-1])
    )
    assert_allclose(first, second[:, ::-1], atol=1e-8)


@pytest.mark.parametrize("method", NEW)
def test_a_large_scene_is_read_twice_at_most_and_chunks_do_not_show(rng, method):
    data = scene(rng, 200, 4)[0].astype("f4")
    reads = CountedReads(data.values.reshape(-1, 4), (5000, 4))
    chunked = image(reads.array.data.reshape(data.shape)).dim.fit_projection(PIXELS, method=method)
    assert reads.most <= 2
    assert_allclose(chunked.components, data.dim.fit_projection(PIXELS, method=method).components, atol=1e-4)


def test_a_cluster_gives_the_axes_of_one_process(rng):
    data = image(scene(rng, 190, 4)[0].values.repeat(2, axis=1))
    expected = [data.dim.fit_projection(PIXELS, method=method).components for method in NEW]
    with Client(n_workers=2, processes=False, protocol="tcp://", host="127.0.0.1", dashboard_address=None):
        for method, components in zip(NEW, expected):
            model = data.chunk(y=100, x=201).dim.fit_projection(PIXELS, method=method)
            assert_allclose(model.components, components, atol=1e-4)


@pytest.mark.parametrize("method", NEW)
@pytest.mark.parametrize("side", [8, 40])
def test_data_that_is_large_on_both_sides_is_sketched_first(rng, monkeypatch, method, side):
    for name, value in (("WIDE", 30), ("LARGEST_SQUARE", 30), ("SKETCH_RANK", 12)):
        monkeypatch.setattr(survey, name, value)
    halves = np.arange(side**2).reshape(side, side) < side**2 / 2
    data = image(rng.standard_normal((side, side, 100)) + 2 * halves[..., None] * rng.standard_normal(100))
    model = data.dim.fit_projection(PIXELS, method=method, n_components=2)
    assert model.report["randomized_svd_rank"] == 12
    assert abs(np.corrcoef(model.transform(data).values[..., 0].ravel(), halves.ravel())[0, 1]) > 0.95


@pytest.mark.parametrize("method", NEW)
def test_a_weight_of_zero_is_a_mask_and_the_weights_unit_is_nothing(rng, method):
    data = scene(rng, 24)[0]
    kept = data.y >= 5
    masked = data.where(kept).dim.fit_projection(PIXELS, method=method)
    weighted = data.dim.fit_projection(PIXELS, method=method, sample_weights=1e-30 * kept)
    assert_allclose(weighted.components, masked.components, atol=1e-4)


@pytest.mark.parametrize("missing", ["auto", "omit", "mean"])
def test_mnf_sees_through_gaps(rng, missing):
    data, signals = scene(rng, 60)
    holed = data.where(rng.random(data.shape) > 0.002)
    model = holed.dim.fit_projection(PIXELS, method="mnf", n_components=2, missing=missing)
    assert recovered(model.transform(data), signals) > 0.9


@pytest.mark.parametrize("method", NEW)
def test_wide_data_shows_its_two_groups(rng, method):
    groups = np.arange(64).reshape(8, 8) < 32
    data = image(rng.standard_normal((8, 8, 1500)) + groups[..., None] * rng.standard_normal(1500)).chunk(band=400)
    model = data.dim.fit_projection(PIXELS, method=method, n_components=2)
    assert model.report["route"] == "wide"
    assert abs(np.corrcoef(model.transform(data).values[..., 0].ravel(), groups.ravel())[0, 1]) > 0.9


@pytest.mark.parametrize("method", NEW)
@pytest.mark.parametrize("unit", [1e-25, 1e25])
def test_the_unit_of_unstandardised_data_changes_nothing(rng, method, unit):
    data = scene(rng, 20)[0]
    plain, scaled = (each.dim.project(PIXELS, method=method, standardize=False) for each in (data, data * unit))
    assert_allclose(scaled, plain, atol=1e-3)


@pytest.mark.parametrize("method", ["nndim", *NEW])
@pytest.mark.parametrize(("side", "factors"), [(20, (4, 4)), (20, (1.5, 1)), (100, (2, 3))])
def test_an_enlarged_image_gives_the_axes_of_the_original(rng, method, side, factors):
    small = np.rint(10 * scene(rng, side, 4)[0]).where(lambda data: data.y > 1)
    sources = {dim: (np.arange(int(side * factor)) / factor).astype(int) for dim, factor in zip(PIXELS, factors)}
    weights = 1.0 + small.x
    original = small.dim.fit_projection(PIXELS, method=method, sample_weights=weights)
    large = small.isel(sources).chunk(y=70, x=110)
    enlarged = large.dim.fit_projection(PIXELS, method=method, sample_weights=weights.isel(x=sources["x"]))
    assert_allclose(enlarged.eigenvalues, original.eigenvalues, rtol=0.02)
    assert overlap(enlarged.components[0], original.components[0]) > 0.999
    assert enlarged.report["rows_repeated"] == large[..., 0].count() - original.report["rows_used"]


def test_an_enlargement_is_found_where_the_sample_holds_no_adjacent_rows(rng, monkeypatch):
    monkeypatch.setattr(repeats, "FEWEST_PAIRS", np.inf)
    small = scene(rng, 100, 3)[0]
    assert "rows_repeated" not in scene(rng, 200, 3)[0].dim.fit_projection(PIXELS, method="mnf").report
    large = image(small.values.repeat(2, 0).repeat(2, 1))
    assert large.dim.fit_projection(PIXELS, method="mnf").report["rows_repeated"] == 30_000


@pytest.mark.parametrize(("count", "copies", "width"), [(300, 5, 8), (300, 40, 8), (9000, 6, 5), (30, 9, 1100)])
def test_copies_that_lie_anywhere_count_once(rng, monkeypatch, count, copies, width):
    monkeypatch.setattr(repeats, "COUNTED_ROWS", 20_000)
    values = clustered(count, width)[0]
    multiplied = table(rng.permutation(values.repeat(copies, axis=0)), (7000, width)).dim.fit_projection("sample")
    assert_allclose(multiplied.eigenvalues, table(values).dim.fit_projection("sample").eigenvalues, rtol=1e-6)
    assert multiplied.report["rows_repeated"] == count * (copies - 1) and multiplied.report["rows_masked"] == 0


def test_an_enlarged_and_warped_image_of_noise_has_no_structure(rng):
    warped = rotate(rng.standard_normal((30, 30, 8)).repeat(4, 0).repeat(4, 1), 10, order=0, cval=np.nan)
    assert image(warped).dim.fit_projection(PIXELS).eigenvalues[0] < 1.3


def test_copies_by_chance_stay(rng):
    red, infrared = np.rint(rng.normal(100, 6, (2, 20_000)))
    values = np.column_stack([red, infrared, (infrared - red) / (infrared + red)])
    assert table(values).dim.fit_projection("sample").report["rows_used"] == 20_000


def test_blank_borders_and_dry_days_are_no_enlargement(rng):
    bordered = image(np.pad(rng.standard_normal((20, 20, 3)), ((9, 9), (9, 9), (0, 0))))
    rain = rng.exponential(size=(300, 4, 3)) * (rng.random((300, 1, 1)) < 0.4)
    for data in (bordered, image(rain)):
        assert_allclose(data.dim.fit_projection(PIXELS).mean, data.mean(PIXELS))


@given(st.integers(0, 2), st.integers(1, 4), st.integers(0, 3), st.integers(0, 99))
def test_pairs_along_a_line_are_the_first_rows_within_the_lags(axis, least, more, seed):
    shape = (5, 6, 4)
    positions = np.random.default_rng(seed).permutation(120)[:60]
    points, expected = np.column_stack(np.unravel_index(positions, shape)).tolist(), set()
    for row, point in enumerate(points):
        later = ([*point[:axis], point[axis] + lag, *point[axis + 1 :]] for lag in range(least, least + more + 1))
        expected |= {(row, points.index(each)) for each in [each for each in later if each in points][:1]}
    found = Line("any", (24, 4, 1)[axis], shape[axis]).pairs(positions, least, least + more)
    assert set(zip(*found)) == expected


def red_noise(rng, shape, phi):
    values = rng.standard_normal(shape)
    for step in range(1, len(values)):
        values[step] = phi * values[step - 1] + np.sqrt(1 - phi**2) * values[step]
    return xr.DataArray(values, dims=("time", "station", "feature")[:: 4 - len(shape)])


@pytest.mark.parametrize("method", ["nndim", "discriminant", "lpp"])
def test_adjacent_time_steps_are_not_neighbours(rng, method):
    series = red_noise(rng, (1500, 20), 0.98)
    model, fooled = (series.rename(time=dim).dim.fit_projection(dim, method=method) for dim in ("time", "row"))
    assert 40 < model.report["time_window"] <= 150 and fooled.report["time_window"] == 0
    assert model.eigenvalues[0] < fooled.eigenvalues[0] / 2


def test_each_station_has_its_own_window_however_the_data_is_stored(rng):
    series = red_noise(rng, (400, 4, 20), 0.95)
    stored = series.transpose("station", "feature", "time").chunk(time=150)
    model, other = (each.dim.fit_projection(feature_dims="feature") for each in (series, stored))
    assert model.eigenvalues[0] < 3 and model.n_significant == 0
    assert_allclose(other.eigenvalues, model.eigenvalues, rtol=1e-6)


def test_a_series_without_persistence_is_fitted_as_a_table(rng):
    rows = table(clustered(300, 5)[0])
    series = rows.rename(sample="time").dim.fit_projection("time")
    xr.testing.assert_equal(series.components, rows.dim.fit_projection("sample").components)


@pytest.mark.parametrize("shape", [(400, 8), (60, 1100)])
@pytest.mark.parametrize("phi", [0, 0.7, 0.99])
def test_gaussian_noise_has_no_significant_axis(rng, shape, phi):
    assert red_noise(rng, shape, phi).dim.fit_projection("time").n_significant == 0


def test_a_wide_field_that_is_smooth_in_space_is_significant_only_with_regimes(rng, tmp_path):
    field = red_noise(rng, (96, 1500), 0.6)
    field = field.copy(data=gaussian_filter(field.values, (0, 10)))
    field.dim.fit_projection("time", n_components=2).save(tmp_path / "model.nc")
    model = daskdim.load(tmp_path / "model.nc")
    assert model.eigenvalues[0] > 4 and model.n_significant == 0
    field += np.outer(np.arange(96) // 12 % 2, 0.3 * rng.standard_normal(1500))
    assert field.dim.fit_projection("time", n_components=2).n_significant >= 1


@pytest.mark.parametrize("method", ["nndim", "discriminant", "lpp"])
def test_two_regimes_in_red_noise_are_significant(rng, method, tmp_path):
    series, regime = red_noise(rng, (800, 6), 0.8), np.arange(800) // 50 % 2
    series[:, 2] += 8 * regime
    model = series.dim.fit_projection("time", method=method)
    assert model.n_significant == 1 and abs(model.correlations[0, 2]) > 0.95
    model.save(tmp_path / "model.nc")
    assert daskdim.load(tmp_path / "model.nc").gaussian_level == model.gaussian_level
