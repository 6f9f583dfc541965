"""Brings a store of results up to date with a growing store, one batch of steps at a time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np
import xarray as xr

from daskdim.io.locations import Location
from daskdim.model.base import Model
from daskdim.streams.methods import as_dataset, has_time_features
from daskdim.streams.output import Results
from daskdim.streams.snapshot import BATCH_BYTES, Snapshot
from daskdim.streams.unwritten import Doubt, first_doubt

_VOUCH = (
    "If they are real data, have the producer count its complete steps in an attribute and name it in "
    "`ready` (--ready), or pass finished=True (--finished) while no append is under way."
)


class Follower:
    """`ready` names the attribute that counts the source's complete steps. With `finished`, all are complete."""

    def __init__(
        self,
        model: Model,
        method: str,
        source: Location,
        output: Location,
        dim: Hashable,
        ready: str | None,
        finished: bool,
    ) -> None:
        self._model, self._method, self._source, self._dim = model, method, source, dim
        self._ready, self._finished = ready, finished
        self._doubt: Doubt | None = None
        self._snapshot = self._look()
        empty = self._apply(self._snapshot.steps(0, 0))
        identity = {"model": model._identity, "method": method, "dimension": str(dim)}
        self._results = Results.open(output, dim, empty, identity)

    @property
    def done(self) -> int:
        return self._results.length

    @property
    def waiting(self) -> int:
        return self._snapshot.length - self.done

    def why_waiting(self) -> str | None:
        """The reason that the last steps have no results, where it may be the user's to mend."""
        held = f"{self.waiting:,} steps of {self._source}, from step {self.done:,}, wait"
        if self._doubt is not None:
            return (
                f"{held} for the next append: {self._doubt.variable!r} holds fill values there, "
                f"as it would while an append is unfinished. {_VOUCH}"
            )
        if self.waiting and self._ready is not None and self._snapshot.announced(self._ready) is None:
            return f"{held} for the attribute {self._ready!r}, which the store does not have."
        return None

    def catch_up(self) -> Iterator[int]:
        """Score the steps that are complete, and yield the number in each batch once it is stored."""
        self._snapshot = snapshot = self._look()
        self._require_same_source()
        settled = self._settled()
        limit = snapshot.length if self._ready is None else snapshot.announced(self._ready) or 0
        while (start := self.done) < limit:
            # A store that is being waited for is read a chunk at a time.
            stop = min(limit, snapshot.batch_end(start, shortest=self._doubt is not None))
            batch = snapshot.steps(start, stop)
            if self._ready is None and not self._finished:
                # Inspection comes first, so a second reading of a batch too large to hold is as complete.
                batch = batch.persist() if batch.nbytes <= 4 * BATCH_BYTES else batch
                self._doubt = first_doubt(batch, self._dim, snapshot.fills, start, settled)
            count = (stop if self._doubt is None else self._doubt.step) - start
            if count:
                self._results.append(self._apply(batch.isel({self._dim: slice(count)})))
                yield count
            elif self._doubt is not None and self._doubt.lasting:
                raise ValueError(
                    f"At step {start:,} of {self._source}, {self._doubt.variable!r} holds only its fill value "
                    f"{snapshot.fills[self._doubt.variable]}, as a failed append leaves it. Write that step. {_VOUCH}"
                )
            else:
                return

    def _look(self) -> Snapshot:
        return Snapshot.of(self._source, self._dim, [field.name for field in self._model._layout.fields])

    def _apply(self, part: xr.Dataset) -> xr.Dataset:
        data = self._snapshot.decode(part, times=has_time_features(self._model))
        result = as_dataset(getattr(self._model, self._method)(data), self._method)
        if any(self._dim not in variable.dims for variable in result.data_vars.values()):
            raise ValueError(
                f"The model's features do not have the dimension {self._dim!r}. Follow one that they have."
            )
        return result

    def _settled(self) -> int:
        """The steps that no append still writes: once the store grows again, the append before has ended."""
        record, length = self._results.record, self._snapshot.length
        seen = record.get("seen", 0)
        settled = seen if length > seen else record.get("settled", 0) if length == seen else 0
        self._results.remember(seen=length, settled=settled)
        return int(settled)

    def _require_same_source(self) -> None:
        last, labels = self.done - 1, self._snapshot.data.variables.get(self._dim)
        same = self.waiting >= 0
        if same and last >= 0 and labels is not None:
            stored = self._results.arrays[str(self._dim)]
            same = np.array_equal(labels[last : last + 1], stored[last:], equal_nan=labels.dtype.kind == "f")
            same &= labels.attrs.get("units") == stored.attrs.get("units")
        if not same:
            raise ValueError(
                f"{self._source} no longer has the {self.done:,} steps of {self._dim!r} that were scored. "
                "It may only be appended to. Choose a new output."
            )
