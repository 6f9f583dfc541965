"""How closely the approximate searches and the probes reproduce the exact every-row projection.

python -m benchmarks.fidelity DATA_FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
import xarray as xr

import daskdim
from daskdim.projection.nndim.information import overlap

PLANS = [{}] + [
    {"queries": queries, "neighbors": search} for search in ("cells", "pynndescent") for queries in (16_384, "all")
]


def leading(data: xr.DataArray, **options: object) -> np.ndarray:
    model = daskdim.fit_projection(data, feature_dims=data.dims[-1], n_components=2, **options)
    return np.nan_to_num(model.components.values.T)


def as_table(values: np.ndarray) -> xr.DataArray:
    return xr.DataArray(values, dims=("sample", "feature"))


def one_cluster_to_a_chunk() -> xr.DataArray:
    rng = np.random.default_rng(0)
    values = rng.standard_normal((8, 7500, 24))
    values[..., :2] = 0.2 * values[..., :2] + 3 * rng.standard_normal((8, 1, 2))
    return as_table(values.reshape(-1, 24) @ np.linalg.qr(rng.standard_normal((24, 24)))[0]).chunk(sample=7500)


def bimodal_overlap(seed: int) -> float:
    """1,000,000 x 3, with modes five standard deviations apart along a random direction."""
    rng = np.random.default_rng(seed)
    values, axes = rng.standard_normal((1_000_000, 3)), np.linalg.qr(rng.standard_normal((3, 3)))[0]
    values[:, 0] = (values[:, 0] + rng.choice([-2.5, 2.5], len(values))) / np.hypot(1, 2.5)
    return float(leading(as_table(values @ axes), random_state=seed)[:, 0] @ axes[0]) ** 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    folder = parser.parse_args().data
    ocean = xr.load_dataset(folder / "gridded/ocean_atlas.nc", decode_times=False).TEMP
    archives = {
        "ocean_atlas.nc, depths as features": ocean.transpose(..., "ZAXLEVIT19").chunk(TIME=2),
        "indian_pines.nc": xr.load_dataset(folder / "gridded/indian_pines.nc").cube.chunk(y=50, x=50),
        "one cluster to a chunk": one_cluster_to_a_chunk(),
    }
    print("| Data | " + " | ".join(", ".join(map(str, plan.values())) or "default" for plan in PLANS) + " |")
    print("| --- |" + " ---: |" * len(PLANS))
    for name, data in archives.items():
        exact = leading(data, queries="all", neighbors="exact")
        print(f"| {name} | " + " | ".join(f"{overlap(leading(data, **plan), exact):.3f}" for plan in PLANS) + " |")
    print(f"\nOne bimodal direction of three, least of 10 seeds: {min(map(bimodal_overlap, range(10))):.3f}")
    digits = np.load(folder / "clusters/mfeat.npz")["X"].astype(float)
    copies = digits[0] + 1e-4 * digits.std(axis=0) * np.random.default_rng(0).standard_normal((40, digits.shape[1]))
    for estimator in ("robust", "paper"):
        before, after = (leading(as_table(rows), estimator=estimator) for rows in (digits, np.vstack([digits, copies])))
        print(f"mfeat with 40 near copies of one row, {estimator}: {overlap(before, after):.3f}")


if __name__ == "__main__":
    main()
