"""Takes chunks from an iterator ahead of their results, and yields the results in order.

A thread takes the chunks, so that a finished result never waits for a chunk that is slow to come. But netCDF-C is not
thread-safe, and xarray locks only some of the calls into it. So a source that uses it takes turns with the caller, who
may write NetCDF too: it runs only while the caller waits for a result.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Any

from daskdim.labelled.variables import Data, variables_of

# xarray opens and copies NetCDF files through the first, and netCDF4 reads every array through the second.
NETCDF_MODULES = {"xarray.backends.file_manager", "netCDF4.utils"}
PROMPT_SECONDS = 0.05  # many times what a result for a small chunk takes
_END, _TAKE_TURNS = object(), object()


class ReadAhead:
    """`submit` starts the work on a chunk, and returns its future.

    `apply` does that work at once. It is None where the work is done in other processes.
    """

    def __init__(
        self, chunks: Iterator[Data], ahead: int, submit: Callable[[Data], Any], apply: Callable[[Data], Data] | None
    ) -> None:
        self._chunks, self._ahead, self._submit, self._apply = chunks, ahead, submit, apply
        self._slots, self._turns = threading.Semaphore(ahead), threading.Semaphore(0)
        self._futures: SimpleQueue[Any] = SimpleQueue()
        self._uses_netcdf = self._stopped = False

    def results(self) -> Generator[Data]:
        reader = threading.Thread(target=self._feed, name="daskdim-read-ahead", daemon=True)
        reader.start()
        try:
            while (future := self._futures.get()) not in (_END, _TAKE_TURNS):
                result = future.result()
                self._slots.release()
                yield result
            if future is _TAKE_TURNS:
                yield from self._results_in_turns()
        finally:
            self._stopped = True
            self._slots.release()
            self._turns.release()
            if self._uses_netcdf:  # it may still close a file. After an interrupt, it may also wait for one.
                reader.join(timeout=1)
            while not self._futures.empty():
                if (future := self._futures.get()) not in (_END, _TAKE_TURNS):
                    future.cancel()

    def _results_in_turns(self) -> Generator[Data]:
        """A further chunk is taken only while the work is slower than the source, which a live one seldom is."""
        pending: deque[Any] = deque()
        patience, ended = PROMPT_SECONDS, False
        try:
            while pending or not ended:
                if pending and (ended or len(pending) == self._ahead or _ends_within(pending[0], patience)):
                    yield pending.popleft().result()
                    continue
                began = time.monotonic()
                self._turns.release()
                future = self._futures.get()
                patience, ended = max(PROMPT_SECONDS, time.monotonic() - began), future is _END
                if not ended:
                    pending.append(future)
        finally:
            for future in pending:
                future.cancel()

    def _feed(self) -> None:
        try:
            first = True
            while (self._turns if self._uses_netcdf else self._slots).acquire() and not self._stopped:
                took_turns = self._uses_netcdf
                self._futures.put(self._take(first))
                first = False
                if self._uses_netcdf and not took_turns:
                    self._futures.put(_TAKE_TURNS)
        except StopIteration:
            pass
        except BaseException as error:  # raised to the caller, after the results that came before it
            failed: Future[Any] = Future()
            failed.set_exception(error)
            self._futures.put(failed)
        self._futures.put(_END)

    def _take(self, first: bool) -> Any:
        """The future of the next chunk's result. Nothing that still needs a NetCDF file goes to another thread."""
        # A chunk that was computed from a file's values shows no sign of it, so the source is watched once.
        with _modules_called(watch=first) as modules:
            chunk = next(self._chunks)
            variables_of(chunk)  # refuses other types
            chunk = chunk.copy(deep=True)  # the source may refill its buffer while the chunk waits
        if self._stopped:
            raise StopIteration
        variables = [*variables_of(chunk).values(), *chunk.coords.variables.values()]
        is_lazy = any(variable.chunks is not None for variable in variables)
        self._uses_netcdf |= (
            bool(modules & NETCDF_MODULES)
            or any("source" in variable.encoding for variable in variables)
            or (is_lazy and self._apply is not None and "netCDF4" in sys.modules)  # a graph hides what it reads
        )
        if self._uses_netcdf and not is_lazy:
            chunk.load()
        elif self._uses_netcdf and self._apply is not None:  # Dask spreads this one chunk over the cores
            done: Future[Any] = Future()
            done.set_result(self._apply(chunk))
            return done
        return self._submit(chunk)


@contextmanager
def _modules_called(*, watch: bool) -> Iterator[set[str]]:
    """The names of the modules whose functions this thread calls meanwhile. To `watch` them slows it down."""
    names: set[str] = set()
    before = sys.getprofile()
    if watch:
        sys.setprofile(lambda frame, event, argument: names.add(frame.f_globals.get("__name__", "")))
    try:
        yield names
    finally:
        if watch:
            sys.setprofile(before)


def _ends_within(future: Any, seconds: float) -> bool:
    with suppress(TimeoutError):
        future.exception(seconds)
    return bool(future.done())
