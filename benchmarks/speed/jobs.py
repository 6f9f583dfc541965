"""The timed jobs. Each prepares itself, untimed, and returns the call that is timed.

    python -m benchmarks.speed.jobs JOB PATH VARIABLE DIMS

runs one, and prints its seconds and peak bytes. Imports are untimed, except for the command line's.
"""

import json
import math
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import distributed
import numba  # noqa: F401  (the peers import it too, and no job is timed for its imports)
import numpy as np
import xarray as xr

import daskdim
from daskdim.blocks.execution import active_client

Timed = Callable[[], Any]
COMPONENTS = CLUSTERS = 8


@dataclass(frozen=True)
class Input:
    """A variable of a zarr store or a NetCDF file, and its sample dimensions."""

    path: str
    variable: str
    dims: tuple[str, ...]
    scratch: Path

    def open(self) -> xr.DataArray:
        if self.path.endswith(".nc"):
            return xr.load_dataset(self.path, decode_times=False)[self.variable]
        return xr.open_zarr(self.path, consolidated=False)[self.variable]

    def table(self) -> Any:
        """The samples by the features, without their masks, as the peers need them."""
        data = self.open().transpose(*self.dims, ...)
        if data.chunks and len(self.dims) > 1:  # whole lines to a chunk, so that reshaping moves nothing
            data = data.chunk(dict.fromkeys(self.dims[1:], -1) | {self.dims[0]: "auto"})
        table = data.data.reshape(np.prod([data.sizes[dim] for dim in self.dims]), -1)
        if isinstance(table, da.Array):
            return table
        table = table[:, np.isfinite(table).any(axis=0)]
        return table[np.isfinite(table).all(axis=1)].astype(np.result_type(table, np.float32))


def consume(result: Any) -> None:
    """Compute every chunk and keep none."""
    if isinstance(result, da.Array):
        result.map_blocks(lambda block: block[(slice(1),) * block.ndim].copy(), dtype=result.dtype).compute()


def read(source: Input, times: int = 1) -> Timed:
    values = source.open().data
    return lambda: [consume(values) for _ in range(times)]


def warm_up() -> None:
    """Load what a worker that has already done one job would have loaded."""
    rows = xr.DataArray(np.random.default_rng(0).random((500, 6)))
    rows.dim.fit_projection("dim_0", neighbors="cells", queries=100)


