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
import pandas as pd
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
    "default::daskdim.LeftOutWarning",
    "ignore:Consolidated metadata",
    "ignore::zarr.errors.UnstableSpecificationWarning",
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


@pytest.mark.parametrize(
    ("line", "verb", "options"),
    [
        ("project -n 2 --queries all --no-standardize", daskdim.project, {"n_components": 2, "standardize": False}),
        ("score --order 2 --sample-weights area", daskdim.score, {"order": 2, "sample_weights": DATA["area"]}),
        ("score --contamination 0.1 --metric knn", daskdim.outliers, {"contamination": 0.1, "metric": "knn"}),
        (
            "project -n 0.8 --method pca --trim 0.1",
            daskdim.project,
            {"n_components": 0.8, "method": "pca", "trim": 0.1},
        ),
        ("project --method lpp --missing estimate", daskdim.project, {"method": "lpp", "missing": "estimate"}),
        ("score --background x=9 --trim 0", daskdim.score, {"background": {"x": 9}, "trim": 0}),
        ("cluster -k auto --smooth 3", daskdim.cluster, {"n_clusters": "auto", "smooth": 3}),
        (
            "cluster -k 3 --n-init 2 --random-state 5",
            daskdim.cluster,
            {"n_clusters": 3, "n_init": 2, "random_state": 5},
        ),
    ],
)
def test_a_verb_writes_what_the_api_returns(line, verb, options):
    source, output = ("in.nc", "out.zarr") if len(options) % 2 else ("in.zarr", "new/out.nc")
    printed = run(f"{line} {source} {output} --dims time,x")
    assert not printed.out and printed.err.endswith("daskdim: used level(band), with samples along time, x\n")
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
    assert (facts["model"], facts["rows_used"]) == (type(model).__name__, model.report["rows_used"])
    run("apply model.nc in.zarr out.zarr")
    assert (
        run("apply model.nc in.zarr followed.zarr --follow time --wait 0").out == "12 new steps, 12 in all, 0 waiting\n"
    )
    for output in ("out.zarr", "followed.zarr"):
        assert_written(output, getattr(model, method)(DATA))


def test_the_patterns_behind_a_result_are_written_beside_it():
    run("project in.nc axes.nc -d x -n 2 --components loadings.nc")
    assert_written("loadings.nc", daskdim.fit_projection(DATA, "x", n_components=2).components)
    run("cluster in.nc labels.nc -d x -k 2 --centers means.zarr")
    assert_written("means.zarr", daskdim.fit_clusters(DATA, "x", n_clusters=2).centers)
    assert "outside the output" in run("cluster in.nc one.nc -d x -k 2 --centers one.nc", status=2).err


def test_rotation_signed_contributions_and_matches():
    run("project in.nc turned.nc -d time,x -n 2 --rotate")
    assert_written("turned.nc", daskdim.fit_projection(DATA, DIMS, n_components=2).rotated().transform(DATA))
    run("fit distance in.nc model.nc -d time,x")
    model, target = daskdim.load("model.nc"), DATA.isel(time=3, x=7)
    run("apply model.nc in.nc signed.nc --signed")
    assert_written("signed.nc", model.contributions(DATA, signed=True))
    target.to_netcdf("target.nc")
    for options in ("--at time=3,x=7 -d time,x", "--target target.nc --model model.nc"):
        run(f"match in.nc match.nc {options} --overwrite")
        assert_written("match.nc", model.match(DATA, target))


def test_top_writes_the_table_with_names_that_stay_text():
    data = DATA["level"].assign_coords(band=["=1+1", "+a", "-b", "@c", "d"]).to_dataset("band")
    data = data.assign_coords({"=site": ("x", [f" =A{k}" for k in range(20)])})
    data.to_zarr("names.zarr", zarr_format=2)
    run("fit distance names.zarr model.nc -d time,x --contamination 0.01")
    wanted = daskdim.load("model.nc").top(data, 6)
    for options in ("-d time,x", "--model model.nc"):
        run(f"top names.zarr top.csv -n 6 {options} --overwrite")
        table = pd.read_csv("top.csv")
        np.testing.assert_allclose(table[["time", "score", "share_1"]], wanted[["time", "score", "share_1"]], rtol=1e-4)
    assert list(table["feature_1"]) == [name if name == "d" else f"'{name}" for name in wanted["feature_1"]]
    assert table["'=site"].str.startswith("' =A").all()
    table.drop(columns="samples").to_csv("top.csv")
    assert "not marked" in run("top names.zarr top.csv --model model.nc --overwrite", 1).err


