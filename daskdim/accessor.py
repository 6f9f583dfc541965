"""The `.dim` accessor on Dataset and DataArray. It holds no state and no logic."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, NoReturn, ParamSpec, TypeVar

import xarray as xr

from daskdim import verbs
from daskdim.models.clustering import fit_clusters
from daskdim.models.distance_fit import fit_distance
from daskdim.models.projection import fit_projection
from daskdim.models.variables import Data

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _method(
    function: Callable[Concatenate[Data, Arguments], Result],
) -> Callable[Concatenate[DimAccessor, Arguments], Result]:
    def method(self: DimAccessor, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return function(self._data, *args, **kwargs)

    method.__name__, method.__doc__ = function.__name__, function.__doc__
    vars(method)["__signature__"] = inspect.signature(function)
    return method


@xr.register_dataset_accessor("dim")
@xr.register_dataarray_accessor("dim")
class DimAccessor:
    """daskdim's functions, as methods of the data: `ds.dim.project(dims=...)`."""

    def __init__(self, data: Data) -> None:
        self._data = data

    project = _method(verbs.project)
    score = _method(verbs.score)
    outliers = _method(verbs.outliers)
    cluster = _method(verbs.cluster)
    fit_projection = _method(fit_projection)
    fit_distance = _method(fit_distance)
    fit_clusters = _method(fit_clusters)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("`.dim` is daskdim's accessor. For a variable or coordinate named 'dim', write ds[\"dim\"].")

    # Without these, ds.where(ds.dim == 5) would silently give all NaN.
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __array__ = __getitem__ = _refuse
    __hash__ = object.__hash__
