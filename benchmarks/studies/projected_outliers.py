"""How well rows of foreign classes are ranked as outliers after each projection."""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score

import daskdim
from benchmarks.studies.baselines import FEW, MANY, RAW, views
from benchmarks.studies.datasets import data_folder, labelled, read_tables, standardised
from benchmarks.studies.tables import print_contrast, print_table

SPLITS_PER_KIND = 2
FEWEST_INLIERS, MOST_INLIERS = 30, 600
INLIERS_PER_OUTLIER = 20


def splits(labels: np.ndarray, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """A few splits of each of the paper's three kinds: the kind, the inliers' positions and the outliers'."""
    classes = np.unique(labels)
    kinds = {
        "one inlier class": combinations(classes, 1),
        "two inlier classes": combinations(classes, 2) if 2 < len(classes) <= 10 else [],
        "one outlier class": combinations(classes, len(classes) - 1) if len(classes) <= 5 else [],
    }
    for kind, choices in kinds.items():
        masks = [mask for choice in choices if (mask := np.isin(labels, choice)).sum() >= FEWEST_INLIERS]
        for index in rng.permutation(len(masks))[:SPLITS_PER_KIND]:
            inliers = rng.permutation(np.flatnonzero(masks[index]))[:MOST_INLIERS]
            count = -(-len(inliers) // INLIERS_PER_OUTLIER)
            yield kind, inliers, rng.permutation(np.flatnonzero(~masks[index]))[:count]


def measure(rows: np.ndarray, is_outlier: np.ndarray) -> dict[str, float]:
    scores = {
        "kNN weight": daskdim.score(labelled(rows), "sample", metric="knn", standardize=False),
        "simplified LOF": daskdim.score(labelled(rows), "sample", metric="slof", standardize=False),
        "isolation forest": -IsolationForest(random_state=0).fit(rows).score_samples(rows),
    }
    return {name: average_precision_score(is_outlier, score) for name, score in scores.items()}


def main() -> None:
    folder = data_folder(__doc__, "clusters/*.npz")
    records = []
    for name, rows, labels in read_tables(folder / "clusters"):
        for kind, inliers, outliers in splits(labels, np.random.default_rng(0)):
            chosen = np.concatenate([inliers, outliers])
            for width, projection, view in views(standardised(rows[chosen])):
                keys = {"components": width, "projection": projection, "kind": kind, "set": name}
                records.append(keys | measure(view, np.isin(chosen, outliers)))
    results = pd.DataFrame(records).set_index(["components", "projection", "kind", "set"]).sort_index()
    for kind, part in [("all kinds", results), *results.groupby("kind")]:
        by_view = part.groupby(["components", "projection"])
        print_table(f"Mean average precision: {kind}, {by_view.size().max()} splits", by_view.mean())
    by_set = results.groupby(["components", "projection", "set"]).mean()  # splits of one set are not independent
    for width in (FEW, MANY):
        for rival, key in (("the raw data", (RAW, "none")), ("PCA", (width, "PCA"))):
            title = f"nnDIM at {width} components against {rival}, by set"
            print_contrast(title, by_set.loc[width, "nnDIM"], by_set.loc[key])


if __name__ == "__main__":
    main()
