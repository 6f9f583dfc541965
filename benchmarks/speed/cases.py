"""Which job is compared with which, on what data, and how many times faster it should be."""

from dataclasses import dataclass, replace

from benchmarks.speed.stores import Scene, Store


@dataclass(frozen=True)
class File:
    """A variable of a real file in the data folder."""

    name: str
    variable: str
    dims: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Case:
    """`job` against `peer`, which runs on the same `data` unless it has `peer_data`."""

    job: str
    data: Store | Scene | File
    peer: str
    target: float | None = None
    peer_data: Store | Scene | None = None

    def __str__(self) -> str:
        return f"{self.job} | {self.data} | {self.peer}" + (f" on {self.peer_data}" if self.peer_data else "")


MAIN, MILLION, CHUNK = Store(4_000_000, 64), Store(1_000_000, 64), Store(10_000, 64)
PINES, OCEAN = File("indian_pines.nc", "cube", "y,x"), File("ocean_atlas.nc", "TEMP", "TIME,YAX_SUBSET,XAX_SUBSET")
SCENE, SMALL_SCENE, WIDE = Scene(1200, 96), Scene(500, 96), Store(1000, 500_000, by_feature=True)

CASES: dict[str, list[Case]] = {}
CASES["main"] = [
    Case("fit_projection", MAIN, "dask-ml PCA", 2.5),
    Case("fit_projection", Store(1_000_000, 200, spectrum="steep"), "dask-ml PCA", 2),
    Case("fit_projection", Store(200_000, 784), "dask-ml PCA", 0.6),
    Case("fit_projection", Store(100_000, 64), "dask-ml PCA", 0.8),
    Case("fit_projection", Store(20_000_000, 3), "dask-ml PCA", 1),
    Case("fit_projection", Store(2_000_000, 64, spectrum="flat"), "dask-ml PCA", 1),
    Case("fit_projection", PINES, "dask-ml PCA"),
    Case("fit_projection", WIDE, "read", 1 / 3),
    Case("score", MAIN, "read twice", 1 / 1.3),
    Case("outliers", MAIN, "read twice", 1 / 1.3),
    Case("saved predict", MAIN, "read", 1 / 1.5),
    Case("fit_projection, 2 workers", MAIN, "fit_projection", 1 / 1.3),
]
CASES["features"] = [
    Case("fit_projection", SCENE, "dask-ml PCA", 2),
    Case("fit_projection, discriminant", SCENE, "fit_projection", 1 / 1.5),
    Case("fit_projection, LPP", SCENE, "fit_projection", 1 / 1.5),
    Case("fit_projection, MNF", SCENE, "spectral.mnf", 2),
    Case("score", Scene(1200, 96, gaps=0.2), "score", 1 / 3, SCENE),
    *(
        Case("project", replace(store, gaps=0.2), "project", 1 / 3, store)
        for store in (MILLION, Store(250_000, 200), Store(400, 100_000, by_feature=True))
    ),
    Case("score", Store(250_000, 200, gaps=0.2), "score", 1 / 3, Store(250_000, 200)),
    Case("score", Scene(1200, 96, wild=1e-4), "score", None, SCENE),
    Case("score, trim", SCENE, "score"),
    Case("score, by", SCENE, "score"),
    Case("outliers, background", Scene(2000, 64), "outliers", 1 / 2),
    Case("outliers, background", SMALL_SCENE, "spectral.rx, window", 10),
    Case("cluster, smooth", SCENE, "cluster"),
    Case("fit_clusters, auto", SCENE, "fit_clusters", 1 / 3),
    Case("saved transform, MNF rotated", SCENE, "read", 1 / 1.5),
    Case("saved score, background", SCENE, "read"),
    Case("saved top", SCENE, "read", 1 / 1.5),
    Case("saved match", SCENE, "spectral.ace", 2),
    Case("saved match", SCENE, "read", 1 / 1.5),
    Case("saved contributions, signed", SCENE, "read"),
    Case("saved predict, smooth", SCENE, "read"),
    Case("saved transform to_raster", SCENE, "read"),
    Case("follow, half_life", MILLION, "follow"),
    Case("command project, MNF to GeoTIFF", SCENE, "spectral.mnf"),
    Case("command score, background and by", SCENE, "spectral.rx"),
    Case("command top", SCENE, "spectral.rx"),
    Case("command cluster, auto and smooth", SCENE, "fit_clusters"),
]
CASES["peers"] = [
    Case("fit_projection", MAIN, "xeofs EOF", 6),
    Case("fit_projection, PCA", MAIN, "dask-ml PCA", 4),
    Case("fit_projection, all queries", MILLION, "pynndescent graph", 2),
    Case("score", MAIN, "spectral.rx", 2),
    Case("saved transform", MAIN, "read", 1 / 1.5),
    Case("saved score", MAIN, "read", 1 / 1.5),
    Case("fit_projection", Store(10_000_000, 64), "fit_projection", 1 / 11, MILLION),
    Case("fit_clusters", MAIN, "dask-ml KMeans", 2),
    Case("fit_projection, 2 workers", MAIN, "fit_projection, 1 worker", 1.7),
    Case("fit_projection", WIDE, "xeofs EOF", 2),
    Case("fit_projection", Store(1000, 500_000, chunk_mb=2), "read"),
    Case("score, delta 1", Store(2000, 50), "determinants", 50),
    Case("score one chunk 200 times", CHUNK, "bare NumPy", 1 / 2),
    Case("stream 10,000 chunks", Store(1000, 64), "stream 1,000 chunks"),
]
CASES["interfaces"] = [
    Case("project", MAIN, "dask-ml PCA and transform"),
    Case("outliers", MAIN, "spectral.rx"),
    Case("cluster", MAIN, "dask-ml KMeans"),
    Case("command project", MAIN, "dask-ml PCA and transform"),
    Case("command score", MAIN, "spectral.rx"),
    Case("command cluster", MAIN, "dask-ml KMeans"),
    Case("fit_projection, NumPy", MAIN, "dask-ml PCA"),
    Case("fit_projection, PCA, NumPy", MILLION, "scikit-learn PCA"),
    Case("score, NumPy", MILLION, "spectral.rx"),
    Case("score, knn", Store(100_000, 64), "scikit-learn neighbours"),
    Case("lazy transform's graph", Store(1_280_000, 64, chunk_mb=1 / 32), "read"),  # 10,000 chunks
]
CASES["shapes"] = [
    Case("fit_projection", Store(2000, 50), "dask-ml PCA"),
    Case("fit_projection", MILLION, "dask-ml PCA"),
    Case("fit_projection", Store(10_000_000, 8), "dask-ml PCA"),
    Case("fit_projection", Store(2_000_000, 64, spectrum="steep"), "dask-ml PCA"),
    Case("fit_projection", Store(2_000_000, 64, masked=0.3), "dask-ml PCA, mask dropped"),
    Case("fit_projection", Store(2_000_000, 64, chunk_mb=256), "dask-ml PCA"),
    Case("fit_projection", Store(1_000_000, 64, chunk_mb=1 / 8), "dask-ml PCA"),
    Case("score", Store(10_000_000, 8), "spectral.rx"),
    Case("score", Store(200_000, 784), "spectral.rx"),
    Case("fit_projection", OCEAN, "dask-ml PCA"),
    Case("fit_projection", File("sst.mnmean.nc", "sst", "time"), "xeofs EOF"),
    Case("score", PINES, "spectral.rx"),
]
