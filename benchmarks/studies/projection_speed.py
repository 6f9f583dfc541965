"""The time of the discriminant's and LPP's fit beside nnDIM's, and of MNF's beside that of `spectral`."""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import daskdim
from benchmarks.studies.datasets import labelled
from benchmarks.studies.projected_scenes import spectral_mnf
from benchmarks.studies.tables import print_table

TABLES = ((500, 20), (2000, 64), (2000, 600), (8000, 3), (20_000, 16), (500_000, 64), (200, 20_000))
SCENES = ((150, 200), (500, 100), (1500, 7))  # the side, and the bands
TURNS = 5


def best_times(jobs: dict[str, Callable[[], object]]) -> dict[str, float]:
    """The jobs take turns, so that a busy machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(TURNS):
        for name, job in jobs.items():
            start = time.perf_counter()
            job()
            times[name].append(time.perf_counter() - start)
    return {name: min(each) for name, each in times.items()}


def mixture(n_rows: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Ten clusters among twelve factors, with a little noise."""
    factors = 3 * rng.standard_normal((10, 12))[rng.integers(10, size=n_rows)] + rng.standard_normal((n_rows, 12))
    return (factors @ rng.standard_normal((12, width)) + rng.standard_normal((n_rows, width))).astype("f4")


def time_table(n_rows: int, width: int, rng: np.random.Generator) -> dict[str, float]:
    fit = partial(daskdim.fit_projection, labelled(mixture(n_rows, width, rng)), "sample", n_components=2)
    times = best_times({method: partial(fit, method=method) for method in ("nndim", "discriminant", "lpp")})
    own = times.pop("nndim")
    return {"nnDIM, seconds": own} | {f"{method} / nnDIM": seconds / own for method, seconds in times.items()}


def time_scene(side: int, bands: int, rng: np.random.Generator) -> dict[str, float]:
    """Both start from the same zarr store."""
    cube = xr.DataArray(mixture(side**2, bands, rng).reshape(side, side, bands), dims=("y", "x", "band"), name="cube")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "scene.zarr")
        cube.chunk(y=250, x=500).to_zarr(path, consolidated=False)
        opened = partial(xr.open_zarr, path, consolidated=False)
        jobs = {
            "mnf": lambda: opened().dim.fit_projection(("y", "x"), n_components=3, method="mnf"),
            "spectral": lambda: spectral_mnf(opened().cube.to_numpy()),
        }
        times = best_times(jobs)
    return {"spectral, seconds": times["spectral"], "mnf / spectral": times["mnf"] / times["spectral"]}


def main() -> None:
    rng = np.random.default_rng(0)
    tables = {f"{n_rows:,} × {width:,}": time_table(n_rows, width, rng) for n_rows, width in TABLES}
    print_table("Fits of tables", pd.DataFrame(tables).T.rename_axis("rows × features"), digits=2)
    scenes = {f"{side:,} × {side:,} × {bands}": time_scene(side, bands, rng) for side, bands in SCENES}
    print_table("Fits of scenes", pd.DataFrame(scenes).T.rename_axis("scene"), digits=2)


if __name__ == "__main__":
    main()
