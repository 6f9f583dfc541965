"""K-means under each cluster's own distance: the paper's rule on its five sets, and the defaults against peers."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.preprocessing import minmax_scale

import daskdim
from benchmarks.studies.datasets import data_folder, labelled, read_tables, standardised
from benchmarks.studies.tables import print_contrast, print_table

Method = Callable[[np.ndarray, int, int], np.ndarray]

# The simplicial and the minimal-variance order for each of the paper's sets.
PAPER_ORDERS = {"iris": (3, 3), "wine": (10, 3), "segment210": (10, 10), "digits": (16, 4), "mice_protein_nan": (16, 4)}
PAPER_STARTS = 15
SEEDS = 3
MOST_ROWS = 2000
BASELINE = "KMeans"
# Every other set by number of features. The automatic order and the starts were chosen on these alone.
TUNING_SETS = [
    *("iris", "wine", "pendigits", "segment210", "dermatology", "satellite"),
    *("synthetic_control", "optdigits", "dna", "yale_b", "mfeat"),
]


def cluster(rows: np.ndarray, count: int | Literal["auto"], seed: int, **options: Any) -> np.ndarray:
    return daskdim.cluster(labelled(rows), "sample", n_clusters=count, random_state=seed, **options).to_numpy()


def cluster_projected(rows: np.ndarray, count: int, seed: int) -> np.ndarray:
    return cluster(daskdim.project(labelled(rows), "sample").to_numpy(), count, seed, standardize=False)


METHODS: dict[str, Method] = {
    BASELINE: lambda rows, count, seed: KMeans(count, n_init=10, random_state=seed).fit_predict(rows),
    "GaussianMixture": lambda rows, count, seed: GaussianMixture(count, random_state=seed).fit_predict(rows),
    "order=4": partial(cluster, order=4),
    "default": cluster,
    "default after nnDIM": cluster_projected,
}


def paper_rule(path: Path, simplicial: int, minimal_variance: int) -> dict[str, str]:
    """For each metric, the median and standard deviation of the index over single starts."""
    with np.load(path) as file:
        rows, classes = minmax_scale(np.nan_to_num(file["X"].astype(float))), file["y"].ravel()
    orders = {
        "euclidean": "auto",
        "mahalanobis": "auto",
        "simplicial": simplicial,
        "minimal_variance": minimal_variance,
    }
    cells = {}
    for metric, order in orders.items():
        fit = partial(cluster, metric=metric, order=order, scaling="paper", n_init=1, standardize=False)
        indices = [adjusted_rand_score(classes, fit(rows, len(set(classes)), seed)) for seed in range(PAPER_STARTS)]
        cells[metric] = f"{np.median(indices):.2f} ± {np.std(indices):.2f}" + f" (k = {order})" * (order != "auto")
    return cells


def compare(rows: np.ndarray, classes: np.ndarray, methods: list[str]) -> dict[str, float]:
    """Each method's mean index over the seeds. A collapse would show as one cluster with nearly all rows."""
    rows, count = standardised(rows), len(set(classes))
    found = {name: [METHODS[name](rows, count, seed) for seed in range(SEEDS)] for name in methods}
    results = {name: np.mean([adjusted_rand_score(classes, each) for each in runs]) for name, runs in found.items()}
    for name in (BASELINE, "default"):
        results[f"largest share, {name}"] = max(np.bincount(each).max() for each in found[name]) / len(rows)
    return results


def print_comparison(title: str, folder: Path, most_rows: int | None, methods: list[str]) -> None:
    sets = read_tables(folder, most_rows)
    results = pd.DataFrame({name: compare(rows, classes, methods) for name, rows, classes in sets}).T
    tuning = results.index.isin(TUNING_SETS)
    table = results.assign(half=np.where(tuning, "tuning", "held out")).sort_values("half", kind="stable")
    print_table(f"Adjusted Rand index, {title}", table.rename_axis("set"))
    indices = results[methods]
    halves = {"tuning half": indices[tuning], "held-out half": indices[~tuning], "all sets": indices}
    print_table("Means", pd.DataFrame({name: half.mean() for name, half in halves.items()}).T.rename_axis("sets"))
    for name, half in halves.items():
        others = half.drop(columns=BASELINE)
        print_contrast(f"Against {BASELINE}, {name}", others, pd.DataFrame(dict.fromkeys(others, half[BASELINE])))


def main() -> None:
    folder = data_folder(__doc__, *(f"clusters/{name}.npz" for name in PAPER_ORDERS)) / "clusters"
    paper = {name: paper_rule(folder / f"{name}.npz", *orders) for name, orders in PAPER_ORDERS.items()}
    print_table("Adjusted Rand index under the paper's rule", pd.DataFrame(paper).T.rename_axis("set"))
    print_comparison(f"at most {MOST_ROWS:,} rows", folder, MOST_ROWS, list(METHODS))
    print_comparison("all rows", folder, None, [BASELINE, "default"])


if __name__ == "__main__":
    main()
