"""Tasks, broadcasts and tree reductions, and how they are run."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeVar
from uuid import uuid4

import dask
from dask.delayed import Delayed, delayed
from dask.system import CPU_COUNT
from dask.task_spec import DataNode
from dask.utils import key_split
from threadpoolctl import ThreadpoolController

Part = TypeVar("Part")

FAN_IN = 4
QUIET_SECONDS = 2.0  # work that ends sooner shows no progress bar by default


class _SingleThreadedBlas:
    """Holds BLAS to one thread while any task runs in this process, as Dask already fills the cores."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tasks = 0
        self._before: dict[str, tuple[Any, int]] = {}

    def __enter__(self) -> None:
        with self._lock:
            self._tasks += 1
            for library in _blas_libraries("scipy.linalg.lapack" in sys.modules):  # some keep a limit for each thread
                if (threads := library.num_threads) != 1:
                    self._before.setdefault(library.filepath, (library, threads))
                    _set_threads(library, 1)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._tasks -= 1
            while self._tasks == 0 and self._before:
                _set_threads(*self._before.popitem()[1])


@cache
def _blas_libraries(with_scipy: bool) -> list[Any]:
    """Finding them is slow, and only SciPy adds one later."""
    return ThreadpoolController().select(user_api="blas").lib_controllers


def _set_threads(library: Any, count: int) -> None:
    """Newer threadpoolctl silently ignores all threads but the first to set OpenBLAS, and ours take turns."""
    release = getattr(library, "clear_controlling_thread", lambda force: None)
    release(force=True)
    library.set_num_threads(count)
    release(force=True)


_single_threaded_blas = _SingleThreadedBlas()


def on_one_core(function: Callable[..., Any], *args: Any) -> Any:
    with _single_threaded_blas:
        return function(*args)


def in_threads(function: Callable[..., Part], *arguments: Iterable[Any]) -> list[Part]:
    """`map`, on this process' cores."""
    with ThreadPoolExecutor(CPU_COUNT) as pool:
        return list(pool.map(partial(on_one_core, function), *arguments))


def new_key(name: str) -> str:
    return f"{_readable_prefix(name)}-{uuid4().hex}"


@cache
def _readable_prefix(name: str) -> str:
    """The dashboard drops a word that it takes for a hash, such as "clusters", unless it is part of the first."""
    prefix = f"daskdim-{name}"
    return prefix if key_split(prefix) == prefix else prefix.replace("-", "_")


def share(name: str, value: Any) -> Delayed:
    """Make a value one node of the graph, so that it reaches each worker once, and can again after a loss."""
    key = new_key(name)
    return Delayed(key, {key: DataNode(key, value)})


def task(name: str, function: Callable[..., Any], *inputs: Delayed, alone: bool = False) -> Delayed:
    """A call on the results of other tasks. One that runs `alone` may use all cores."""
    call = function if alone else partial(on_one_core, function)
    return delayed(call, name=name, traverse=False)(*inputs, dask_key_name=new_key(name))


def tree(name: str, merge: Callable[[Sequence[Any]], Any], parts: Sequence[Delayed]) -> Delayed:
    """Merge a few parts at a time, in a fixed order."""
    while len(parts) > 1:
        groups = [parts[start : start + FAN_IN] for start in range(0, len(parts), FAN_IN)]
        parts = [task(f"{name}-merge", partial(_on_list, merge), *group) for group in groups]
    return parts[0]


def _on_list(merge: Callable[[Sequence[Any]], Any], *parts: Any) -> Any:
    return merge(parts)


def bounded_inputs() -> AbstractContextManager[Any]:
    """Silences Dask's warning about large graphs, for inputs that are bounded and sent once, as it advises."""
    return dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GB"})


def active_client() -> Any:
    """The `distributed.Client` that Dask would compute on, if any."""
    owner = getattr(dask.base.get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "scheduler_info") else None


@dataclass(frozen=True)
class Runner:
    """Computes one pass: in this process' threads if the data is `local`, else on the user's scheduler."""

    local: bool
    progress: bool | None = None

    @property
    def client(self) -> Any:
        return None if self.local else active_client()

    def compute(self, name: str, result: Delayed) -> Any:
        if self.client is not None:
            return self._compute_on_cluster(name, result)
        with self._bar(name):
            return result.compute(**({"scheduler": "threads"} if self.local else {}))

    def require_memory(self, needed: float, what: str, fix: str) -> None:
        """Refuse a job before it allocates more than one process may hold."""
        if needed < 2**28:
            return
        from distributed.system import MEMORY_LIMIT

        workers = self.client.scheduler_info(n_workers=-1)["workers"].values() if self.client else ()
        limit = min([worker["memory_limit"] or MEMORY_LIMIT for worker in workers] or [MEMORY_LIMIT])
        if needed > 0.8 * limit:
            raise ValueError(
                f"{what} needs about {needed / 1e9:,.1f} GB of memory in one process, "
                f"and {0.8 * limit / 1e9:,.1f} GB are allowed. {fix}"
            )

    @contextmanager
    def _bar(self, name: str) -> Iterator[None]:
        if not _shows_progress(self.progress):
            yield
            return
        from tqdm.dask import TqdmCallback

        with TqdmCallback(tqdm_class=partial(progress_bar, name, "task", self.progress)):
            yield

    def _compute_on_cluster(self, name: str, result: Delayed) -> Any:
        from distributed import progress, wait

        with bounded_inputs():
            future = self.client.compute(result)
        if _shows_progress(self.progress):
            with suppress(TimeoutError):
                wait(future, timeout=1e-3 if self.progress else QUIET_SECONDS)
            if self.progress or not future.done():
                with redirect_stdout(sys.stderr):
                    print(f"{name}:")
                    progress(future, notebook=False)
                    print()
        return future.result()


def progress_bar(name: str, unit: str, progress: bool | None, total: int | None = None) -> Any:
    """A tqdm bar on stderr. Unless `progress` asks for it, it shows only during long work."""
    from tqdm import tqdm

    delay, hidden = 0 if progress else QUIET_SECONDS, not _shows_progress(progress)
    return tqdm(desc=name, unit=unit, total=total, delay=delay, leave=bool(progress), disable=hidden)


def _shows_progress(progress: bool | None) -> bool:
    if progress is None:
        return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    return progress
