"""Where a command computes, and how it reads its input and writes its output."""

import json
import logging
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import xarray as xr
from dask.system import CPU_COUNT
from typer import BadParameter, Option

from daskdim.io import rasters
from daskdim.io.inputs import files_of, open_input, with_dates
from daskdim.io.locations import Location
from daskdim.io.messages import printable, without_secrets
from daskdim.io.model_files import require_model
from daskdim.io.replacing import require_room
from daskdim.io.results import names_a_format, require_result_room, write_result
from daskdim.labelled.results import as_coordinate


def say(text: str, urls: Collection[str] = ()) -> None:
    """One line on stderr, which is safe to show whatever names and URLs it quotes."""
    print("daskdim:", printable(without_secrets(" ".join(text.split("\n")), urls)), file=sys.stderr)


def _json_object(text: str) -> dict[str, Any]:
    """The text may hold keys, so no error repeats it."""
    try:
        return dict(json.loads(text))
    except ValueError, TypeError:
        raise BadParameter('Give a JSON object, such as {"anon": true}.') from None


StorageOptions = Annotated[
    Any, Option(parser=_json_object, metavar="JSON", envvar="DASKDIM_STORAGE_OPTIONS", help="fsspec options for URLs.")
]
Engine = Annotated[str | None, Option(metavar="NAME", help="The xarray backend for the input. By default, its own.")]


@dataclass(frozen=True)
class Input:
    """The `data` with dates for times, and as it is `stored`."""

    data: xr.Dataset
    stored: xr.Dataset

    def with_stored_times(self, result: xr.Dataset) -> xr.Dataset:
        """Encoding dates again could round their numbers and reword their units."""
        for name in result.coords.keys() & self.stored.coords.keys():
            stored, dated = self.stored.variables[name], self.data.variables[name]
            if stored.dtype != dated.dtype and dated.equals(result.variables[name]):
                result = result.assign_coords({name: as_coordinate(stored.compute())})
        return result


@dataclass(frozen=True)
class Job:
    """The options of every command that computes."""

    overwrite: Annotated[bool, Option("--overwrite", help="Replace daskdim's own earlier output.")] = False
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Compute on this Dask cluster.")] = None
    workers: Annotated[int | None, Option(min=1, help="Compute in this many local processes, not threads.")] = None
    storage_options: StorageOptions = None
    engine: Engine = None
    progress: Annotated[bool | None, Option(help="Show progress. By default, for long work on a terminal.")] = None

    def result_output(self, name: str, *inputs: str | None, table: bool = False) -> Location:
        """Where a result is to go, checked before any work is done."""
        target = self._apart_from(name, inputs)
        require_result_room(target, overwrite=self.overwrite, table=table)
        return target

    def check_model_output(self, name: str, *inputs: str | None) -> None:
        target = self._apart_from(name, inputs)
        if names_a_format(target):
            raise ValueError(f"Models are not written as {target.ending}. End the name in .nc or .zarr.")
        require_room(target, require_model)
        if not (self.overwrite or target.is_vacant()):
            raise FileExistsError(f"{target} exists. Pass --overwrite to replace it.")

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
    def reading(self, name: str, *, dates: bool = True) -> Iterator[Input]:
        with ExitStack() as stack:
            stored = open_input(Location.of(name, self.storage_options), stack, self.engine)
            yield Input(with_dates(stored) if dates else stored, stored)

    def write(self, result: xr.Dataset, target: Location, source: Input) -> None:
        if target.ending not in rasters.ENDINGS:  # whose bands are named by date
            result = source.with_stored_times(result)
        write_result(result, target, overwrite=self.overwrite, progress=self.progress)

    def _apart_from(self, name: str, inputs: Collection[str | None]) -> Location:
        """An input may be a marked result too, and a glob that caught the output would read it on the next run."""
        target = Location.of(name, self.storage_options)
        for pattern in filter(None, inputs):
            for source in files_of(Location.of(pattern, self.storage_options)):
                if target.overlaps(source):
                    raise ValueError(f"The output {target} overlaps the input {source}. Choose a path outside it.")
        return target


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
