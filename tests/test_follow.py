import asyncio
import dataclasses
import json
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore

import daskdim
from daskdim import Followed
from daskdim.io.locations import Location
from daskdim.io.replacing import sole_writer

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "error:.*steps of.*wait")


def archive(dtype="float32", steps=12):
    values = np.random.default_rng(0).uniform(10, 200, (steps, 4, 3)).astype(dtype)
    coords = {"time": pd.date_range("2020-01-01", periods=steps), "x": np.arange(4.0), "band": [1, 2, 3]}
    return xr.Dataset({"level": (("time", "x", "band"), values)}, coords)


DATA = archive()
MODEL = daskdim.fit_distance(DATA, ("time", "x"), contamination=0.2)


class Feed:
    """A producer that appends with plain `to_zarr`, in chunks of 4 steps, and the follower's output."""

    def __init__(self, folder, data=DATA, first=3, zarr_format=3, model=MODEL, **options):
        self.source, self.output = folder / "source.zarr", folder / "output.zarr"
        self.data, self.model, self.length, self.options = data, model, first, options
        encoding = {"level": {"chunks": (4, 2, 3)}}
        data.isel(time=slice(first)).to_zarr(self.source, zarr_format=zarr_format, encoding=encoding)

    def begin_append(self, count):
        """Lengthens the arrays. The returned task writes the values."""
        steps, self.length = self.data.isel(time=slice(self.length, self.length + count)), self.length + count
        return steps.chunk().to_zarr(self.source, append_dim="time", compute=False, safe_chunks=False)

    def append(self, count):
        self.begin_append(count).compute()

    def write(self, **region):
        self.data[["level"]].drop_vars(list(self.data.coords)).isel(region).to_zarr(self.source, region=region)

    def follow(self, **options):
        return daskdim.follow(self.model, self.source, self.output, "time", **self.options | options)

    def follow_and_wait(self, **options):
        with pytest.warns(UserWarning, match="steps of .* wait"):
            return self.follow(**options)

    def shown(self, method="outliers", **options):
        """The steps in the output, after checking each against the model's result on the whole archive."""
        with xr.open_dataset(self.output, engine="zarr", **options) as output:
            expected = getattr(self.model, method)(self.data).isel(time=slice(output.sizes["time"]))
            expected = expected if isinstance(expected, xr.Dataset) else expected.to_dataset()
            xr.testing.assert_allclose(output, expected, atol=1e-5)
            return output.sizes["time"]


@pytest.fixture
def feed(tmp_path):
    return Feed(tmp_path)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_each_call_scores_what_is_new(tmp_path, zarr_format):
    names = np.array([f"scene {'i' * step}" for step in range(12)], object)
    data = DATA.assign_coords(scene=("time", names), lon=("x", np.arange(4.0)))
    data["crs"] = xr.DataArray(0, attrs={"grid_mapping_name": "latitude_longitude"})
    feed = Feed(tmp_path, data, zarr_format=zarr_format)
    assert feed.follow() == Followed(new=3, total=3, waiting=0)
    assert feed.follow() == Followed(new=0, total=3, waiting=0)
    feed.append(9)
    assert feed.follow() == Followed(new=9, total=12, waiting=0)
    assert feed.shown() == 12


@pytest.mark.parametrize(
    ("fit", "method"),
    [
        (lambda: daskdim.fit_projection(DATA, ("time", "x"), n_components=2), "transform"),
        (lambda: daskdim.fit_clusters(DATA, ("time", "x"), n_clusters=2, n_init=1), "predict"),
        (lambda: daskdim.fit_distance(DATA["level"], "time"), "score"),
    ],
)
def test_every_model_follows_and_its_saved_copy_resumes(tmp_path, fit, method):
    feed = Feed(tmp_path, model=fit())
    feed.follow()
    feed.model.save(tmp_path / "model.nc")
    feed.model = daskdim.load(tmp_path / "model.nc")
    feed.append(9)
    feed.follow()
    assert feed.shown(method) == 12


