"""Applies a model to an iterable of chunks."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from functools import partial
from typing import Any

import xarray as xr

from daskdim.models import arguments
from daskdim.models.model import Model
from daskdim.models.variables import Data, variables_of
from daskdim.passes.ordered import in_threads, on_cluster
from daskdim.streams.methods import MethodName, loaded_result, method_name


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
        return on_cluster(name, apply, map(_detached, chunks), ahead, client)
    if ahead:
        return in_threads(apply, map(_detached, chunks), ahead)
    return (apply(chunk) for chunk in chunks)


def _detached(chunk: Data) -> Data:
    """A copy, since a source may refill its buffer while the chunk still waits for its turn."""
    variables_of(chunk)  # refuses other types
    return chunk.copy(deep=True)
