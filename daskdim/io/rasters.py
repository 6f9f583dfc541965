"""Results as tiled GeoTIFF files, written chunk by chunk."""

from __future__ import annotations

import itertools
import math
import os
import tempfile
import warnings
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from dask.utils import get_scheduler_lock

from daskdim.blocks.execution import Runner
from daskdim.io.grids import LATITUDE, LONGITUDE, grid_dims, marks
from daskdim.io.locations import Location
from daskdim.io.replacing import remove, replacing

ENDINGS = (".tif", ".tiff")
TILE = 256  # GDAL's default side of a tile
CHUNK_BYTES = 1 << 24  # for results that are not in chunks yet; a few of these are in memory at a time
MOST_BANDS = 65_535  # TIFF counts them in 16 bits
UNEVENNESS = 0.05  # of a cell; Gaussian latitudes and float32 coordinates stay within it
_MARK = "DASKDIM"  # a metadata domain of its own, which files made from this one do not inherit
_SIDECARS = (".aux.xml", ".ovr", ".msk")  # a GIS leaves statistics and overviews there, and prefers them to the file


def to_raster(
    result: xr.DataArray | xr.Dataset,
    path: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
    **creation_options: Any,
) -> None:
    """Write a result as a tiled GeoTIFF, with its CRS, transform and nodata, and a named band for each layer.

    An earlier raster that daskdim wrote at `path` is replaced once the new one is whole. Anything else is refused.

    Args:
        result: A result with rows and columns. Each variable, and each step of other dimensions, is a band.
        path: A file path or an fsspec URL that ends in ".tif".
        storage_options: Passed to fsspec.
        progress: Whether to show progress. By default, for long work on a terminal or in a notebook.
        **creation_options: Passed to GDAL's GTiff driver, such as `compress="deflate"`.

    Raises:
        ValueError: If the result has no grid, or one that is not evenly spaced.
        FileExistsError: If `path` holds anything but a raster that daskdim wrote.
    """
    target = Location.of(path, storage_options)
    if target.ending not in ENDINGS:
        raise ValueError(f"to_raster writes GeoTIFF, and the name {target} does not end in .tif or .tiff.")
    require_rasterio()
    dataset = result if isinstance(result, xr.Dataset) else result.to_dataset(name=result.name or "result")
    with target.hiding_secrets(), replacing(target, _require_own) as draft:
        write_raster(dataset, draft, progress, **creation_options)
        remove_sidecars(target)


def require_rasterio() -> None:
    try:
        import rioxarray  # noqa: F401
    except ImportError as error:
        raise ImportError("GeoTIFF needs rioxarray and rasterio: pip install 'daskdim[raster]'") from error


def is_own_raster(location: Location) -> bool:
    with ExitStack() as stack:
        file = location.path if location.is_local else stack.enter_context(location.fs.open(location.path))
        return bool(stack.enter_context(_opened(file, driver="GTiff")).tags(ns=_MARK))


def remove_sidecars(target: Location) -> None:
    for ending in _SIDECARS:
        if target.beside(ending).is_file():
            remove(target.beside(ending))


def write_raster(result: xr.Dataset, location: Location, progress: bool | None, **creation_options: Any) -> None:
    import dask.array as da

    if (grid := grid_dims(result)) is None:
        raise ValueError(
            f"A raster needs two dimensions of space, and the result has {tuple(result.sizes)}. "
            "Write it as NetCDF or zarr."
        )
    names = _band_names(result, grid)
    bands, nodata = _bands(result, grid)
    profile = {
        **{"driver": "GTiff", "tiled": True, "blockxsize": TILE, "blockysize": TILE, "bigtiff": "if_safer"},
        **{"count": len(names), "height": bands.shape[1], "width": bands.shape[2], "dtype": bands.dtype},
        **{"nodata": nodata, "interleave": "band", "photometric": "minisblack", **_georeference(result, grid)},
        **{key.lower(): value for key, value in creation_options.items()},
        "sparse_ok": True,  # or GDAL would fill the file with nodata first
    }
    bands = bands.rechunk(_whole_tiles(bands.chunks, int(profile["blockysize"]), int(profile["blockxsize"])))
    with _local_file(location) as path:
        with _opened(path, "w", **profile) as file:
            file.descriptions = names
            file.update_tags(ns=_MARK, result="yes")
        writing = da.store(bands, _Windows(path), lock=get_scheduler_lock(bands), compute=False)
        Runner(local=False, progress=progress).compute("write", writing)
        _require_all_tiles(path)


