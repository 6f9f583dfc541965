"""What a command may replace, and what is left wherever the replacing stops."""

import itertools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import run
from interruptions import crashes
from support import clustered, table

import daskdim
from daskdim.io.locations import Location
from daskdim.io.replacing import remove, sole_writer
from daskdim.io.results import require_result_room, write_result

DATA = table(clustered(60, 3)[0]).to_dataset(name="level")
OLD, NEW = (xr.DataArray(np.arange(24.0).reshape(4, 6) + k, dims=("y", "x")).to_dataset(name="score") for k in (1, 50))

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning", "ignore:Use `@`")


@pytest.fixture(autouse=True)
def archives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_netcdf("in.nc")
    DATA.to_zarr("in.zarr", zarr_format=2)
    yield
    remove(Location.of(f"memory://{tmp_path}"))


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def first_value(target):
    """That of the output under its name, after checking that all the others are there too."""
    if target.ending == ".zarr":
        values = xr.open_zarr(target.zarr_store(read_only=True))["score"].to_numpy()
    else:
        target.fs.get_file(target.path, f"copy{target.ending}")
        values = xr.load_dataarray(f"copy{target.ending}").to_numpy()
    np.testing.assert_array_equal(values.ravel() - values.flat[0], np.arange(24))
    return values.flat[0]


@pytest.mark.parametrize("name", ["out.zarr", "out.nc", "out.tif"])
@pytest.mark.parametrize("protocol", ["", "memory://"])
@pytest.mark.parametrize("lasting", [False, True], ids=["error", "kill"])
def test_an_overwrite_that_stops_at_any_step_loses_nothing(tmp_path, protocol, name, lasting):
    target, found = Location.of(f"{protocol}{tmp_path}/{name}"), set()
    for step in itertools.count():
        write_result(OLD.chunk(y=2), target, overwrite=True, progress=False)
        with crashes(target, step, lasting=lasting) as crash:
            write_result(NEW.chunk(y=2), target, overwrite=True, progress=False)
        if not lasting or target.is_store() or target.is_file():
            found.add(first_value(target))
        with pytest.raises(FileExistsError, match="--overwrite"):  # the next run puts an output back
            require_result_room(target, overwrite=False)
        found.add(first_value(target))
        assert target.beside(".daskdim-previous").is_vacant()
        if not crash.happened:
            break
    assert found == {1, 50}


@pytest.mark.parametrize("step", range(4))
def test_sigterm_at_any_step_leaves_an_output_under_its_name(step):
    write_result(OLD, target := Location.of("out.zarr"), overwrite=False, progress=False)
    with pytest.raises(SystemExit), crashes(target, step, lasting=False, error=SystemExit):
        write_result(NEW, target, overwrite=True, progress=False)
    assert first_value(target) == (1 if step < 2 else 50)
    assert sorted(os.listdir()) == ["in.nc", "in.zarr", "out.zarr"]


def test_nothing_but_a_result_is_replaced():
    for ending in ("nc", "zarr"):
        run(f"project in.nc axes.{ending} -d sample")
        run(f"fit distance in.nc model.{ending} -d sample")
    derived = xr.load_dataset("axes.nc").assign(mine=DATA["level"])  # with the result's attributes
    derived.to_netcdf("derived.nc")
    derived.to_zarr("derived.zarr", zarr_format=2)
    daskdim.score(DATA, "sample").to_netcdf("unmarked.nc")
    DATA.to_zarr("third.zarr", zarr_format=3, consolidated=False)
    shutil.copytree("axes.zarr", "annotated.zarr")
    os.link("in.nc", "linked.nc")
    for name in ("annotated.zarr/notes.txt", "text.nc", "text.tif", "text"):
        Path(name).write_text("mine")
    before = snapshot()
    for name in set(os.listdir()) - {"axes.nc", "axes.zarr"}:
        assert "delete it" in run(f"score axes.nc {name} -d sample --overwrite", 1).err
    for line in ("score simplecache::file://{}/axes.nc axes.nc", "score ax*.nc axes.nc", "fit distance in.nc axes.nc"):
        run(f"{line.format(os.getcwd())} -d sample --overwrite", 1)
    assert snapshot() == before


def test_a_backup_beside_the_output_is_left_alone():
    run("score in.nc out.zarr -d sample")
    shutil.copytree("out.zarr", "out.zarr.previous")
    run("project in.nc out.zarr -d sample --overwrite")
    assert list(xr.open_zarr("out.zarr.previous")) == ["score"]


def test_a_followers_output_is_replaced_only_once_it_has_stopped():
    daskdim.follow(daskdim.fit_distance(DATA, "sample"), "in.zarr", "out.zarr", "sample")
    with sole_writer(Location.of("out.zarr")):
        assert "follower" in run("project in.nc out.zarr -d sample --overwrite", 1).err
    assert list(xr.open_zarr("out.zarr")) == ["score"]
    xr.load_dataset("out.zarr").assign(mine=DATA["level"]).to_zarr("derived.zarr", zarr_format=2)
    run("project in.nc derived.zarr -d sample --overwrite", 1)
    run("project in.nc out.zarr -d sample --overwrite")
    assert list(xr.open_zarr("out.zarr")) == ["projection"]


def test_no_chunk_is_left_out_of_a_result_or_a_model():
    steps = (DATA + xr.DataArray(50.0 * (np.arange(60) >= 30), dims="sample")).assign_coords(member=0, feature=[0] * 3)
    steps.chunk(sample=15).to_zarr("steps.zarr", zarr_format=2)
    run("cluster steps.zarr labels.zarr -d sample -k 2")
    run("score steps.zarr flags.zarr -d sample --contamination 0.02")
    run("fit distance steps.zarr model.zarr -d sample")
    arrays = [path for name in ("labels", "flags", "model") for path in Path(f"{name}.zarr").glob("*/.zarray")]
    for path in arrays:
        facts = json.loads(path.read_text())
        assert len(list(path.parent.glob("[0-9]*"))) == np.prod(np.ceil(np.divide(facts["shape"], facts["chunks"])))
    assert len(arrays) > 8


@pytest.mark.parametrize("name", ["out.png", "out.csv", "out.h5", "out.IMG", "out.grib2", "out.zarr.zip"])
def test_an_ending_of_another_format_is_refused(name):
    assert ".nc or .zarr" in run(f"score in.nc {name} -d sample", 1).err
    assert ".nc or .zarr" in run(f"fit distance in.nc {name} -d sample", 1).err
    assert not os.path.exists(name)
