"""Data as users hold it gives the result of the plain table."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from support import CountedReads, clustered, table

import daskdim
from daskdim.blocks import source
from daskdim.labelled import samples


@pytest.fixture
def climate(rng):
    time = xr.date_range("2001-01-01", periods=40, freq="D", calendar="360_day", use_cftime=True)
    data = xr.Dataset(
        {
            "sst": (("time", "lat", "lon"), rng.standard_normal((40, 4, 5)), {"grid_mapping": "crs", "units": "K"}),
            "salt": (("time", "z", "lat", "lon"), rng.standard_normal((40, 2, 4, 5))),
            "time_bnds": (("time", "bnds"), np.arange(80.0).reshape(40, 2)),
            "lat_bnds": (("lat", "bnds"), np.arange(8.0).reshape(4, 2)),
            "quality": (("time", "lat", "lon"), np.ones((40, 4, 5), "u1"), {"flag_values": [0, 1]}),
            "station": ("time", ["a"] * 40),
            "seen": ("time", pd.date_range("2000", periods=40)),
            "wave": ("time", np.ones(40, complex)),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        },
        {"time": time, "lat": [-60.1, -20.1, 20.1, 60.1], "lon": np.arange(5) * 0.1, "z": ["top", "bottom"]},
    )
    data["time"].attrs["bounds"] = "time_bnds"
    data["sst"][:, 0, :2] = np.nan
    return data


@given(st.data())
def test_any_arrangement_gives_the_result_of_the_table(data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    values = np.rint(clustered(42, 7, rng.integers(99))[0] * 900 + 9000)
    values[rng.random(42) < data.draw(st.sampled_from([0, 0.2]))] = np.nan
    values[:, rng.integers(7)] *= data.draw(st.sampled_from([1, np.nan]))
    values[rng.integers(42), rng.integers(7)] *= data.draw(st.sampled_from([1, np.nan, np.inf]))
    variables = {
        "a": (("y", "x", "b", "c"), values[:, :6].reshape(6, 7, 3, 2)),
        "d": (("y", "x"), values[:, 6].reshape(6, 7)),
    }
    arranged = {}
    for name in data.draw(st.permutations(list(variables))):
        variable = xr.Variable(*variables[name])
        dtype = data.draw(st.sampled_from(["f8", "f4", ">f4", "i2", "u2"]))
        if dtype[0] in "iu":
            variable = xr.Variable(variable.dims, np.where(np.isfinite(variable), variable, 7), {"_FillValue": 7})
        variable = variable.astype(dtype).transpose(*data.draw(st.permutations(variable.dims)))
        if data.draw(st.booleans()):
            variable = variable.chunk({dim: data.draw(st.integers(1, size)) for dim, size in variable.sizes.items()})
        arranged[name] = variable
    dataset, missing = xr.Dataset(arranged), data.draw(st.sampled_from(["omit", "drop", "mean"]))
    for verb in daskdim.project, daskdim.score:
        result = verb(dataset, ("y", "x"), missing=missing).transpose("y", "x", ...)
        expected = verb(table(values), "sample", missing=missing)
        assert_allclose(result.values.reshape(expected.shape), expected, atol=1e-4)


def test_only_measurements_are_features_and_nothing_is_broadcast(climate):
    model = climate.dim.fit_projection("time")
    assert set(model.report["skipped"]) == {"time_bnds", "lat_bnds", "quality", "station", "seen", "wave", "crs"}
    assert model.components.sst.dims == ("component", "lat", "lon")
    assert (model.report["features_used"], model.report["features_masked"]) == (58, 2)


@pytest.mark.filterwarnings("error::UserWarning", "ignore::daskdim.LeftOutWarning")
@pytest.mark.parametrize("dims", ["time", ("lat", "lon")])
def test_results_keep_coordinates_and_write_as_they_are(climate, tmp_path, dims):
    data = climate.drop_vars("z").chunk(time=10, lat=2)
    for number, result in enumerate([data.dim.project(dims).to_dataset(), data.dim.outliers(dims)]):
        assert "crs" in result.coords and all(each.attrs["grid_mapping"] == "crs" for each in result.values())
        result.to_zarr(tmp_path / f"{number}.zarr", consolidated=False)
        result.to_netcdf(tmp_path / f"{number}.nc")
        with xr.open_dataset(tmp_path / f"{number}.nc") as netcdf:
            xr.testing.assert_allclose(netcdf, result)
        xr.testing.assert_allclose(xr.open_zarr(tmp_path / f"{number}.zarr", consolidated=False), result)


def test_a_cloudy_pixel_costs_one_time_step_where_gaps_are_omitted(climate):
    climate["sst"][5, 2, 2] = np.nan
    model = climate.chunk(time=7).dim.fit_distance("time", missing="omit")
    assert (model.report["rows_used"], model.report["rows_omitted"]) == (39, 1)
    assert_allclose(model.score(climate).drop_isel(time=5), climate.drop_isel(time=5).dim.score("time"))
    assert model.score(climate)[5].isnull()


def test_the_policies_for_gaps_equal_cleaning_by_hand(rng):
    values = clustered(60, 6)[0]
    values[rng.random(60) < 0.7, 2] = np.nan
    data, filled = table(values, (25, 6)), np.where(np.isnan(values), np.nanmean(values, axis=0), values)
    assert_allclose(data.dim.score("sample", missing="drop"), table(np.delete(values, 2, axis=1)).dim.score("sample"))
    assert_allclose(data.dim.score("sample", missing="mean"), table(filled).dim.score("sample"))
    values[np.arange(60), np.arange(60) % 6] = np.nan
    with pytest.raises(ValueError, match="missing="):
        table(values).dim.score("sample", missing="raise")


def test_empty_and_fully_masked_chunks():
    values = clustered(90, 4)[0]
    values[30:60] = np.nan
    values[:30, 1] = np.nan  # a feature that one chunk never sees
    xr.testing.assert_allclose(
        table(values, ((30, 0, 30, 30), 4)).dim.project("sample"), table(values).dim.project("sample")
    )
    masked = da.from_array(np.ma.masked_equal(np.nan_to_num(values, nan=-99), -99), 20)
    assert_allclose(table(masked).dim.project("sample"), table(values).dim.project("sample"), atol=1e-9)


@pytest.mark.parametrize(("dtype", "out"), [("u1", "f4"), ("u2", "f4"), ("f2", "f4"), ("i4", "f8")])
def test_integers_do_not_wrap_around(rng, dtype, out):
    top = np.iinfo(dtype).max if dtype != "f2" else 50
    values = top - rng.integers(40, size=(200, 4))
    result = table(values.astype(dtype)).dim.project("sample")
    assert result.dtype == out
    assert_allclose(result, table(values.astype(float)).dim.project("sample"), atol=1e-5)


def test_packed_values_equal_decoded_ones(rng):
    packed = table(rng.integers(-3, 3000, (80, 3)).astype("i2"))
    packed[4, 1] = -9999
    packed.attrs = {"_FillValue": -9999, "scale_factor": 0.01, "add_offset": 280.0}
    plain = xr.decode_cf(packed.to_dataset(name="t")).t
    assert_allclose(plain.dim.fit_distance("sample").score(packed), plain.dim.score("sample"))
    assert packed.assign_attrs(_FillValue=None, nodata=-9999).dim.score("sample", missing="omit")[4].isnull()


def test_a_data_frame_with_variables_as_features():
    values = clustered(50, 3)[0]
    frame = pd.DataFrame(values).astype({1: "Float64"}).assign(kind=pd.Categorical(["a", "b"] * 25))
    model = frame.to_xarray().dim.fit_projection("index")
    assert_allclose(model.transform(frame.to_xarray()), table(values).dim.project("sample"), atol=1e-9)
    assert model.components[0].dims == ("component",)


@pytest.mark.parametrize("chunks", [None, {"lat": 3}])
def test_new_data_is_matched_by_label(climate, tmp_path, chunks):
    climate.isel(time=slice(30)).dim.fit_distance("time").save(tmp_path / "model.nc")
    model, later = daskdim.load(tmp_path / "model.nc"), climate.isel(time=slice(30, None))
    expected = model.score(later)
    later = later if chunks is None else later.chunk(chunks)
    moved = later[["salt", "sst", "crs"]].transpose("lon", ..., "time").isel(lat=slice(None, None, -1), z=[1, 0])
    moved = moved.reindex(lon=[0.30000000000000004, 0, 0.4, 0.1, 7, 0.2])
    moved = moved.assign_coords(lat=moved.lat.astype("f4"), lon=moved.lon.astype("f4"))
    xr.testing.assert_allclose(model.score(moved), expected)
    xr.testing.assert_allclose(model.score(later.isel(time=0)), expected[0])
    assert model.score(later.isel(time=[])).shape == (0,)
    ensemble = model.score(later.assign(sst=later.sst.expand_dims(member=2)))
    assert ensemble.dims == ("member", "time")
    assert_allclose(ensemble[1], expected)


def test_labels_of_every_kind_survive_saving(climate, tmp_path):
    stacked = climate.sst.stack(cell=("lat", "lon"))
    dated = climate.sst.assign_coords(time=pd.date_range("2000", periods=40)).fillna(0)
    for data, dims in ((stacked, "time"), (stacked, "cell"), (dated, ("lat", "lon"))):
        model = data.dim.fit_projection(dims)
        model.save(tmp_path / "model.zarr")
        loaded = daskdim.load(tmp_path / "model.zarr")
        xr.testing.assert_identical(loaded.components, model.components)
        flipped = data.isel({dim: slice(None, None, -1) for dim in model.components.dims[1:]})
        xr.testing.assert_allclose(loaded.transform(flipped), model.transform(data))


def test_feature_dims_and_repeated_sample_labels(climate):
    data = climate[["salt", "lat_bnds"]].assign_coords(lon=[1, 1, 2, 2, 2])
    xr.testing.assert_identical(data.dim.project(feature_dims="z"), data.dim.project(("time", "lat", "lon")))


def test_whole_sample_weights_equal_repeated_rows(rng):
    values, repeats = clustered(50, 4)[0], rng.integers(4, size=50)
    labelled = table(values).assign_coords(sample=np.arange(50))
    weights = xr.DataArray(repeats, {"sample": np.arange(50)})[::-1]
    expected = table(values.repeat(repeats, axis=0)).dim.fit_distance("sample").matrix
    for data, own in ((labelled, weights), (labelled.chunk(9), weights), (labelled.chunk(9), weights.chunk(20))):
        assert_allclose(data.dim.fit_distance("sample", sample_weights=own).matrix, expected)


def test_feature_weights_weigh_variance(climate):
    data = climate.salt.assign_coords(lat=np.float32([-90, -30, 30, 60]))
    weights = np.cos(np.deg2rad(data.lat))
    scaled = ((data - data.mean("time")) / data.std("time") * np.sqrt(weights.clip(0)))[:, :, 1:]
    assert_allclose(
        data.dim.project("time", feature_weights=weights), scaled.dim.project("time", standardize=False), atol=1e-5
    )
    assert data.dim.fit_projection(("lat", "lon"), sample_weights=weights).report["rows_used"] == 15


def test_files_are_read_block_by_block_without_dask(climate, tmp_path, monkeypatch):
    climate[["sst", "salt"]].to_netcdf(tmp_path / "in.nc")
    monkeypatch.setattr(samples, "BLOCK_ELEMENTS", 10)
    monkeypatch.setattr(source, "BLOCK_ELEMENTS", 400)
    with xr.open_dataset(tmp_path / "in.nc") as opened:
        for dims in ("time", ("lat", "lon")):
            assert_allclose(opened.dim.project(dims), climate[["sst", "salt"]].chunk().dim.project(dims), atol=1e-9)


def test_a_sharded_store(tmp_path):
    data = table(clustered(400, 6)[0]).rename("x")
    data.to_zarr(tmp_path / "s.zarr", encoding={"x": {"chunks": (10, 3), "shards": (100, 6)}}, consolidated=False)
    assert_allclose(xr.open_zarr(tmp_path / "s.zarr", consolidated=False).dim.score("sample"), data.dim.score("sample"))


def test_a_large_lazy_raster_keeps_its_tiles():
    model = xr.DataArray(clustered(99, 3)[0], dims=("pixel", "band")).dim.fit_projection("pixel", n_components=2)
    raster = xr.DataArray(da.ones((3, 9000, 9000), chunks=(1, 1000, 1500), dtype="u2"), dims=("band", "y", "x"))
    result = model.transform(raster)
    assert result.chunks == (*raster.chunks[1:], (2,)) and list(result.indexes) == ["component"]
    assert_allclose(result[-1, -1], model.transform(raster[:, 0, 0]), rtol=1e-6)


def test_bands_as_samples_warn(rng):
    with pytest.warns(UserWarning, match="feature_dims='band'"):
        xr.DataArray(rng.random((6, 20_000)), dims=("band", "pixel")).dim.fit_projection("band")


@pytest.mark.parametrize(
    ("fit", "options", "error", "words"),
    [
        ("project", {"dims": "time"}, ValueError, "unknown dimension 'time'"),
        ("project", {"dims": 3}, TypeError, "n_components=3"),
        ("project", {"dims": None}, TypeError, "exactly one"),
        ("project", {"feature_dims": "feature"}, TypeError, "exactly one"),
        ("project", {"dim": "sample"}, TypeError, "`dims`"),
        ("project", {"n_components": 9}, ValueError, "1 to 4"),
        ("project", {"n_components": 1.5}, TypeError, "whole number"),
        ("project", {"neighbors": "tree"}, ValueError, "'cells'"),
        ("project", {"missing": "zero"}, ValueError, "'mean'"),
        ("project", {"sample_weights": np.ones(50)}, TypeError, "DataArray"),
        ("project", {"sample_weights": xr.DataArray(-np.ones(50), dims="sample")}, ValueError, "not negative"),
        ("project", {"sample_weights": xr.DataArray(np.ones(4), dims="feature")}, ValueError, "feature_weights"),
        ("score", {"delta": 0}, ValueError, "above 0"),
        ("score", {"order": 0}, ValueError, "from 1"),
        ("score", {"order": 5}, ValueError, "1 to 4"),
        ("score", {"metric": "knn", "delta": 1}, ValueError, "simplicial"),
        ("outliers", {"contamination": 1}, ValueError, r"\(0, 1\)"),
    ],
)
def test_bad_arguments_are_refused_before_any_reading(fit, options, error, words):
    reads = CountedReads(clustered(50, 4)[0], (10, 4))
    with pytest.raises(error, match=words):
        getattr(reads.array.dim, fit)(**{"dims": "sample"} | options)
    assert reads.most == 0


def test_bad_data_is_refused(climate):
    for values, words in (
        (np.full((20, 3), 0.1), "identical"),
        (np.eye(3), "at least 4"),
        (np.vstack([np.eye(3), np.full((9, 3), np.nan)]), "usable rows: 3"),
        (np.full((9, 3), np.nan), "usable rows: 0"),
        (np.eye(3)[np.random.default_rng(0).integers(3, size=120)], "copies"),
        (np.eye(9) * 1e300, "overflow"),
    ):
        with pytest.raises(ValueError, match=words):
            table(values, (4, 3)).dim.project("sample")
    with pytest.raises(TypeError, match="'station'"):
        climate.dim.project("time", variables=["sst", "station"])
    model = climate.dim.fit_distance("time")
    for data, words in (
        (climate.drop_vars("salt"), "'salt'"),
        (climate.isel(lat=[0, 1, 3]), "20.1"),
        (climate.isel(z=0), "'z'"),
        (climate.isel(z=[0, 0]), "repeats"),
    ):
        with pytest.raises(ValueError, match=words):
            model.score(data)
    with pytest.raises(ValueError, match="no threshold"):
        model.flag(climate)


def test_an_index_too_large_for_memory_is_refused_unread():
    def never(block):
        raise AssertionError("read")

    huge = da.empty((10**10, 64), chunks=(10**8, 64), dtype="f4").map_blocks(never, meta=np.empty((0, 0), "f4"))
    with pytest.raises(ValueError, match="GB of memory.*'auto'"):
        table(huge).dim.fit_projection("sample", queries="all")


def test_comparing_the_accessor_points_to_the_variable():
    data = xr.Dataset({"a": ("dim", [1, 2])}, {"dim": [5, 6]})
    with pytest.raises(TypeError, match=r'ds\["dim"\]'):
        data.where(data.dim == 5)


def test_grids_are_never_matched_against_their_coordinates(climate):
    curved = climate.salt.drop_vars(["lat", "lon"]).assign_coords(
        height=(("lat", "lon"), np.arange(20.0).reshape(4, 5))
    )
    with pytest.raises(ValueError, match="'height' is in another order"):
        curved.dim.fit_distance("time").score(curved.isel(lat=slice(None, None, -1)))
    square = climate.salt.isel(lon=slice(4)).assign_coords(lat=np.arange(4) / 10, lon=np.arange(4) / 10)
    model = square.stack(cell=("lat", "lon")).dim.fit_distance("time")
    turned = square.assign_coords(lat=square.lat.astype("f4")).stack(cell=("lon", "lat"))
    assert_allclose(model.score(turned), square.dim.score("time"))


@pytest.mark.parametrize(
    "labels",
    [
        np.array([b"a", b"b", b"\xff"]),
        pd.date_range("2000", periods=3).date,
        pd.date_range("2000", periods=3, tz="Europe/Oslo"),
        pd.period_range("2000", periods=3, freq="M"),
        pd.interval_range(0, 3),
        pd.to_timedelta([1, 2, 3], "h"),
        np.array([1.5, np.nan, 0]),
        pd.CategoricalIndex(["b", "a", "c"]),
    ],
    ids=lambda labels: str(labels.dtype),
)
def test_unusual_labels_come_back_as_they_were(tmp_path, labels):
    data = table(clustered(30, 3)[0]).assign_coords(feature=labels)
    data.dim.fit_distance("sample").save(tmp_path / "model.nc")
    loaded = daskdim.load(tmp_path / "model.nc")
    assert list(map(repr, loaded.mean.indexes["feature"])) == list(map(repr, data.indexes["feature"]))
    assert_allclose(loaded.score(data.isel(feature=[2, 0, 1])), data.dim.score("sample"))


@pytest.mark.parametrize("chunks", [(31, 29, 31), (6, 40, 40, 5)])
@pytest.mark.parametrize("most", [10_000, 10])
def test_uneven_chunks_can_be_written(tmp_path, monkeypatch, chunks, most):
    monkeypatch.setattr("daskdim.labelled.results.MOST_STORED_CHUNKS", most)
    data = table(clustered(91, 3)[0], (chunks, 3)).assign_coords(height=("sample", da.arange(91, chunks=50)))
    results = data.dim.outliers("sample"), data.dim.fit_distance("sample").contributions(data).to_dataset(name="x")
    for number, result in enumerate(results):
        result.to_zarr(tmp_path / f"{number}.zarr", consolidated=False)
        xr.testing.assert_allclose(xr.open_zarr(tmp_path / f"{number}.zarr", consolidated=False), result)
        assert (result.chunks["sample"] == chunks) == (most == 10_000)
    assert data.height.chunks == ((50, 41),)


def test_loadings_keep_the_crs_and_weights_skip_variables_without_their_dimension(climate):
    depth = xr.DataArray([1, 4], {"z": ["top", "bottom"]})
    model = climate.dim.fit_projection("time", feature_weights=depth)
    assert model.components.sst.attrs["grid_mapping"] == "crs" and "crs" in model.components.sst.coords
    xr.testing.assert_allclose(model.scale, climate.dim.fit_projection("time", feature_weights={"salt": depth}).scale)


def test_a_raster_with_identity_packing_stays_float32(rng):
    raster = table(rng.integers(1000, size=(50, 3)).astype("u2")).assign_attrs(scale_factor=1.0, add_offset=0.0)
    assert raster.dim.score("sample").dtype == "f4"


@pytest.mark.parametrize("name", ["score", "outlier"])
def test_a_dimension_with_a_results_name_is_refused(name):
    with pytest.raises(ValueError, match=f"name '{name}'"):
        table(clustered(30, 3)[0]).rename(sample=name).dim.outliers(name)


def test_a_grid_that_is_wide_only_by_its_mask_is_tall(rng):
    values = np.full((50, 2000), np.nan)
    values[:, :5] = rng.standard_normal((50, 5))
    model = table(values).dim.fit_distance("sample")
    assert model.update(table(values)).report["rows_used"] == 100 and model.report["features_masked"] == 1995
