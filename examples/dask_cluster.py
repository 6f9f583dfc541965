"""Fits, saves and applies a model on a Dask cluster. With another cluster, only the client's line changes."""

from pathlib import Path

import dask.array as da
import xarray as xr
from distributed import Client

import daskdim

OUTPUT = Path("output")


def write_archive(path: Path) -> None:
    """Mixtures of three materials in 16 bands, with one pixel that is none of them."""
    rng = da.random.default_rng(0)
    shares = xr.DataArray(rng.random((600, 600, 3), chunks=(150, 300, 3)), dims=("y", "x", "material"))
    spectra = xr.DataArray(rng.random((3, 16)), dims=("material", "band"))
    cube = xr.dot(shares, spectra, dim="material") + rng.normal(0, 0.01, (600, 600, 16), chunks=(150, 300, 16))
    cube[123, 456, 5] += 0.3
    cube.astype("float32").to_dataset(name="reflectance").to_zarr(path, mode="w", zarr_format=2)


def main() -> None:
    archive, saved, results = (OUTPUT / f"cluster_{name}.zarr" for name in ("archive", "model", "outliers"))
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"):
        write_archive(archive)
        scene = xr.open_zarr(archive)
        scene.dim.fit_distance(dims=("y", "x"), contamination=1e-4).save(saved)

        model = daskdim.load(saved)
        print(model)
        model.outliers(scene).to_zarr(results, mode="w", zarr_format=2)  # the workers read, score and write

    found = xr.open_zarr(results).compute()
    peak = {dim: int(index) for dim, index in found["score"].argmax(...).items()}
    print(f"{int(found['outlier'].sum())} outliers, with the highest score at {peak}. Wrote {results}")


if __name__ == "__main__":
    main()
