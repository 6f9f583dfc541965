"""What `follow` is asked to do, and the results that this gives for some steps of the source."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import xarray as xr

from daskdim.io.locations import Location
from daskdim.model.base import Model
from daskdim.streams.drift import Baseline
from daskdim.streams.methods import as_dataset, has_time_features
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
        return Snapshot.of(self.source, self.dim, [field.name for field in self.model._layout.fields])

    def results(self, source: Snapshot, part: xr.Dataset, baseline: Baseline | None = None) -> xr.Dataset:
        """For an undecoded `part` of the source, from the model or else from the `baseline` that stands for it."""
        data = self.decoded(source, part)
        if baseline is not None:
            return self.labelled(baseline.results(data, self.method), part)
        return self.labelled(as_dataset(getattr(self.model, self.method)(data), self.method), part)

    def decoded(self, source: Snapshot, part: xr.Dataset) -> xr.Dataset:
        return source.decode(part, times=has_time_features(self.model))

    def labelled(self, results: xr.Dataset, part: xr.Dataset) -> xr.Dataset:
        if any(self.dim not in variable.dims for variable in results.data_vars.values()):
            raise ValueError(f"The model's features do not have the dimension {self.dim!r}. Follow one that they have.")
        return results
