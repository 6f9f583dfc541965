"""Watches a bank of sensors: as chunks arrive, as a zarr store grows, and while one of them drifts."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import daskdim

OUTPUT = Path("output")
SENSORS, FAULTY_HOUR = 12, 30
MIXING = np.random.default_rng(0).standard_normal((3, SENSORS))


def readings(hour: int) -> xr.Dataset:
    """Sensors that follow three common causes. For one minute, one of them strays from the others."""
    rng = np.random.default_rng([1, hour])
    values = rng.standard_normal((60, 3)) @ MIXING + rng.normal(0, 0.1, (60, SENSORS))
    values[17, 4] += 4 * (hour == FAULTY_HOUR)
    time = pd.date_range(pd.Timestamp("2025-01-01") + pd.Timedelta(hours=hour), periods=60, freq="min")
    return xr.Dataset({"level": (("time", "sensor"), values)}, {"time": time, "sensor": np.arange(SENSORS)})


def main() -> None:
    first_day = xr.concat(map(readings, range(24)), "time")
    model = first_day.dim.fit_distance(dims="time", contamination=0.001)

    for result in daskdim.stream(model, map(readings, range(24, 48)), method="outliers", read_ahead=2):
        for time, score in result["score"][result["outlier"]].to_series().items():
            print(f"{time}: score {score:.1f}, above {model.threshold:.1f}")

    feed, scores = OUTPUT / "sensor_feed.zarr", OUTPUT / "sensor_scores.zarr"
    shutil.rmtree(scores, ignore_errors=True)
    readings(29).to_zarr(feed, mode="w", zarr_format=2)
    for hour in (30, 31):
        readings(hour).to_zarr(feed, append_dim="time")
        print(daskdim.follow(model, feed, scores, "time"))

    worst = xr.open_zarr(scores)["score"].to_series().idxmax()
    shares = model.contributions(xr.open_zarr(feed).sel(time=worst))["level"]
    print(f"The highest stored score is at {worst}, mostly from sensor {shares.to_series().idxmax()}.")

    week = xr.concat(map(readings, range(48, 216)), "time")
    week["level"][:, 0] += np.linspace(0, 2, week.sizes["time"])
    week.to_zarr(feed, mode="w", zarr_format=2)
    for half_life in (None, 600):
        shutil.rmtree(scores)
        daskdim.follow(model, feed, scores, "time", half_life=half_life)
        flagged = xr.open_zarr(scores)["outlier"].mean().to_numpy()
        print(f"With a drifting sensor and half_life={half_life}, {flagged:.1%} of the week is flagged.")


if __name__ == "__main__":
    main()
