"""Fits and applies on a cluster of worker processes."""

import os
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import psutil
import pytest
import xarray as xr
from dask.utils import key_split
from distributed import Client, LocalCluster, WorkerPlugin, get_worker
from support import clustered, table
from threadpoolctl import threadpool_info, threadpool_limits

import daskdim
from benchmarks.meters import local_cluster, metered
from daskdim.blocks.blocks import Blocks
from daskdim.blocks.execution import Runner, new_key, on_one_core
from daskdim.blocks.source import Source
from daskdim.distance.model import Distance
from daskdim.projection.nndim import indexed, probes, sharded
from daskdim.survey import survey

TIMEOUT = 120
SAMPLE_ROWS = 32_768  # with no more rows than this, the passes after the first run on the sample, in the client


def generated(n_rows, n_features, chunk_rows):
    """Rows that the workers make for themselves, as they would read them from a store."""

    def block(block_id=None):
        return clustered(chunk_rows, n_features)[0] + np.random.default_rng(block_id).normal(
            0, 0.1, (chunk_rows, n_features)
        )

    chunks = ((chunk_rows,) * (n_rows // chunk_rows), (n_features,))
    return table(da.map_blocks(block, chunks=chunks, meta=np.empty((0, 0))))


TALL = generated(36_000, 5, 4_500)
WIDE = generated(2_000, 40, 250).T.rename(sample="feature", feature="sample")
GAPPY = TALL.where(np.abs(TALL) < 4)

FITS = {
    "default": (generated(36_000, 8, 4_500), daskdim.fit_projection, {"n_components": 2}),
    "probes": (TALL, daskdim.fit_projection, {"n_components": 2, "queries": 1000, "n_neighbors": 8}),
    "index": (TALL, daskdim.fit_projection, {"n_components": 2, "queries": "all", "n_neighbors": 8}),
    "exact": (TALL, daskdim.fit_projection, {"n_components": 2, "queries": 100, "neighbors": "exact"}),
    "pca with gaps": (GAPPY, daskdim.fit_projection, {"n_components": 2, "method": "pca", "missing": "mean"}),
    "wide projection": (WIDE, daskdim.fit_projection, {"n_components": 2}),
    "threshold": (TALL, daskdim.fit_distance, {"contamination": 0.01, "sample_weights": 1 + TALL[:, 0] ** 2}),
    "simplices": (TALL, daskdim.fit_distance, {"delta": 1, "order": 2, "n_simplices": 50}),
    "slof": (TALL, daskdim.fit_distance, {"metric": "slof", "max_reference": 300}),
    "wide distance": (WIDE, daskdim.fit_distance, {"order": 3}),
    "clusters": (TALL, daskdim.fit_clusters, {"n_clusters": 4, "n_init": 1}),
}


def fit_and_apply(case):
    data, fit, options = FITS[case]
    model = fit(data, "sample", **options)
    if isinstance(model, daskdim.Projection):
        results = {"projection": model.transform(data)}
        results["rebuilt"] = model.inverse_transform(results["projection"])
    elif isinstance(model, daskdim.Clustering):
        results = {"label": model.predict(data), "score": model.score(data)}
    elif model.threshold is None:
        results = {"score": model.score(data)}
    else:
        results = {
            **model.outliers(data),
            "parts": model.contributions(data),
            "updated": model.update(data).score(data),
        }
    return xr.Dataset(results).compute()


@cache
def local_result(case):
    with dask.config.set(scheduler="threads"):
        return fit_and_apply(case)


def assert_as_local(result, case):
    """The probes' search and sums are in float32, and all else in float64."""
    xr.testing.assert_allclose(
        result, local_result(case)[list(result)], rtol=0, atol=1e-5 if case in ("probes", "default") else 1e-9
    )


@pytest.fixture(scope="module")
def cluster():
    # The kills here are many, no task is to blame for them, and a busy machine is slow to restart a worker.
    patience = {"distributed.scheduler.allowed-failures": 50, "distributed.deploy.lost-worker-timeout": "1h"}
    with dask.config.set(patience), local_cluster(2) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(len(client.cluster.workers), TIMEOUT)
        yield client


@pytest.mark.parametrize("case", FITS)
def test_every_fit_and_apply_equals_the_local_one(cluster, case):
    with metered(cluster) as (_, usage):
        result = fit_and_apply(case)
    assert_as_local(result, case)
    assert usage.tasks["daskdim-gram" if "wide" in case else "daskdim-moments"] >= 8
    assert "daskdim" not in usage.tasks  # what the dashboard shows where it takes a name for a hash


@pytest.mark.parametrize(
    ("case", "names"),
    [("probes", ["moments", "neighbours", "information"]), ("index", ["encode", "index", "information"])],
)
def test_shared_inputs_reach_a_worker_once_and_tasks_have_readable_names(cluster, case, names):
    data, fit, options = FITS[case]
    with metered(cluster) as (_, usage):
        fit(data, "sample", **options)
    assert {f"daskdim-{name}" for name in names} <= set(usage.tasks)
    shared = {
        arrival: count
        for arrival, count in usage.arrivals.items()
        if key_split(arrival[0]).endswith(("-input", "-index"))
    }
    assert shared and set(shared.values()) == {1}


@pytest.mark.parametrize("shape", ["tall", "wide"])
def test_the_sketched_routes_equal_the_local_ones(client, monkeypatch, shape):
    for name, value in ("WIDE", 20), ("LARGEST_SQUARE", 30), ("SKETCH_RANK", 12):
        monkeypatch.setattr(survey, name, value)
    data = generated(400, 60, 50)
    data = data if shape == "tall" else data.T.rename(sample="feature", feature="sample")
    remote = daskdim.fit_projection(data, "sample", n_components=2)
    with dask.config.set(scheduler="threads"):
        local = daskdim.fit_projection(data, "sample", n_components=2)
    assert remote.report["randomized_svd_rank"] == 12
    xr.testing.assert_allclose(remote.components, local.components, atol=1e-7)


@pytest.mark.parametrize("change", ["persisted", "anomalies", "many runs", "no room", "batches"])
def test_probes_give_the_same_result_where_workers_cannot_hold_the_winners(client, monkeypatch, change):
    data, fit, options = FITS["probes"]
    if change == "persisted":
        data = data.persist()
    elif change == "anomalies":
        data = data - data.mean("sample")
    elif change == "no room":
        monkeypatch.setattr(probes, "WINNERS_BYTES", 0)
    else:
        monkeypatch.setattr(f"daskdim.blocks.blocks.{'LONGEST_RUN' if change == 'many runs' else 'BATCH_CHUNKS'}", 3)
    assert_as_local(fit(data, "sample", **options).transform(data).to_dataset(), "probes")


def test_small_chunks_are_joined_where_they_are_read(cluster):
    data = generated(128_000, 16, 500)
    with metered(cluster) as (_, usage):
        Blocks.of([Source.of(data.data)], False).reduce("count", len, sum)
    assert usage.tasks.total() < 40 and usage.moved.total() < data.nbytes / 100


def test_the_workers_hold_the_winners_so_that_the_archive_is_read_twice(cluster):
    data, fit, options = FITS["probes"]
    with metered(cluster) as (client, usage):
        fit(data, "sample", **options)
        threads = sum(client.nthreads().values())
    assert usage.tasks["daskdim-run"] == usage.tasks["daskdim-information"] == threads


def test_a_large_input_needs_no_warning_and_no_change_of_dasks_options(client, monkeypatch):
    rows, large = Blocks.of([Source.of(TALL.data)], False), np.arange(3_000_000.0)
    monkeypatch.setattr(dask.config, "set", None)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Sending large graph")
        assert rows.reduce("sum", lambda values, _: values.sum(), max, large) == large.sum()


def test_an_adaptive_cluster_without_workers_is_asked_for_their_memory():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=0, threads_per_worker=1, memory_limit="1GB", **options) as cluster, Client(cluster):
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        with pytest.raises(ValueError, match="0.8 GB are allowed"):
            Runner(local=False).require_memory(9e8, "This", "")


@pytest.fixture
def small_workers(monkeypatch):
    """As if no worker could hold the index, and a shard only a fifth of it."""
    monkeypatch.setattr(indexed, "SURELY_FITS", 0)
    monkeypatch.setattr(indexed, "allowed_memory", lambda _: 10**6)
    monkeypatch.setattr(Runner, "memory_per_thread", lambda _: 300_000 / sharded.SHARD_SHARE)


@pytest.mark.parametrize("change", ["none", "paper", "gaps, weights and copies"])
def test_shards_give_the_result_of_one_index(client, small_workers, change):
    data, options = TALL, FITS["index"][2] | {"estimator": "paper" if change == "paper" else "robust"}
    if "gaps" in change:
        data, options["sample_weights"] = GAPPY.where(TALL[:, 1] < 1, 0.5), 1 + TALL[:, 0] ** 2
    remote = daskdim.fit_projection(data, "sample", **options)
    with dask.config.set(scheduler="threads"):
        local = daskdim.fit_projection(data, "sample", **options)
    assert remote.report["shards"] >= 5 and remote.report["recall"] == local.report["recall"]
    xr.testing.assert_allclose(remote.information, local.information, atol=0.01 * float(local.information.max()))


class CountedModel(Distance):
    """Counts in each process how often it is unpickled."""

    arrivals = 0

    def __setstate__(self, state):
        CountedModel.arrivals += 1
        vars(self).update(state)


def counted_arrivals():
    count, CountedModel.arrivals = CountedModel.arrivals, 0
    return count


def test_an_apply_sends_its_model_once(cluster):
    model = daskdim.fit_distance(table(clustered(2000, 200)[0]), "sample")
    data = table(da.ones((6400, 200), chunks=(100, 200)))
    with metered(cluster) as (_, usage):
        model.score(data).sum().compute()
    matrix = 200 * 200 * 8
    assert matrix < usage.sent < 6 * matrix
    assert usage.tasks["daskdim-model"] == 1 and usage.moved["daskdim-model"] < 6 * matrix


def test_what_passes_through_the_client_does_not_grow_with_the_rows(cluster):
    def traffic(n_rows):
        data = generated(n_rows, 5, n_rows // 8)
        with metered(cluster) as (_, usage):
            daskdim.fit_projection(data, "sample", queries=1000, n_neighbors=8).transform(data).sum().compute()
            daskdim.fit_distance(data, "sample").score(data).max().compute()
        return usage.sent + usage.received

    small, large = traffic(2 * SAMPLE_ROWS), traffic(20 * SAMPLE_ROWS)
    assert large - small < 18 * SAMPLE_ROWS  # a byte for each further row


def blas_threads(rows=None):
    return max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")


def allow_blas_threads(count):
    threadpool_limits(count, "blas")


def test_tasks_hold_blas_to_one_thread_and_give_the_rest_back(client):
    client.run(allow_blas_threads, 2)  # as on a worker that no Nanny started
    try:
        rows = Blocks.of([Source.of(TALL.data)], False)
        assert rows.reduce("threads", blas_threads, max) == 1
        assert set(client.run(blas_threads).values()) == {2}
    finally:
        client.run(allow_blas_threads, 1)


def test_the_limit_holds_and_is_lifted_whichever_threads_take_turns():
    first_in, second_in = threading.Event(), threading.Event()

    def first():
        first_in.set()
        second_in.wait(TIMEOUT)

    def second():
        second_in.set()
        earlier.result()
        return blas_threads()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        earlier = pool.submit(on_one_core, first)
        first_in.wait(TIMEOUT)
        assert pool.submit(on_one_core, second).result() == 1
        assert blas_threads() == 2


def test_progress_goes_to_stderr_and_only_if_wanted(client, capsys):
    daskdim.fit_distance(TALL, "sample")
    assert "Completed" not in "".join(capsys.readouterr())
    daskdim.fit_distance(TALL, "sample", progress=True)
    shown = capsys.readouterr()
    assert "moments" in shown.err and "100% Completed" in shown.err and not shown.out


def test_a_tasks_error_reaches_the_caller_also_behind_a_progress_bar(client):
    with pytest.raises(ValueError, match="not negative"):
        daskdim.fit_distance(TALL, "sample", sample_weights=TALL[:, 0], progress=True)


def test_the_cluster_listens_on_loopback_alone(client):
    processes = [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]
    sockets = [each for process in processes for each in process.net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}


class KillOnce(WorkerPlugin):
    """Kills the first worker to finish a task of each name, and with it all that it holds."""

    def __init__(self, folder, names):
        self.folder, self.names = folder, {key_split(new_key(name)) for name in names}

    def transition(self, key, start, finish, **_):
        if (start, finish) == ("executing", "memory") and key_split(key) in self.names:
            try:
                Path(self.folder, key_split(key)).touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def kill_in(client, tmp_path):
    """Arms the kills, and checks afterwards that each one happened."""
    plugins = []

    def arm(*names):
        plugins.append(KillOnce(tmp_path, names))
        client.register_plugin(plugins[0], name="kill")

    yield arm
    client.wait_for_workers(len(client.cluster.workers), TIMEOUT)
    client.unregister_worker_plugin("kill")
    assert {path.name for path in tmp_path.iterdir()} == plugins[0].names


@pytest.mark.parametrize(
    ("case", "passes"),
    [
        ("probes", ["moments", "neighbours", "information"]),
        ("index", ["encode", "information"]),
        ("threshold", ["threshold", "score"]),
        ("wide projection", ["gram", "loadings"]),
        ("clusters", ["clusters"]),
    ],
)
def test_a_worker_killed_in_each_pass_changes_nothing(kill_in, case, passes):
    kill_in(*passes)
    assert_as_local(fit_and_apply(case), case)


def test_shards_survive_killed_workers(kill_in, small_workers):
    data, fit, options = FITS["index"]
    unbroken = fit(data, "sample", **options)
    kill_in("shard", "edges")
    xr.testing.assert_allclose(fit(data, "sample", **options).information, unbroken.information)


def until_a_newcomer_works(block, folder, veterans):
    """The veterans stall on their first block, so that the pass cannot end without the new worker."""
    signal_file, pause = Path(folder, "newcomer"), threading.Event()
    Path(folder, "begun").touch()
    if get_worker().address not in veterans:
        signal_file.touch()
    for _ in range(20 * TIMEOUT):
        if signal_file.exists():
            return block
        pause.wait(0.05)
    raise TimeoutError


def test_a_worker_added_during_a_pass_changes_nothing(client, cluster, tmp_path):
    def add_worker():
        while not (tmp_path / "begun").exists() and not ended.wait(0.02):
            pass
        cluster.scale(3)

    ended, veterans = threading.Event(), tuple(client.nthreads())
    stalling = TALL.copy(
        data=TALL.data.map_blocks(until_a_newcomer_works, str(tmp_path), veterans, meta=TALL.data._meta)
    )
    threading.Thread(target=add_worker).start()
    try:
        model = daskdim.fit_projection(stalling, "sample", **FITS["probes"][2])
    finally:
        ended.set()
    assert len(client.nthreads()) == 3
    assert_as_local(model.transform(TALL).to_dataset(), "probes")


def test_a_stream_sends_its_model_to_each_worker_once_and_removes_it(client):
    data = TALL[:4000].compute()
    fitted = daskdim.fit_distance(data, "sample")
    chunks = [data[start : start + 100] for start in range(0, 4000, 100)]
    chunks[3] = chunks[3].chunk(sample=30)
    client.run(counted_arrivals)
    results = list(daskdim.stream(CountedModel(**vars(fitted)), chunks, client=client))
    xr.testing.assert_allclose(xr.concat(results, "sample"), fitted.score(data))
    assert set(client.run(counted_arrivals).values()) == {1}
    plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert not any("daskdim" in name for names in plugins.values() for name in names)


def test_a_stream_survives_a_killed_worker(client, kill_in):
    data = TALL[:2000].compute()
    model = daskdim.fit_distance(data, "sample")
    kill_in("score")
    results = daskdim.stream(model, (data[start : start + 100] for start in range(0, 2000, 100)), client=client)
    xr.testing.assert_allclose(xr.concat(list(results), "sample"), model.score(data))


def test_a_follower_computes_on_the_cluster(cluster, tmp_path):
    source, output, data = tmp_path / "source.zarr", tmp_path / "output.zarr", TALL[:9000].rename("x")
    with metered(cluster) as (_, usage):
        model = daskdim.fit_distance(data, "sample")
        data.to_zarr(source, zarr_format=2)
        assert daskdim.follow(model, source, output, "sample").total == 9000
        assert usage.tasks["daskdim-score"] >= 2
        xr.testing.assert_allclose(xr.open_zarr(output)["score"], model.score(data))
