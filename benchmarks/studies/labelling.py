"""Telling a shifted cluster of 50 rows from 450 fitted ones, on degenerate data, at each order and exponent."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

import daskdim
from benchmarks.studies.datasets import gaussian, labelled
from benchmarks.studies.tables import print_table

INLIERS, OUTLIERS, DRAWS = 450, 50, 10
RANK = 9
SPECTRA = {
    "4 large": np.array([100, 50, 20, 10, 0.1, 0.05, 0.02, 0.01, 0.005, 0]),
    "2 large": np.array([100, 30, 0.5, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0]),
}


def shifts(spectrum: np.ndarray) -> dict[str, np.ndarray]:
    """Moves along the covariance's axes. The first three are 5 standard deviations long."""
    large, small = spectrum >= 1, (spectrum > 0) & (spectrum < 1)
    along = {"large axes": large, "all axes": large | small, "small axes": small}
    moves = {name: 5 * np.sqrt(spectrum * chosen / chosen.sum()) for name, chosen in along.items()}
    return moves | {"null space": 1.0 * (spectrum == 0)}


def scores(rows: np.ndarray) -> Iterator[tuple[str, str, np.ndarray]]:
    """Every row's distance from the inliers, which come first."""
    fitted, everything = labelled(rows[:INLIERS]), labelled(rows)
    for delta in (2, 1):
        for order in range(1, RANK + 1):
            model = daskdim.fit_distance(
                fitted, "sample", order=order, delta=delta, n_simplices=2000, standardize=False
            )
            yield f"δ = {delta}", f"k = {order}", model.score(everything).to_numpy()
    model = daskdim.fit_distance(fitted, "sample", metric="mahalanobis", standardize=False)
    yield "δ = 2", "pseudo-Mahalanobis", model.score(everything).to_numpy()


def main() -> None:
    rng = np.random.default_rng(0)
    for name, spectrum in SPECTRA.items():
        records = []
        for direction, shift in shifts(spectrum).items():
            for _ in range(DRAWS):
                rows, axes = gaussian(spectrum, INLIERS + OUTLIERS, rng)
                rows[INLIERS:] += shift @ axes
                for exponent, order, score in scores(rows):
                    found = np.sum(np.argsort(score)[-OUTLIERS:] >= INLIERS)
                    records.append({"shift": direction, "exponent": exponent, "order": order, "found": found})
        table = pd.DataFrame(records).pivot_table("found", ["shift", "exponent"], "order", sort=False)
        print_table(f"Outliers among the {OUTLIERS} highest scores, mean of {DRAWS} draws: {name}", table, digits=1)


if __name__ == "__main__":
    main()
