"""The studies' input: labelled tables from a data folder, and Gaussian rows of a given spectrum."""

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xarray as xr
from scipy.stats import ortho_group

# Falling eigenvalues: one dominant axis; many small and zero ones; two dominant axes and a long null space.
DEGENERATE_SPECTRA = {
    "A": np.array([100, 4, 3, 2, 1, 1e-2, 1e-2, 1e-3, 1e-3, 0]),
    "B": np.concatenate([[100, 60, 40, 20, 10, 5, 3], np.geomspace(1e-1, 1e-4, 33), np.zeros(10)]),
    "C": np.concatenate([[100, 90], np.geomspace(1, 1e-3, 20), np.zeros(28)]),
}


def data_folder(description: str | None, *needed: str) -> Path:
    """The folder named on the command line, which must hold a match for each of the `needed` patterns."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help=f"a folder with {', '.join(needed)}")
    folder = parser.parse_args().folder
    for pattern in needed:
        if not any(folder.glob(pattern)):
            parser.error(f"{folder} holds no {pattern}. docs/evidence.md describes the data folder.")
    return folder


def read_table(path: Path, most_rows: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    """The complete rows, or a uniform sample of them, without constant features, and their labels."""
    with np.load(path) as file:
        rows, labels = file["X"].astype(float), file["y"].ravel()
    kept = np.flatnonzero(np.isfinite(rows).all(axis=1))
    if most_rows is not None and len(kept) > most_rows:
        kept = np.sort(np.random.default_rng(0).choice(kept, most_rows, replace=False))
    return varying(rows[kept]), labels[kept]


def read_tables(folder: Path, most_rows: int | None = None) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    for path in sorted(folder.glob("*.npz")):
        yield path.stem, *read_table(path, most_rows)


def varying(rows: np.ndarray) -> np.ndarray:
    return rows[:, np.ptp(rows, axis=0) > 0]


def standardised(rows: np.ndarray) -> np.ndarray:
    rows = varying(rows)
    return (rows - rows.mean(axis=0)) / rows.std(axis=0)


def labelled(rows: np.ndarray) -> xr.DataArray:
    return xr.DataArray(rows, dims=("sample", "feature"))


def gaussian(spectrum: np.ndarray, n_rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Rows whose covariance has these eigenvalues, and its uniformly drawn axes as rows."""
    axes = ortho_group.rvs(len(spectrum), random_state=rng)
    return rng.standard_normal((n_rows, len(spectrum))) * np.sqrt(spectrum) @ axes, axes
