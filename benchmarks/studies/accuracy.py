"""The error of the information estimate on Gaussian rows, where the truth is the inverse covariance."""

import numpy as np
import pandas as pd
from sklearn.covariance import ledoit_wolf

import daskdim
from benchmarks.studies.datasets import gaussian, labelled
from benchmarks.studies.tables import print_table

DRAWS = 50


def adjusted_information(rows: np.ndarray, covariance: np.ndarray, estimator: str) -> np.ndarray:
    """The paper's I*: a model's `information`, with no eigenvalue below that of a Gaussian."""
    model = daskdim.fit_projection(labelled(rows), "sample", n_components=1, estimator=estimator, standardize=False)
    levels, axes = np.linalg.eigh(model.information.to_numpy())
    variances = np.vecdot(axes, covariance @ axes, axis=0) + 1e-7 * np.trace(covariance) / len(covariance)
    return axes * np.maximum(levels, 1 / variances) @ axes.T


def errors(n_rows: int, n_features: int, rng: np.random.Generator) -> dict[str, float]:
    spectrum = rng.exponential(size=n_features)
    rows, axes = gaussian(spectrum, n_rows, rng)
    truth, covariance = axes.T / spectrum @ axes, np.cov(rows.T, bias=True)
    estimates = {
        "nnDIM": adjusted_information(rows, covariance, "robust"),
        "nnDIM, paper": adjusted_information(rows, covariance, "paper"),
        "inverse covariance": np.linalg.inv(covariance),
        "inverse Ledoit-Wolf": np.linalg.inv(ledoit_wolf(rows)[0]),
    }
    return {name: np.log(np.sum((each - truth) ** 2) / np.sum(truth**2)) for name, each in estimates.items()}


def main() -> None:
    rng = np.random.default_rng(0)
    results = pd.DataFrame(
        {"n": n_rows, "p": n_features, **errors(n_rows, n_features, rng)}
        for n_rows in (1000, 2000)
        for n_features in (10, 20, 50, 100, 200, 500)
        for _ in range(DRAWS)
    ).groupby(["n", "p"])
    table = results.mean().assign(**{"largest standard error": results.sem().max(axis=1)})
    print_table(f"Log relative squared error, mean of {DRAWS} draws", table, digits=1)


if __name__ == "__main__":
    main()
