"""The distances as anomaly detectors on hyperspectral scenes, beside the RX detector."""

from __future__ import annotations

import numpy as np
import pandas as pd
import spectral
import xarray as xr
from sklearn.metrics import average_precision_score

import daskdim
from benchmarks.studies.datasets import data_folder
from benchmarks.studies.tables import print_table

FILES = ("gridded/sandiego.nc", "gridded/hydice_urban.nc", "gridded/abu_urban2.nc")


def measure(scene: xr.Dataset) -> dict[str, float | None]:
    default = daskdim.fit_distance(scene.cube, ("y", "x"))
    others = ("minimal_variance", "euclidean", "mahalanobis")
    models = {"simplicial": default} | {metric: default.with_order(metric=metric) for metric in others}
    scores = {name: model.score(scene.cube) for name, model in models.items()}
    scores["spectral.rx"] = spectral.rx(scene.cube.to_numpy().astype(float))
    truth = np.ravel(scene.label)
    precisions = {name: average_precision_score(truth, np.ravel(score)) for name, score in scores.items()}
    return {"bands": scene.sizes["band"], "automatic order": default.order, **precisions}


def main() -> None:
    folder = data_folder(__doc__, *FILES)
    records = [{"scene": (folder / name).stem, **measure(xr.load_dataset(folder / name))} for name in FILES]
    print_table("Average precision", pd.DataFrame(records).set_index("scene"))


if __name__ == "__main__":
    main()
