"""Generated zarr stores for the speed benchmark."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Literal

import dask.array as da
import numpy as np
import xarray as xr

Spectrum = Literal["decaying", "flat", "steep"]
EXPONENTS = {"decaying": -0.7, "flat": 0.0, "steep": -1.5}
BATCH_ELEMENTS = 1 << 24


@dataclass(frozen=True)
class Store:
    """float32 `x` (sample, feature): 12 tight clusters in up to 6 directions and noise in the rest, rotated.

    The j-th direction of noise has standard deviation 3 * j ** exponent. `masked` is the share of NaN rows,
    and `gaps` that of single NaN values.
    """

    rows: int
    features: int
    chunk_mb: float = 64
    spectrum: Spectrum = "decaying"
    masked: float = 0.0
    by_feature: bool = False
    gaps: float = 0.0

    variable: ClassVar[str] = "x"
    dims: ClassVar[str] = "sample"

    def __str__(self) -> str:
        notes = [f"{self.rows:,} × {self.features:,}"]
        notes += [f"{self.chunk_mb:g} MB chunks"] * (self.chunk_mb != 64)
        notes += [f"{self.spectrum} spectrum"] * (self.spectrum != "decaying")
        notes += [f"{self.masked:.0%} masked"] * bool(self.masked)
        notes += [f"{self.gaps:.0%} of values missing"] * bool(self.gaps)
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
            _write(xr.Dataset({"x": (("sample", "feature"), values.rechunk(chunks))}), path)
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
        if self.gaps:
            values[own.random(values.shape, np.float32) < self.gaps] = np.nan
        return values


@dataclass(frozen=True)
class Scene:
    """float32 `cube` (y, x, band): square fields of 8 kinds of cover, with noise, and a coordinate `zone` along y.

    `gaps` is the share of pixels that lack one of their first 8 bands, and `wild` the share that hold a fill value.
    """

    side: int
    bands: int
    gaps: float = 0.0
    wild: float = 0.0

    variable: ClassVar[str] = "cube"
    dims: ClassVar[str] = "y,x"

    def __str__(self) -> str:
        notes = [f"scene {self.side:,} × {self.side:,} × {self.bands}"]
        notes += [f"{self.gaps:.0%} with a gap"] * bool(self.gaps)
        return ", ".join(notes + [f"{self.wild:.2%} wild"] * bool(self.wild))

    def make(self, folder: Path) -> Path:
        """Write the store unless it is there, and give its path."""
        path = folder / ("scene-" + "-".join(map(str, vars(self).values())) + ".zarr")
        if not path.exists():
            tile = int(np.sqrt(BATCH_ELEMENTS / self.bands))
            chunks = da.empty((self.side, self.side, self.bands), chunks=(tile, tile, -1)).chunks
            values = da.map_blocks(self._tile, chunks=chunks, meta=np.empty((0, 0, 0), np.float32))
            steps = np.arange(self.side)
            coords = {"y": 4e6 - 30.0 * steps, "x": 5e5 + 30.0 * steps, "zone": ("y", steps % 12)}
            _write(xr.Dataset({"cube": (("y", "x", "band"), values)}, coords), path)
        return path

    def _tile(self, block_info: dict) -> np.ndarray:
        y, x, _ = (np.arange(*span) for span in block_info[None]["array-location"])
        shared, own = np.random.default_rng(2), np.random.default_rng([3, y[0], x[0]])
        covers, patterns = shared.standard_normal((2, 8, self.bands), np.float32).cumsum(axis=2)
        fields = shared.integers(8, size=(self.side // 37 + 1,) * 2)[y[:, None] // 37, x // 37]
        values = covers[fields] + 0.3 * own.standard_normal((*fields.shape, 8), np.float32) @ patterns
        values += 0.5 * own.standard_normal(values.shape, np.float32)
        gappy = np.nonzero(own.random(fields.shape) < self.gaps)
        values[(*gappy, own.integers(8, size=len(gappy[0])))] = np.nan
        values[own.random(fields.shape) < self.wild] = -9999
        return values


def _write(dataset: xr.Dataset, path: Path) -> None:
    partial = path.with_suffix(".partial")
    dataset.to_zarr(partial, mode="w", consolidated=False)
    partial.rename(path)
