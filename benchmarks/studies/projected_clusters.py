"""How well the classes of labelled tables are clustered after each projection."""

import warnings

import numpy as np
import pandas as pd
from sklearn.cluster import HDBSCAN, KMeans, SpectralClustering
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import NearestNeighbors

from benchmarks.studies.baselines import FEW, MANY, torque_clustering, views
from benchmarks.studies.datasets import data_folder, read_tables, standardised
from benchmarks.studies.tables import print_contrast, print_table

MOST_ROWS = 2000
WIDE = 50  # features


def agreement(rows: np.ndarray, labels: np.ndarray) -> float:
    """The share of each row's 10 nearest neighbours that have its label."""
    neighbours = NearestNeighbors(n_neighbors=10).fit(rows).kneighbors(return_distance=False)
    return float((labels[neighbours] == labels[:, None]).mean())


def measure(rows: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    count = len(np.unique(labels))
    clusterers = {
        "K-means": KMeans(count, n_init=10, random_state=0),
        "HDBSCAN": HDBSCAN(min_cluster_size=5, algorithm="brute", copy=True),
        "spectral": SpectralClustering(count, affinity="nearest_neighbors", n_init=3, random_state=0),
    }
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Graph is not fully connected")  # well separated clusters
        results = {name: adjusted_rand_score(labels, each.fit_predict(rows)) for name, each in clusterers.items()}
    results["torque"] = adjusted_rand_score(labels, torque_clustering(rows))
    return results | {"agreement": agreement(rows, labels)}


def main() -> None:
    folder = data_folder(__doc__, "clusters/*.npz")
    records, widths = [], {}
    for name, rows, labels in read_tables(folder / "clusters", MOST_ROWS):
        widths[name] = rows.shape[1]
        for width, projection, view in views(standardised(rows)):
            records.append({"components": width, "projection": projection, "set": name, **measure(view, labels)})
    results = pd.DataFrame(records).set_index(["components", "projection", "set"]).sort_index()
    wide = [name for name, width in widths.items() if width >= WIDE]
    for title, names in (("all", list(widths)), (f"at least {WIDE}", wide)):
        means = results[results.index.isin(names, level="set")].groupby(["components", "projection"]).mean()
        print_table(f"Means over {len(names)} sets: {title} features", means)
    for first, second in (("nnDIM", "PCA"), ("discriminant", "PCA"), ("discriminant", "lpp")):
        for width in (FEW, MANY):
            title = f"{first} against {second}, {width} components"
            print_contrast(title, results.loc[width, first], results.loc[width, second])
    each = results.loc[FEW].loc[["PCA", "nnDIM", "discriminant"], ["K-means", "agreement"]].unstack("projection")
    print_table("Each set at 2 components", each.set_axis(each.columns.map(", ".join), axis=1), digits=2)


if __name__ == "__main__":
    main()
