"""A model as an xarray Dataset of plain arrays and JSON, and back. No pickle is involved.

The field names of the stored classes are the format: to change one, raise FORMAT_VERSION and migrate.
"""

from __future__ import annotations

import dataclasses
import datetime
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskdim.kernels.rows import Array

FORMAT_VERSION = 1
_TIME_UNITS = "microseconds since 2000-01-01"


def to_dataset(model: Any) -> xr.Dataset:
    arrays: dict[str, Array] = {}
    structure = json.dumps(_encode(model, "", arrays))
    attrs = {
        "daskdim_model": type(model).__name__,
        "format_version": FORMAT_VERSION,
        "structure": structure,
        "checksum": _checksum(structure, arrays),
    }
    variables = {name: ([f"{name}_{axis}" for axis in range(array.ndim)], array) for name, array in arrays.items()}
    return xr.Dataset(variables, attrs=attrs)


def from_dataset(dataset: xr.Dataset, classes: Iterable[type]) -> Any:
    """Rebuild a model from instances of `classes` alone."""
    if not is_intact(dataset.load()):
        raise ValueError("its contents do not match its checksum")
    structure = json.loads(dataset.attrs["structure"])
    return _decode(structure, _arrays(dataset), {kind.__name__: kind for kind in classes})


def is_intact(dataset: xr.Dataset) -> bool:
    """zarr reads a lost chunk as fill values, so only a checksum shows it."""
    return bool(_checksum(dataset.attrs["structure"], _arrays(dataset)) == dataset.attrs["checksum"])


def _arrays(dataset: xr.Dataset) -> dict[str, Array]:
    return {str(name): variable.to_numpy() for name, variable in dataset.data_vars.items()}


def _checksum(structure: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(arrays[name], arrays[name].dtype.newbyteorder("<")).data)
    return digest.hexdigest()


def _encode(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    def inner(name: object, item: Any) -> Any:
        return _encode(item, f"{path}_{name}".lstrip("_"), arrays)

    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value)]
        fields = {name.lstrip("_"): inner(name.lstrip("_"), getattr(value, name)) for name in names}
        return {"class": type(value).__name__, "fields": fields}
    if isinstance(value, xr.Dataset):
        stacked = {
            dim: tuple(index.names)
            for dim, index in value.indexes.items()
            if isinstance(index, pd.MultiIndex) and dim in value.dims
        }
        coords = [
            (
                name,
                coord.dims,
                coord.to_numpy() if isinstance(coord.dtype, np.dtype) else pd.array(coord.data),
                coord.attrs,
            )
            for name, coord in value.coords.items()
            if name not in stacked
        ]
        return {"coords": _encode(coords, path, arrays), "stacked": list(stacked.items())}
    if isinstance(value, pd.arrays.IntervalArray):
        return {"intervals": inner("ends", (np.asarray(value.left), np.asarray(value.right))), "closed": value.closed}
    if isinstance(value, pd.arrays.DatetimeArray | pd.arrays.PeriodArray):
        return {"times": list(value.astype(str)), "dtype": str(value.dtype)}
    if isinstance(value, np.ndarray | pd.api.extensions.ExtensionArray):
        value = np.asarray(value)
        return _encode_array(value, path, arrays)
    if isinstance(value, dict):
        return {"mapping": {str(key): inner(index, item) for index, (key, item) in enumerate(value.items())}}
    if isinstance(value, tuple | list):
        return [inner(index, item) for index, item in enumerate(value)]
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def _encode_array(array: Array, name: str, arrays: dict[str, Array]) -> dict[str, Any]:
    calendar = getattr(array.flat[0], "calendar", None) if array.size else None
    if calendar:
        import cftime

        arrays[name] = np.asarray(cftime.date2num(array, _TIME_UNITS, calendar), np.int64)
        return {"array": name, "calendar": calendar}
    if array.dtype.kind not in "biufMm" or array.size == 0:
        return {
            "items": list(map(_encode_label, array.ravel().tolist())),
            "shape": array.shape,
            "dtype": "O" if array.dtype.kind == "T" else array.dtype.str,
        }
    stored = {"b": np.uint8, "M": np.int64, "m": np.int64}.get(array.dtype.kind)
    arrays[name] = array.astype(
        stored or (np.float32 if array.dtype == np.float16 else array.dtype.newbyteorder("=")), copy=False
    )
    return {"array": name, "dtype": array.dtype.str}


def _encode_label(label: Any) -> Any:
    if isinstance(label, bytes):
        return {"bytes": label.hex()}
    if type(label) is datetime.date:
        return {"date": label.isoformat()}
    return label if label is None or isinstance(label, bool | int | float | str) else str(label)


def _decode(node: Any, arrays: Mapping[str, Array], classes: Mapping[str, type]) -> Any:
    def inner(item: Any) -> Any:
        return _decode(item, arrays, classes)

    match node:
        case {"class": name, "fields": stored}:
            names = {field.name.lstrip("_"): field.name for field in dataclasses.fields(classes[name])}
            return classes[name](**{names[key]: inner(item) for key, item in stored.items()})
        case {"coords": coords, "stacked": stacked}:
            dataset = xr.Dataset(coords={name: tuple(parts) for name, *parts in inner(coords)})
            return dataset.set_index(dict(stacked)) if stacked else dataset
        case {"array": name, "calendar": calendar}:
            import cftime

            return cftime.num2date(arrays[name], _TIME_UNITS, calendar)
        case {"array": name, "dtype": dtype}:
            return arrays[name].astype(dtype, copy=False)
        case {"items": items, "shape": shape, "dtype": dtype}:
            return np.array(inner(items), dtype).reshape(shape)
        case {"intervals": ends, "closed": closed}:
            return pd.IntervalIndex.from_arrays(*inner(ends), closed=closed)
        case {"times": times, "dtype": dtype}:
            return pd.Index(times, dtype=dtype)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"date": text}:
            return datetime.date.fromisoformat(text)
        case {"mapping": items}:
            return {key: inner(item) for key, item in items.items()}
        case list():
            return tuple(map(inner, node))
    return node
