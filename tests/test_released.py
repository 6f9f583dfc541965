"""What releases have stored. Never rewrite the files in tests/models: they stand for what users have saved."""

import shutil
from pathlib import Path

import pytest
import xarray as xr

import daskdim

MODELS = Path(__file__).with_name("models")
MAIN_METHOD = {"Projection": "transform", "Distance": "score", "Clustering": "predict"}


def main_result(model, data):
    return getattr(model, MAIN_METHOD[type(model).__name__])(data)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize(
    "path", sorted(MODELS.glob("format-*/*.*")), ids=lambda path: f"{path.parent.name}/{path.name}"
)
def test_stored_models_give_the_results_that_they_gave(path, saved_again, tmp_path):
    model = daskdim.load(path)
    if saved_again:
        model.save(tmp_path / "model.nc")
        model = daskdim.load(tmp_path / "model.nc")
    with xr.open_datatree(MODELS / f"{path.parent.name}.nc") as stored:
        case = stored[path.stem].to_dataset()
        case = case.set_index(f=["u", "v"]) if "f" in case.dims else case
        xr.testing.assert_allclose(main_result(model, case.drop_vars("result")), case["result"], rtol=1e-5)


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", ["projection", "distance", "clusters"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_followers_output_resumes(version, name, saved_again, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(MODELS / f"format-{version}-followers.zip")
    if saved_again:
        daskdim.load(f"{name}.nc").save(f"{name}.nc")
    model, whole = daskdim.load(f"{name}.nc"), xr.load_dataset("whole.nc")
    whole.isel(t=slice(40, None)).drop_encoding().to_zarr("feed.zarr", append_dim="t")
    done = daskdim.follow(model, "feed.zarr", f"{name}-output.zarr", "t")
    assert (done.new, done.total) == (20, 60)
    wanted = main_result(model, whole)
    xr.testing.assert_allclose(xr.open_zarr(f"{name}-output.zarr")[wanted.name], wanted, rtol=1e-5)


def test_a_drifting_followers_output_resumes_as_if_it_had_never_stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(MODELS / "format-2-followers.zip")
    xr.load_dataset("whole.nc").isel(t=slice(40, None)).drop_encoding().to_zarr("feed.zarr", append_dim="t")
    model = daskdim.load("distance.nc")
    assert daskdim.follow(model, "feed.zarr", "drifting-output.zarr", "t", half_life=50).new == 20
    daskdim.follow(model, "feed.zarr", "at-once.zarr", "t", half_life=50)
    xr.testing.assert_allclose(xr.open_zarr("drifting-output.zarr"), xr.open_zarr("at-once.zarr"), rtol=1e-5)
