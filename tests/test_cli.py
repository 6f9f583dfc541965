import json
import os
import signal
import subprocess
import sys
import time
import tomllib
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from commands import run
from support import clustered

import daskdim
from daskdim.cli.main import main

TIMEOUT = 180
VALUES = clustered(240, 5)[0].astype("float32").reshape(12, 20, 5)
# xarray cannot decode these times.
TIMES = xr.Variable("time", np.arange(12.0), {"units": "months since 0000-01-01"})
DATA = xr.Dataset({"level": (("time", "x", "band"), VALUES)}, {"time": TIMES, "band": list("abcde")})
DATA["area"] = ("x", np.linspace(1, 3, 20))
DIMS = ("time", "x")

pytestmark = pytest.mark.filterwarnings(
    "ignore:Consolidated metadata", "ignore::zarr.errors.UnstableSpecificationWarning"
)


@pytest.fixture(autouse=True)
def archives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DATA.to_netcdf("in.nc")
    DATA.chunk(time=5).to_zarr("in.zarr", consolidated=False)


def assert_written(path, expected):
    written = xr.load_dataset(path, decode_times=False)
    xr.testing.assert_allclose(
        written, expected if isinstance(expected, xr.Dataset) else expected.to_dataset(), atol=1e-4
    )
    assert written["time"].attrs == TIMES.attrs


@pytest.mark.parametrize(("source", "output"), [("in.nc", "out.zarr"), ("in.zarr", "new/out.nc")])
@pytest.mark.parametrize(
    ("line", "verb", "options"),
    [
        ("project -n 2 --queries all --no-standardize", daskdim.project, {"n_components": 2, "standardize": False}),
        ("score --order 2 --sample-weights area", daskdim.score, {"order": 2, "sample_weights": DATA["area"]}),
        ("score --contamination 0.1 --metric knn", daskdim.outliers, {"contamination": 0.1, "metric": "knn"}),
        (
            "cluster -k 3 --n-init 2 --random-state 5",
            daskdim.cluster,
            {"n_clusters": 3, "n_init": 2, "random_state": 5},
        ),
    ],
)
def test_a_verb_writes_what_the_api_returns(source, output, line, verb, options):
    assert run(f"{line} {source} {output} --dims time,x") == ("", "daskdim: used level, with samples along time, x\n")
    assert_written(output, verb(DATA, DIMS, **options))


@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("projection -n 2", "transform"),
        ("distance", "score"),
        ("distance --contamination 0.1", "outliers"),
        ("clusters -k 3", "predict"),
    ],
)
def test_fit_info_apply_and_follow(kind, method):
    printed = run(f"fit {kind} in.nc model.nc --feature-dims band").out
    model = daskdim.load("model.nc")
    assert printed == f"{model!r}\n" and run("info model.nc").out.startswith(printed)
    facts = json.loads(run("info model.nc --json").out)
    assert (facts["model"], facts["rows_used"]) == (type(model).__name__, 240)
    run("apply model.nc in.zarr out.zarr")
    assert (
        run("apply model.nc in.zarr followed.zarr --follow time --wait 0").out == "12 new steps, 12 in all, 0 waiting\n"
    )
    for output in ("out.zarr", "followed.zarr"):
        assert_written(output, getattr(model, method)(DATA))


def test_a_model_with_dates_as_features_is_matched_by_date():
    dated = DATA.assign_coords(time=xr.date_range("2001", periods=12))
    dated.to_netcdf("days.nc")
    dated.to_netcdf("hours.nc", encoding={"time": {"units": "hours since 1990-01-01"}})
    run("fit distance days.nc model.zarr -d x -d band --decode-times")
    run("apply model.zarr hours.nc out.nc")
    xr.testing.assert_allclose(xr.load_dataset("out.nc")["score"], daskdim.score(dated, ("x", "band")), atol=1e-4)


def test_info_describes_an_archive_and_leaves_its_text_alone():
    DATA.assign_attrs(title="[bold]mine[/bold]").to_netcdf("titled.nc")
    assert "[bold]mine[/bold]" in run("info titled.nc").out
    assert json.loads(run("info in.zarr --json").out)["dims"] == dict(DATA.sizes)


def test_progress_goes_to_stderr():
    printed = run("score in.zarr out.zarr -d time,x --progress")
    assert "moments" in printed.err and "write" in printed.err and not printed.out


def test_local_workers():
    run("score in.nc out.nc -d time,x --workers 2")
    assert_written("out.nc", daskdim.score(DATA, DIMS))


@pytest.mark.parametrize("output", ["out.zarr", "out.nc"])
def test_an_output_is_replaced_only_if_asked_and_only_by_a_whole_one(output, monkeypatch):
    run(f"score in.zarr {output} -d time,x")
    assert "--overwrite" in run(f"project in.zarr {output} -d time,x", 1).err
    with monkeypatch.context() as patch:
        patch.setattr("daskdim.core.standardiser.RowMap.__call__", lambda *_: 1 / 0)
        assert "ZeroDivisionError" in run(f"project in.zarr {output} -d time,x --overwrite", 1).err
    assert_written(output, daskdim.score(DATA, DIMS))
    run(f"project in.zarr {output} -d time,x --overwrite")
    assert_written(output, daskdim.project(DATA, DIMS))


