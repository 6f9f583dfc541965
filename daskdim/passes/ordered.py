"""A function of each item of an iterator, in order and with bounded read-ahead, in threads or on a cluster."""

from __future__ import annotations

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import dask
from dask.system import CPU_COUNT

from daskdim.passes.execution import bounded_inputs, new_key, on_one_core


def in_threads(function: Callable[[Any], Any], items: Iterator[Any], ahead: int) -> Generator[Any]:
    with ThreadPoolExecutor(min(ahead, CPU_COUNT), "daskdim-stream") as pool:
        yield from _in_order(partial(pool.submit, on_one_core, function), items, ahead)


def on_cluster(
    name: str, function: Callable[[Any], Any], items: Iterator[Any], ahead: int, client: Any
) -> Generator[Any]:
    """`function` reaches each worker once, also one that joins later.

    It travels as a plugin. As a task's result it would draw all tasks to the worker that holds it, and
    the memory manager would drop its other copies whenever the stream pauses.
    """
    from daskdim.passes.resident import Resident, call_resident

    def submit(item: Any) -> Any:
        with bounded_inputs():
            loaded = client.compute(item) if dask.is_dask_collection(item) else item
            return client.submit(call_resident, resident, loaded, key=new_key(name))

    resident = new_key("model")
    client.register_plugin(Resident(function), name=resident)
    try:
        yield from _in_order(submit, items, ahead)
    finally:
        if client.status == "running":
            with suppress(OSError):  # a lost connection is reported by the result that it cost
                client.unregister_worker_plugin(resident)


def _in_order(submit: Callable[[Any], Any], items: Iterator[Any], ahead: int) -> Generator[Any]:
    """A thread takes the items, so that a finished result never waits for an item that is slow to come."""
    slots, stopped = threading.Semaphore(ahead), threading.Event()
    pending: SimpleQueue[Any] = SimpleQueue()

    def feed() -> None:
        try:
            while slots.acquire() and not stopped.is_set():
                item = next(items, None)
                if item is None or stopped.is_set():
                    break
                pending.put(submit(item))
        except BaseException as error:  # raised to the reader, after the results that came before it
            failed: Future[Any] = Future()
            failed.set_exception(error)
            pending.put(failed)
        pending.put(None)

    threading.Thread(target=feed, name="daskdim-read-ahead", daemon=True).start()
    try:
        while (future := pending.get()) is not None:
            result = future.result()
            slots.release()
            yield result
    finally:
        stopped.set()
        slots.release()
        while not pending.empty():
            if (future := pending.get()) is not None:
                future.cancel()
