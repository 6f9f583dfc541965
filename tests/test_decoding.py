"""What CF and GDAL declare missing is missing, and attributes that arithmetic has outdated do no harm."""

from dataclasses import replace

import dask.array as da
import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import CountedReads, clustered, table

import daskdim
from daskdim.labelled.decoding import decode_dataset, decoded
from daskdim.labelled.layout import Layout

SCALE, OFFSET = 2.75e-5, -0.2


def read(data):
    """The numbers that a model takes from an array."""
    return decoded(data.variable, data.coords.variables).to_numpy()


def scores(data, **options):
    return data.dim.score("sample", **options).to_numpy()


def netcdf(path, values, dtype, written=slice(None), **attrs):
    """A file of these stored numbers, with no attribute but those given."""
    with netCDF4.Dataset(path, "w") as file:
        for dim, size in zip(("sample", "feature"), values.shape):
            file.createDimension(dim, size)
        file.createVariable("feature", "i4", "feature")[:] = range(values.shape[1])
        variable = file.createVariable("x", dtype, ("sample", "feature"), fill_value=attrs.pop("_FillValue", None))
        variable.set_auto_maskandscale(False)
        variable[written] = values[written]
        variable.setncatts(attrs)
    return path


def every_opening(path):
    for options in ({}, {"decode_cf": False}, {"chunks": {"sample": 70}}, {"engine": "h5netcdf"}):
        with xr.open_dataset(path, **options) as dataset:
            yield dataset.x


@pytest.fixture
def counts():
    return np.rint(clustered(400, 5)[0] * 300 + 9000)


@pytest.mark.parametrize("packing", [{}, {"scale_factor": -0.01, "add_offset": 280.0}])
@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "u2", "i4", "i8"])
def test_unwritten_records_are_missing_as_netcdf_reads_them(tmp_path, counts, dtype, packing):
    path = netcdf(tmp_path / "a.nc", counts, dtype, slice(370), **packing)
    with netCDF4.Dataset(path) as file:
        expected = file["x"][:].astype(float).filled(np.nan)
    assert np.isnan(expected[370:]).all()
    for data in every_opening(path):
        assert_allclose(read(data), expected)
    if dtype == "f4" and not packing:
        assert_allclose(read(xr.load_dataset(path).x + 1), expected + 1)


def test_saturated_and_tightly_packed_values_are_no_default_fill(tmp_path, counts):
    saturated = np.where(np.arange(400)[:, None] == 7, 65535, counts)
    tight = np.linspace(-32767, 32767, 2000).round().reshape(400, 5)
    for values, dtype, scale in ((saturated, "u2", 1), (65535 - counts % 40, "u2", 1), (tight, "i2", 0.5)):
        for data in every_opening(netcdf(tmp_path / "a.nc", values, dtype, scale_factor=float(scale))):
            assert_allclose(read(data), values * scale)
    assert not np.isnan(read(xr.load_dataset(netcdf(tmp_path / "b.nc", counts % 256, "u1")).x)).any()


@pytest.mark.parametrize(
    ("dtype", "attrs", "bad"),
    [
        ("i2", {"valid_range": np.int16([100, 16000])}, [99, 16001]),
        ("i2", {"valid_min": np.int16(100), "scale_factor": -0.1, "add_offset": 3.0}, [99, -5]),
        ("i2", {"valid_max": np.int16(16000), "scale_factor": np.float32(1e-4)}, [16001, 20000]),
        ("i2", {"valid_range": [1.0, 160.0], "scale_factor": 0.01}, [99, 16001]),
        ("i2", {"valid_range": [100.0, 16000.0], "scale_factor": 1e-4}, [99, 16001]),
        ("i2", {"valid_range": "100, 16000"}, [99, 16001]),
        ("i2", {"valid_range": np.int16([100, -10]), "_Unsigned": "true"}, [99, -9]),
        ("i2", {"nodata": -9999, "scale_factor": 0.01, "add_offset": 280.0}, [-9999, -9999]),
        ("i2", {"_FillValue": -1, "missing_value": np.int16(-2), "nodata": -3}, [-2, -3]),
        ("f4", {"missing_value": -9999.9}, [-9999.9, -9999.9]),
        ("f8", {"missing_value": np.float32(-9999.9)}, [-9999.9, np.float32(-9999.9)]),
        ("f4", {"nodata": -3.40282e38}, [np.finfo("f4").min] * 2),
        ("f4", {"nodata": "-9999"}, [-9999, -9999]),
        ("f4", {"valid_range": [99.9, 16000.1]}, [99.8, 1e6]),
    ],
)
def test_what_is_declared_missing_is_missing_however_it_is_opened(tmp_path, counts, dtype, attrs, bad):
    counts[2, :2] = (100, 16000) if dtype == "i2" else (99.9, 16000.1)
    expected = counts * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0)
    counts[:2, 3], expected[:2, 3] = bad, np.nan
    for data in every_opening(netcdf(tmp_path / "a.nc", counts, dtype, **attrs)):
        assert_allclose(read(data), expected, rtol=1e-6)
    by_hand = table(counts.astype(dtype)).assign_attrs(attrs)
    assert_allclose(read(by_hand), expected, rtol=1e-6)
    assert_allclose(scores(by_hand, missing="omit"), scores(table(expected), missing="omit"), rtol=1e-3)


