"""Archives, models and results on a real S3 server, SeaweedFS, on loopback."""

import itertools
import json
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
import psutil
import pytest
import xarray as xr
from distributed import Client
from interruptions import crashes
from support import clustered, table

import daskdim
from benchmarks.meters import local_cluster
from daskdim.cli.main import main
from daskdim.io.datasets import write_dataset
from daskdim.io.locations import Location

pytestmark = pytest.mark.skipif(shutil.which("weed") is None, reason="SeaweedFS (`weed`) is not on PATH")

KEY, SECRET = "dummy-key", "dummy-secret"
DATA = table(clustered(2000, 4)[0]).assign_coords(sample=np.arange(2000)).to_dataset(name="x")
OLD, NEW = (daskdim.fit_projection(DATA, "sample", n_components=count, method="pca") for count in (1, 2))


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    """Starts the server, and gives the storage options that reach it."""
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "tester", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    flags = dict(zip(names, free_ports(len(names))))
    flags |= dict.fromkeys(["ip", "ip.bind", "s3.ip.bind"], "127.0.0.1")
    flags |= {"dir": folder, "s3": "true", "s3.config": folder / "users.json", "s3.port.iceberg": 0}
    flags |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 16, "volume.max": 20, "volume.minFreeSpace": 0}
    flags |= {"master.raftHashicorp": "true"}  # elects itself within a second or two
    options = {"key": KEY, "secret": SECRET, "endpoint_url": f"http://127.0.0.1:{flags['s3.port']}"}
    with pytest.MonkeyPatch.context() as patch, open(folder / "log", "w") as log:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            patch.setenv(name, str(folder / "none"))
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        try:
            wait_until_writable(server, flags["s3.port"], options, folder / "log")
            sockets = psutil.Process(server.pid).net_connections()
            assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
            yield options
        finally:
            server.kill()
            server.wait()
            for name in names:  # a killed server leaves its Unix sockets behind
                for leftover in Path("/tmp").glob(f"seaweedfs-*-{flags[name]}.sock"):
                    leftover.unlink()