@pytest.mark.parametrize("by", ["time.month", "time.season", "shift", "x"])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_groups_give_what_they_give_on_the_whole_array(tmp_path, by, calendar):
    time = xr.date_range("2020-01-01", periods=12, freq="12D", calendar=calendar)
    data = DATA.assign_coords(time=time, shift=("time", np.arange(12) % 2 + 1))
    feed = Feed(tmp_path, data, model=daskdim.fit_distance(data, ("time", "x"), by=by, contamination=0.2))
    feed.follow()
    feed.append(9)
    assert feed.follow().total == feed.shown() == 12


@pytest.mark.parametrize("widths", [{"time": 5}, {"time": 3, "x": 3}, {"x": 3}])
@pytest.mark.parametrize("method", ["outliers", "predict"])
def test_windows_give_what_they_give_on_all_steps_so_far(tmp_path, widths, method):
    whole = archive(steps=28)
    if method == "outliers":
        model = daskdim.fit_distance(whole, ("time", "x"), background=widths, contamination=0.2)
    else:
        model = daskdim.fit_clusters(whole, ("time", "x"), n_clusters=3, n_init=1, smooth=widths)
    feed = Feed(tmp_path, whole, model=model, finished=True)

    def check():
        feed.follow()
        feed.data = xr.load_dataset(feed.source, engine="zarr")
        assert feed.shown(method) == feed.length
        feed.data = whole

    for change in (lambda: None, lambda: feed.append(1), lambda: feed.append(9), lambda: feed.begin_append(2)):
        change()
        check()
    feed.append(13)
    check()
    feed.write(time=slice(13, 15))
    check()


def test_dates_as_features_and_text_as_steps(tmp_path):
    data = DATA.assign_coords(
        band=pd.date_range("2000", periods=3), time=np.array(["a" * step for step in range(1, 13)], object)
    )
    feed = Feed(tmp_path, data, model=daskdim.fit_distance(data, ("time", "x")))
    feed.follow(method="contributions")
    feed.append(9)
    feed.follow(method="contributions")
    assert feed.shown("contributions") == 12


@pytest.fixture
def chunks_read(monkeypatch):
    keys, get = [], LocalStore.get

    async def noted(store, key, *args, **kwargs):
        if key.startswith("level/c/"):
            keys.append(key)
        return await get(store, key, *args, **kwargs)

    monkeypatch.setattr(LocalStore, "get", noted)
    return keys


def test_only_new_chunks_are_read_and_each_once(feed, chunks_read):
    feed.append(5)
    feed.follow()
    feed.append(4)
    chunks_read.clear()
    feed.follow()
    assert sorted(chunks_read) == ["level/c/2/0/0", "level/c/2/1/0"]


@pytest.mark.parametrize(("dtype", "zarr_format"), [("float32", 3), ("float32", 2), ("int16", 3), ("uint8", 2)])
def test_an_unfinished_append_is_never_scored(tmp_path, dtype, zarr_format):
    feed = Feed(tmp_path, archive(dtype), zarr_format=zarr_format)
    feed.begin_append(9)
    assert feed.follow_and_wait() == Followed(new=3, total=3, waiting=9)
    feed.write(time=slice(8, 12))  # chunks land in any order
    feed.write(time=slice(3, 8), x=slice(0, 2))
    assert feed.follow_and_wait().total == 3
    feed.write(time=slice(3, 4), x=slice(2, 4))
    assert feed.follow_and_wait().total == 4
    feed.write(time=slice(4, 8), x=slice(2, 4))
    assert feed.follow().total == feed.shown() == 12


def test_labels_that_are_not_written_yet_hold_their_steps_back(feed):
    group = zarr.open_group(feed.source, use_consolidated=False)
    group["level"].append(DATA["level"][3:6].to_numpy())
    assert feed.follow() == Followed(new=3, total=3, waiting=0)
    group["time"].resize((6,))
    assert feed.follow_and_wait().total == 3
    group["time"][3:] = [3, 4, 5]
    assert feed.follow().total == feed.shown() == 6


