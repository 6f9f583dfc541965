"""False alarms and detection of `follow` on simulated sensors that drift, with and without `half_life`."""

import numpy as np
import pandas as pd
import xarray as xr
from zarr.storage import MemoryStore

import daskdim
from benchmarks.studies.tables import print_table

SENSORS, FACTORS, NOISE = 12, 3, 0.1
FITTED, FOLLOWED, SEEDS = 3000, 10_000, 3
FAULT = 9 * NOISE
LASTING = slice(6000, 8000)
HALF_LIVES = (None, 100, 500, 2000)

AGE = np.linspace(0, 1, FOLLOWED)[:, None]
FIRST = np.arange(SENSORS) == 0
# What each drift makes of the common signal and the noise.
DRIFTS = {
    "none": lambda signal, noise: signal + noise,
    "one sensor's offset grows to 30 deviations": lambda signal, noise: signal + noise + 30 * NOISE * AGE * FIRST,
    "one sensor's gain doubles": lambda signal, noise: signal * (1 + AGE * FIRST) + noise,
    "all noise grows by half": lambda signal, noise: signal + noise * (1 + AGE / 2),
}


def trial(drift: str, half_life: float | None, seed: int) -> dict[str, float]:
    """The share flagged among sound steps, single spikes, and the steps of a fault that lasts."""
    rng = np.random.default_rng(seed)
    signal = rng.standard_normal((FITTED + FOLLOWED, FACTORS)) @ rng.standard_normal((FACTORS, SENSORS))
    noise = rng.normal(0, NOISE, signal.shape)
    history = xr.DataArray((signal + noise)[:FITTED], dims=("time", "sensor"), name="level")
    values = DRIFTS[drift](signal[FITTED:], noise[FITTED:])
    kind = np.where(rng.random(FOLLOWED) < 0.02, "spikes", "false alarms").astype(object)
    kind[LASTING] = "lasting fault"
    spikes = np.flatnonzero(kind == "spikes")
    values[spikes, rng.integers(1, SENSORS, len(spikes))] += FAULT
    values[LASTING, 1] += FAULT
    source, output = MemoryStore(), MemoryStore()
    xr.DataArray(values, dims=history.dims, name="level").to_zarr(source, zarr_format=2)
    model = daskdim.fit_distance(history, "time", contamination=0.01)
    daskdim.follow(model, source, output, "time", half_life=half_life)
    return xr.open_zarr(output)["outlier"].to_series().groupby(kind).mean().to_dict()


def main() -> None:
    rows = {
        (drift, str(half_life)): pd.DataFrame([trial(drift, half_life, seed) for seed in range(SEEDS)]).mean()
        for drift in DRIFTS
        for half_life in HALF_LIVES
    }
    print_table("Share flagged", pd.DataFrame(rows).T.rename_axis(["drift", "half_life"]))


if __name__ == "__main__":
    main()
