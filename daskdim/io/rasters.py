"""Results as tiled GeoTIFF files, written chunk by chunk."""

import itertools
import math
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr
from dask.utils import SerializableLock, get_scheduler_lock

from daskdim.blocks.execution import Runner, new_key
from daskdim.io.grids import Grid, georeference, grid_dims
from daskdim.io.locations import Location
from daskdim.io.replacing import remove, replacing

ENDINGS = (".tif", ".tiff")
TILE = 256  # GDAL's default side of a tile
CHUNK_SIDE = 8 * TILE  # for results that are not in chunks yet: 16 MB of float32
MOST_BANDS = 65_535  # TIFF counts them in 16 bits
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
        raise ImportError("GeoTIFF needs the raster extra: pip install rioxarray") from error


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
    is_local = all(array.chunks is None for array in result.values())
    bands, nodata = _bands(result.assign({name: _lazy(array, grid) for name, array in result.items()}), grid)
    profile = {
        **{"driver": "GTiff", "tiled": True, "blockxsize": TILE, "blockysize": TILE, "bigtiff": "if_safer"},
        **{"count": len(names), "height": bands.shape[1], "width": bands.shape[2], "dtype": bands.dtype},
        **{"nodata": nodata, "interleave": "band", "photometric": "minisblack", **georeference(result, grid)},
        **{key.lower(): value for key, value in creation_options.items()},
        "sparse_ok": True,  # or GDAL would fill the file with nodata first
    }
    bands = bands.rechunk(_whole_tiles(bands.chunks, int(profile["blockysize"]), int(profile["blockxsize"])))
    with _local_file(location) as path:
        with _opened(path, "w", **profile) as file:
            file.descriptions = names
            file.update_tags(ns=_MARK, result="yes")
        _require_written(path, tiles=False)
        windows: Any = _Windows(path)
        lock: Any = SerializableLock() if is_local else get_scheduler_lock(bands)
        Runner(local=is_local, progress=progress).compute("write", da.store(bands, windows, lock=lock, compute=False))
        _require_written(path, tiles=True)


@dataclass(frozen=True)
class _Windows:
    """Takes one chunk at a time. An open file could not go to workers, and would keep its tiles in GDAL's cache."""

    path: str

    def __setitem__(self, window: tuple[slice, ...], values: Any) -> None:
        bands, *spans = window
        with _opened(self.path, "r+") as file:
            indexes = list(range(bands.start + 1, bands.stop + 1))
            file.write(values, indexes, window=tuple((span.start, span.stop) for span in spans))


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


def _band_names(result: xr.Dataset, grid: Grid) -> list[str]:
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


def _bands(result: xr.Dataset, grid: Grid) -> tuple[Any, float | None]:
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
    layers = [array.data.astype(dtype).reshape(-1, *array.shape[-2:]) for array in arrays]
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


def _lazy(array: xr.DataArray, grid: Grid) -> xr.Variable:
    if array.chunks is not None:
        return array.variable
    chunks = {dim: CHUNK_SIDE if dim in grid else 1 for dim in array.dims}
    return array.variable.chunk(chunks, name=new_key("raster"))  # a name spares Dask from hashing the values


def _whole_tiles(chunks: tuple[tuple[int, ...], ...], *tile: int) -> dict[int, int]:
    """Chunks near the present ones that share no tile, since a tile that is written twice is compressed twice."""
    return {axis: max(1, round(max(chunks[axis]) / side)) * side for axis, side in zip((1, 2), tile)}


def _require_written(path: str, *, tiles: bool) -> None:
    """GDAL writes as it closes a file, and rasterio passes on no error from there, not even a full disk."""
    size = os.path.getsize(path)
    with suppress(OSError), _opened(path) as file:
        places = itertools.product(file.indexes, (place for place, _ in file.block_windows(1))) if tiles else ()
        spans = (
            [int(file.get_tag_item(f"BLOCK_{fact}_{column}_{row}", "TIFF", band) or 0) for fact in ("OFFSET", "SIZE")]
            for band, (row, column) in places
        )
        if all(length and start + length <= size for start, length in spans):
            return
    raise OSError("Not all of the GeoTIFF could be written. Is the disk full?")
