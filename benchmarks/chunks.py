"""What very many chunks cost the client and the scheduler. Linux only.

python -m benchmarks.chunks [COUNT ...]

The chunks are tiny and made on the workers, so that only their number counts. Real chunks of 64 MB are each a
block with a task of its own, and `--unjoined` treats these so too.
"""

import argparse
import time
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client
from distributed.deploy.subprocess import SubprocessCluster

import daskdim
from benchmarks.meters import peak_memory
from daskdim.blocks import chunked

CHUNK_ROWS, FEATURES = 4, 8


class Generated:
    """Stands for a store: Dask reads it through one layer of its graph, as it reads zarr."""

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, rows: int) -> None:
        self.shape = rows, FEATURES

    def __getitem__(self, window: tuple[slice, slice]) -> np.ndarray:
        rows = window[0]
        return np.random.default_rng(rows.start).standard_normal((rows.stop - rows.start, FEATURES), self.dtype)


def usage(dask_scheduler: Any = None) -> tuple[float, int]:
    return time.process_time(), peak_memory()


def measure(count: int) -> str:
    """One pass, that of `fit_distance`, with the scheduler in a process of its own."""
    values = da.from_array(Generated(count * CHUNK_ROWS), (CHUNK_ROWS, -1), name=False, meta=np.empty((0, 0), "f4"))
    options: Any = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "threads_per_worker": 1,
        "silence_logs": 50,
    }
    with SubprocessCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        start, before = time.perf_counter(), (usage(), client.run_on_scheduler(usage))
        daskdim.fit_distance(xr.DataArray(values, dims=("sample", "feature")), "sample")
        seconds, after = time.perf_counter() - start, (usage(), client.run_on_scheduler(usage))
    cells = [f"{now[0] - then[0]:.1f} | {now[1] / 1e9:.2f}" for then, now in zip(before, after)]
    return f"| {count:,} | {seconds:.0f} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10**4, 10**5, 10**6])
    parser.add_argument("--unjoined", action="store_true")
    options = parser.parse_args()
    if options.unjoined:
        chunked.MOST_JOINED = 1
    print("| Chunks | Pass, s | Client, CPU s | Client, GB | Scheduler, CPU s | Scheduler, GB |")
    print("| ---: |" + " ---: |" * 5)
    for count in sorted(options.counts):  # the client's peak only rises
        print(measure(count), flush=True)


if __name__ == "__main__":
    main()