def test_real_gaps_wait_only_until_the_next_append_begins(tmp_path):
    data = DATA.copy(deep=True)
    data["level"][1], data["level"][3:, :2] = np.nan, np.nan
    feed = Feed(tmp_path, data)
    assert feed.follow().total == 3  # a later step of the same chunk shows that the gap was written
    feed.append(4)
    assert feed.follow_and_wait().total == 3
    writing = feed.begin_append(5)
    assert feed.follow_and_wait().total == 7
    writing.compute()
    assert feed.follow(finished=True).total == feed.shown() == 12


def test_the_zeros_of_a_failed_append_are_refused_until_they_are_mended(tmp_path):
    feed = Feed(tmp_path, archive("int16"))
    feed.begin_append(2)
    assert feed.follow_and_wait().total == 3
    feed.append(7)
    with pytest.raises(ValueError, match="At step 3 .* 'level' holds only its fill value 0"):
        feed.follow()
    assert feed.shown() == 3
    feed.write(time=slice(3, 5))
    assert feed.follow().total == feed.shown() == 12


def failed_append(feed, count):
    """Leaves steps blank, and lets the follower pass them once the rest of the data has come."""
    feed.follow()
    feed.begin_append(count)
    feed.follow_and_wait()
    feed.append(feed.data.sizes["time"] - feed.length)
    assert feed.follow().waiting == 0


@pytest.mark.parametrize(("zarr_format", "method"), [(2, "outliers"), (3, "flag")])
def test_a_hole_is_scored_as_it_is_filled(tmp_path, zarr_format, method):
    feed = Feed(tmp_path, zarr_format=zarr_format, method=method)
    failed_append(feed, 6)
    whole = feed.data
    for region in ({"time": slice(5, 6)}, {"x": slice(0, 2)}, {"x": slice(2, 3)}, {"x": slice(3, 4)}):
        feed.write(**region)
        feed.data = xr.load_dataset(feed.source, engine="zarr")
        assert feed.follow() == Followed(new=0, total=12, waiting=0)
        assert feed.shown(method) == 12
        feed.data = whole
    assert feed.shown(method) == 12 and not zarr.open_group(feed.output).attrs["daskdim_follow"]["holes"]


def test_one_blank_variable_and_blank_labels_are_mended(tmp_path):
    source, output = tmp_path / "table.zarr", tmp_path / "scores.zarr"
    rng = np.random.default_rng(0)
    data = xr.Dataset({"a": ("t", rng.normal(size=30)), "n": ("t", rng.integers(1, 9, 30))}, {"t": np.arange(30)})
    model, broken = daskdim.fit_distance(data, "t"), data.copy(deep=True)
    broken["n"][10:14] = 0
    broken.assign_coords(t=np.where(data["t"] == 20, 0, data["t"])).to_zarr(source)
    assert daskdim.follow(model, source, output, "t").total == 30
    for name in ("n", "t"):
        zarr.open_array(source / name)[:] = data[name].to_numpy()
    daskdim.follow(model, source, output, "t")
    xr.testing.assert_allclose(xr.open_zarr(output)["score"], model.score(data))


def test_a_tile_that_is_always_blank_is_not_read_again_until_it_gets_data(tmp_path, chunks_read):
    land = DATA.copy(deep=True)
    land["level"][:8, 2:] = np.nan
    feed = Feed(tmp_path, land, first=8)
    feed.follow(finished=True)
    chunks_read.clear()
    feed.follow()
    assert not chunks_read
    feed.append(4)
    feed.follow()
    feed.data = DATA
    feed.write(time=slice(0, 8))
    feed.follow()
    assert feed.shown() == 12