@given(st.data())
def test_any_window_of_a_decoded_variable_is_that_of_the_whole(data):
    values = np.arange(60).reshape(3, 4, 5)
    attrs = {"scales": (1.0, 2.0, 4.0), "offsets": (0.0, 0.0, 1.0), "nodatavals": (1, 21, None), "valid_max": 57}
    raster = xr.DataArray(values.astype("i2"), {"band": [1, 2, 3]}, ("band", "y", "x"), attrs=attrs)
    expected = xr.Variable(raster.dims, values * [[[1]], [[2]], [[4]]] + [[[0]], [[0]], [[1]]])
    expected = expected.where(xr.Variable(raster.dims, ~np.isin(values, [1, 21, 58, 59])))
    if data.draw(st.booleans()):
        raster = raster.chunk({dim: data.draw(st.integers(1, size)) for dim, size in raster.sizes.items()})
    choices = [slice(None), slice(None, None, -1), slice(1, 1), slice(1, None, 2), 1, [2, 0]]
    window = {dim: data.draw(st.sampled_from(choices)) for dim in raster.dims}
    assert_array_equal(decoded(raster.variable, raster.coords.variables).isel(window), expected.isel(window))


@pytest.mark.filterwarnings("ignore:.*differ across bands")
def test_scales_that_differ_by_band_follow_the_bands(tmp_path, counts):
    rioxarray = pytest.importorskip("rioxarray")
    counts[:3] = -9999
    scales, offsets = np.array([1e-4, 1e-4, 0.1, 2, 1]), np.array([0, 0, 150, 0, 1])
    coords = {"band": np.arange(1, 6), "y": np.arange(20.0), "x": np.arange(20.0)}
    raster = xr.DataArray(counts.T.reshape(5, 20, 20).astype("i2"), coords).rio.write_nodata(-9999)
    raster.assign_attrs(scales=tuple(scales), offsets=tuple(offsets)).rio.to_raster(tmp_path / "a.tif")
    expected = (raster.where(raster > 0) * scales[:, None, None] + offsets[:, None, None]).drop_attrs()
    model = expected.sel(band=[4, 1, 3]).dim.fit_distance(("y", "x"))
    for options in ({}, {"masked": True}, {"mask_and_scale": True}, {"chunks": {"band": 2}}):
        with rioxarray.open_rasterio(tmp_path / "a.tif", **options) as opened:
            for bands in ([1, 2, 3, 4, 5], [4, 1], 3):
                assert_allclose(read(opened.sel(band=bands)), expected.sel(band=bands), rtol=1e-6)
            assert_allclose(model.score(opened), model.score(expected), rtol=1e-3)
    with pytest.raises(ValueError, match="'scales'"):
        raster.assign_attrs(scales=tuple(scales)).isel(band=[0, 1]).drop_vars("band").dim.score(("y", "x"))


@pytest.mark.parametrize("chunks", [None, 90])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_scale_is_applied_once_whatever_the_floats_have_been_through(counts, dtype, chunks):
    counts[:4] = 0
    attrs = {"scale_factor": SCALE, "add_offset": OFFSET, "_FillValue": 0, "valid_range": np.uint16([1, 65455])}
    raw = table(counts.astype("u2"), chunks and (chunks, 5)).assign_attrs(attrs)
    model = raw.dim.fit_distance("sample")
    expected = scores(table(np.where(counts > 0, counts, np.nan)))
    for floats in (raw.astype(dtype), raw.where(raw > 0), raw.astype(dtype) * SCALE + OFFSET):
        floats = floats.assign_attrs(attrs)
        assert_allclose(model.score(floats), expected, rtol=1e-3)
        assert_allclose(model.score(floats[9]), expected[9], rtol=1e-3)
        assert_allclose(floats.dim.fit_distance("sample").mean, model.mean, rtol=1e-5)


