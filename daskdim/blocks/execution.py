"""Tasks, broadcasts and tree reductions, and how they are run."""

import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from functools import cache, partial, reduce
from multiprocessing.pool import ThreadPool
from typing import Any
from uuid import uuid4

import cloudpickle
import dask
import dask.threaded
from dask.delayed import Delayed, delayed
from dask.sizeof import sizeof
from dask.system import CPU_COUNT
from dask.task_spec import DataNode
from dask.utils import key_split, parse_bytes
from threadpoolctl import ThreadpoolController

from daskdim.blocks.memory import allowed_memory
from daskdim.core.rows import spans

FAN_IN = 4  # parts merged at once, as in Dask's own reductions
SURELY_FITS = 1 << 28  # bytes, for which the workers are not asked about their memory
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


def _forget_threads() -> None:
    """A forked child inherits pools and locks, but not the threads that would serve and free them."""
    global _single_threaded_blas
    _single_threaded_blas = _SingleThreadedBlas()
    dask.threaded.default_pool, dask.threaded.pools_lock = None, threading.Lock()
    dask.threaded.pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)


def on_one_core(function: Callable[..., Any], *args: Any) -> Any:
    with _single_threaded_blas:
        return function(*args)


def in_threads[Part](function: Callable[..., Part], *arguments: Iterable[Any]) -> list[Part]:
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


def shared_value(node: Delayed) -> Any:
    """The value that was given to `share`."""
    return node.dask[node.key]()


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


def upload(client: Any, value: Any, name: str = "input") -> Any:
    """The value itself if it is small, or else a future of it, for use in the client's tasks.

    It travels in pieces that are each below the size at which Dask warns of a large graph. Unlike scattered
    data, it can be made again after its worker is lost.
    """
    piece = parse_bytes(dask.config.get("distributed.admin.large-graph-warning-threshold")) // 2
    if sizeof(value) < piece // 2:  # a few such values fit in one graph
        return value
    data = cloudpickle.dumps(value)
    pieces = [client.submit(bytes, data[span], key=new_key("upload")) for span in spans(0, len(data), piece)]
    return client.submit(_unpickled, *pieces, key=new_key(name))


def _unpickled(*pieces: bytes) -> Any:
    return pickle.loads(b"".join(pieces))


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

    @property
    def threads(self) -> int:
        """How many tasks can run at once."""
        return CPU_COUNT if self.client is None else max(1, sum(self.client.nthreads().values()))

    @property
    def shares_memory(self) -> bool:
        """Whether all tasks run in this process."""
        has_threads = isinstance(dask.config.get("pool", None), ThreadPoolExecutor | ThreadPool | None)
        return has_threads and (self.local or dask.base.get_scheduler() in (None, dask.threaded.get, dask.get))

    def share(self, name: str, value: Any) -> Delayed:
        """As `share`, for a value of any size."""
        sent = value if self.client is None else upload(self.client, value, name)
        return share(name, value) if sent is value else delayed(sent)

    def compute(self, name: str, result: Delayed) -> Any:
        if self.client is not None:
            return self._compute_on_cluster(name, result)
        with self._bar(name):
            return result.compute(**({"scheduler": "threads"} if self.local else {}))

    def reduce[Part](
        self, name: str, merge: Callable[[Sequence[Part]], Part], batches: Iterable[Sequence[Delayed]]
    ) -> Part:
        """Merge the results of tasks, one batch at a time."""
        results = (self.compute(name, tree(name, merge, batch)) for batch in batches)
        return reduce(lambda total, part: merge([total, part]), results)

    def memory_per_thread(self) -> float:
        threads = CPU_COUNT if self.client is None else max(self.client.nthreads().values(), default=1)
        return allowed_memory(self.client) / threads

    def require_memory(self, needed: float, what: str, fix: str) -> None:
        """Refuse a job before it allocates more than one process may hold."""
        if needed >= SURELY_FITS and needed > (allowed := allowed_memory(self.client)):
            raise ValueError(
                f"{what} needs about {needed / 1e9:,.1f} GB of memory in one process, "
                f"and {allowed / 1e9:,.1f} GB are allowed. {fix}"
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
