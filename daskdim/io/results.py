"""Results in the format that their name asks for, with the mark that lets daskdim replace them."""

import csv
import json
import mimetypes
from functools import partial

import pandas as pd
import xarray as xr

from daskdim.blocks.execution import Runner
from daskdim.io import rasters
from daskdim.io.datasets import UNDECODED, open_netcdf, write_dataset
from daskdim.io.grids import for_gdal
from daskdim.io.locations import Location
from daskdim.io.replacing import replacing, require_room

_MARK = "daskdim_result"  # lists the variables, since a Dataset that is made from a result inherits its attributes
_FOLLOWER_MARK = "daskdim_follow"

# Any name without a known ending is a zarr store. These formats are known besides those of `mimetypes`.
_OTHER_FORMATS = {
    *(".img", ".hdr", ".dat", ".bil", ".bip", ".bsq", ".envi", ".jp2", ".vrt", ".asc", ".cog", ".gtiff", ".geotiff"),
    *(".grib", ".grib2", ".grb", ".grb2", ".hdf5", ".he5", ".h4", ".mat", ".npy", ".npz", ".pkl", ".pickle", ".gz"),
    *(".gpkg", ".shp", ".geojson", ".kml", ".kmz", ".parquet", ".feather", ".xlsx", ".webp", ".geotif"),
}
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # OWASP's list for CSV injection


def names_a_format(target: Location) -> bool:
    """Whether the name promises something else than NetCDF or zarr."""
    known = target.ending in _OTHER_FORMATS or target.ending in mimetypes.MimeTypes().types_map[True]
    return known and not target.is_netcdf


def require_result_room(target: Location, *, overwrite: bool, table: bool = False) -> None:
    """Refuse, before any work is done, a name that the result could not be written to."""
    if table and target.ending != ".csv":
        raise ValueError(f"A table is written as CSV. Give {target} the ending .csv.")
    if target.ending in rasters.ENDINGS:
        rasters.require_rasterio()
    elif not table and names_a_format(target):
        raise ValueError(f"Results are not written as {target.ending}. End the name in .tif, .nc or .zarr.")
    require_room(target, partial(_require_replaceable, overwrite=overwrite))


def write_result(result: xr.Dataset, target: Location, *, overwrite: bool, progress: bool | None) -> None:
    """As GeoTIFF or NetCDF if the name ends like one, and otherwise as zarr."""
    with replacing(target, partial(_require_replaceable, overwrite=overwrite)) as draft:
        if target.ending in rasters.ENDINGS:
            rasters.write_raster(result, draft, progress)
            rasters.remove_sidecars(target)
            return
        result = for_gdal(result) if target.is_netcdf else result
        result = result.assign_attrs({_MARK: json.dumps(list(map(str, result.variables)))})
        if (writing := write_dataset(result, draft, netcdf=target.is_netcdf, compute=False)) is not None:
            Runner(local=False, progress=progress).compute("write", writing)


def write_table(table: pd.DataFrame, target: Location, *, overwrite: bool) -> None:
    """As CSV in which no name can become a spreadsheet's formula, and no number shows more digits than it has."""
    table = table.apply(lambda column: column.astype(str).astype(float) if column.dtype == "float32" else column)
    cells = table.astype(object).map(_as_text).rename(columns=_as_text)
    text = cells.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC)
    with replacing(target, partial(_require_replaceable, overwrite=overwrite)) as draft:
        draft.fs.pipe_file(draft.path, text.encode())


def _as_text(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip(" \n").startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell


def _require_replaceable(target: Location, *, overwrite: bool) -> None:
    try:
        marked = _is_result(target)
    except PermissionError:
        raise
    except OSError, ValueError:  # not even of the format that its name says
        marked = False
    if not marked:
        raise FileExistsError(
            f"{target} exists and is not marked as a daskdim result, so it is never replaced. Choose another output. "
            "If it is a result of an earlier release, delete it."
        )
    if not overwrite:
        raise FileExistsError(f"{target} exists. Pass --overwrite to replace it.")


def _is_result(target: Location) -> bool:
    if target.ending in rasters.ENDINGS:
        return rasters.is_own_raster(target)
    if target.ending == ".csv":  # a CSV file has no room for a mark but its header
        with target.fs.open(target.path) as file:
            return b'"score","samples"' in file.read(1 << 16).partition(b"\n")[0]
    if target.is_netcdf:
        with open_netcdf(target, **UNDECODED) as stored:
            attrs, names = stored.attrs, set(stored.variables)
    else:
        attrs = json.loads(target.fs.cat_file(f"{target.path}/.zattrs"))
        entries = (entry.rstrip("/").rpartition("/")[2] for entry in target.fs.ls(target.path, detail=False))
        names = {name for name in entries if not name.startswith(".")}
        # Only its lock file tells a follower's output from a copy, and shows that the follower has stopped.
        if _FOLLOWER_MARK in attrs and target.beside(".lock").is_file():
            return True
    return _MARK in attrs and names <= set(json.loads(attrs[_MARK]))
