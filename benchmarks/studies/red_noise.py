"""Whether nnDIM finds structure in Gaussian red noise, which has none, and in red noise with two regimes."""

import numpy as np
import pandas as pd
import xarray as xr
from scipy.ndimage import gaussian_filter1d

import daskdim
from benchmarks.studies.tables import print_table

SHAPES = {"500 × 6": (500, 6), "1,000 × 30": (1000, 30), "128 × 500": (128, 500), "128 × 3,000, smooth": (128, 3000)}
SMOOTHING = 10  # features, as for the cells of a climate field
PERSISTENCE = (0.0, 0.5, 0.9, 0.99)
DRAWS = 20
SEPARATION, SPELL = 8.0, 50  # the regimes' distance in standard deviations of the noise, and their mean length


def red_noise(shape: tuple[int, int], phi: float, rng: np.random.Generator) -> xr.DataArray:
    """Independent stationary AR(1) series of variance 1."""
    values = rng.standard_normal(shape)
    for step in range(1, len(values)):
        values[step] = phi * values[step - 1] + np.sqrt(1 - phi**2) * values[step]
    return xr.DataArray(values, dims=("time", "feature"))


def finds_regimes(phi: float, rng: np.random.Generator) -> bool:
    series = red_noise((3000, 6), phi, rng)
    regime = np.cumsum(rng.random(len(series)) < 1 / SPELL) % 2
    direction = rng.standard_normal(6)
    series += SEPARATION * np.outer(regime, direction / np.linalg.norm(direction))
    model = daskdim.fit_projection(series, "time")
    return model.n_significant > 0 and abs(np.corrcoef(model.transform(series)[:, 0], regime)[0, 1]) > 0.9


def main() -> None:
    rng, records = np.random.default_rng(0), []
    for name, shape in SHAPES.items():
        for phi in PERSISTENCE:
            for _ in range(DRAWS):
                series = red_noise(shape, phi, rng)
                if name.endswith("smooth"):
                    series = series.copy(data=gaussian_filter1d(series.to_numpy(), SMOOTHING))
                model = daskdim.fit_projection(series, "time")
                as_table = series.rename(time="row").dim.fit_projection("row")
                measured = {
                    "window": model.report["time_window"],
                    "leading eigenvalue": model.eigenvalues[0].item(),
                    "without the window": as_table.eigenvalues[0].item(),
                    "Gaussian level": model.gaussian_level,
                    "false alarms": model.n_significant > 0,
                }
                records.append({"shape": name, "φ": str(phi), **measured})
    groups = pd.DataFrame(records).groupby(["shape", "φ"], sort=False)
    table = groups.median().assign(**{"false alarms": groups["false alarms"].sum()})
    print_table(f"Red noise: medians, and false alarms in {DRAWS} draws", table, digits=1)
    found = {str(phi): sum(finds_regimes(phi, rng) for _ in range(DRAWS // 4)) for phi in PERSISTENCE}
    print_table(f"Two regimes: found in {DRAWS // 4} draws", pd.DataFrame({"found": found}).rename_axis("φ"))


if __name__ == "__main__":
    main()
