"""A result can be written as it is, and keeps its place on the map."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import clustered

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:zarr", "ignore::FutureWarning:zarr")

FORMATS = {"2.zarr": {"zarr_format": 2}, "3.zarr": {"zarr_format": 3}, "a.nc": {}}


def write(data, path):
    (data.to_netcdf if path.suffix == ".nc" else data.to_zarr)(path, **FORMATS[path.name.rpartition("_")[2]])


@pytest.fixture
def raster():
    coords = {"band": [1, 2, 3], "y": 4e6 - 30.0 * np.arange(6), "x": 5e5 + 30.0 * np.arange(10)}
    raster = xr.DataArray(clustered(60, 3)[0].T.reshape(3, 6, 10), coords, name="scene")
    raster[:, 0] = np.nan
    return raster


@pytest.mark.parametrize("source", FORMATS)
def test_a_result_is_written_in_any_format_whatever_it_was_read_from(tmp_path, source):
    coords = {
        "time": pd.date_range("2000", periods=40, freq="6h"),
        "band": ["red", "green", "infrared"],
        "station": ("time", np.array(["north", "s"] * 20, object)),
        "code": ("time", [b"ab", b"c"] * 20),
        "depth": ("time", np.zeros(40, "i2"), {} if source == "a.nc" else {"origin": {"a": [1, None]}, "ok": True}),
        "lead": ("time", pd.to_timedelta(np.arange(40), "h")),
        "crs": ((), 0, {"crs_wkt": "any"}),
    }
    data = xr.DataArray(clustered(40, 3)[0], coords, ("time", "band"), "x")
    data.depth.encoding = {"zlib": True, "chunksizes": (7,)} if source == "a.nc" else {"chunks": (7,)}
    write(data.chunk(time=-1), tmp_path / f"in_{source}")
    with xr.open_dataset(tmp_path / f"in_{source}", chunks={"time": 20}) as opened:
        model = opened.dim.fit_projection("time", method="pca", n_components=1)
        for number, result in enumerate((model.transform(opened), model.components)):
            result = result if isinstance(result, xr.Dataset) else result.to_dataset()
            for target in FORMATS:
                write(result, path := tmp_path / f"{number}_{target}")
                xr.testing.assert_equal(xr.load_dataset(path), result)


def test_every_chunk_is_stored_or_has_a_fill_value(tmp_path, raster):
    raster = raster.assign_coords(crs=((), 0, {"crs_wkt": "any"}), mask=xr.zeros_like(raster.y, int)).chunk(y=1, x=2)
    results = {
        "labels": raster.dim.cluster(("y", "x"), n_clusters=2),
        "first": raster.dim.project(("y", "x"), n_components=1, method="pca"),
        "flags": raster.dim.outliers(("y", "x"), contamination=0.05),
    }
    for name, result in results.items():
        result.to_zarr(tmp_path / name, zarr_format=2)
    for path in tmp_path.glob("*/*/.zarray"):
        array = json.loads(path.read_text())
        count = math.prod(-(-size // chunk) for size, chunk in zip(array["shape"], array["chunks"]))
        assert array["fill_value"] is not None or len(list(path.parent.glob("[0-9]*"))) == count, path


def test_labels_declare_what_is_missing_and_read_back_as_they_were(tmp_path, raster):
    rioxarray = pytest.importorskip("rioxarray")
    labels = raster.rio.write_crs(32633).dim.cluster(("y", "x"), n_clusters=2)
    labels.rio.to_raster(tmp_path / "labels.tif")
    with rioxarray.open_rasterio(tmp_path / "labels.tif", masked=True) as written:
        assert written[0, 0].isnull().all() and written[0, 1:].notnull().all()
    for target in FORMATS:
        write(labels, tmp_path / target)
        back = xr.load_dataset(tmp_path / target).cluster
        assert back.dtype == labels.dtype and (back == labels.values).all() and back.rio.nodata == -1


def test_a_crs_is_kept_however_it_was_held(tmp_path, raster):
    pytest.importorskip("rioxarray")
    placed = raster.rio.write_crs(32633, grid_mapping_name="utm").rio.write_transform()
    other = raster.rio.write_crs(4326).spatial_ref.variable
    extended = placed.drop_encoding().assign_attrs(grid_mapping="wgs84: lat lon utm: x y").to_dataset()
    for number, data in enumerate(
        (
            raster.assign_attrs(crs="epsg:32633", transform=placed.rio.transform()),
            raster.assign_attrs(crs=placed.rio.crs),
            raster.to_dataset().assign_attrs(crs=32633),
            placed * 2,
            extended.assign(wgs84=other).reset_coords("utm"),
            extended.reset_coords("utm").expand_dims(time=1),
        )
    ):
        model = data.dim.fit_distance(("y", "x"), contamination=0.05)
        for result in (model.score(data), model.outliers(data), model.contributions(data), model.mean):
            assert result.rio.crs == "epsg:32633"
        model.score(data).to_netcdf(tmp_path / f"{number}.nc")
        back = xr.load_dataset(tmp_path / f"{number}.nc", decode_coords="all").score
        assert (back.rio.crs, back.rio.transform()) == (placed.rio.crs, placed.rio.transform())
