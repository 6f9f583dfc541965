"""Finds odd pixels and land-cover classes in a cloudy multispectral scene, and checks a later scene against it."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import daskdim
import daskdim.plot

OUTPUT = Path("output")
BANDS = ["blue", "green", "red", "nir", "swir1", "swir2"]
WATER, FOREST, SOIL = [6, 5, 3, 2, 1, 1], [3, 6, 4, 35, 16, 7], [10, 14, 18, 25, 32, 27]  # percent reflectance


def make_scene(seed: int) -> xr.Dataset:
    """A river between forest and bare soil, under uneven light, with a cloud masked out. One variable a band."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:150, :200]
    bank = x - 100 - 25 * np.sin(y / 20)
    cover = np.where(abs(bank) < 12, 0, np.where(bank < 0, 1, 2))
    values = np.array([WATER, FOREST, SOIL])[cover] * rng.normal(1, 0.06, (150, 200, 1))
    values += rng.normal(0, 0.4, values.shape)
    values[np.hypot(y - 35, x - 40) < 20] = np.nan
    coords = {"y": 4_500_000 - 30.0 * np.arange(150), "x": 300_000 + 30.0 * np.arange(200), "band": BANDS}
    return xr.DataArray(values.astype("float32"), coords).to_dataset("band")


def main() -> None:
    OUTPUT.mkdir(exist_ok=True)
    before, after = make_scene(0), make_scene(1)
    after["swir2"][100:106, 160:168] += 6  # a smouldering patch
    before, after = before.chunk(y=75), after.chunk(y=75)

    # The patch only breaks the relation between the bands. A threshold watches the high orders that see it.
    before.dim.fit_distance(dims=("y", "x"), contamination=0.001).save(OUTPUT / "baseline.zarr")
    baseline = daskdim.load(OUTPUT / "baseline.zarr")
    found = baseline.outliers(after)
    found.to_zarr(OUTPUT / "outliers.zarr", mode="w", consolidated=False)

    print(f"{int(found.outlier.sum())} pixels are flagged. The most unusual places:")
    print(baseline.top(after, 3)[["y", "x", "score", "samples", "feature_1"]])

    figure, panels = plt.subplots(1, 3, figsize=(15, 3.8), layout="constrained")
    daskdim.plot.label_map(before.dim.cluster(dims=("y", "x"), n_clusters=3), ax=panels[0])
    daskdim.plot.score_map(found.score, ax=panels[1])
    daskdim.plot.label_map(found.outlier, ax=panels[2])
    figure.savefig(OUTPUT / "imagery.png")
    print(f"Wrote {OUTPUT / 'imagery.png'}")


if __name__ == "__main__":
    main()
