"""How well each projection keeps land covers apart on labelled scenes. Draws output/composites.png."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import spectral
import xarray as xr
from matplotlib.figure import Figure

from benchmarks.studies.datasets import data_folder
from benchmarks.studies.projected_clusters import agreement
from benchmarks.studies.tables import print_table

SCENES = ("indian_pines", "chiapas")
METHODS = ("pca", "nndim", "lpp", "discriminant", "mnf")
COUNTS = (3, 10)
PICTURE = Path("output/composites.png")


def spectral_mnf(cube: np.ndarray) -> spectral.algorithms.algorithms.MNFResult:
    cube = cube.astype(float)  # differences of unsigned integers would wrap around
    return spectral.mnf(spectral.calc_stats(cube), spectral.noise_from_diffs(cube))


def views(cube: xr.DataArray) -> Iterator[tuple[str, np.ndarray]]:
    count = min(max(COUNTS), cube.sizes["band"])
    for method in METHODS:
        yield method, cube.dim.project(("y", "x"), n_components=count, method=method).to_numpy()
    yield "spectral's MNF", np.real(spectral_mnf(cube.to_numpy()).reduce(cube.to_numpy(), num=count))


def stretched(view: np.ndarray) -> np.ndarray:
    low, high = np.percentile(view, (2, 98), axis=(0, 1))
    return np.clip((view - low) / (high - low), 0, 1)


def main() -> None:
    folder = data_folder(__doc__, *(f"gridded/{name}.nc" for name in SCENES))
    figure, table = Figure(figsize=(13, 4.6), layout="constrained"), {}
    for name, panels in zip(SCENES, figure.subplots(len(SCENES), len(METHODS) + 1)):
        scene = xr.load_dataset(folder / "gridded" / f"{name}.nc")
        labels = scene.label.to_numpy()
        for (method, view), panel in zip(views(scene.cube), panels):
            for count in COUNTS:
                share = agreement(view[labels > 0][:, :count], labels[labels > 0])
                table.setdefault(f"{name}, {count}", {})[method] = share
            panel.imshow(stretched(view[..., :3]))
            panel.set(title=method if name == SCENES[0] else "", xticks=[], yticks=[])
        panels[0].set_ylabel(name)
    print_table("Agreement, by scene and number of components", pd.DataFrame(table).rename_axis("method"))
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=80)


if __name__ == "__main__":
    main()
