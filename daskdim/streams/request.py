"""What `follow` is asked to do, and the results that this gives for some steps of the source."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import xarray as xr

from daskdim.io.locations import Location
from daskdim.labelled.results import as_coordinate
from daskdim.model.base import Model
from daskdim.streams.drift import Baseline
from daskdim.streams.methods import as_dataset, needs_times
from daskdim.streams.source import Snapshot


@dataclass(frozen=True)
class Request:
    """The arguments of `follow`."""

    model: Model
    method: str
    source: Location
    output: Location
    dim: Hashable
    ready: str | None
    finished: bool
    half_life: float | None

    def check(self) -> None:
        source, output = self.source, self.output
        if self.dim in self.model._layout.sizes:
            raise ValueError(f"{self.dim!r} is a feature dimension of the model. Follow a sample dimension.")
        if source.is_netcdf or output.is_netcdf:
            raise ValueError("Only zarr stores can be followed and appended to safely. Use zarr for source and output.")
        if output.overlaps(source):
            raise ValueError(f"The output {output} overlaps the source {source}. Choose a path outside it.")
        output.require_writable()
        if not source.is_store():
            raise FileNotFoundError(
                f"There is no zarr store at {source}. Start to follow it once it has its first step."
            )

    def look(self) -> Snapshot:
        return Snapshot.of(self.source, self.dim, [field.name for field in self.model._layout.fields], self._by)

    def results(self, part: xr.Dataset, baseline: Baseline | None = None) -> xr.Dataset:
        """For an undecoded `part` of the source, from the model or else from the `baseline` that stands for it."""
        if baseline is not None:
            return self.labelled(baseline.results(self.decoded(part), self.method), part)
        return self.labelled(as_dataset(getattr(self.model, self.method)(self.decoded(part)), self.method), part)

    def no_results(self, source: Snapshot, baseline: Baseline | None) -> xr.Dataset:
        """The variables of the results, with no steps. To decode some calendars, xarray needs one."""
        steps = source.steps(0, min(source.length, 1) if needs_times(self.model) else 0)
        return self.results(steps, baseline).isel({self.dim: slice(0)})

    def decoded(self, part: xr.Dataset) -> xr.Dataset:
        """The labels along `dim` stay as they are stored, and so are copied exactly, unless the model reads them."""
        kept = {name for name, coord in part.coords.items() if self.dim in coord.dims and name != self._by}
        masked: Any = {name: name not in kept for name in part.variables}
        timed: Any = masked if needs_times(self.model) else False
        return xr.decode_cf(part, mask_and_scale=masked, decode_times=timed, decode_timedelta=timed)

    def labelled(self, results: xr.Dataset, part: xr.Dataset) -> xr.Dataset:
        """With the labels that the model has read as they are stored too."""
        if any(self.dim not in variable.dims for variable in results.data_vars.values()):
            raise ValueError(f"The model's features do not have the dimension {self.dim!r}. Follow one that they have.")
        if self._by not in results.coords or self.dim not in results[self._by].dims:
            return results
        stored = xr.Coordinates({self._by: as_coordinate(part.variables[self._by])}, indexes={})
        return results.drop_vars([self._by]).assign_coords(stored)

    @property
    def _by(self) -> str | None:
        """The variable that the model's groups come from, such as "time" for "time.month"."""
        grouping = self.model._layout.grouping
        return None if grouping is None else grouping.name.partition(".")[0]
