"""Saves that fail or are cut short, on a disk and on a file system without renames."""

import itertools

import pytest
import xarray as xr
from interruptions import Crash, crashes
from support import clustered, table

import daskdim
from daskdim.io.locations import Location
from daskdim.io.messages import without_secrets
from daskdim.io.replacing import remove

DATA = table(clustered(60, 3)[0])
OLD, NEW = (daskdim.fit_projection(DATA, "sample", n_components=count, method="pca") for count in (1, 2))


@pytest.fixture(params=["", "memory://"])
def folder(request, tmp_path):
    yield request.param + str(tmp_path)
    if request.param:
        remove(Location.of(request.param + str(tmp_path)))


def entries(folder):
    place = Location.of(folder)
    return sorted(name.rpartition("/")[2] for name in place.fs.ls(place.path, detail=False))


@pytest.mark.parametrize("name", ["model.zarr", "model.nc"])
def test_a_save_replaces_the_model_and_leaves_nothing_else(folder, name):
    OLD.save(f"{folder}/new folder/{name}")
    NEW.save(f"{folder}/new folder/{name}")
    xr.testing.assert_identical(daskdim.load(f"{folder}/new folder/{name}").transform(DATA), NEW.transform(DATA))
    assert entries(f"{folder}/new folder") == [name]


@pytest.mark.parametrize("name", ["model.zarr", "model.nc"])
@pytest.mark.parametrize("lasting", [False, True], ids=["error", "kill"])
def test_a_save_that_stops_at_any_step_leaves_a_whole_model(folder, name, lasting):
    path, found = f"{folder}/{name}", set()
    OLD.save(path)
    for step in itertools.count():
        with crashes(Location.of(path), step, lasting=lasting) as crash:
            NEW.save(path)
        found.add(daskdim.load(path).n_components)
        if not crash.happened:
            break
        OLD.save(path)
        assert daskdim.load(path).n_components == 1
    assert found == {1, 2} and step >= (1 if name == "model.nc" else 4)


def test_a_first_save_that_is_killed_does_not_block_the_next(folder):
    for step in itertools.count():
        path = f"{folder}/model-{step}.zarr"
        with crashes(Location.of(path), step, lasting=True) as crash:
            OLD.save(path)
        if not crash.happened:
            break
        NEW.save(path)
        assert daskdim.load(path).n_components == 2
    assert step >= 1


def test_a_failed_write_leaves_the_earlier_model_alone(folder, monkeypatch):
    def write_and_fail(dataset, *args, **kwargs):
        write(dataset.drop_vars(list(dataset)[1:]), *args, **kwargs)
        raise Crash

    OLD.save(f"{folder}/model.zarr")
    write = xr.Dataset.to_zarr
    monkeypatch.setattr(xr.Dataset, "to_zarr", write_and_fail)
    with pytest.raises(Crash):
        NEW.save(f"{folder}/model.zarr")
    assert daskdim.load(f"{folder}/model.zarr").n_components == 1
    assert entries(folder) == ["model.zarr"]


def test_other_data_is_never_replaced(folder):
    notes = Location.of(f"{folder}/model.zarr/notes.txt")
    notes.make_parent()
    notes.fs.pipe_file(notes.path, b"mine")
    with pytest.raises(FileExistsError, match="not a daskdim model"):
        NEW.save(f"{folder}/model.zarr")
    assert notes.fs.cat_file(notes.path) == b"mine"


def test_a_lost_chunk_is_noticed(folder):
    NEW.save(f"{folder}/model.zarr")
    place = Location.of(f"{folder}/model.zarr")
    place.fs.rm_file(f"{place.path}/eigenvalues/0")
    with pytest.raises(ValueError, match="damaged"):
        daskdim.load(f"{folder}/model.zarr")


def test_a_link_to_a_model_stays_a_link(tmp_path):
    OLD.save(tmp_path / "first.zarr")
    (tmp_path / "current.zarr").symlink_to("first.zarr")
    NEW.save(tmp_path / "current.zarr")
    assert (tmp_path / "current.zarr").is_symlink() and daskdim.load(tmp_path / "first.zarr").n_components == 2


def test_credentials_are_not_shown():
    assert without_secrets("at ftp://me:a/b@c@host/x.nc?key=1, see") == "at ftp://host/x.nc see"
    place = Location.of("memory://me:hunter2@host/model.zarr", {"secret": "hunter2"})
    assert "hunter2" not in f"{place} {place!r}"
    with pytest.raises(FileNotFoundError, match="no model at memory://host/model.zarr"):
        daskdim.load(place.url)