def test_a_hole_on_a_disk_is_read_again_only_after_a_change(feed, chunks_read):
    failed_append(feed, 2)
    feed.follow()
    chunks_read.clear()
    feed.follow()
    assert not chunks_read
    feed.write(time=slice(3, 5))
    feed.follow()
    assert feed.shown() == 12


def test_holes_take_turns_when_time_is_short(tmp_path, monkeypatch):
    monkeypatch.setattr("daskdim.streams.catch_up.REVISIT_SECONDS", 0)
    whole = archive(steps=28)
    feed = Feed(tmp_path, whole.where(~whole["time"].isin(whole["time"][[1, 13, 25]])), first=28)
    feed.follow()
    feed.data = whole.where(~whole["time"].isin(whole["time"][[13, 25]]))
    feed.write(time=slice(1, 2))
    for _ in range(3):
        assert xr.open_zarr(feed.output)["score"][1].isnull().all()
        feed.follow()
    assert feed.shown() == 28


def test_a_hole_is_not_forgotten_after_any_single_write(feed):
    feed.follow()
    feed.begin_append(3)
    feed.follow_and_wait()
    feed.append(6)
    with after_each_write(feed.output) as states:
        feed.follow()
        feed.write(time=slice(3, 6))
        feed.follow()
    for feed.output in states:
        assert feed.follow().total == feed.shown() == 12


def test_single_zeros_in_a_table_are_data(tmp_path):
    data = xr.Dataset({"rain": ("time", [0, 3, 0, 0, 1, 2]), "wind": ("time", [1.0, 4, 2, 8, 5, 7])})
    data.to_zarr(tmp_path / "table.zarr")
    model = daskdim.fit_distance(data, "time")
    assert daskdim.follow(model, tmp_path / "table.zarr", tmp_path / "scores.zarr", "time").total == 6


def test_the_producers_count_decides_where_it_is_named(tmp_path):
    data = archive("int16")
    data["level"][2] = 0
    feed = Feed(tmp_path, data)
    assert feed.follow_and_wait(ready="complete").total == 0
    feed.append(4)
    feed.begin_append(5)
    attrs = zarr.open_group(feed.source).attrs
    attrs["complete"] = 7
    assert feed.follow(ready="complete") == Followed(new=7, total=7, waiting=5)
    assert feed.shown() == 7
    attrs["complete"] = "yes"
    with pytest.raises(ValueError, match="must be a number of steps"):
        feed.follow(ready="complete")


def test_a_producer_that_runs_at_the_same_time(tmp_path):
    feed = Feed(tmp_path, archive("int16", steps=23))
    producer = threading.Thread(target=lambda: [feed.append(2) for _ in range(10)])
    producer.start()
    while producer.is_alive():
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            feed.follow(wait=0.05, poll=0.01)
        feed.shown()
    feed.follow()
    assert feed.shown() == 23


@contextmanager
def after_each_write(output):
    """Copies of the output as a kill would leave it after each write or deletion in turn."""
    states, distinct, one_at_a_time = [], [], asyncio.Lock()

    def copying(change):
        async def change_and_copy(store, *args, **kwargs):
            async with one_at_a_time:
                await change(store, *args, **kwargs)
                if store.root == output.resolve():
                    contents = {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}
                    if contents not in distinct:
                        distinct.append(contents)
                        states.append(shutil.copytree(output, output.with_name(f"state-{len(states)}")))

        return change_and_copy

    with pytest.MonkeyPatch.context() as patch:
        for name in ("set", "delete_dir"):
            patch.setattr(LocalStore, name, copying(getattr(LocalStore, name)))
        yield states


def test_the_store_is_right_after_every_single_write_and_resumes_from_there(feed):
    with after_each_write(feed.output) as states:
        feed.follow()
        feed.append(9)
        feed.follow()
    lengths = []
    for feed.output in states:
        lengths.append(feed.shown())
        score = zarr.open_array(feed.output / "score")[:]  # as a reader without consolidated metadata sees it
        assert np.isfinite(score).all()
        assert feed.follow().total == feed.shown() == 12
    assert set(lengths) == {0, 3, 12}


