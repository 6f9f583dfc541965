"""What jobs cost on a cluster, against rows and chunks, and what follows for a very large one. Linux only.

python -m benchmarks.sizing [FOLDER]
"""

import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import xarray as xr

import daskdim
from benchmarks.meters import local_cluster, metered, peak_memory
from benchmarks.speed.stores import Store

WORKERS = 2
LARGE = Store(8_000_000, 64)
STORES = [Store(1_000_000, 64), LARGE, Store(8_000_000, 64, chunk_mb=4)]
TARGET_BYTES, TARGET_THREADS = 1e14, 1000


def score_to_zarr(data: xr.Dataset) -> None:
    with TemporaryDirectory() as folder:
        daskdim.score(data, "sample").to_zarr(f"{folder}/scores.zarr", consolidated=False)


JOBS: dict[str, Callable[[xr.Dataset], object]] = {
    "fit_projection": lambda data: daskdim.fit_projection(data, "sample"),
    "score, written": score_to_zarr,
    "fit_clusters": lambda data: daskdim.fit_clusters(data, "sample", n_clusters=8),
}


def measure(job: Callable[[xr.Dataset], object], path: Path) -> dict[str, float]:
    """One job on a cluster of its own, so that the peak is the job's."""
    data = xr.open_zarr(path, consolidated=False)
    with local_cluster(WORKERS) as cluster, metered(cluster) as (client, usage):
        idle = sum(client.run(time.process_time).values())
        job(data)
        seconds = sum(client.run(time.process_time).values()) - idle
        peak = max(client.run(peak_memory).values())
    return {
        "Chunks": data["x"].data.npartitions,
        "Tasks": usage.tasks.total(),
        "Moved MB": usage.moved.total() / 1e6,
        "Moved %": 100 * usage.moved.total() / data["x"].nbytes,
        "Client MB": (usage.sent + usage.received) / 1e6,
        "Peak MB": peak / 1e6,
        "CPU s": seconds,
    }


def extrapolate(large: dict[str, float]) -> dict[str, float]:
    """The largest run, scaled by bytes."""
    factor = TARGET_BYTES / (4 * LARGE.rows * LARGE.features)
    return {
        "CPU hours": large["CPU s"] * factor / 3600,
        "CPU minutes a thread": large["CPU s"] * factor / TARGET_THREADS / 60,
    }


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    runs = {(name, store): measure(job, store.make(folder)) for name, job in JOBS.items() for store in STORES}
    print(pd.DataFrame({(name, str(store)): run for (name, store), run in runs.items()}).T.round(1).to_string())
    print(f"\n{TARGET_BYTES / 1e12:g} TB on {TARGET_THREADS:,} threads")
    print(pd.DataFrame({name: extrapolate(runs[name, LARGE]) for name in JOBS}).T.round(1))


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "output/stores"))
