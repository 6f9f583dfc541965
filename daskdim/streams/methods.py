"""The methods of a model that give a result for each sample."""

from collections.abc import Callable, Hashable, Mapping
from typing import Literal, get_args

import xarray as xr

from daskdim.labelled.variables import Data
from daskdim.model.base import Model

# A model's main method is the first of these that it has.
MethodName = Literal["transform", "predict", "score", "outliers", "flag", "contributions"]


def method_name(model: Model, method: str | None) -> str:
    """`method` if the model has it, or by default its main one."""
    if not isinstance(model, Model):
        raise TypeError(f"Expected a fitted model, not {type(model).__name__}. Open a saved one with daskdim.load.")
    offered = [name for name in get_args(MethodName) if hasattr(model, name)]
    if method is not None and method not in offered:
        raise ValueError(f"A {type(model).__name__} has no method {method!r}. Choose one of {', '.join(offered)}.")
    return method or offered[0]


def stored_method_name(model: Model, method: str | None) -> str:
    """As `method_name`, for results that go to a store: there a threshold's flags join the scores."""
    return method_name(model, method or (None if getattr(model, "threshold", None) is None else "outliers"))


def as_dataset(result: Data, method: str) -> xr.Dataset:
    return result if isinstance(result, xr.Dataset) else result.to_dataset(name=result.name or method)


def loaded_result(method: Callable[[Data], Data], chunk: Data) -> Data:
    return method(chunk).load()


def needs_times(model: Model) -> bool:
    """Whether the model matches features or groups by dates or durations, so that a file's times must be decoded."""
    labels, grouping = list(model._layout.coords.indexes.values()), model._layout.grouping
    if grouping is not None and ("." in grouping.name or grouping.labels.dtype.kind in "mM"):  # as in "time.month"
        return True
    return any(index.dtype.kind in "mM" or isinstance(index, xr.CFTimeIndex) for index in labels)


def reach_of(model: Model) -> Mapping[Hashable, int]:
    """How many samples on each side can change a sample's result, along each dimension that has a window."""
    return getattr(model, "_reach", {})
