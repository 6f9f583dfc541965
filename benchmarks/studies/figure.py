"""Draws two tables in two dimensions under six projections, to output/projections.png."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.studies.baselines import PROJECTIONS
from benchmarks.studies.datasets import data_folder, read_table, standardised

FILES = ("clusters/mfeat.npz", "outliers/election2005.npz")
SHOWN = ("PCA", "FastICA", "kDIM", "nnDIM", "lpp", "discriminant")
PICTURE = Path("output/projections.png")


def main() -> None:
    folder = data_folder(__doc__, *FILES)
    figure = Figure(figsize=(13, 4.7), layout="constrained")
    for name, panels in zip(FILES, figure.subplots(len(FILES), len(SHOWN))):
        rows, labels = read_table(folder / name)
        classes = np.unique(labels, return_inverse=True)[1]
        if name.startswith("outliers"):
            style = {"c": np.where(classes, "tab:red", "0.5"), "s": np.where(classes, 18, 5)}
        else:
            style = {"c": classes, "cmap": "tab10", "s": 3}
        for title, panel in zip(SHOWN, panels):
            panel.scatter(*PROJECTIONS[title](standardised(rows), 2).T, linewidths=0, **style)
            panel.set(title=title if name == FILES[0] else "", xticks=[], yticks=[])
        panels[0].set_ylabel(Path(name).stem)
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=90)
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    main()