def test_a_climate_job_from_monthly_files_that_each_have_their_own_packing_and_origin(rng):
    coords = {"time": xr.date_range("2001", periods=36, freq="MS"), "lat": [-80.0, 0, 50], "lon": [0.0, 90]}
    field = xr.DataArray(rng.integers(100, size=(36, 3, 2)) * 6.0, coords, name="sst", attrs={"units": "K"})
    for step in range(36):
        scale, month = 1 + step % 3, field.isel(time=[step]).copy()
        month[0, 0, 0] = 9000 if step == 4 else month[0, 0, 0]
        packing = {"sst": {"dtype": "i2", "scale_factor": float(scale), "_FillValue": -1}}
        month.assign_attrs(valid_max=np.int16(600 // scale)).to_netcdf(f"month-{35 - step}.nc", encoding=packing)
    field[4, 0, 0] = np.nan
    run("project month-*.nc modes.nc -d time --method pca -n 2 --area-weights --by time.month")
    options = {"method": "pca", "n_components": 2, "by": "time.month", "feature_weights": np.cos(np.deg2rad(field.lat))}
    xr.testing.assert_allclose(xr.load_dataarray("modes.nc"), daskdim.project(field, "time", **options), atol=1e-4)
    field.isel(time=[35]).assign_attrs(units="degC").to_netcdf("month-0.nc")
    assert "differ in the units of 'sst'" in run("project month-*.nc other.nc -d time", 1).err


def test_files_without_times_are_joined_in_the_order_of_their_numbers_and_repeats_are_refused():
    for number, steps in [(9, slice(6)), (10, slice(6, None))]:
        DATA.isel(time=steps).drop_vars("time").to_netcdf(f"run-{number}.nc")
        DATA.isel(time=slice(steps.start and 5, steps.stop)).to_netcdf(f"overlap-{number}.nc")
    run("score run-*.nc out.nc -d time,x")
    np.testing.assert_allclose(xr.load_dataarray("out.nc"), daskdim.score(DATA, DIMS), atol=1e-4)
    assert "Several files hold time=5" in run("score overlap-*.nc other.nc -d time,x", 1).err


@pytest.mark.parametrize("output", ["out.zarr", "out.nc"])
def test_files_of_unequal_lengths_and_their_codecs_do_not_trouble_the_output(output):
    data = DATA.assign_coords(run=("time", np.arange(12) // 4), site=("x", list("abcdefghijklmnopqrst")))
    for start, stop in [(0, 2), (2, 7), (7, 12)]:
        data.isel(time=slice(start, stop)).to_zarr(f"part-{start}.zarr", zarr_format=3)
    run(f"score part-*.zarr {output} -d time,x --contamination 0.1")
    assert_written(output, daskdim.outliers(data, DIMS, contamination=0.1))


def test_files_of_one_moment_each_are_joined_along_time():
    dated = DATA[["level"]].assign_coords(time=xr.date_range("2001", periods=12))
    for step in range(12):
        dated.isel(time=step).to_zarr(f"step-{step}.zarr", zarr_format=2)
    run("score step-*.zarr out.nc -d time,x")
    xr.testing.assert_allclose(xr.load_dataarray("out.nc"), daskdim.score(dated, DIMS), atol=1e-4)


@pytest.mark.parametrize("option", ["", "--decode-times", "--no-decode-times"])
def test_time_features_are_matched_by_date_however_they_are_counted(option):
    dated = DATA.assign_coords(time=xr.date_range("2001", periods=12))
    dated.to_netcdf("days.nc")
    dated.isel(time=slice(None, None, -1)).to_netcdf("hours.nc", encoding={"time": {"units": "hours since 1990-01-01"}})
    DATA.assign_coords(time=xr.date_range("2005", periods=12)).to_netcdf("later.nc")  # the same numbers
    run(f"fit distance days.nc model.zarr -d x -d band {option}")
    run("apply model.zarr hours.nc out.nc")
    xr.testing.assert_allclose(xr.load_dataset("out.nc")["score"], daskdim.score(dated, ("x", "band")), atol=1e-4)
    assert "'time'" in run("apply model.zarr later.nc later-out.nc", 1).err


@pytest.mark.parametrize("command", ["score", "fit distance", "top"])
def test_a_command_says_once_what_it_left_out(command):
    gappy = DATA.copy(deep=True)
    gappy["level"][0, :7, 0] = np.nan
    gappy.to_netcdf("gappy.nc")
    output = "out.csv" if command == "top" else "out.nc"
    warning, used = run(f"{command} gappy.nc {output} -d time,x --missing omit").err.splitlines()
    assert "7 " in warning and "area" in warning and "used level" in used


def test_control_characters_in_names_are_escaped():
    DATA.rename(level="a\x1b[2J\nb", band="c\x07").assign_attrs(note="\x1b]0;x\x9b").to_zarr("odd.zarr")
    lines = ["info odd.zarr", "fit distance odd.zarr m.nc -d time,x", "info m.nc", "score odd.zarr o.nc -d \x1b"]
    for line in lines:
        printed = "".join(run(line, None))
        assert printed.replace("\n", "").isprintable() and "\\x1b" in printed and "\nb" not in printed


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
        ("score in.nc out.zarr", 1, "exactly one of --dims"),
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
        ("top in.nc out.nc -d time,x", 1, "ending .csv"),
        ("top in.nc out.csv -d time,x --model model.nc", 2, "--dims is an option of a fit"),
        ("match in.nc out.nc -d time,x", 2, "--at"),
        ("score in.nc out.nc -d time,x --area-weights", 1, "latitude"),
        ("score *.grib out.nc -d time,x", 1, "no file or store"),
        ("score in.nc simplecache::memory://out.zarr -d time,x", 1, "chained URL"),
        ("score filecache::in.zarr out.nc -d time,x", 1, "simplecache::"),
        ("score in.nc in.zarr out.nc -d time,x", 2, "Quote a glob"),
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
