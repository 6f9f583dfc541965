"""How well smoothed clusters map the land cover of labelled scenes. Draws output/smoothed_maps.png."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.figure import Figure
from scipy.ndimage import convolve
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

import daskdim.plot
from benchmarks.studies.datasets import data_folder, standardised
from benchmarks.studies.tables import print_table

SCENES = ("indian_pines", "chiapas")
WIDTHS = (3, 5, 9)
SEEDS = 3
DRAWN = ("KMeans", "KMeans, then a 5 x 5 majority", "smooth=5")
PICTURE = Path("output/smoothed_maps.png")


def counts_around(labels: np.ndarray, width: int) -> np.ndarray:
    """How often each label occurs in each pixel's window, as (y, x, label)."""
    members = (labels[..., None] == np.arange(labels.max() + 1)).astype(int)
    return convolve(members, np.ones((width, width, 1), int), mode="constant")


def speckle(labels: np.ndarray) -> float:
    """The share of the pixels whose label none of their eight neighbours has."""
    return float(np.mean(np.take_along_axis(counts_around(labels, 3), labels[..., None], axis=-1) == 1))


def maps(cube: xr.DataArray, count: int, seed: int) -> Iterator[tuple[str, np.ndarray]]:
    rows = standardised(cube.to_numpy().reshape(-1, cube.sizes["band"]).astype(np.float32))
    plain = KMeans(count, n_init=10, random_state=seed).fit_predict(rows).reshape(cube.shape[:2])
    yield DRAWN[0], plain
    yield DRAWN[1], counts_around(plain, 5).argmax(axis=-1)
    for width in (None, *WIDTHS):
        labels = cube.dim.cluster(("y", "x"), n_clusters=count, smooth=width, random_state=seed)
        yield f"smooth={width}", labels.to_numpy()


def main() -> None:
    folder = data_folder(__doc__, *(f"gridded/{name}.nc" for name in SCENES))
    figure, records = Figure(figsize=(13, 8), layout="constrained"), []
    for name, panels in zip(SCENES, figure.subplots(len(SCENES), len(DRAWN))):
        scene = xr.load_dataset(folder / "gridded" / f"{name}.nc")
        classes = scene.label.to_numpy()
        for seed in range(SEEDS):
            for method, labels in maps(scene.cube, len(np.unique(classes[classes > 0])), seed):
                index = adjusted_rand_score(classes[classes > 0], labels[classes > 0])
                records.append({"scene": name, "method": method, "index": index, "speckle": 100 * speckle(labels)})
                if seed == 0 and method in DRAWN:
                    panel = panels[DRAWN.index(method)]
                    daskdim.plot.label_map(xr.DataArray(labels, dims=("y", "x")), ax=panel).set_title(method)
    results = pd.DataFrame(records)
    for title, column in (("Adjusted Rand index", "index"), ("Pixels unlike all their neighbours, %", "speckle")):
        table = results.pivot_table(column, "method", "scene", sort=False)
        print_table(f"{title}, mean of {SEEDS} seeds", table.assign(mean=table.mean(axis=1)))
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=80)


if __name__ == "__main__":
    main()