def test_a_model_is_replaced_only_if_asked():
    run("fit distance in.nc model.zarr -d time,x")
    assert "--overwrite" in run("fit projection in.nc model.zarr -d time,x", 1).err
    assert "overlaps" in run("apply model.zarr in.nc model.zarr --overwrite", 1).err
    assert "not a daskdim model" in run("fit distance in.nc in.zarr -d time,x --overwrite", 1).err
    run("fit projection in.nc model.zarr -d time,x --overwrite")
    assert isinstance(daskdim.load("model.zarr"), daskdim.Projection)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("score absent.nc out.zarr -d time", 1, "no file or store"),
        ("score notes out.zarr -d time", 1, "is not a zarr group"),
        ("score in.nc out.zarr -d [red]day", 1, "unknown dimension '[red]day'"),
        ("score in.nc out.zarr", 1, "exactly one of"),
        ("score in.nc out.zarr -d time,x --order 9", 1, "order"),
        ("score in.nc out.zarr -d time,x --sample-weights size", 1, "no variable 'size'"),
        ("score in.zarr in.zarr -d time,x --overwrite", 1, "overlaps the input"),
        ("score in.zarr in.zarr/scores -d time,x", 1, "overlaps the input"),
        ("score in.nc notes -d time,x --overwrite", 1, "is not marked"),
        ("score memory://me:hunter2@host/in.zarr out.zarr -d time", 1, "memory://host/in.zarr"),
        ("score in.nc out.zarr -d time --storage-options {hunter2", 2, "JSON object"),
        ("score in.nc out.zarr -d time --metric best", 2, "'simplicial'"),
        ("score in.nc out.zarr -d time --workers 2 --scheduler 127.0.0.1:1", 2, "either"),
        ("cluster in.nc out.zarr -d time", 2, "--n-clusters"),
        ("apply in.nc in.zarr out.zarr", 1, "not a daskdim model"),
        ("apply model.nc in.zarr out.zarr --wait 1", 2, "--wait needs --follow"),
        ("apply model.nc in.zarr out.zarr --follow time --overwrite", 2, "resumes"),
    ],
)
def test_an_error_is_one_line_and_changes_nothing(line, status, message):
    Path("notes").mkdir()
    Path("notes/mine.txt").touch()
    before = set(Path().rglob("*"))
    printed = run(line, status)
    assert printed.err.startswith("daskdim: error: ") and printed.err.count("\n") == 1 and not printed.out
    assert message in printed.err and "hunter2" not in printed.err
    assert set(Path().rglob("*")) == before


STOPPED_WHILE_WRITING = """
import os, signal, sys
from zarr.storage import LocalStore
from daskdim.cli.main import main

number, write = int(sys.argv.pop()), LocalStore.set
async def write_and_signal(store, key, value):
    await write(store, key, value)
    if key == "score/1.0":
        os.kill(os.getpid(), number)
LocalStore.set = write_and_signal
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
main(["score", "in.zarr", "out.zarr", "-d", "time,x"])
"""


@pytest.mark.parametrize(("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143), (signal.SIGINT, 130)])
def test_an_interrupted_command_leaves_no_output(number, status):
    command = [sys.executable, "-c", STOPPED_WHILE_WRITING, str(number.value)]
    stopped = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert stopped.returncode == status and "Traceback" not in stopped.stderr
    assert not os.path.exists("out.zarr")


def test_a_follower_keeps_up_until_it_is_stopped():
    def wait_for(steps):
        deadline = time.monotonic() + TIMEOUT
        while not os.path.exists("out.zarr") or xr.open_zarr("out.zarr").sizes["time"] < steps:
            assert follower.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)

    run("fit distance in.nc model.nc -d time,x")
    feed = DATA[["level"]].assign_coords(time=TIMES.to_numpy())  # xarray appends only to times that it can decode
    feed.head(time=7).to_zarr("feed.zarr")
    line = "apply model.nc feed.zarr out.zarr --follow time --poll 0.05"
    with subprocess.Popen([sys.executable, "-m", "daskdim", *line.split()]) as follower:
        try:
            wait_for(7)
            feed.tail(time=5).to_zarr("feed.zarr", append_dim="time")
            wait_for(12)
        finally:
            follower.terminate()
    xr.testing.assert_allclose(xr.open_zarr("out.zarr")["score"], daskdim.score(feed, DIMS), atol=1e-4)


def test_the_installed_command_is_this_one():
    script = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["scripts"]["daskdim"]
    module, name = script.split(":")
    assert getattr(import_module(module), name) is main
    assert run("--version").out == f"daskdim {daskdim.__version__}\n"
    assert "Commands:" in run("").out


def test_starting_loads_nothing_heavy():
    script = """
import sys, daskdim
assert "typer" not in sys.modules
import daskdim.cli.main
assert not (loaded := {"distributed", "dask.array", "numba", "zarr", "rich"} & set(sys.modules)), loaded
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=TIMEOUT)
