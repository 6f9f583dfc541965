"""Applies a model to an iterable of chunks."""

from collections.abc import Callable, Generator, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import dask
import numpy as np
import xarray as xr
from dask.system import CPU_COUNT

from daskdim.blocks.execution import new_key, on_one_core, upload
from daskdim.core import arguments
from daskdim.labelled.variables import Data, time_dimension, variables_of
from daskdim.model.base import Model
from daskdim.streams.methods import MethodName, loaded_result, method_name, reach_of
from daskdim.streams.read_ahead import ReadAhead


def stream(
    model: Model,
    chunks: Iterable[Data],
    *,
    method: MethodName | None = None,
    read_ahead: int | None = None,
    client: Any = None,
) -> Generator[Any]:
    """Apply a model to chunks as they arrive, and yield each result, computed, in their order.

    Nothing is read until the first result is asked for. An error is raised at the place of the chunk
    that caused it, after all earlier results.

    Args:
        model: A `Projection`, `Distance` or `Clustering`.
        chunks: Datasets or DataArrays, each with all of the model's features. It may be endless.
            For a model with `background` or `smooth`, each must be whole along the window, as a scene is.
        method: The model's method to call. By default `transform`, `score` or `predict`.
        read_ahead: The most chunks that are taken beyond the last result yielded. They are taken in a
            background thread, and worked on in parallel. NetCDF files are read only while the caller waits
            for a result. By default 0, which does all work in the calling thread; with a `client`, twice
            its workers' threads.
        client: A `distributed.Client` to work on. The model is sent to each worker once.

    Returns:
        A generator of results. Closing it stops the reading.
    """
    name = method_name(model, method)
    if isinstance(chunks, xr.Dataset | xr.DataArray):
        raise TypeError(f"`chunks` takes an iterable of chunks. For one {type(chunks).__name__}, call model.{name}.")
    ahead = arguments.count("read_ahead", read_ahead, None, least=0 if client is None else 1)
    apply = partial(loaded_result, getattr(model, name))
    if reach_of(model):
        chunks = _whole_arrays(model, name, chunks)
    if client is not None:
        ahead = ahead or 2 * max(1, sum(client.nthreads().values()))
        return _on_cluster(name, apply, iter(chunks), ahead, client)
    if ahead:
        return _on_threads(apply, iter(chunks), ahead)
    return (apply(chunk) for chunk in chunks)


def _whole_arrays(model: Model, method: str, chunks: Iterable[Data]) -> Iterator[Data]:
    """Refuses chunks that are pieces of one array, since a window would end at their edges."""
    before: dict[Hashable, Any] = {}
    for chunk in chunks:
        variables_of(chunk)  # refuses other types
        for dim in (dim for dim in reach_of(model) if dim in chunk.dims or dim in chunk.coords):
            labels = np.atleast_1d(chunk[dim]) if dim in chunk.coords else None
            is_series = time_dimension(chunk, [dim]) is not None or set(chunk.dims) - model._layout.sizes.keys() == {
                dim
            }
            if dim in before and _continues(before[dim], labels, is_series):
                raise ValueError(
                    f"The model's window lies along {dim!r}, and the chunks continue one another along it, so the "
                    f"samples at their edges would lose their neighbours. Call model.{method} on the whole array, or "
                    f"`follow` a store. If each chunk stands alone, use map(model.{method}, chunks)."
                )
            before[dim] = labels
        yield chunk


def _continues(before: Any, labels: Any, is_series: bool) -> bool:
    """A series goes on unless it has the same labels again. In space, the next chunk must begin a step away."""
    if before is None or labels is None:
        return is_series
    if np.array_equal(before, labels) or not (len(before) and len(labels)):
        return False
    if is_series or labels.dtype.kind not in "iuf":
        return is_series
    before, labels = before.astype(float), labels.astype(float)
    step = np.abs(np.concatenate([np.diff(before), np.diff(labels)])).max(initial=0) or np.inf
    gap = max(labels.min() - before.max(), before.min() - labels.max())
    return bool(0 < gap < 1.5 * step)  # nearer to one step than to two


def _on_threads(function: Callable[[Any], Any], chunks: Iterator[Any], ahead: int) -> Generator[Any]:
    with ThreadPoolExecutor(min(ahead, CPU_COUNT), "daskdim-stream") as pool:
        yield from ReadAhead(chunks, ahead, partial(pool.submit, on_one_core, function), function).results()


def _on_cluster(
    name: str, function: Callable[[Any], Any], chunks: Iterator[Any], ahead: int, client: Any
) -> Generator[Any]:
    """`function` reaches each worker once, also one that joins later.

    It travels as a plugin. As a task's result it would draw all tasks to the worker that holds it, and
    the memory manager would drop its other copies whenever the stream pauses.
    """
    from daskdim.streams.plugin import FunctionPlugin, call_plugin

    def submit(chunk: Any) -> Any:
        loaded = client.compute(chunk) if dask.is_dask_collection(chunk) else upload(client, chunk)
        return client.submit(call_plugin, plugin, loaded, key=new_key(name))

    plugin = new_key("model")
    client.register_plugin(FunctionPlugin(function), name=plugin)
    try:
        yield from ReadAhead(chunks, ahead, submit, None).results()
    finally:
        if client.status == "running":
            with suppress(OSError):  # a lost connection is reported by the result that it cost
                client.unregister_worker_plugin(plugin)
