"""Generated zarr stores for the speed benchmark."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import dask.array as da
import numpy as np
import xarray as xr

Spectrum = Literal["decaying", "flat", "steep"]
EXPONENTS = {"decaying": -0.7, "flat": 0.0, "steep": -1.5}
BATCH_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Store:
    """float32 `x` (sample, feature): 12 tight clusters in up to 6 directions and noise in the rest, rotated.

    The j-th direction of noise has standard deviation 3 * j ** exponent. `masked` is the share of NaN rows.
    """

    rows: int
    features: int
    chunk_mb: float = 64
    spectrum: Spectrum = "decaying"
    masked: float = 0.0
    by_feature: bool = False

    def __str__(self) -> str:
        notes = [f"{self.rows:,} × {self.features:,}"]
        notes += [f"{self.chunk_mb:g} MB chunks"] * (self.chunk_mb != 64)
        notes += [f"{self.spectrum} spectrum"] * (self.spectrum != "decaying")
        notes += [f"{self.masked:.0%} masked"] * bool(self.masked)
        return ", ".join(notes + ["chunked along features"] * self.by_feature)

    def make(self, folder: Path) -> Path:
        """Write the store unless it is there, and give its path."""
        path = folder / ("-".join(map(str, vars(self).values())) + ".zarr")
        if not path.exists():
            step = max(1, BATCH_ELEMENTS // self.features)
            grid = da.empty((self.rows, self.features), chunks=(step, -1), dtype=np.float32)
            values = da.map_blocks(self._batch, chunks=grid.chunks, dtype=np.float32, meta=np.empty((0, 0), np.float32))
            elements = int(self.chunk_mb * 2**20 / 4)
            chunks = (-1, elements // self.rows) if self.by_feature else (max(1, elements // self.features), -1)
            partial = path.with_suffix(".partial")
            dataset = xr.Dataset({"x": (("sample", "feature"), values.rechunk(chunks))})
            dataset.to_zarr(partial, mode="w", consolidated=False)
            partial.rename(path)
        return path

    def _batch(self, block_info: dict) -> np.ndarray:
        (start, stop), _ = block_info[None]["array-location"]
        shared, own = np.random.default_rng(0), np.random.default_rng([1, start])
        latent, tight = min(self.features, 1000), min(6, self.features // 2)
        deviations = 3 * np.arange(1, latent - tight + 1) ** EXPONENTS[self.spectrum]
        centres = 1.5 * shared.standard_normal((12, tight))
        values = own.standard_normal((stop - start, latent), np.float32)
        values *= np.append(np.full(tight, 0.2), deviations)
        values[:, :tight] += centres[own.integers(12, size=len(values))]
        if latent == self.features:
            values = values @ np.linalg.qr(shared.standard_normal((latent, latent)))[0].astype(np.float32)
        else:  # too wide to rotate: a few patterns, and independent noise
            noise = own.standard_normal((len(values), self.features), np.float32)
            values = values[:, :32] @ shared.standard_normal((32, self.features), np.float32) + noise
        values[own.random(len(values)) < self.masked] = np.nan
        return values
