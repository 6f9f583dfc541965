"""The `.dim` accessor on Dataset and DataArray, which holds no state and no logic, and `load`."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Concatenate, NoReturn

import xarray as xr

from daskdim.clustering.fit import cluster, fit_clusters
from daskdim.clustering.model import Clustering
from daskdim.core.rows import State
from daskdim.distance.fit import fit_distance, outliers, score
from daskdim.distance.model import Distance
from daskdim.io import model_files
from daskdim.io.locations import PathOrStore
from daskdim.io.rasters import to_raster
from daskdim.labelled.variables import Data
from daskdim.model.base import Model
from daskdim.projection.fit import fit_projection, project
from daskdim.projection.model import Projection


def _method[**Arguments, Result](
    function: Callable[Concatenate[Data, Arguments], Result],
) -> Callable[Concatenate[DimAccessor, Arguments], Result]:
    def method(self: DimAccessor, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if "dim" in kwargs:  # as xarray's own methods call it
            raise TypeError("Unexpected argument 'dim'. Did you mean `dims`?")
        return function(self._data, *args, **kwargs)

    method.__name__, method.__doc__ = function.__name__, function.__doc__
    vars(method)["__signature__"] = inspect.signature(function)
    return method


@xr.register_datatree_accessor("dim")  # only to give advice
@xr.register_dataset_accessor("dim")
@xr.register_dataarray_accessor("dim")
class DimAccessor:
    """daskdim's functions, as methods of the data: `ds.dim.project(dims=...)`."""

    def __init__(self, data: Data) -> None:
        self._data = data

    project = _method(project)
    score = _method(score)
    outliers = _method(outliers)
    cluster = _method(cluster)
    fit_projection = _method(fit_projection)
    fit_distance = _method(fit_distance)
    fit_clusters = _method(fit_clusters)
    to_raster = _method(to_raster)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("`.dim` is daskdim's accessor. For a variable or coordinate named 'dim', write ds[\"dim\"].")

    # Without these, ds.where(ds.dim == 5) would silently give all NaN.
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __array__ = __getitem__ = _refuse
    __hash__ = object.__hash__


def load(path: PathOrStore, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Open a model that `save` wrote.

    Args:
        path: A file path, an fsspec URL or a zarr store object, such as Icechunk's or obstore's.
        storage_options: Passed to fsspec.

    Returns:
        The `Projection`, `Distance` or `Clustering`.

    Raises:
        ValueError: If the file is damaged, is not a model, or comes from a newer release.
    """
    readers = {kind.__name__: partial(_restored, kind) for kind in (Projection, Distance, Clustering)}
    return model_files.load(path, storage_options, readers)


def _restored(kind: type[Model], state: State) -> Model:
    model = kind._from_state(state)
    vars(model)["_identity"] = state["identity"]  # where `cached_property` looks
    return model
