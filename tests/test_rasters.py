"""Rasters in and out. rasterio makes the inputs and reads the outputs, so GDAL is the reference."""

import os
import resource
import sys
from pathlib import Path

import fsspec
import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr
from affine import Affine
from commands import run
from distributed import Client
from support import clustered

import daskdim
from daskdim.io.rasters import to_raster

PIXELS = ("y", "x")
TRANSFORM = Affine(30, 0, 500_000, 0, -30, 4_000_000)
VALUES = (clustered(20 * 30, 4)[0].T.reshape(4, 20, 30) * 100).astype("int16")
VALUES[:, :2] = -9999
SCENE = xr.DataArray(np.where(VALUES == -9999, np.nan, VALUES).astype("float32"), dims=("band", *PIXELS))

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Use `@`")


def write(path, values=VALUES, driver="GTiff", **changes):
    profile = {"crs": "EPSG:32633", "transform": TRANSFORM, "nodata": -9999, "dtype": values.dtype} | changes
    with rasterio.open(path, "w", driver, values.shape[2], values.shape[1], len(values), **profile) as file:
        file.write(values)


def read(path):
    """The bands with NaN for nodata, and the file's facts."""
    with rasterio.open(path) as file:
        return file.read(masked=True).astype(float).filled(np.nan), file.profile | {"names": file.descriptions}


def scene():
    return rioxarray.open_rasterio("in.tif", masked=True).load()


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("in.tif")


def test_each_command_writes_the_librarys_values_in_the_right_place():
    flagged = daskdim.outliers(SCENE, PIXELS, contamination=0.05)
    labels = daskdim.cluster(SCENE, PIXELS, n_clusters=4)
    for line, names, wanted in [
        (
            "project -n 2",
            ("projection[component=0]", "projection[component=1]"),
            daskdim.project(SCENE, PIXELS, n_components=2).transpose("component", ...),
        ),
        ("score --contamination 0.05", ("score", "outlier"), flagged.to_dataarray().where(SCENE[0].notnull())),
        ("cluster -k 4", ("cluster",), [labels.where(labels >= 0)]),
    ]:
        run(f"{line} in.tif out.tif -d y,x --overwrite")
        bands, facts = read("out.tif")
        np.testing.assert_allclose(bands, wanted, rtol=1e-4, atol=1e-4)
        assert (facts["crs"], facts["transform"], facts["names"]) == ("EPSG:32633", TRANSFORM, names)
        assert facts["tiled"] and np.isnan(bands[:, :2]).all()
    assert facts["dtype"].startswith("int") and facts["nodata"] == -1
    assert sorted(os.listdir()) == ["in.tif", "out.tif"]


def test_gdal_opens_a_netcdf_projection_with_a_band_for_each_component():
    run("project in.tif out.nc -d y,x -n 3")
    bands, facts = read("out.nc")
    wanted = daskdim.project(SCENE, PIXELS, n_components=3).transpose("component", ...)
    np.testing.assert_allclose(bands, wanted, atol=1e-4)
    assert (facts["crs"], facts["transform"]) == ("EPSG:32633", TRANSFORM)


def test_gdal_takes_no_label_in_netcdf_for_nodata():
    run("cluster in.tif out.nc -d y,x -k 2")
    bands, facts = read("out.nc")
    assert facts["nodata"] == -1 and np.isnan(bands[0, :2]).all() and set(bands[0, 2:].flat) == {0, 1}


@pytest.mark.parametrize("name", ["scene.img", "scene.bsq", "scene", "memory://rasters/scene.img"])
def test_envi_opens_under_any_name(name, tmp_path):
    write(Path(name).name, driver="ENVI")
    for path in tmp_path.glob("scene.*") if "://" in name else ():
        fsspec.filesystem("memory").put_file(path, f"/rasters/{path.name}")
    run(f"score {name} out.tif -d y,x")
    np.testing.assert_allclose(read("out.tif")[0][0], daskdim.score(SCENE, PIXELS), rtol=1e-4)


