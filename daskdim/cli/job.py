"""Where a command computes, and how it reads its input and writes its output."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import xarray as xr
from dask.system import CPU_COUNT
from typer import BadParameter, Option

from daskdim.blocks.execution import Runner
from daskdim.io.datasets import open_dataset, portable, write_dataset
from daskdim.io.locations import NETCDF_ENDINGS, Location


def _json_object(text: str) -> dict[str, Any]:
    """The text may hold keys, so no error repeats it."""
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError):
        raise BadParameter('Give a JSON object, such as {"anon": true}.') from None


StorageOptions = Annotated[
    Any, Option(parser=_json_object, metavar="JSON", envvar="DASKDIM_STORAGE_OPTIONS", help="fsspec options for URLs.")
]


@dataclass(frozen=True)
class Job:
    """The options of every command that computes."""

    overwrite: Annotated[bool, Option("--overwrite", help="Replace the output, once the new one is whole.")] = False
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Compute on this Dask cluster.")] = None
    workers: Annotated[int | None, Option(min=1, help="Compute in this many local processes, not threads.")] = None
    storage_options: StorageOptions = None
    progress: Annotated[bool | None, Option(help="Show progress. By default, for long work on a terminal.")] = None

    def place(self, location: str) -> Location:
        return Location.of(location, self.storage_options)

    def output(self, location: str, *inputs: str) -> Location:
        """The output's place, checked before any work is done."""
        target = self.place(location)
        for source in map(self.place, inputs):
            if target.overlaps(source):
                raise ValueError(f"The output {target} overlaps the input {source}. Choose a path outside it.")
        target.clear_unfinished_move()
        self._require_room(target)
        return target

    @contextmanager
    def cluster(self) -> Iterator[None]:
        if self.scheduler is not None and self.workers is not None:
            raise BadParameter("Give either --scheduler or --workers.")
        with ExitStack() as stack:
            if self.scheduler is not None or self.workers is not None:
                from distributed import Client

                stack.enter_context(Client(self.scheduler or stack.enter_context(_local_cluster(self.workers or 1))))
            yield

    @contextmanager
    def reading(self, location: str, *, times: bool) -> Iterator[xr.Dataset]:
        with open_input(self.place(location), times=times) as data, self.cluster():
            yield data

    def write(self, result: xr.Dataset, target: Location) -> None:
        """The output appears under its name only when it is whole."""
        with target.draft() as draft:
            writing = write_dataset(portable(result), draft, compute=False)
            if writing is not None:
                Runner(local=False, progress=self.progress).compute("write", writing)
            self._require_room(target)  # another job may have ended in the meantime
        draft.move_to(target)

    def _require_room(self, target: Location) -> None:
        if target.is_vacant():
            return
        if not (target.fs.isfile(target.path) if target.is_netcdf else target.is_store()):
            kind = "NetCDF file" if target.is_netcdf else "zarr store"
            raise FileExistsError(f"{target} exists and is not a {kind}. Remove it, or choose another output.")
        if not self.overwrite:
            raise FileExistsError(f"{target} exists. Pass --overwrite to replace it.")


def open_input(place: Location, *, times: bool) -> xr.Dataset:
    """Times stay the stored numbers unless `times` is set, so any calendar passes to the output as it is."""
    if not place.exists():
        raise FileNotFoundError(f"There is no file or store at {place}.")
    if not place.is_netcdf and not place.is_store():
        raise ValueError(f"{place} is not a zarr group, and its name does not end in {' or '.join(NETCDF_ENDINGS)}.")
    return open_dataset(place, chunks="auto" if place.is_netcdf else {}, decode_times=times, decode_timedelta=times)


def _local_cluster(workers: int) -> Any:
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=workers,
        threads_per_worker=max(1, CPU_COUNT // workers),
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=logging.CRITICAL,  # a task's error is reported once, by the command
    )
