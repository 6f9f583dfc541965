"""The distances as outlier detectors on labelled tables, beside isolation forest and ECOD."""

from __future__ import annotations

import numpy as np
import pandas as pd
from pyod.models.ecod import ECOD
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score

import daskdim
from benchmarks.studies.datasets import data_folder, labelled, read_tables
from benchmarks.studies.tables import print_contrast, print_table

MOST_ROWS = 20_000
METRICS = ("simplicial", "minimal_variance", "mahalanobis", "euclidean", "knn")


def scores(rows: np.ndarray) -> dict[str, np.ndarray]:
    own = {metric: daskdim.score(labelled(rows), "sample", metric=metric).to_numpy() for metric in METRICS}
    return own | {
        "isolation forest": -IsolationForest(random_state=0).fit(rows).score_samples(rows),
        "ECOD": ECOD().fit(rows).decision_scores_,
    }


def main() -> None:
    folder = data_folder(__doc__, "outliers/*.npz")
    precisions, areas = {}, {}
    for name, rows, labels in read_tables(folder / "outliers", MOST_ROWS):
        if name != "election2005":  # its labels are another detector's output
            found = scores(rows)
            precisions[name] = {key: average_precision_score(labels, score) for key, score in found.items()}
            areas[name] = {key: roc_auc_score(labels, score) for key, score in found.items()}
    precision = pd.DataFrame(precisions).T.rename_axis("set")
    summary = {
        "mean average precision": precision.mean(),
        "mean ROC AUC": pd.DataFrame(areas).T.mean(),
        "mean rank": precision.rank(axis=1, ascending=False).mean(),
    }
    print_table(f"Over {len(precision)} sets", pd.DataFrame(summary).rename_axis("detector"))
    rivals = precision.drop(columns="simplicial")
    default = pd.DataFrame(dict.fromkeys(rivals, precision["simplicial"]))
    print_contrast("Average precision of the simplicial distance against each rival", default, rivals)
    print_table("Average precision", precision, digits=2)


if __name__ == "__main__":
    main()
