"""Applies a model to an iterable of chunks."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import dask
import xarray as xr
from dask.system import CPU_COUNT

from daskdim.blocks.execution import new_key, on_one_core
from daskdim.core import arguments
from daskdim.labelled.variables import Data
from daskdim.model.base import Model
from daskdim.streams.methods import MethodName, loaded_result, method_name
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
        method: The model's method to call. By default `transform`, `score` or `predict`.
        read_ahead: The most chunks that are taken beyond the last result yielded. They are taken in a
            background thread, and worked on in parallel. By default 0, which does all work in the
            calling thread; with a `client`, twice its workers' threads.
        client: A `distributed.Client` to work on. The model is sent to each worker once.

    Returns:
        A generator of results. Closing it stops the reading.
    """
    name = method_name(model, method)
    if isinstance(chunks, xr.Dataset | xr.DataArray):
        raise TypeError(f"`chunks` takes an iterable of chunks. For one {type(chunks).__name__}, call model.{name}.")
    ahead = arguments.count("read_ahead", read_ahead, None, least=0 if client is None else 1)
    apply = partial(loaded_result, getattr(model, name))
    if client is not None:
        ahead = ahead or 2 * max(1, sum(client.nthreads().values()))
        return _on_cluster(name, apply, iter(chunks), ahead, client)
    if ahead:
        return _on_threads(apply, iter(chunks), ahead)
    return (apply(chunk) for chunk in chunks)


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
        loaded = client.compute(chunk) if dask.is_dask_collection(chunk) else chunk
        return client.submit(call_plugin, plugin, loaded, key=new_key(name))

    plugin = new_key("model")
    client.register_plugin(FunctionPlugin(function), name=plugin)
    try:
        yield from ReadAhead(chunks, ahead, submit, None).results()
    finally:
        if client.status == "running":
            with suppress(OSError):  # a lost connection is reported by the result that it cost
                client.unregister_worker_plugin(plugin)