KILLED_AT_A_WRITE = """
import os, signal, sys
import daskdim
from zarr.storage import LocalStore

model, source, output, fatal = sys.argv[1:]
write = LocalStore.set
async def write_or_die(store, key, value):
    if key.endswith(fatal) and (fatal != "score/.zarray" or os.path.exists(output + "/score/0.0")):
        open(f"{store.root}/.zattrs.0123.partial", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    await write(store, key, value)
LocalStore.set = write_or_die
daskdim.follow(daskdim.load(model), source, output, "time")
"""


@pytest.mark.filterwarnings("error:Object at")
def test_followers_killed_in_turn_end_with_the_undisturbed_result(feed, tmp_path):
    MODEL.save(tmp_path / "model.nc")
    feed.append(9)
    for fatal in ("x/0", "score/0.0", "score/.zarray"):  # while it creates, writes and publishes
        command = [sys.executable, "-c", KILLED_AT_A_WRITE, tmp_path / "model.nc", feed.source, feed.output, fatal]
        assert subprocess.run(command).returncode == -signal.SIGKILL
        assert not feed.output.exists() or feed.shown() == 0
    assert feed.follow().total == feed.shown() == feed.shown(consolidated=False) == 12


def test_batches_are_bounded(feed, monkeypatch):
    feed.append(9)
    monkeypatch.setattr("daskdim.streams.source.BATCH_BYTES", 100)
    lengths, consolidate = [], zarr.consolidate_metadata
    monkeypatch.setattr(zarr, "consolidate_metadata", lambda *a, **k: lengths.append(consolidate(*a, **k)["time"].size))
    feed.follow()
    assert lengths[-4:] == [0, 4, 8, 12] and feed.shown() == 12


def test_another_model_method_or_source_is_refused(feed, tmp_path):
    feed.follow()
    with pytest.raises(ValueError, match="different method"):
        feed.follow(method="score")
    with pytest.raises(ValueError, match="different model"):
        daskdim.follow(MODEL.with_threshold(DATA, 0.1), feed.source, feed.output, "time")
    for other, message in [
        (DATA.head(time=2), "no longer"),
        (DATA.tail(time=9), "no longer"),
        (DATA.head(x=3), "now gives"),
    ]:
        other.to_zarr(feed.source, mode="w")
        with pytest.raises(ValueError, match=message):
            feed.follow()
    assert feed.shown() == 3


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("differing", [slice(None), slice(0, 4), slice(4, 8)])
def test_another_source_with_the_same_labels_is_refused(feed, in_place, differing):
    feed.follow()
    feed.append(5)
    feed.follow()
    other = DATA.copy(deep=True)
    other["level"][differing] += 1
    feed.source = feed.source if in_place else feed.source.with_name("other.zarr")
    other.to_zarr(feed.source, mode="w")
    with pytest.raises(ValueError, match="different source"):
        feed.follow()
    assert feed.shown() == 8


def test_a_source_that_has_moved_and_was_rechunked_resumes(feed):
    failed_append(feed, 2)
    feed.source = feed.source.rename(feed.source.with_name("moved.zarr"))
    assert feed.follow().total == 12
    feed.source, feed.data = feed.source.with_name("copy.zarr"), archive(steps=15)
    feed.data.chunk(time=5, band=1).to_zarr(feed.source, zarr_format=2)
    assert feed.follow().new == 3 and feed.shown() == 15