def test_a_scale_in_doubt_is_refused_wherever_it_would_matter(counts):
    raw = table(counts.astype("u2")).assign_attrs(scale_factor=0.01)
    means = raw.coarsen(sample=2).mean().assign_attrs(raw.attrs)
    assert_allclose(scores(means), scores(means.drop_attrs()))
    for job in (
        lambda: raw.dim.fit_distance("sample").score(means),
        lambda: means.dim.fit_distance("sample").score(raw),
        lambda: scores(means, standardize=False),
    ):
        with pytest.raises(ValueError, match="scale_factor.*decode_cf"):
            job()


def test_a_model_of_format_1_reads_its_data_as_it_did(counts):
    """Such a model knew no scales by band, and holds no verdicts."""
    raw = table(counts.astype("u2"))
    model = raw.dim.fit_distance("sample")
    state = model._layout.state()
    state["fields"] = [{key: each[key] for key in ("name", "dims", "shape", "units")} for each in state["fields"]]
    old = replace(model, _layout=Layout.from_state(state))
    assert_allclose(old.score(raw.assign_attrs(scales=(1, 2, 3, 4, 5))), model.score(raw))
    with pytest.raises(ValueError, match="scale_factor.*Refit"):
        old.score((raw * 0.01).assign_attrs(scale_factor=0.01))


@pytest.fixture
def temperature(tmp_path, rng):
    """Degrees Celsius from a file that gives their valid range."""
    values = (np.linspace(-1, 29, 40) + rng.normal(0, 1, (300, 40))).clip(-1.8)
    return xr.load_dataset(netcdf(tmp_path / "sst.nc", values, "f4", valid_range=np.float32([-1.8, 45]))).x


@pytest.mark.parametrize(
    "work",
    [
        lambda x: x,
        lambda x: x - x.mean("sample"),
        lambda x: x.diff("sample"),
        lambda x: x + 273.15,
        lambda x: x * 1.8 + 32,
        lambda x: x * 1.5,
        lambda x: x - 1,
    ],
)
def test_arithmetic_loses_no_value_to_a_valid_range(temperature, work):
    result = work(temperature).assign_attrs(temperature.attrs)
    assert_array_equal(read(result), result)
    assert_array_equal(read(result.chunk(sample=40)), result)


def test_a_saved_anomaly_keeps_its_values_and_a_masked_field_its_range(tmp_path, temperature):
    anomaly = (temperature - temperature.mean("sample")).assign_attrs(temperature.attrs)
    anomaly[0, 0] = -999
    anomaly.to_netcdf(tmp_path / "anomaly.nc")
    assert_array_equal(read(xr.load_dataarray(tmp_path / "anomaly.nc")), anomaly.where(anomaly > -999))
    temperature[:100, 20:] = 99
    assert np.isnan(read(temperature.where(temperature > -5))).sum() == 2000


def test_many_values_outside_a_range_are_missing_if_they_stand_apart_and_refused_if_not(rng):
    values = rng.normal(20, 2, (300, 4))
    with pytest.raises(ValueError, match="'valid_max'.*Remove"):
        scores(table(values).assign_attrs(valid_max=20.5))
    values[:120] = rng.uniform(1000, 2000, (120, 4))
    assert np.isnan(read(table(values).assign_attrs(valid_max=40))).sum() == 480


def test_later_chunks_are_read_as_the_fitted_data_was(tmp_path, temperature):
    anomaly = (temperature - temperature.mean("sample")).assign_attrs(temperature.attrs)
    anomaly.dim.fit_distance("sample").save(tmp_path / "model.nc")
    cold = anomaly[:1].copy(data=np.full((1, 40), -3, "f4"))
    assert daskdim.load(tmp_path / "model.nc").score(cold) > 0
    broken = temperature[:1].copy(data=np.linspace(50, 90, 40, dtype="f4")[None])
    assert temperature.dim.fit_distance("sample").score(broken).isnull()


