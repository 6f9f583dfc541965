"""Measures what a job does on a Dask cluster: its tasks, the bytes that move, and the workers' memory."""

import socket
import socketserver
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from dask.utils import key_split
from distributed import Client, LocalCluster, SchedulerPlugin


@dataclass
class Usage:
    """By task name, the `tasks` and their bytes `made` and `moved`; `arrivals` by key and worker; client traffic."""

    tasks: Counter[str] = field(default_factory=Counter)
    made: Counter[str] = field(default_factory=Counter)
    moved: Counter[str] = field(default_factory=Counter)
    arrivals: Counter[tuple[str, str]] = field(default_factory=Counter)
    sent: int = 0
    received: int = 0


def local_cluster(workers: int, threads: int = 1) -> LocalCluster:
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=threads,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )


@contextmanager
def metered(cluster: LocalCluster) -> Iterator[tuple[Client, Usage]]:
    """A client whose every byte passes a counting relay. The usage is complete when the block ends."""
    usage, scheduler = Usage(), cluster.scheduler
    counter = _TaskCounter(usage)
    with _relay(("127.0.0.1", scheduler.port), usage) as address, Client(address, direct_to_workers=False) as client:
        client.run(lambda dask_worker: dask_worker.transfer_incoming_log.clear())
        scheduler.add_plugin(counter, name="task-counter")
        try:
            yield client, usage
        finally:
            scheduler.remove_plugin("task-counter")
        traffic = usage.sent, usage.received
        for worker, log in client.run(lambda dask_worker: list(dask_worker.transfer_incoming_log)).items():
            for transfer in log:
                for key, size in transfer["keys"].items():
                    usage.moved[key_split(key)] += size
                    usage.arrivals[str(key), worker] += 1
    usage.sent, usage.received = traffic


def peak_memory() -> int:
    """The most bytes that this process has held, on Linux. `getrusage` would count its parent's too."""
    with open("/proc/self/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith("VmHWM"))


class _TaskCounter(SchedulerPlugin):
    def __init__(self, usage: Usage) -> None:
        self.usage = usage

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if (start, finish) == ("processing", "memory"):
            self.usage.tasks[key_split(key)] += 1
            self.usage.made[key_split(key)] += kwargs["nbytes"]


@contextmanager
def _relay(target: tuple[str, int], usage: Usage) -> Iterator[str]:
    lock = threading.Lock()

    def forward(source: socket.socket, sink: socket.socket, direction: str) -> None:
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(OSError):
            while data := source.recv(1 << 20):
                with lock:
                    setattr(usage, direction, getattr(usage, direction) + len(data))
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Forwarder(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection(target) as upstream:
                threading.Thread(target=forward, args=(upstream, self.request, "received"), daemon=True).start()
                forward(self.request, upstream, "sent")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forwarder) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"tcp://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
