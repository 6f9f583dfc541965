"""How well tables are clustered when the number of clusters is not given, and what choosing it costs."""

import time

import numpy as np
import pandas as pd
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score, pairwise_distances, silhouette_score

from benchmarks.studies.datasets import data_folder, read_tables, standardised
from benchmarks.studies.kmeans import MOST_ROWS, TUNING_SETS, cluster
from benchmarks.studies.tables import print_contrast, print_table

COUNTS = range(2, 31)  # as many as "auto" tries
PEER, AUTO, GIVEN = "KMeans by silhouette", "auto", "count given"


def by_silhouette(rows: np.ndarray) -> np.ndarray:
    distances = pairwise_distances(rows)
    found = (KMeans(count, n_init=10, random_state=0).fit_predict(rows.astype(np.float32)) for count in COUNTS)
    return max(found, key=lambda labels: silhouette_score(distances, labels, metric="precomputed"))


def compare(rows: np.ndarray, classes: np.ndarray) -> dict[str, float]:
    start = time.process_time()
    chosen = cluster(rows, "auto", 0)
    middle = time.process_time()
    cluster(rows, int(chosen.max()) + 1, 0)
    seconds = {"auto, CPU s": middle - start, "at that count, CPU s": time.process_time() - middle}
    found = {PEER: by_silhouette(rows), AUTO: chosen, GIVEN: cluster(rows, len(set(classes)), 0)}
    counts = {"classes": len(set(classes))} | {f"{name}, count": found[name].max() + 1 for name in (PEER, AUTO)}
    return {name: adjusted_rand_score(classes, labels) for name, labels in found.items()} | counts | seconds


def main() -> None:
    cluster(np.eye(4), "auto", 0)  # so that no set's time includes the imports
    sets = read_tables(data_folder(__doc__, "clusters/*.npz") / "clusters", MOST_ROWS)
    results = pd.DataFrame({name: compare(standardised(rows), classes) for name, rows, classes in sets}).T
    print_table("Adjusted Rand index, counts and times", results.rename_axis("set"))
    tuning = results.index.isin(TUNING_SETS)
    halves = {"tuning half": results[tuning], "held-out half": results[~tuning], "all sets": results}
    print_table("Means", pd.DataFrame({name: half.mean() for name, half in halves.items()}).T.rename_axis("sets"))
    for name, half in halves.items():
        print_contrast(f"Against {PEER}, {name}", half[[AUTO]], half[PEER].to_frame(AUTO))


if __name__ == "__main__":
    main()