@dataclass(frozen=True)
class _Windows:
    """Takes one chunk at a time. An open file could not go to workers, and would keep its tiles in GDAL's cache."""

    path: str

    def __setitem__(self, window: tuple[slice, ...], values: Any) -> None:
        bands, *spans = window
        with _opened(self.path, "r+") as file:
            indexes = list(range(bands.start + 1, bands.stop + 1))
            file.write(values, indexes, window=[(span.start, span.stop) for span in spans])


def _require_own(target: Location) -> None:
    try:
        own = is_own_raster(target)
    except OSError:
        own = False
    if not own:
        raise FileExistsError(f"{target} exists and was not written by daskdim. Delete it, or choose another path.")


def _opened(path: Any, mode: str = "r", **profile: Any) -> Any:
    import rasterio

    # A plain image is a fair result of data without coordinates.
    with warnings.catch_warnings(action="ignore", category=rasterio.errors.NotGeoreferencedWarning):
        return rasterio.open(path, mode, **profile)


@contextmanager
def _local_file(location: Location) -> Iterator[str]:
    """GDAL seeks while it writes, so a file for a URL is made on disk and then sent."""
    if location.is_local:
        yield location.path
        return
    with tempfile.TemporaryDirectory(prefix="daskdim-") as folder:
        yield f"{folder}/result.tif"
        location.fs.put_file(f"{folder}/result.tif", location.path)


def _band_names(result: xr.Dataset, grid: tuple[Hashable, Hashable]) -> list[str]:
    """Such as "score", or "projection[component=0]"."""
    count = sum(math.prod(array.sizes[dim] for dim in array.dims if dim not in grid) for array in result.values())
    if not 0 < count <= MOST_BANDS:
        raise ValueError(f"The result has {count:,} layers, and a GeoTIFF holds 1 to {MOST_BANDS:,}. Write zarr.")
    names = []
    for name, array in result.data_vars.items():
        steps = [[f"{dim}={label}" for label in _labels(array[dim])] for dim in array.dims if dim not in grid]
        names += [f"{name}[{', '.join(step)}]" if step else str(name) for step in itertools.product(*steps)]
    return names


def _labels(coordinate: xr.DataArray) -> Any:
    values = coordinate.to_numpy()
    return np.datetime_as_string(values, "auto") if values.dtype.kind == "M" else values


def _bands(result: xr.Dataset, grid: tuple[Hashable, Hashable]) -> tuple[Any, float | None]:
    """One Dask array (band, row, column), and its nodata. A GeoTIFF has one type and one nodata for all bands."""
    import dask.array as da

    arrays = [array.transpose(..., *grid) for array in result.data_vars.values()]
    if other := [array for array in arrays if array.dtype.kind not in "biuf"]:
        raise TypeError(f"A raster holds numbers, and {other[0].name!r} has the type {other[0].dtype}. Leave it out.")
    dtype = np.result_type(np.uint8, *(array.dtype for array in arrays))
    fills = {_fill_value(array) for array in arrays}
    if dtype.kind == "f" or len(fills) > 1:
        dtype, fills = np.result_type(dtype, np.float32), {np.nan}
        arrays = [_with_gaps(array, result, dtype) for array in arrays]
    lazy = [
        array.data if array.chunks else da.from_array(array.data, _chunks_of(array), name=False) for array in arrays
    ]
    layers = [array.astype(dtype).reshape(-1, *array.shape[-2:]) for array in lazy]
    return da.concatenate(layers), fills.pop()


def _fill_value(array: xr.DataArray) -> Any:
    declared = array.encoding | array.attrs
    return declared.get("_FillValue", declared.get("nodata")) if array.dtype.kind in "iu" else None


