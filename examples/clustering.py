"""Maps the materials of a scene whose uneven lighting draws each of them out into a streak."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from sklearn.metrics import adjusted_rand_score

import daskdim.plot

OUTPUT = Path("output")


def make_scene() -> xr.Dataset:
    """Fields of four materials under hills' light and shade, with a cloud masked out."""
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:200, :240]
    material = rng.integers(4, size=(5, 6))[y // 40, x // 40]
    light = 1 + 0.15 * np.sin(x / 9 + 2 * np.sin(y / 17)) + 0.1 * np.cos(y / 7)
    values = rng.uniform(0.2, 0.45, (4, 8))[material] * light[..., None] + rng.normal(0, 0.01, (200, 240, 8))
    values[np.hypot(y - 60, x - 170) < 25] = np.nan
    variables = {"reflectance": (("y", "x", "band"), values.astype("float32")), "material": (("y", "x"), material)}
    return xr.Dataset(variables, {"band": np.linspace(450, 2200, 8)}).chunk(y=50)


def main() -> None:
    OUTPUT.mkdir(exist_ok=True)
    scene = make_scene()
    choices = {
        "plain K-means": {"n_clusters": 4, "metric": "euclidean"},
        "own shapes": {"n_clusters": 4},
        "smoothed, count chosen": {"n_clusters": "auto", "smooth": 5},
    }
    figure, panels = plt.subplots(1, 3, figsize=(16, 4), layout="constrained")
    for (title, options), panel in zip(choices.items(), panels):
        model = scene.reflectance.dim.fit_clusters(dims=("y", "x"), **options)
        labels = model.predict(scene.reflectance).compute()
        clear = labels.to_numpy() >= 0
        agreement = adjusted_rand_score(scene.material.to_numpy()[clear], labels.to_numpy()[clear])
        print(f"{model}\nAdjusted Rand index against the materials: {agreement:.2f}\n")
        daskdim.plot.label_map(labels, ax=panel).set_title(title)
    figure.savefig(OUTPUT / "clustering.png")
    model.save(OUTPUT / "clustering.zarr")
    print(f"Wrote {OUTPUT / 'clustering.png'} and {OUTPUT / 'clustering.zarr'}")


if __name__ == "__main__":
    main()
