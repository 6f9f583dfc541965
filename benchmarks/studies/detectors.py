"""The distances as outlier detectors on labelled tables, beside isolation forest and ECOD."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from pyod.models.ecod import ECOD
from sklearn.ensemble import IsolationForest
from sklearn.metrics import average_precision_score, roc_auc_score

import daskdim
from benchmarks.studies.datasets import data_folder, labelled, read_tables, varying
from benchmarks.studies.tables import print_contrast, print_table

MOST_ROWS = 20_000
METRICS = ("simplicial", "minimal_variance", "mahalanobis", "euclidean", "knn")


def scores(rows: np.ndarray) -> dict[str, np.ndarray]:
    own = {metric: daskdim.score(labelled(rows), "sample", metric=metric).to_numpy() for metric in METRICS}
    return (
        {"outliers": daskdim.outliers(labelled(rows), "sample").score.to_numpy()}
        | own
        | {
            "isolation forest": -IsolationForest(random_state=0).fit(rows).score_samples(rows),
            "ECOD": ECOD().fit(rows).decision_scores_,
        }
    )


def rare_classes(folder: Path) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Tables that had no part in choosing the defaults: each of two classes in turn is cut to 4% of the rows."""
    rng = np.random.default_rng(0)
    for name, rows, labels in read_tables(folder, 3000):
        for label in np.unique(labels)[:2] if len(rows) >= 500 and rows.shape[1] <= 300 else ():
            usual = np.flatnonzero(labels != label)
            rare = rng.permutation(np.flatnonzero(labels == label))[: len(usual) // 25]
            if len(rare) >= 10:
                kept = np.append(usual, rare)
                yield f"{name} {label}", varying(rows[kept]), labels[kept] == label


def compare(tables: Iterator[tuple[str, np.ndarray, np.ndarray]]) -> pd.DataFrame:
    precisions, areas = {}, {}
    for name, rows, labels in tables:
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
    rivals = precision.drop(columns="outliers")
    default = pd.DataFrame(dict.fromkeys(rivals, precision["outliers"]))
    print_contrast("Average precision of `outliers` against each rival", default, rivals)
    return precision


def main() -> None:
    folder = data_folder(__doc__, "outliers/*.npz", "clusters/*.npz")
    warnings.simplefilter("ignore", daskdim.LeftOutWarning)
    print_table("Average precision", compare(read_tables(folder / "outliers", MOST_ROWS)), digits=2)
    compare(rare_classes(folder / "clusters"))


if __name__ == "__main__":
    main()