@pytest.mark.parametrize("key", ["_FillValue", "missing_value", "nodata"])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_zeros_of_a_difference_are_data_and_those_of_a_scene_are_not(rng, counts, key, dtype):
    change = table(rng.normal(0, 6, (500, 4)).round().astype(dtype))
    assert_allclose(scores(change.assign_attrs({key: 0})), scores(change))
    change[:200] = 0
    with pytest.raises(ValueError, match=f"{key}=0"):
        scores(change.assign_attrs({key: 0}))
    counts[:50], counts[60, 0] = 0, -20
    assert np.isnan(scores(table(counts.astype(dtype)).assign_attrs({key: 0}))).sum() == 50


@pytest.mark.parametrize("divisor", [1, 100, 10_000])
def test_a_fill_that_was_divided_with_the_values_is_missing(counts, divisor):
    scene = table(counts.astype("i2")).assign_attrs(_FillValue=np.int16(-9999))
    model = (scene / divisor).dim.fit_distance("sample")
    scene[:150] = -9999
    assert int(model.score(scene / divisor).isnull().sum()) == 150
    assert_allclose(read(scene / divisor), scene.where(scene > 0) / divisor, rtol=1e-6)
    centred = scene[150:] / 1000 - 9
    centred[0, 0] = -0.9999
    assert_array_equal(read(centred), centred)


def test_declarations_that_cannot_be_stale_cost_no_reading(counts):
    reads = CountedReads(counts.astype("i2"), (100, 5))
    data = reads.array.assign_attrs(_FillValue=-9999, scale_factor=0.1, valid_min=0)
    model = data.dim.fit_distance("sample")
    reads.counts.clear()
    assert isinstance(model.score(data).data, da.Array) and reads.most == 0


def test_files_that_pack_differently_can_be_joined(tmp_path, counts):
    paths = [netcdf(tmp_path / f"{k}.nc", counts, "i2", scale_factor=k / 10, valid_max=np.int16(10400)) for k in (1, 2)]
    joined = xr.concat([decode_dataset(xr.load_dataset(path)) for path in paths], "sample")
    valid = np.where(counts > 10400, np.nan, counts)
    assert_allclose(read(joined.x), np.vstack([valid / 10, valid / 5]))


def test_variables_that_describe_others_are_not_features(rng):
    def measured(**attrs):
        return "sample", rng.normal(size=50), attrs

    quality = {"flag_values": [0, 1], "flag_meanings": "good bad"}
    data = xr.Dataset(
        {
            "sst": measured(ancillary_variables="error count", cell_measures="area: cell", coordinates="height"),
            "error": measured(ancillary_variables="error count"),
            "count": measured(),
            "cell": measured(),
            "height": measured(),
            "spread": measured(standard_name="air_temperature standard_error"),
            "quality": ("sample", rng.integers(2, size=50).astype(float), quality),
            "bits": ("sample", rng.integers(8, size=50), {"flag_masks": [1, 2, 4]}),
            "when": measured(units="hours since 1900-1-1 00:00"),
            "masked": measured(**quality),
            "masked_counts": ("sample", rng.integers(999, size=50), quality),
            "rain": measured(units="mm since midnight", flag_source="radar"),
            "dry": measured(units="days since last rain"),
        }
    )
    used = set(data) - set(data.dim.fit_distance("sample").report["skipped"])
    assert used == {"sst", "masked", "masked_counts", "rain", "dry"}
    assert not data[["error", "cell"]].dim.fit_distance("sample").report["skipped"]
    assert list(data.dim.fit_distance("sample", variables=["sst", "error"]).mean) == ["sst", "error"]


@pytest.mark.parametrize("chunks", [None, (1, 2)])
@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_integers_that_float64_cannot_tell_apart_are_exact_or_refused(rng, dtype, chunks):
    values = rng.integers(50, size=(40, 3)).astype(dtype)
    values[:, 1] += 2**60
    small = values % 64
    assert_allclose(scores(table(values, chunks and (10, 2))), scores(table(small)))
    with pytest.raises(ValueError, match="float64"):
        scores(table(values, chunks and (10, 2)).assign_attrs(_FillValue=99999))
    values[:, 1] = small[:, 1] * 2**40 + 2**60
    assert_allclose(scores(table(values)), scores(table(small)))