def test_rectilinear_chunks(tmp_path):
    if "rectilinear_chunks" not in zarr.config.get("array"):
        pytest.skip("needs zarr 3.2")
    feed = Feed(tmp_path)
    with zarr.config.set({"array.rectilinear_chunks": True}):
        group = zarr.open_group(feed.source, use_consolidated=False)
        options = {"dimension_names": DATA["level"].dims, "fill_value": np.nan, "overwrite": True}
        level = group.create_array("level", shape=(3, 4, 3), chunks=[[1, 2], [3, 1], [3]], dtype="f4", **options)
        level[:] = DATA["level"][:3].to_numpy()
        for stop in (3, 8, 12):
            if stop > level.shape[0]:
                level.append(DATA["level"][level.shape[0] : stop].to_numpy())
                group["time"].append(np.arange(group["time"].shape[0], stop))
            assert feed.follow().total == feed.shown() == stop


def undefined_chunks(store):
    """How many are absent from arrays that have no fill value either."""
    count = 0
    for path in Path(store).rglob(".zarray"):
        array = json.loads(path.read_text())
        if array["fill_value"] is None:
            wanted = np.prod(np.ceil(np.divide(array["shape"], array["chunks"])))
            count += wanted - len(list(path.parent.glob("[0-9]*")))
    return count