def call(source: Input, name: str, *, loaded: bool = False, workers: int = 0, **options: Any) -> Timed:
    """A method of the accessor, and the computing of its result."""
    data = source.open().load() if loaded else source.open()
    if "n_components" in options:
        options["n_components"] = min(options["n_components"], data.size // math.prod(map(data.sizes.get, source.dims)))
    if workers:
        client = distributed.Client(n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        client.run(warm_up)

    def timed() -> None:
        result = getattr(data.dim, name)(source.dims, **options)
        consume(result["outlier"].data if isinstance(result, xr.Dataset) else getattr(result, "data", None))

    return timed


def saved(source: Input, fit: str, use: str | Callable[..., Any], *, rotated: bool = False, **options: Any) -> Timed:
    """Load a model that was fitted on the first samples, and apply a method, or a function of it and the data."""
    data, path = source.open(), source.scratch / "model.zarr"
    lines = max(48, 20_000 // math.prod(data.sizes[dim] for dim in source.dims[1:]))
    model = getattr(data[:lines].dim, fit)(source.dims, **options)
    (model.rotated() if rotated else model).save(path)
    apply = getattr(type(model), use) if isinstance(use, str) else use
    return lambda: consume(getattr(apply(daskdim.load(path), data), "data", None))


def to_raster(source: Input) -> Timed:
    import rioxarray  # noqa: F401

    def write(model: daskdim.Projection, data: xr.DataArray) -> None:
        model.transform(data).dim.to_raster(source.scratch / "out.tif")

    return saved(source, "fit_projection", write, n_components=COMPONENTS)


def followed(source: Input, **options: Any) -> Timed:
    model = source.open()[:20_000].dim.fit_distance(source.dims, contamination=0.001)
    return partial(
        daskdim.follow, model, source.path, source.scratch / "out.zarr", source.dims[0], finished=True, **options
    )


def graph(source: Input) -> Timed:
    data = source.open()
    return partial(data[:2000].dim.fit_projection(source.dims).transform, data)


def command(source: Input, verb: str, options: str = "", output: str = "out.zarr") -> Timed:
    paths = [source.path, str(source.scratch / output)]
    words = [sys.executable, "-m", "daskdim", verb, *paths, "--dims", ",".join(source.dims), *options.split()]
    return partial(subprocess.run, words, check=True)


def repeated(source: Input, *, bare: bool) -> Timed:
    """Score one chunk in memory 200 times: by the model, or by the bare NumPy expression."""
    chunk = source.open().load()
    chunk = chunk.assign_coords({dim: np.arange(size) for dim, size in chunk.sizes.items()})
    model = chunk.dim.fit_distance(source.dims)
    values, mean = chunk.values, model.mean.values.astype(chunk.dtype)
    matrix = (model.matrix.values / np.outer(model.scale, model.scale)).astype(chunk.dtype)

    def expression(_: object) -> np.ndarray:
        centred = values - mean
        return np.einsum("ij,ij->i", centred @ matrix, centred)

    return lambda: sum(len((expression if bare else model.score)(chunk)) for _ in range(200))


def streamed(source: Input, count: int) -> Timed:
    chunk = source.open().load()
    model = chunk.dim.fit_distance(source.dims)
    return lambda: sum(1 for _ in daskdim.stream(model, (chunk + 1 for _ in range(count))))


def simplices(source: Input, *, by_determinants: bool) -> Timed:
    """delta = 1 at order 4, for 1,000 rows and 10,000 simplices."""
    data = source.open().load()
    if not by_determinants:
        return partial(data.dim.fit_distance(source.dims, delta=1, order=4).score, data[:1000])
    rows = data.values.astype(float)
    bases = rows[np.random.default_rng(0).integers(len(rows), size=(10_000, 4))]

    def mean_volume(point: np.ndarray) -> float:
        edges = bases - point
        return np.sqrt(np.abs(np.linalg.det(edges @ edges.transpose(0, 2, 1)))).mean()

    return lambda: [mean_volume(point) for point in rows[:1000]]


def dask_ml_pca(source: Input, *, masked: bool = False, transform: bool = False) -> Timed:
    from dask_ml.decomposition import PCA

    table = da.asarray(source.table())

    def timed() -> None:
        rows = table[np.isfinite(table).all(axis=1)].compute_chunk_sizes() if masked else table
        model = PCA(min(COMPONENTS, table.shape[1])).fit(rows)
        consume(model.transform(rows) if transform else None)

    return timed


def dask_ml_kmeans(source: Input) -> Timed:
    from dask_ml.cluster import KMeans

    return partial(KMeans(CLUSTERS, random_state=0).fit, source.table())


def sklearn_pca(source: Input) -> Timed:
    from sklearn.decomposition import PCA
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    return partial(make_pipeline(StandardScaler(), PCA(COMPONENTS)).fit, np.asarray(source.table()))


def sklearn_knn(source: Input) -> Timed:
    from sklearn.neighbors import NearestNeighbors

    table = np.asarray(source.table())
    return lambda: NearestNeighbors(n_neighbors=10, n_jobs=-1).fit(table).kneighbors()[0].sum(axis=1)


def xeofs_eof(source: Input) -> Timed:
    from xeofs.single import EOF

    data = source.open()
    data = data.assign_coords({dim: np.arange(size) for dim, size in data.sizes.items()})
    return partial(EOF(COMPONENTS, standardize=True).fit, data, source.dims)


def spectral_rx(source: Input) -> Timed:
    import spectral

    table = source.table()
    return lambda: spectral.rx(np.asarray(table).reshape(-1, np.gcd(len(table), 1000), table.shape[1]))


def spectral_on_scene(source: Input, job: str) -> Timed:
    """With its loading, since it needs the scene in memory."""
    import spectral

    jobs = {
        "mnf": lambda cube: spectral.mnf(spectral.calc_stats(cube), spectral.noise_from_diffs(cube)),
        "window": lambda cube: spectral.rx(cube, window=(7, 21), cov=spectral.calc_stats(cube).cov),
        "ace": lambda cube: spectral.ace(cube, cube[33, 50]),
    }
    data = source.open()
    return lambda: jobs[job](data.values)


def pynndescent_graph(source: Input) -> Timed:
    from pynndescent import NNDescent

    table = np.asarray(source.table())
    NNDescent(table[:5000], n_neighbors=30)  # compiles
    return partial(NNDescent, table, n_neighbors=30)


nndim = partial(call, name="fit_projection", n_components=COMPONENTS)
saved_transform = partial(saved, fit="fit_projection", use="transform", n_components=COMPONENTS)
saved_distance = partial(saved, fit="fit_distance")
saved_predict = partial(saved, fit="fit_clusters", use="predict", n_clusters=CLUSTERS)

JOBS: dict[str, Callable[[Input], Timed]] = {
    "read": read,
    "read twice": partial(read, times=2),
    "fit_projection": nndim,
    "fit_projection, NumPy": partial(nndim, loaded=True),
    "fit_projection, 1 worker": partial(nndim, workers=1),
    "fit_projection, 2 workers": partial(nndim, workers=2),
    "fit_projection, all queries": partial(nndim, queries="all"),
    "fit_projection, PCA": partial(nndim, method="pca"),
    "fit_projection, PCA, NumPy": partial(nndim, method="pca", loaded=True),
    "fit_projection, discriminant": partial(nndim, method="discriminant"),
    "fit_projection, LPP": partial(nndim, method="lpp"),
    "fit_projection, MNF": partial(nndim, method="mnf"),
    "project": partial(nndim, name="project"),
    "score": partial(call, name="score"),
    "score, NumPy": partial(call, name="score", loaded=True),
    "score, knn": partial(call, name="score", metric="knn"),
    "score, trim": partial(call, name="score", trim=0.1),
    "score, by": partial(call, name="score", by="zone"),
    "outliers": partial(call, name="outliers"),
    "outliers, background": partial(call, name="outliers", background=21),
    "fit_clusters": partial(call, name="fit_clusters", n_clusters=CLUSTERS),
    "cluster": partial(call, name="cluster", n_clusters=CLUSTERS),
    "fit_clusters, auto": partial(call, name="fit_clusters", n_clusters="auto"),
    "cluster, smooth": partial(call, name="cluster", n_clusters=CLUSTERS, smooth=5),
    "saved transform": saved_transform,
    "saved transform, MNF rotated": partial(saved_transform, method="mnf", rotated=True),
    "saved transform to_raster": to_raster,
    "saved score": partial(saved_distance, use="score"),
    "saved score, background": partial(saved_distance, use="score", background=21),
    "saved top": partial(saved_distance, use=lambda model, data: model.top(data, 20)),
    "saved match": partial(saved_distance, use=lambda model, data: model.match(data, data[33, 50].compute())),
    "saved contributions, signed": partial(saved_distance, use=partial(daskdim.Distance.contributions, signed=True)),
    "saved predict": saved_predict,
    "saved predict, smooth": partial(saved_predict, smooth=5),
    "follow": followed,
    "follow, half_life": partial(followed, half_life=200_000),
    "lazy transform's graph": graph,
    "command project": partial(command, verb="project", options=f"-n {COMPONENTS}"),
    "command project, MNF to GeoTIFF": partial(command, verb="project", options="-n 3 --method mnf", output="out.tif"),
    "command score": partial(command, verb="score"),
    "command score, background and by": partial(command, verb="score", options="--background 21 --by zone"),
    "command top": partial(command, verb="top", output="out.csv"),
    "command cluster": partial(command, verb="cluster", options=f"--n-clusters {CLUSTERS}"),
    "command cluster, auto and smooth": partial(command, verb="cluster", options="--n-clusters auto --smooth 5"),
    "score one chunk 200 times": partial(repeated, bare=False),
    "stream 1,000 chunks": partial(streamed, count=1000),
    "stream 10,000 chunks": partial(streamed, count=10_000),
    "score, delta 1": partial(simplices, by_determinants=False),
    "bare NumPy": partial(repeated, bare=True),
    "determinants": partial(simplices, by_determinants=True),
    "dask-ml PCA": dask_ml_pca,
    "dask-ml PCA, mask dropped": partial(dask_ml_pca, masked=True),
    "dask-ml PCA and transform": partial(dask_ml_pca, transform=True),
    "dask-ml KMeans": dask_ml_kmeans,
    "scikit-learn PCA": sklearn_pca,
    "scikit-learn neighbours": sklearn_knn,
    "xeofs EOF": xeofs_eof,
    "spectral.rx": spectral_rx,
    "spectral.rx, window": partial(spectral_on_scene, job="window"),
    "spectral.mnf": partial(spectral_on_scene, job="mnf"),
    "spectral.ace": partial(spectral_on_scene, job="ace"),
    "pynndescent graph": pynndescent_graph,
}


def main(job: str, path: str, variable: str, dims: str) -> None:
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        timed = JOBS[job](Input(path, variable, tuple(dims.split(",")), Path(scratch)))
        start = time.perf_counter()
        timed()
        seconds = time.perf_counter() - start
    if client := active_client():
        client.shutdown()  # the workers' peaks count once they have ended
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    print(json.dumps([seconds, peak * (1 if sys.platform == "darwin" else 1024)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
