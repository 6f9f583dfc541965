"""Draws the README's picture: two public scenes under daskdim, beside PCA and the RX detector."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import spectral
import xarray as xr
from matplotlib.axes import Axes
from sklearn.metrics import average_precision_score

import daskdim
from benchmarks.studies.datasets import data_folder

FILES = ("gridded/indian_pines.nc", "gridded/sandiego_aircraft.nc")
PICTURE = Path(__file__).parents[2] / "docs" / "images" / "showcase.png"
PIXELS = ("y", "x")


def draw_composite(ax: Axes, cube: xr.DataArray, method: str, title: str) -> None:
    colours = daskdim.project(cube, PIXELS, n_components=3, method=method).to_numpy()
    low, high = np.quantile(colours, [0.02, 0.98], axis=(0, 1))
    ax.imshow(((colours - low) / (high - low)).clip(0, 1))
    ax.set_title(title)


def draw_scores(ax: Axes, scores: np.ndarray, truth: np.ndarray, title: str) -> None:
    """On the same quantiles of each detector's scores, so that the two maps can be compared."""
    low, high = np.quantile(np.sqrt(scores), [0.5, 0.997])
    ax.imshow(np.sqrt(scores), cmap="magma", vmin=low, vmax=high)
    ax.contour(truth, [0.5], colors="cyan", linewidths=0.6)
    ax.set_title(f"{title}: precision {average_precision_score(truth.ravel(), scores.ravel()):.2f}")


def main() -> None:
    folder = data_folder(__doc__, *FILES)
    fields, airport = (xr.load_dataset(folder / name) for name in FILES)
    figure, panels = plt.subplots(1, 4, figsize=(13, 3.7), layout="constrained")
    draw_composite(panels[0], fields.cube, "pca", "PCA")
    draw_composite(panels[1], fields.cube, "mnf", 'daskdim, method="mnf"')
    truth = airport.label.to_numpy()
    draw_scores(panels[2], spectral.rx(airport.cube.to_numpy().astype(float)), truth, "RX")
    draw_scores(panels[3], daskdim.outliers(airport.cube, PIXELS, background=21).score.to_numpy(), truth, "daskdim")
    for ax in panels:
        ax.set_axis_off()
    figure.savefig(PICTURE, dpi=90)


if __name__ == "__main__":
    main()
