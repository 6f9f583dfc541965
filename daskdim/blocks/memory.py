"""How much memory one process of a job may use."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

USABLE_SHARE = 0.8  # of a limit; a Dask worker pauses here
OWN_CGROUPS, CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def allowed_memory(client: Any) -> float:
    """The bytes that a job may plan for: in each worker of the `client`, or else in this process."""
    if client is None:
        return USABLE_SHARE * _process_limit()
    limits = list(client.run(_worker_limit, on_error="ignore").values())
    # A task makes an adaptive cluster start its first worker, which the job needs anyway.
    return USABLE_SHARE * (min(limits) if limits else client.submit(_worker_limit, pure=False).result())


def _worker_limit(dask_worker: Any = None) -> float:
    from distributed import get_worker

    given = (dask_worker or get_worker()).memory_manager.memory_limit
    return min(given or float("inf"), _process_limit())


def _process_limit() -> float:
    from distributed.system import MEMORY_LIMIT

    return min([MEMORY_LIMIT, *_cgroup_limits(), *_room_under_caps()])


def _cgroup_limits() -> Iterator[int]:
    """Those of this process' control group and its parents, as SLURM sets them. Dask looks at the root's alone."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):
            for file in ("memory.limit_in_bytes", "memory.max", "memory.high"):  # of version 1, and two of version 2
                with suppress(OSError, ValueError):  # absent, or "max"
                    yield int((CGROUP_ROOT / controllers / folder / file).read_text())


def _room_under_caps() -> Iterator[int]:
    """What `ulimit -v` and `ulimit -d` leave. They count all that is mapped, such as libraries and threads' stacks."""
    if sys.platform == "linux":
        import psutil

        process = psutil.Process()
        mapped = process.memory_info()
        for kind, used in ((psutil.RLIMIT_AS, mapped.vms), (psutil.RLIMIT_DATA, mapped.data)):
            if (cap := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                yield max(0, cap - used)
