"""Finds the patterns of a gridded field over time, and the month that fits none of them."""

from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import daskdim.plot

OUTPUT = Path("output")


def make_temperatures() -> xr.DataArray:
    """Thirty years of seasons, a see-saw, a tropical mode and one heat wave, with a continent masked out."""
    rng = np.random.default_rng(0)
    grid = xr.Dataset(coords={"lat": np.arange(-78, 80, 4.0), "lon": np.arange(0, 360, 5.0)})
    time = xr.DataArray(pd.date_range("1991-01", periods=360, freq="MS"), dims="time")
    time = time.assign_coords(time=time)

    def blob(lat: float, lon: float, height: float, width: float) -> xr.DataArray:
        return np.exp(-(((grid.lat - lat) / height) ** 2) - ((grid.lon - lon) / width) ** 2)

    tropical, seesaw = xr.DataArray(rng.standard_normal((2, 360)), dims=("mode", "time"))
    field = 1.5 * tropical * blob(0, 220, 15, 60) + seesaw * (blob(35, 310, 12, 30) - blob(60, 310, 12, 30))
    field += 28 * np.cos(np.deg2rad(grid.lat)) - 4 * np.cos(2 * np.pi * time.dt.month / 12) * grid.lat / 80
    field += 4 * (time == np.datetime64("2011-02")) * blob(-35, 150, 10, 20)
    field += rng.normal(0, 0.2, field.shape)
    return field.where(blob(20, 70, 50, 45) < 0.4).rename("sst").assign_attrs(units="degC")


def main() -> None:
    OUTPUT.mkdir(exist_ok=True)
    sst = make_temperatures().chunk(lat=20)
    options = {"dims": "time", "by": "time.month", "feature_weights": np.cos(np.deg2rad(sst.lat)), "standardize": False}

    eofs = sst.dim.fit_projection(n_components=3, method="pca", **options)
    print(eofs)
    print(f"The modes hold {eofs.explained_variance_ratio.values.round(2)} of the variance.")
    eofs.transform(sst).to_netcdf(OUTPUT / "climate_indices.nc")
    daskdim.plot.loadings(eofs).savefig(OUTPUT / "climate.png")

    scores = sst.dim.outliers(**options).score.to_series()
    print(f"The most unusual month is {scores.idxmax():%Y-%m}, with the score {scores.max():.1f}.")
    print(f"Wrote {OUTPUT / 'climate.png'}")


if __name__ == "__main__":
    main()