def wait_until_writable(server, port, options, log):
    fs, deadline = Location.of("s3://bucket", options).fs, time.monotonic() + 180
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            fs.makedirs("bucket", exist_ok=True)
            fs.pipe_file("bucket/first", b"written")
            return
        time.sleep(0.1)
    pytest.fail(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


@pytest.fixture
def folder():
    return f"s3://bucket/{uuid4().hex}"


def contents(folder, options):
    place = Location.of(folder, options)
    return place.fs.cat(place.fs.find(place.path))


def run(options, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([*arguments, "--storage-options", json.dumps(options)])
    return stop.value.code


def test_a_cluster_fits_and_writes_between_stores(folder, options):
    DATA.chunk(sample=250).to_zarr(f"{folder}/archive.zarr", storage_options=options, zarr_format=2)
    write_dataset(DATA, Location.of(f"{folder}/archive.nc", options), netcdf=True)
    with local_cluster(2) as cluster, Client(cluster):
        archive = xr.open_zarr(f"{folder}/archive.zarr", storage_options=options)
        daskdim.fit_distance(archive, "sample").save(f"{folder}/model.zarr", options)
        scores = daskdim.load(f"{folder}/model.zarr", options).score(archive)
        scores.to_zarr(f"{folder}/scores.zarr", storage_options=options, zarr_format=2)
        paths = [f"{folder}/{name}" for name in ("model.zarr", "archive.nc", "applied.zarr")]
        assert run(options, "apply", *paths, "--scheduler", cluster.scheduler_address) == 0
    for name in ("scores.zarr", "applied.zarr"):
        written = xr.open_zarr(f"{folder}/{name}", storage_options=options)
        xr.testing.assert_allclose(written["score"], daskdim.score(DATA, "sample"))


@pytest.mark.parametrize("name", ["model.zarr", "model.nc"])
def test_a_model_is_replaced_and_its_neighbours_are_not(folder, options, name):
    OLD.save(f"{folder}/a{name}", options)
    OLD.save(f"{folder}/[a]{name}", options)  # as a pattern, this would match the other
    NEW.save(f"{folder}/[a]{name}", options)
    assert daskdim.load(f"{folder}/a{name}", options).n_components == 1
    xr.testing.assert_identical(daskdim.load(f"{folder}/[a]{name}", options).transform(DATA), NEW.transform(DATA))
    assert {key.split("/")[2] for key in Location.of(folder, options).fs.find(folder)} == {f"a{name}", f"[a]{name}"}


@pytest.mark.parametrize(("step", "lasting"), [(1, True), (5, False), (9, True), (17, True)])
def test_an_interrupted_save_leaves_a_whole_model(folder, options, step, lasting):
    """The steps move the earlier model away (0 to 7), move the new one in (8 to 15), and remove the earlier one."""
    path = f"{folder}/model.zarr"
    OLD.save(path, options)
    with crashes(Location.of(path, options), step, lasting=lasting) as crash:
        NEW.save(path, options)
    assert crash.happened
    assert daskdim.load(path, options).n_components == (1 if step < 12 else 2)
    NEW.save(path, options)
    assert daskdim.load(path, options).n_components == 2


def test_an_interrupted_output_does_not_open_and_does_not_block_a_rerun(folder, options, tmp_path):
    DATA.to_netcdf(tmp_path / "archive.nc")
    for step in range(1, 4):
        output = f"{folder}/scores-{step}.zarr"
        arguments = ["score", str(tmp_path / "archive.nc"), output, "--dims", "sample"]
        with crashes(Location.of(output, options), step, lasting=True):
            assert run(options, *arguments) == 1
        with pytest.raises(FileNotFoundError):
            xr.open_zarr(output, storage_options=options)
    assert run(options, *arguments) == 0
    assert run(options, *arguments) == 1
    assert run(options, *arguments, "--overwrite") == 0
    xr.testing.assert_allclose(xr.open_zarr(output, storage_options=options)["score"], daskdim.score(DATA, "sample"))


def test_a_glob_of_stores_becomes_a_raster(folder, options, tmp_path):
    scene = xr.DataArray(DATA["x"].to_numpy().reshape(40, 50, 4), dims=("y", "x", "band"), name="level")
    scene = scene.assign_coords(y=np.arange(40), x=np.arange(50))
    for half, rows in enumerate([slice(20), slice(20, None)]):
        write_dataset(scene[rows].to_dataset(), Location.of(f"{folder}/part-{half}.zarr", options))
    for _ in range(2):
        assert run(options, "score", f"{folder}/part-*.zarr", f"{folder}/out.tif", "-d", "y,x", "--overwrite") == 0
    Location.of(folder, options).fs.get_file(f"{folder}/out.tif", tmp_path / "out.tif")
    np.testing.assert_allclose(xr.load_dataarray(tmp_path / "out.tif")[0], daskdim.score(scene, ("y", "x")), rtol=1e-5)


def test_following_a_store(folder, options):
    source, output = f"{folder}/source.zarr", f"{folder}/output.zarr"
    for start, stop in itertools.pairwise([0, 700, 701, 2000]):
        appended = {"append_dim": "sample"} if start else {"zarr_format": 2}
        DATA.isel(sample=slice(start, stop)).to_zarr(source, storage_options=options, **appended)
        assert daskdim.follow(NEW, source, output, "sample", storage_options=options).new == stop - start
    xr.testing.assert_allclose(xr.open_zarr(output, storage_options=options)["projection"], NEW.transform(DATA))
    with pytest.raises(ValueError, match="different model"):
        daskdim.follow(OLD, source, output, "sample", storage_options=options)
    assert not any(SECRET.encode() in value for value in contents(output, options).values())


def test_a_wrong_key_is_reported_and_not_shown(folder, options, capsys):
    NEW.save(f"{folder}/model.zarr", options)
    wrong = options | {"secret": "not-the-secret"}
    with pytest.raises(PermissionError):
        daskdim.load(f"{folder}/model.zarr", wrong)
    assert run(wrong, "info", f"{folder}/model.zarr") == 1
    message = capsys.readouterr().err
    assert message.count("\n") == 1 and "not-the-secret" not in message and "There is no" not in message
