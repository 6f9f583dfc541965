"""Passes over blocks: what they read, the memory and disk that they take, and the processes that they run in."""

import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import CountedReads, clustered, table

import daskdim
from daskdim.blocks import blocks, chunked, memory
from daskdim.blocks.blocks import Blocks
from daskdim.blocks.source import Numbering, Source
from daskdim.core.rows import Rows
from daskdim.survey import tall

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, or reads Linux's limits")


def python(program, **options):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120, **options)
    return done.stdout.strip() + done.stderr


def cuts(size):
    """Chunks of any sizes, empty ones too."""
    return st.lists(st.integers(0, size), max_size=6).map(
        lambda edges: tuple(np.diff([0, *sorted(edges), size]).tolist())
    )


@given(st.tuples(cuts(12), cuts(20), cuts(3)), cuts(20), st.sampled_from([1, 7, 1000]), st.booleans(), st.booleans())
def test_a_pass_sees_every_row_once_whatever_the_chunks_and_batches(chunks, other, batch, lazy_weights, fused):
    rng = np.random.default_rng(batch)
    cube, plane, weights = rng.random((12, 20, 3)), rng.integers(9, size=(12, 20)), rng.integers(3, size=(1, 20)) / 7
    arrays = da.from_array(cube, chunks) + 1, da.from_array(plane, (5, other))
    source = Source(arrays, (12, 20), Numbering((20, 1)), da.from_array(weights) if lazy_weights else weights)
    with pytest.MonkeyPatch.context() as patch, dask.config.set({"optimization.fuse.active": fused}):
        patch.setattr(blocks, "BATCH_CHUNKS", batch)
        own = Blocks.of([source], False)
        passes = [reduce("rows", lambda rows: rows, Rows.concatenate) for reduce in (own.reduce, own.reduce_in_runs)]
    positions = np.flatnonzero(np.tile(weights[0], 12))
    for rows in (each.take(each.ascending_order()) for each in passes):
        assert_array_equal(rows.positions, positions)
        assert_array_equal(rows.values, np.dstack([cube + 1, plane]).reshape(-1, 4)[positions])
        assert_array_equal(rows.weights, np.tile(weights[0], 12)[positions])


@pytest.mark.parametrize("batch", [20, 1000])
def test_a_chunk_that_other_tasks_need_is_still_read_once_in_a_pass(monkeypatch, batch):
    monkeypatch.setattr(blocks, "BATCH_CHUNKS", batch)
    reads = CountedReads(clustered(4000, 4)[0], (50, 4))
    anomalies = (reads.array - reads.array.mean("sample")).data
    assert Blocks.of([Source.of(anomalies)], False).reduce("count", len, sum) == 4000
    assert reads.most == 1


def test_kept_rows_stay_until_a_pass_releases_them(monkeypatch):
    monkeypatch.setattr(blocks, "CPU_COUNT", 2)
    reads = CountedReads(np.ones((1600, 2)), (100, 2))
    _, kept = Blocks.of([Source.of(reads.array.data)], False).reduce_and_keep(0.5, "count", len, sum)
    for release, counts in (False, (1, 2)), (True, (1, 3)), (False, (2, 4)):
        assert kept.reduce("count", len, sum, release=release) == 1600
        assert sorted(reads.counts.values()) == [counts[0]] * 8 + [counts[1]] * 8


@pytest.mark.parametrize(
    ("fit", "options"),
    [
        ("fit_projection", {"queries": 1000}),
        ("fit_distance", {}),
        ("fit_clusters", {"n_clusters": 2, "n_init": 1, "max_iter": 2}),
    ],
)
def test_the_peak_memory_of_a_fit_does_not_grow_with_the_archive(monkeypatch, fit, options):
    monkeypatch.setattr(tall, "KEPT_BYTES", 1 << 22)
    monkeypatch.setattr(chunked, "BLOCK_ELEMENTS", 1 << 18)

    def peak(n_rows):
        data = table(da.random.default_rng(0).random((n_rows, 8), "f4", chunks=(1 << 14, 8)))
        tracemalloc.start()
        try:
            with dask.config.set(scheduler="synchronous"):
                getattr(daskdim, fit)(data, "sample", **options)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    getattr(daskdim, fit)(table(clustered(40_000, 8)[0].astype("f4")), "sample", **options)  # imports and compiles
    small, large = 1 << 18, 1 << 20
    assert peak(large) - peak(small) < 0.25 * 32 * (large - small)