def test_scales_by_band_and_gdals_masks_count():
    write("packed.tif", nodata=None)
    with rasterio.open("packed.tif", "r+") as file:
        file.scales = scales = (1, 0.1, 5, 2)
        file.write_mask(VALUES[0] != -9999)
    run("score packed.tif out.tif -d y,x --no-standardize")
    wanted = daskdim.score(SCENE * xr.DataArray(list(scales), dims="band"), PIXELS, standardize=False)
    np.testing.assert_allclose(read("out.tif")[0][0], wanted, rtol=1e-3)


def test_a_glob_of_bands_is_stacked_and_a_glob_of_tiles_is_joined():
    for band, number in enumerate((2, 3, 4, 10)):
        for day in ("may", "june"):
            write(f"{day}_B{number}.tif", VALUES[band : band + 1])
    write("tile-b.tif", VALUES[:, :12])
    write("tile-a.tif", VALUES[:, 12:], transform=TRANSFORM * Affine.translation(0, 12))
    run("fit distance may_B*.tif model.nc -d y,x")
    assert list(daskdim.load("model.nc").mean["file"]) == ["B2", "B3", "B4", "B10"]
    for line in ("apply model.nc june_B*.tif out.tif", "score tile-?.tif out.tif -d y,x --overwrite"):
        run(line)
        bands, facts = read("out.tif")
        np.testing.assert_allclose(bands[0], daskdim.score(SCENE, PIXELS), rtol=1e-4)
        assert facts["transform"] == TRANSFORM
    write("may_B5.tif", VALUES[:1], crs="EPSG:32634")
    assert "differ in the CRS" in run("score may_B*.tif other.tif -d y,x", 1).err


def test_change_between_two_dates_shows_through_gain_and_haze(rng):
    later = np.where(VALUES == -9999, -9999, 2 * VALUES + 300 + rng.integers(-9, 10, VALUES.shape)).astype("int16")
    later[:, 10, 20] = 2 * VALUES[:, 5, 5] + 300  # an ordinary pixel, of another cover
    write("later.tif", later)
    run("score later.tif change.tif --since in.tif -d y,x")
    run("top later.tif change.csv --since in.tif -d y,x -n 1")
    bands, facts = read("change.tif")
    assert np.nanargmax(bands) == 10 * 30 + 20 and (facts["crs"], facts["transform"]) == ("EPSG:32633", TRANSFORM)
    assert Path("change.csv").read_text().splitlines()[1].startswith("3999685.0,500615.0,")
    write("later.tif", later, transform=Affine(30, 0, 500_030, 0, -30, 4e6))
    assert "same grid" in run("score later.tif other.tif --since in.tif -d y,x", 1).err


@pytest.mark.parametrize("transform", [TRANSFORM, Affine(24, 18, 5e5, 18, -24, 4e6)], ids=["upright", "rotated"])
def test_the_transform_follows_cutting_thinning_and_flipping(transform):
    write("in.tif", transform=transform)
    part = scene().isel(y=slice(None, 3, -1), x=slice(5, None, 2)).transpose("x", "band", "y")
    to_raster(result := daskdim.score(part, PIXELS), "out.tif")
    bands, facts = read("out.tif")
    np.testing.assert_array_equal(bands[0], result.transpose(*PIXELS))
    for row, column in [(0, 0), (7, 0), (3, 9)]:
        wanted = transform * (5 + 2 * column + 0.5, 19 - row + 0.5)
        np.testing.assert_allclose(facts["transform"] * (column + 0.5, row + 0.5), wanted, atol=1e-3, rtol=0)


def test_uneven_chunks_other_dimensions_and_creation_options(rng):
    coords = {"time": xr.date_range("2001", periods=2), "lon": np.arange(70) / 2, "lat": np.arange(50) - 20.0}
    result = xr.DataArray(rng.normal(size=(2, 70, 50)), coords, name="score")
    lazy = result.chunk(time=1, lon=(5, 40, 25), lat=13)
    to_raster(lazy, "memory://rasters/out.tif", compress="deflate", blockxsize=16, blockysize=16)
    fsspec.filesystem("memory").get_file("/rasters/out.tif", "out.tif")
    bands, facts = read("out.tif")
    np.testing.assert_array_equal(bands, result.transpose("time", "lat", "lon"))
    assert facts["names"] == ("score[time=2001-01-01]", "score[time=2001-01-02]") and facts["compress"] == "deflate"
    assert (facts["crs"], facts["transform"]) == ("EPSG:4326", Affine(0.5, 0, -0.25, 0, 1, -20.5))


