"""A model's state as an xarray Dataset of plain arrays and JSON, and back. No pickle is involved.

docs/model-format.md lists the names in a state. To change one, raise FORMAT_VERSION and add a migration.
"""

import datetime
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from daskdim.core.rows import Array, State
from daskdim.io.migrations import migrated

FORMAT_VERSION = 2
_TIME_UNITS = "microseconds since 2000-01-01"
_SHORT = 1 << 20  # this many values are read in milliseconds, so the checksum may judge them


def to_dataset(kind: str, state: State) -> xr.Dataset:
    structure, arrays = _flatten(state)
    attrs = {
        "daskdim_model": kind,
        "format_version": FORMAT_VERSION,
        "structure": structure,
        "checksum": _checksum(structure, arrays),
    }
    variables = {name: ([f"{name}_{axis}" for axis in range(array.ndim)], array) for name, array in arrays.items()}
    return xr.Dataset(variables, attrs=attrs)


def from_stored(attrs: Mapping[str, Any], open_array: Callable[[str], Any]) -> State:
    """The state in today's format, whichever release stored it. `open_array` gives one by name, still unread."""
    structure = json.loads(attrs["structure"])
    declared = {node["array"]: node for node in _array_nodes(structure)}
    unread = {name: open_array(name) for name in declared}
    for name, array in unread.items():
        if not _is_as_declared(array, declared[name], structure):
            raise ValueError(f"its array {name!r} has the type {array.dtype} and the shape {array.shape}")
    arrays = {name: np.asarray(array[...]) for name, array in unread.items()}
    if _checksum(attrs["structure"], arrays) != attrs["checksum"]:  # zarr reads a lost chunk as fill values
        raise ValueError("its contents do not match its checksum")
    return migrated(_decode(structure, arrays), attrs, FORMAT_VERSION)


def checksum_of(state: State) -> str:
    return _checksum(*_flatten(state))


def _is_as_declared(array: Any, node: Mapping[str, Any], structure: Any) -> bool:
    if array.dtype.newbyteorder("=") != _stored_type(np.dtype(node.get("dtype", np.int64))):
        return False
    if "shape" in node:
        return tuple(array.shape) == tuple(node["shape"])
    # Format 1 has no shapes. But its large arrays run along the features, or a scorer's along rows or simplices.
    parts = structure["fields"]
    longest = sum(math.prod(field["fields"]["shape"]) for field in parts["layout"]["fields"]["fields"])
    if node["array"].startswith("scorer"):
        longest = max(longest, parts["report"]["mapping"]["rows_used"], parts["metric"]["fields"]["n_simplices"])
    return bool(math.prod(array.shape) <= _SHORT or max(array.shape) <= longest)


def _flatten(state: State) -> tuple[str, dict[str, Array]]:
    """JSON that names each array with its type and shape, and the arrays."""
    arrays: dict[str, Array] = {}
    return json.dumps(_encode(state, "", arrays)), arrays


def _array_nodes(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict) and isinstance(node.get("array"), str) and node.keys() & {"dtype", "calendar"}:
        yield node
    elif isinstance(node, dict) and "mapping" in node:  # whose keys may be a user's
        yield from _array_nodes(list(node["mapping"].values()))
    elif isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _array_nodes(item)


def _stored_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """One that both NetCDF and zarr hold."""
    plain = {"b": np.uint8, "M": np.int64, "m": np.int64}.get(dtype.kind)
    return np.dtype(plain or (np.float32 if dtype == np.float16 else dtype.newbyteorder("=")))


def _checksum(structure: str, arrays: Mapping[str, Array]) -> str:
    digest = hashlib.sha256(structure.encode())
    for name in sorted(arrays):
        digest.update(name.encode())
        digest.update(np.ascontiguousarray(arrays[name], arrays[name].dtype.newbyteorder("<")).data)
    return digest.hexdigest()


def _encode(value: Any, path: str, arrays: dict[str, Array]) -> Any:
    def inner(name: object, item: Any) -> Any:
        return _encode(item, f"{path}_{name}".lstrip("_"), arrays)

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
        # The keys of a coordinate's attributes may be anything, and so cannot name arrays.
        names = range(len(value)) if path.startswith("layout_coords") else value
        return {"mapping": {str(key): inner(name, item) for name, (key, item) in zip(names, value.items())}}
    if isinstance(value, tuple | list):
        return [inner(index, item) for index, item in enumerate(value)]
    value = value.item() if isinstance(value, np.generic) else value
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)


def _encode_array(array: Array, name: str, arrays: dict[str, Array]) -> dict[str, Any]:
    calendar = getattr(array.flat[0], "calendar", None) if array.size else None
    if calendar:
        import cftime

        arrays[name] = np.asarray(cftime.date2num(array, _TIME_UNITS, calendar), np.int64)
        return {"array": name, "calendar": calendar, "shape": array.shape}
    if array.dtype.kind not in "biufMm" or array.size == 0:
        return {
            "items": list(map(_encode_label, array.ravel().tolist())),
            "shape": array.shape,
            "dtype": "O" if array.dtype.kind == "T" else array.dtype.str,
        }
    arrays[name] = array.astype(_stored_type(array.dtype), copy=False)
    return {"array": name, "dtype": array.dtype.str, "shape": array.shape}


def _encode_label(label: Any) -> Any:
    if isinstance(label, bytes):
        return {"bytes": label.hex()}
    if type(label) is datetime.date:
        return {"date": label.isoformat()}
    return label if label is None or isinstance(label, bool | int | float | str) else str(label)


def _decode(node: Any, arrays: Mapping[str, Array]) -> Any:
    def inner(item: Any) -> Any:
        return _decode(item, arrays)

    match node:
        case {"class": _, "fields": items}:  # format 1
            return {key: inner(item) for key, item in items.items()}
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
