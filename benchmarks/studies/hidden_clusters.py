"""When a projection finds a plane of clusters behind Gaussian directions of larger variance, and when it does not."""

import numpy as np
import pandas as pd

import daskdim
from benchmarks.studies.datasets import gaussian, labelled
from benchmarks.studies.tables import print_table

N_ROWS, N_FEATURES, CLUSTERS, DRAWS = 10_000, 24, 6, 3
NOISE = 0.05  # the standard deviation along every other direction


def recovery(method: str, n_wide: int, width: float, rng: np.random.Generator) -> float:
    """The overlap of the two leading axes with the plane of the clusters, which lie on its unit circle."""
    spreads = np.concatenate([[width] * 2, [1.5] * n_wide, [NOISE] * (N_FEATURES - 2 - n_wide)])
    rows, axes = gaussian(spreads**2, N_ROWS, rng)
    angles = 2 * np.pi * rng.integers(CLUSTERS, size=N_ROWS) / CLUSTERS
    rows += np.column_stack([np.cos(angles), np.sin(angles)]) @ axes[:2]
    model = daskdim.fit_projection(labelled(rows), "sample", n_components=2, method=method, standardize=False)
    return float(np.sum((axes[:2] @ np.linalg.qr(model.components.to_numpy().T)[0]) ** 2) / 2)


def main() -> None:
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            f"{n_wide} wide directions": {
                (method, str(width)): np.mean([recovery(method, n_wide, width, rng) for _ in range(DRAWS)])
                for method in ("nndim", "discriminant")
                for width in (0.02, 0.05, 0.15)
            }
            for n_wide in (2, 3, 5, 10)
        }
    )
    table = table.rename_axis(["method", "cluster width"])
    print_table(f"Overlap with the clusters' plane, mean of {DRAWS} draws", table, digits=2)


if __name__ == "__main__":
    main()