@pytest.mark.parametrize("chunks", [None, (500, 12), (50, 7)])
def test_sparse_chunks_give_the_results_of_dense_ones(rng, chunks):
    sparse = pytest.importorskip("sparse")
    values = rng.standard_normal((2000, 12)) * (rng.random((2000, 12)) < 0.4)
    thin = sparse.COO(values) if chunks is None else da.from_array(sparse.COO(values), chunks)
    assert_allclose(table(thin).dim.score("sample"), table(values).dim.score("sample"))


def mean_score(data):
    return float(data.dim.score("sample").mean())


@on_linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("chunks", [None, (500, 6)])
def test_a_forked_child_can_fit_after_its_parent_has(chunks):
    data = table(clustered(3000, 6)[0], chunks)
    expected = mean_score(data)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(mean_score, [data]).get(60) == pytest.approx(expected)


def test_machine_code_is_never_stale_and_needs_no_writable_folder(tmp_path):
    head = "from daskdim.core.compiling import compiled, inlined\n"
    (tmp_path / "outer.py").write_text(head + "from inner import part\n@compiled\ndef whole(): return part()")
    program = "import outer; print(outer.whole(), len(outer.whole.stats.cache_hits))"
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    environment["PYTHONDONTWRITEBYTECODE"] = "1"

    def run(value, **more):
        (tmp_path / "inner.py").write_text(f"{head}@inlined\ndef part(): return {value}")
        return python(program, cwd=tmp_path, env=environment | more)

    assert [run(1), run(1), run(2)] == ["1 0", "1 1", "2 0"]
    # Not even root can make a folder where a file is.
    shutil.rmtree(tmp_path / "__pycache__")
    (blocked := tmp_path / "__pycache__").touch()
    assert run(3, HOME=str(blocked), XDG_CACHE_HOME=str(blocked)) == "3 0"


@pytest.mark.parametrize(
    ("line", "file"),
    [("0::/slurm/job/step", "slurm/job/memory.max"), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")],
)
def test_the_limit_of_a_parent_cgroup_counts(monkeypatch, tmp_path, line, file):
    (tmp_path / file).with_name("step").mkdir(parents=True)
    (tmp_path / file).with_name("step").joinpath("memory.max").write_text("max\n")
    (tmp_path / file).write_text("1000000\n")
    (tmp_path / "own").write_text(f"7:cpu,cpuacct:/other\n{line}\n")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.allowed_memory(None) == 800_000


@on_linux
def test_a_job_beyond_a_cap_on_address_space_is_refused_with_figures():
    program = """
import resource, dask.array as da, psutil, xarray, daskdim
cap = psutil.Process().memory_info().vms + 10**9
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
daskdim.fit_projection(xarray.DataArray(da.zeros((20_000_000, 64), dtype="f4")), "dim_0", queries="all")
"""
    assert "ValueError: An index of all 20,000,000 rows" in python(program)


def test_the_advice_about_query_planning_switches_it_off(monkeypatch):
    monkeypatch.setattr(da, "array_expr_enabled", lambda: True)
    with pytest.raises(ValueError, match="DASK_ARRAY__QUERY_PLANNING=False"):
        table(np.eye(5), (2, 5)).dim.score("sample")
    options = dask.config.collect_env({"DASK_ARRAY__QUERY_PLANNING": "False"})
    assert dask.config.get("array.query-planning", config=options) is False


@pytest.fixture
def by_band(monkeypatch, tmp_path):
    """Data in a chunk for each feature, which counts as too large to join in memory."""
    monkeypatch.setattr(chunked, "SLAB_BYTES", 1000)
    with dask.config.set({"temporary-directory": str(tmp_path)}):
        yield table(clustered(600, 6)[0], (600, 1))


def test_a_staged_copy_is_announced_and_only_those_of_dead_processes_are_removed(by_band, tmp_path):
    host, dead = socket.gethostname(), int(python("import os; print(os.getpid())"))
    spared = {f"daskdim-staged-{host}-{os.getpid()}-a", f"daskdim-staged-elsewhere-{dead}-a", "daskdim-other"}
    for name in (*spared, f"daskdim-staged-{host}-{dead}-a"):
        (tmp_path / name / "0").mkdir(parents=True)
    with pytest.warns(UserWarning, match="temporary copy"):
        model = by_band.dim.fit_distance("sample")
    xr.testing.assert_allclose(model.mean, by_band.mean("sample").compute())
    assert {path.name for path in tmp_path.iterdir()} == spared


def test_a_staged_copy_that_would_fill_the_disk_is_refused(by_band, monkeypatch, tmp_path):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=by_band.nbytes - 1))
    with pytest.raises(ValueError, match="are free.*temporary-directory"):
        by_band.dim.fit_distance("sample")
    assert not list(tmp_path.iterdir())