@pytest.mark.parametrize("offset", [0, 0.5], ids=["corners", "centres"])
def test_a_crs_and_a_transform_in_the_attributes_place_the_raster(offset):
    coords = {"y": TRANSFORM.f - 30 * (np.arange(20) + offset), "x": TRANSFORM.c + 30 * (np.arange(30) + offset)}
    data = SCENE.assign_coords(coords).assign_attrs(crs="epsg:32633", transform=TRANSFORM)
    data.dim.score(PIXELS).dim.to_raster("out.tif")
    facts = read("out.tif")[1]
    assert (facts["crs"], facts["transform"]) == ("EPSG:32633", TRANSFORM)


def test_flags_alone_and_chunks_of_nothing_are_written():
    to_raster((scene()[0] > 0).rename("outlier"), "out.tif")
    np.testing.assert_array_equal(read("out.tif")[0][0], SCENE[0] > 0)
    to_raster(xr.DataArray(np.full((600, 300), np.nan), dims=PIXELS).chunk(256), "out.tif")
    assert np.isnan(read("out.tif")[0]).all()


def test_workers_write_one_raster_between_them(rng):
    result = xr.DataArray(rng.random((2, 600, 600), "float32"), dims=("component", *PIXELS))
    with Client(processes=False, protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0", n_workers=2):
        result.chunk(component=1, y=200, x=300).dim.to_raster("out.tif")
    np.testing.assert_array_equal(read("out.tif")[0], result)


def test_what_is_no_raster_is_refused():
    score = daskdim.score(scene(), PIXELS)
    for result, path, message in [
        (score, "out.png", "does not end in .tif"),
        (score[3], "out.tif", "two dimensions"),
        (score.isel(x=[0, 1, 5]), "out.tif", "evenly spaced"),
    ]:
        with pytest.raises(ValueError, match=message):
            to_raster(result, path)
    assert os.listdir() == ["in.tif"]


def test_only_daskdims_own_rasters_are_replaced_and_their_overviews_go():
    to_raster(score := daskdim.score(scene(), PIXELS), "out.tif")
    rioxarray.open_rasterio("out.tif").rio.to_raster("derived.tif")
    for name in ("in.tif", "derived.tif"):
        with pytest.raises(FileExistsError, match="not written by daskdim"):
            to_raster(score, name)
    Path("out.tif.ovr").touch()
    to_raster(2 * score, "out.tif")
    np.testing.assert_array_equal(read("out.tif")[0][0], 2 * score)
    assert sorted(os.listdir()) == ["derived.tif", "in.tif", "out.tif"]


@pytest.mark.parametrize("room", [100, 300_000, 1_000_000])
def test_a_full_disk_leaves_the_earlier_raster(room, rng):
    to_raster(earlier := scene()[0], "out.tif")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(OSError):
            to_raster(xr.DataArray(rng.random((500, 500), "float32"), dims=PIXELS), "out.tif")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    np.testing.assert_array_equal(read("out.tif")[0][0], earlier)


def test_a_missing_backend_gets_the_line_that_installs_it(monkeypatch):
    SCENE.to_netcdf("in.nc")
    Path("in.grib2").write_bytes(b"GRIB")
    monkeypatch.setitem(sys.modules, "rioxarray", None)
    monkeypatch.setattr(xr.backends, "list_engines", dict)
    assert "pip install rioxarray" in run("score in.tif out.nc -d y,x", 1).err
    assert "pip install rioxarray" in run("score in.nc out.tif -d y,x", 1).err
    assert "pip install cfgrib" in run("score in.grib2 out.nc -d y,x", 1).err
