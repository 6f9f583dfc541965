"""Models on disks, at URLs and in store objects: saves that are cut short, damage, and what errors show."""

import functools
import http.server
import itertools
import json
import shutil
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import icechunk
import obstore
import pytest
import xarray as xr
import zarr
from commands import run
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


def test_a_links_own_name_says_the_format(tmp_path):
    OLD.save(tmp_path / "model.nc")
    (tmp_path / "model.nc").rename(tmp_path / "blob")
    (tmp_path / "model.nc").symlink_to("blob")
    NEW.save(tmp_path / "model.nc")
    assert (tmp_path / "blob").is_file() and daskdim.load(tmp_path / "model.nc").n_components == 2


def test_a_link_to_a_model_stays_a_link(tmp_path):
    OLD.save(tmp_path / "first.zarr")
    (tmp_path / "current.zarr").symlink_to("first.zarr")
    NEW.save(tmp_path / "current.zarr")
    assert (tmp_path / "current.zarr").is_symlink() and daskdim.load(tmp_path / "first.zarr").n_components == 2


@pytest.mark.parametrize("source", ["today", "format 1"])
@pytest.mark.parametrize("change", [{"dtype": "<i8", "fill_value": 0}, {"shape": [10**11]}, {"shape": [2]}])
def test_an_array_of_another_type_or_shape_is_damage_and_is_not_read(tmp_path, source, change):
    path = tmp_path / "model.zarr"
    if source == "today":
        NEW.save(path)
    else:
        shutil.copytree(next(Path(__file__).with_name("models").glob("format-1/*.zarr")), path)
    metadata = next(path.glob("*_mean/.zarray"))
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | change))
    with pytest.raises(ValueError, match="damaged.*(its array|checksum)"):
        daskdim.load(path)


def test_a_model_that_format_1_set_aside_still_opens(tmp_path):
    OLD.save(tmp_path / "model.zarr.previous")
    assert daskdim.load(tmp_path / "model.zarr").n_components == 1


def new_store(kind):
    if kind == "icechunk":
        return icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main").store
    return zarr.storage.ObjectStore(obstore.store.MemoryStore()) if kind == "wrapped" else obstore.store.MemoryStore()


@pytest.mark.parametrize("kind", ["icechunk", "wrapped", "obstore"])
def test_store_objects_hold_models_and_keep_other_data(kind):
    store, other = new_store(kind), Location.of(new_store(kind)).zarr_store()
    with pytest.raises(FileNotFoundError, match="no model"):
        daskdim.load(store)
    daskdim.fit_distance(DATA, "sample").save(store)
    NEW.save(store)
    xr.testing.assert_identical(daskdim.load(store).transform(DATA), NEW.transform(DATA))
    assert not [
        name for name in zarr.open_group(Location.of(store).zarr_store()) if "scorer" in name or "spare" in name
    ]
    DATA.rename("mine").to_zarr(other, consolidated=False)
    with pytest.raises(FileExistsError, match="not a daskdim model"):
        NEW.save(other)
    assert list(xr.open_zarr(other, consolidated=False)) == ["mine"]


def test_a_store_object_that_holds_archives_below_its_root_is_refused(tmp_path):
    DATA.rename("mine").to_zarr(tmp_path / "raw.zarr", zarr_format=2)
    with pytest.raises(FileExistsError, match="not a daskdim model"):
        NEW.save(obstore.store.LocalStore(tmp_path))
    assert entries(tmp_path) == ["raw.zarr"]


def test_saves_to_a_store_object_that_stop_anywhere_leave_a_whole_model():
    class Failing(zarr.storage.MemoryStore):
        left = 0

        async def set(self, *arguments):
            self.left -= 1
            if self.left < 0:
                raise Crash
            await super().set(*arguments)

    OLD.save(zarr.storage.MemoryStore(saved := {}))
    found = set()
    for step in itertools.count(0, 5):
        store = Failing(keys := dict(saved))
        for store.left in (step, 3):  # the second save starts from what the first has left
            with suppress(Crash):
                NEW.save(store)
                assert found == {1, 2}
                return
            found.add(daskdim.load(zarr.storage.MemoryStore(keys)).n_components)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `tmp_path` without listings, and forbids what is absent, as a public bucket does."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if "broken" in self.path and self.path.endswith("/0"):
                return self.send_error(503)
            return super().send_head() if Path(self.translate_path(self.path)).is_file() else self.send_error(403)

        def log_message(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,)).start()
        yield f"127.0.0.1:{running.server_port}"
        running.shutdown()


@pytest.mark.parametrize("url", ["http://{}/model.zarr", "http://{}/model.nc?key=1", "simplecache::http://{}/model.nc"])
def test_a_model_loads_over_plain_http(tmp_path, server, url):
    NEW.save(tmp_path / "model.zarr")
    NEW.save(tmp_path / "model.nc")
    xr.testing.assert_identical(daskdim.load(url.format(server)).transform(DATA), NEW.transform(DATA))
    assert run(["info", url.format(server)]).out.startswith(repr(NEW))
    with pytest.raises(ValueError, match="can only be read"):
        NEW.save(url.format(server))


def test_a_failing_server_is_not_called_damage_and_its_password_is_not_shown(tmp_path, server):
    NEW.save(tmp_path / "broken.zarr")
    url = f"http://me:hunter2@{server}/broken.zarr"
    with pytest.raises(Exception, match="503") as failure:
        daskdim.load(url)
    told = "".join(traceback.format_exception(failure.value))
    assert "damaged" not in told and "hunter2" not in told
    with pytest.raises(ValueError, match=f"http://{server}/model.zarr is not a valid URL"):
        daskdim.load(f"http://me:[hunter2]@{server}/model.zarr")


@pytest.mark.parametrize("separator", [" ", "'", '"', "@", "/", "?", "#", ":", "::", "://", "\n", "%20", "\\", "=?="])
def test_no_part_of_a_password_is_shown(separator, monkeypatch, tmp_path):
    monkeypatch.setenv("DASKDIM_TRACEBACK", "1")
    url = f"memory://me:Hunter{separator}zwei@host/model.zarr"
    told = run(["info", url], 1).err + run(["info", "a", url], 2).err
    with pytest.raises((OSError, ValueError)) as failure:
        daskdim.load(url, {"secret": "zwei"})
    told += "".join(traceback.format_exception(failure.value, chain=True)[-1:]) + str(failure.value.__cause__)
    assert "hunter" not in told.lower() and "zwei" not in told
    assert without_secrets("no such host: hunter%20zwei", [url]) == "no such host: *** ***"


def test_only_secrets_are_hidden():
    assert without_secrets("at ftp://me:a/b@c@host/x.nc?key=1, see") == "at ftp://host/x.nc see"
    assert without_secrets("zip://a.zarr::ftp://me::a@host/b.zip") == "zip://a.zarr::ftp://host/b.zip"
    assert without_secrets("s3://bucket/v@2/x.zarr") == "s3://bucket/v@2/x.zarr"
    assert repr(Location.of("memory://me:hunter2@host/model.zarr", {"secret": "hunter2"})) == "memory://host/model.zarr"