def _with_gaps(array: xr.DataArray, result: xr.Dataset, dtype: np.dtype[Any]) -> xr.DataArray:
    """Labels and flags as floats that are NaN where they say nothing. A flag says nothing without its score."""
    if array.dtype.kind == "b" and "score" in result:
        return array.astype(dtype).where(result["score"].notnull())
    fill = _fill_value(array)
    return array if fill is None else array.astype(dtype).where(array != fill)


def _chunks_of(array: xr.DataArray) -> tuple[int, ...]:
    side = math.isqrt(CHUNK_BYTES // array.dtype.itemsize)
    layers = max(1, CHUNK_BYTES // max(1, array.dtype.itemsize * math.prod(array.shape[-2:])))
    return (*(1,) * (array.ndim - 3), layers, side, side)[-array.ndim :]


def _whole_tiles(chunks: tuple[tuple[int, ...], ...], *tile: int) -> dict[int, int]:
    """Chunks near the present ones that share no tile, since a tile that is written twice is compressed twice."""
    return {axis: max(1, round(max(chunks[axis]) / side)) * side for axis, side in zip((1, 2), tile)}


def _georeference(result: xr.Dataset, grid: tuple[Hashable, Hashable]) -> dict[str, Any]:
    """The coordinates decide, as the stored transform is stale once a raster is cut or thinned."""
    from affine import Affine

    rows, columns = grid
    first = next(iter(xr.decode_cf(result, decode_coords="all", mask_and_scale=False, decode_times=False).values()))
    crs, mapping = first.rio.crs, first.coords.get(first.rio.grid_mapping)
    if points := first.rio.get_gcps():
        return {"crs": crs, "gcps": points}
    if crs is None and marks(result, rows) & LATITUDE and marks(result, columns) & LONGITUDE:
        crs = "EPSG:4326" if rows in result.coords and columns in result.coords else None
    text = None if mapping is None else mapping.attrs.get("GeoTransform")
    stored = Affine.from_gdal(*map(float, text.split())) if text else None
    if "xc" in result.coords and "yc" in result.coords and stored and min(result["xc"].shape) > 1:  # a rotated grid
        x, y = (result[name].transpose(*grid).to_numpy() for name in ("xc", "yc"))
        steps = Affine(x[0, 1] - x[0, 0], x[1, 0] - x[0, 0], x[0, 0], y[0, 1] - y[0, 0], y[1, 0] - y[0, 0], y[0, 0])
        return {"crs": crs, "transform": steps * Affine.translation(-0.5, -0.5)}
    if not all(dim in result.coords and result[dim].dtype.kind in "iuf" for dim in grid):
        return {"crs": crs, "transform": stored}
    left, width = _edge_and_step(result[columns], stored.a if stored else None)
    top, height = _edge_and_step(result[rows], stored.e if stored else None)
    return {"crs": crs, "transform": Affine(width, 0, left, 0, height, top)}


def _edge_and_step(coordinate: xr.DataArray, stored_step: float | None) -> tuple[float, float]:
    centres = coordinate.to_numpy().astype(float)
    counts = np.arange(len(centres))
    measured = (centres[-1] - centres[0]) / counts[-1] if len(centres) > 1 else None
    for step in (stored_step, measured):  # the stored one is free of rounding
        if step and np.abs(centres[0] + step * counts - centres).max() <= UNEVENNESS * abs(step):
            return centres[0] - step / 2, step
    raise ValueError(
        f"A GeoTIFF needs evenly spaced cells, and {coordinate.name!r} has no single step. "
        "Sort or regrid the result, or write it as NetCDF."
    )


def _require_all_tiles(path: str) -> None:
    """GDAL writes tiles as it closes a file, and rasterio passes on no error from there, not even a full disk."""
    size = os.path.getsize(path)
    with _opened(path) as file:
        for band in file.indexes:
            for (row, column), _ in file.block_windows(band):
                tags = (f"BLOCK_{fact}_{column}_{row}" for fact in ("OFFSET", "SIZE"))
                start, length = (int(file.get_tag_item(tag, "TIFF", band) or 0) for tag in tags)
                if not length or start + length > size:
                    raise OSError("Not all of the GeoTIFF could be written. Is the disk full?")
