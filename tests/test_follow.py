import asyncio
import shutil
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from zarr.storage import LocalStore

import daskdim
from daskdim import Followed
from daskdim.io.locations import Location
from daskdim.streams.output import sole_writer

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata", "error:.*steps of.*wait")


def archive(dtype="float32", steps=12):
    values = np.random.default_rng(0).uniform(10, 200, (steps, 4, 3)).astype(dtype)
    coords = {"time": pd.date_range("2020-01-01", periods=steps), "x": np.arange(4.0), "band": [1, 2, 3]}
    return xr.Dataset({"level": (("time", "x", "band"), values)}, coords)


DATA = archive()
MODEL = daskdim.fit_distance(DATA, ("time", "x"), contamination=0.2)


class Feed:
    """A producer that appends with plain `to_zarr`, in chunks of 4 steps, and the follower's output."""

    def __init__(self, folder, data=DATA, first=3, zarr_format=3, model=MODEL):
        self.source, self.output = folder / "source.zarr", folder / "output.zarr"
        self.data, self.model, self.length = data, model, first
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
        return daskdim.follow(self.model, self.source, self.output, "time", **options)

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


def test_dates_as_features_and_text_as_steps(tmp_path):
    data = DATA.assign_coords(
        band=pd.date_range("2000", periods=3), time=np.array(["a" * step for step in range(1, 13)], object)
    )
    feed = Feed(tmp_path, data, model=daskdim.fit_distance(data, ("time", "x")))
    feed.follow(method="contributions")
    feed.append(9)
    feed.follow(method="contributions")
    assert feed.shown("contributions") == 12


def test_only_new_chunks_are_read_and_each_once(feed, monkeypatch):
    feed.append(5)
    feed.follow()
    feed.append(4)
    read, get = [], LocalStore.get

    async def noted(store, key, *args, **kwargs):
        read.append(key)
        return await get(store, key, *args, **kwargs)

    monkeypatch.setattr(LocalStore, "get", noted)
    feed.follow()
    assert sorted(key for key in read if key.startswith("level/c/")) == ["level/c/2/0/0", "level/c/2/1/0"]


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


def test_the_store_is_right_after_every_single_write_and_resumes_from_there(feed, tmp_path, monkeypatch):
    states, distinct, write, one_at_a_time = [], [], LocalStore.set, asyncio.Lock()

    async def write_and_copy(store, *args, **kwargs):
        async with one_at_a_time:
            await write(store, *args, **kwargs)
            if store.root == feed.output.resolve():
                contents = {path: path.read_bytes() for path in feed.output.rglob("*") if path.is_file()}
                if contents not in distinct:
                    distinct.append(contents)
                    states.append(shutil.copytree(feed.output, tmp_path / f"state-{len(states)}"))

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "set", write_and_copy)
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
    monkeypatch.setattr("daskdim.streams.snapshot.BATCH_BYTES", 100)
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
