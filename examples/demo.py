"""Writes a made-up hyperspectral scene as a chunked zarr store, and draws it under nnDIM and under PCA.

Six crops differ in two narrow absorption bands. Light, haze and soil change the
whole spectrum far more, and so take up PCA's leading components.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from scipy.ndimage import gaussian_filter
from scipy.spatial import KDTree

import daskdim.plot

OUTPUT = Path("output")
SIDE, CROPS, FIELDS = 500, 6, 70


def make_scene() -> xr.Dataset:
    rng = np.random.default_rng(0)
    wavelength = np.linspace(450, 2400, 32)
    pixels = np.moveaxis(np.indices((SIDE, SIDE)), 0, -1)
    crop = KDTree(rng.uniform(0, SIDE, (FIELDS, 2))).query(pixels)[1] % CROPS
    angle = 2 * np.pi * crop / CROPS
    depths = np.stack([1.2 * np.cos(angle), np.sin(angle)], axis=-1)
    absorption = np.exp(-(((wavelength - [[980], [1730]]) / 60) ** 2))
    conditions = gaussian_filter(rng.standard_normal((SIDE, SIDE, 3)), (7, 7, 0), mode="wrap")
    effects = np.cos(np.outer(range(3), np.linspace(0, np.pi, len(wavelength)))) * [[4], [4], [2]]
    reflectance = 40 + conditions / conditions.std() @ effects - 5 * depths @ absorption
    reflectance += rng.normal(0, 0.35, reflectance.shape)
    return xr.Dataset({"reflectance": (("y", "x", "band"), reflectance.astype("float32"))}, {"band": wavelength})


def draw(coordinates: xr.DataArray, title: str, scatter: plt.Axes, image: plt.Axes) -> None:
    daskdim.plot.density(coordinates, bins=200, ax=scatter)
    scatter.set_title(f"{title}: every pixel")
    first, second = (coordinates / coordinates.std(("y", "x"))).transpose("component", ...).to_numpy()
    image.imshow(np.clip(0.55 + 0.25 * np.dstack([first, second, -(first + second) / 1.4]), 0, 1))
    image.set(title=f"{title}: components as colours", xticks=[], yticks=[])


def main() -> None:
    OUTPUT.mkdir(exist_ok=True)
    make_scene().chunk(y=125, x=250).to_zarr(OUTPUT / "scene.zarr", mode="w", consolidated=False)
    scene = xr.open_zarr(OUTPUT / "scene.zarr", consolidated=False)

    figure, panels = plt.subplots(1, 4, figsize=(14, 3.4), layout="constrained")
    for title, pair in zip(("nnDIM", "PCA"), panels.reshape(2, 2)):
        model = scene.dim.fit_projection(dims=("y", "x"), n_components=2, method=title.lower())
        print(model)
        draw(model.transform(scene), title, *pair)
    figure.savefig(OUTPUT / "demo.png", dpi=90)
    print(f"Wrote {OUTPUT / 'scene.zarr'} and {OUTPUT / 'demo.png'}")


if __name__ == "__main__":
    main()