def test_chunks_of_zeros_are_written(tmp_path):
    feed = Feed(tmp_path, DATA.assign(crs=xr.DataArray(0, attrs={"grid_mapping_name": "latitude_longitude"})), first=1)
    feed.model = MODEL.with_threshold(DATA * 9, 0.1)
    feed.follow()
    assert not xr.open_zarr(feed.output)["outlier"].any() and undefined_chunks(feed.output) == 0


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A folder with a feed of 40 steps, and outputs that release 0.1 made of it. The feed has grown since."""
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(Path(__file__).with_name("models") / "format-1-followers.zip")
    whole = xr.load_dataset("whole.nc").drop_encoding()
    whole.isel(t=slice(40, None)).to_zarr("feed.zarr", append_dim="t")
    return whole


def refitted(name):
    """The same model, with the identity that a new fit would have."""
    return dataclasses.replace(daskdim.load(f"{name}.nc"))


@pytest.mark.parametrize("name", ["projection", "distance", "clusters"])
def test_an_old_output_resumes_with_the_same_fit_and_no_other(released, name):
    output, model = f"{name}-output.zarr", refitted(name)
    other = {
        "projection": lambda: daskdim.fit_projection(
            released.head(t=59), "t", n_components=len(model.components["component"])
        ),
        "distance": lambda: model.with_threshold(released, 0.3),
        "clusters": lambda: daskdim.fit_clusters(released, "t", n_clusters=5, n_init=1),
    }[name]()
    before = {path: path.read_bytes() for path in Path(output).rglob("*") if path.is_file()}
    with pytest.raises(ValueError, match="different model"):
        daskdim.follow(other, "feed.zarr", output, "t")
    assert before == {path: path.read_bytes() for path in Path(output).rglob("*") if path.is_file()}
    assert daskdim.follow(model, "feed.zarr", output, "t").new == 20
    assert daskdim.follow(daskdim.load(f"{name}.nc"), "feed.zarr", output, "t").total == 60
    with pytest.raises(ValueError, match="different model"):
        daskdim.follow(other, "feed.zarr", output, "t")


def test_an_old_output_resumes_where_results_now_have_a_crs(released):
    zarr.open_array("feed.zarr/a").attrs["crs"] = "EPSG:32633"
    assert daskdim.follow(daskdim.load("clusters.nc"), "feed.zarr", "clusters-output.zarr", "t").new == 20


def test_an_old_output_refuses_another_source(released):
    (released + 1).to_zarr("other.zarr")
    with pytest.raises(ValueError, match="different source"):
        daskdim.follow(daskdim.load("distance.nc"), "other.zarr", "distance-output.zarr", "t")


def test_an_old_output_gets_its_holes_scored_and_its_chunks_defined_after_any_single_write(released):
    output, model = Path("distance-output.zarr").resolve(), refitted("distance")
    zarr.open_array(output / "score")[10:20] = np.nan
    with after_each_write(output) as states:
        daskdim.follow(model, "feed.zarr", output, "t")
    for state in states:
        daskdim.follow(model, "feed.zarr", state, "t")
        xr.testing.assert_allclose(xr.open_zarr(state), model.outliers(released))


def test_an_old_output_gets_its_chunks_of_zeros(released):
    released.isel(t=slice(40)).to_zarr("feed.zarr", mode="w")
    Path("distance-output.zarr/outlier/0").unlink()
    daskdim.follow(daskdim.load("distance.nc"), "feed.zarr", "distance-output.zarr", "t")
    assert undefined_chunks("distance-output.zarr") == 0


@pytest.mark.parametrize("library", ["zarr", "obstore", "icechunk"])
def test_store_objects(library):
    module = pytest.importorskip(library)
    if library == "icechunk":
        repositories = [module.Repository.create(module.in_memory_storage()) for _ in range(2)]
        source, output = (repository.writable_session("main").store for repository in repositories)
    elif library == "obstore":
        source, output = (zarr.storage.ObjectStore(module.store.MemoryStore()) for _ in range(2))
    else:
        source, output = zarr.storage.MemoryStore(), zarr.storage.MemoryStore()
    data = DATA.assign_coords(scene=("time", np.array(["a" * step for step in range(1, 13)], object)))
    data.head(time=5).to_zarr(source, consolidated=False)
    assert daskdim.follow(MODEL, source, output, "time").new == 5
    if library == "icechunk":
        output.session.commit("five steps")
        output = repositories[1].writable_session("main").store
    data.tail(time=7).to_zarr(source, append_dim="time", consolidated=False)
    assert daskdim.follow(MODEL, source, output, "time") == Followed(new=7, total=12, waiting=0)
    xr.testing.assert_allclose(xr.open_zarr(output, consolidated=False), MODEL.outliers(data))
    with pytest.raises(ValueError, match="overlaps"):
        daskdim.follow(MODEL, source, source, "time")


def test_a_store_object_resumes_after_any_single_write(feed, monkeypatch):
    keys, states, write = {}, [], zarr.storage.MemoryStore.set

    async def write_and_copy(store, *args, **kwargs):
        await write(store, *args, **kwargs)
        if not states or keys.keys() != states[-1].keys():
            states.append(dict(keys))

    with monkeypatch.context() as patch:
        patch.setattr(zarr.storage.MemoryStore, "set", write_and_copy)
        daskdim.follow(MODEL, feed.source, zarr.storage.MemoryStore(keys), "time")
    for state in states:
        feed.output = zarr.storage.MemoryStore(state)
        assert feed.follow().total == feed.shown() == 3


def test_a_second_follower_is_refused(feed):
    with sole_writer(Location.of(feed.output)), pytest.raises(RuntimeError, match="Another follower"):
        feed.follow()
    assert feed.follow().total == 3


def test_other_data_at_the_output_is_left_alone(feed):
    DATA.to_zarr(feed.output)
    with pytest.raises(FileExistsError, match="not written by follow"):
        feed.follow()
    xr.testing.assert_identical(xr.open_zarr(feed.output), DATA)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dim": "band"}, ValueError, "'band' is a feature dimension"),
        ({"dim": "day"}, ValueError, "no dimension 'day'"),
        ({"source": "absent.zarr"}, FileNotFoundError, "no zarr store"),
        ({"output": "source.zarr/scores"}, ValueError, "overlaps"),
        ({"output": "scores.nc"}, ValueError, "Only zarr"),
        ({"finished": True, "wait": 5}, ValueError, "Leave out `wait`"),
        ({"poll": 0}, ValueError, "poll must be"),
    ],
)
def test_bad_requests_create_no_output(feed, tmp_path, monkeypatch, change, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        daskdim.follow(MODEL, **{"source": feed.source, "output": feed.output, "dim": "time"} | change)
    assert not feed.output.exists()
