"""Brings an output up to date with a growing source: new steps a batch at a time, and old ones that were filled in."""

import math
import time
from collections.abc import Iterator

import xarray as xr

from daskdim.blocks.execution import on_one_core
from daskdim.streams.blanks import Batch, Doubt, Holes
from daskdim.streams.drift import Baseline, with_earlier_answers
from daskdim.streams.fingerprints import with_fingerprint
from daskdim.streams.methods import reach_of
from daskdim.streams.request import Request
from daskdim.streams.resuming import open_output, require_same_source

REVISIT_SECONDS = 5.0  # that one look may spend on holes that are still blank: little beside cron's shortest period
REVISIT_SHARE = 0.05  # of a waiting follower's time, so that it hardly loads the store

_VOUCH = (
    "If they are real data, have the producer count its complete steps in an attribute and name it in "
    "`ready` (--ready), or pass finished=True (--finished) while no append is under way."
)


class Follower:
    """Creates the output, or resumes it if the request and the source are those that began it."""

    def __init__(self, request: Request) -> None:
        self._request, self._dim = request, request.dim
        self._doubt: Doubt | None = None
        self._next_revisit = 0.0
        self._checked_length: int | None = None
        self._source = request.look()
        self._baseline = None
        if request.half_life is not None:
            self._baseline = Baseline.of(request.model, request.method, request.half_life, self._source)
        empty = request.no_results(self._source, self._baseline)
        self._output = open_output(request, self._source, empty)
        if self._baseline is not None and (checkpoint := self._output.checkpoint()):
            self._baseline = self._baseline.restored(checkpoint)

    @property
    def done(self) -> int:
        return self._output.length

    @property
    def waiting(self) -> int:
        return self._source.length - self.done

    def why_waiting(self) -> str | None:
        """The reason that the last steps have no results, where it may be the user's to mend."""
        ready = self._request.ready
        held = f"{self.waiting:,} steps of {self._request.source}, from step {self.done:,}, wait"
        if self._doubt is not None:
            return (
                f"{held} for the next append: {self._doubt.variable!r} holds fill values there, "
                f"as it would while an append is unfinished. {_VOUCH}"
            )
        if self.waiting and ready is not None and self._source.announced(ready) is None:
            return f"{held} for the attribute {ready!r}, which the store does not have."
        return None

    def catch_up(self) -> Iterator[int]:
        """Score what is complete or was filled in, and yield the number of new steps after each write."""
        request, source = self._request, self._request.look()
        self._source = source
        revisits = bool(Holes.of(self._output.record).runs) and time.monotonic() >= self._next_revisit
        if revisits or source.length != self._checked_length:
            require_same_source(source, self._output)
            self._checked_length = source.length
        settled = self._settled()
        if revisits:
            yield from self._revisit_holes()
        limit = source.length if request.ready is None else source.announced(request.ready) or 0
        while (start := self.done) < limit:
            # A store that is being waited for is read a chunk at a time.
            end = source.batch_end(start) if self._doubt is None else source.chunk_end(start)
            batch = Batch.read(source, start, min(limit, end))
            self._doubt = doubt = batch.first_doubt(settled) if request.ready is None and not request.finished else None
            if doubt is None or doubt.step > start:
                self._append(batch if doubt is None else batch.until(doubt.step))
                yield self.done - start
            elif doubt.lasting:
                raise ValueError(
                    f"At step {start:,} of {request.source}, {doubt.variable!r} holds only its fill value "
                    f"{source.fill(doubt.variable)}, as a failed append leaves it. Write that step. {_VOUCH}"
                )
            else:
                return

    def _append(self, batch: Batch) -> None:
        record = self._output.record
        facts = with_fingerprint(record, batch)
        if self._request.ready is None:
            facts |= Holes.of(record).after(batch).facts()
        if self._baseline is None:
            self._output.write(*self._affected_by(batch), **facts)
            return
        part = batch.widened(self._baseline.first_needed(batch.start, batch.stop), batch.stop)
        # A block's products are small, and on a busy machine BLAS's threads would mostly wait for one another.
        results, baseline = on_one_core(self._baseline.followed, self._request.decoded(part), self._request.method)
        if baseline is not self._baseline:
            facts |= self._output.new_checkpoint(baseline.to_bytes())
        new = results.isel({self._dim: slice(batch.start - batch.stop, None)})
        self._output.write(batch.start, self._request.labelled(new, batch.data), **facts)
        self._baseline = baseline

    def _revisit_holes(self) -> Iterator[int]:
        """The newest come first. If time runs out, the next look goes on from there."""
        record, source, wasted, stamps = self._output.record, self._source, 0.0, {}
        holes, resume_at = Holes.of(record), record.get("revisit_from") or math.inf
        for run in sorted(holes.runs, key=lambda run: (run.start >= resume_at, -run.start)):
            began, stamp = time.monotonic(), source.stamp(run.start, run.stop)
            if stamp is None or stamp != run.stamp:
                batch = Batch.read(source, run.start, run.stop)
                if (stamp and run.stamp) or holes.excess(batch).sum() != run.excess:
                    self._score_again(batch, stamp)
                    yield 0
                    continue
                stamps[run.start] = stamp
            if (wasted := wasted + time.monotonic() - began) > REVISIT_SECONDS and not self._request.finished:
                self._output.remember(revisit_from=run.start)
                break
        if stamps:
            self._output.remember(**Holes.of(self._output.record).stamped(stamps).facts())
        self._next_revisit = time.monotonic() + wasted / REVISIT_SHARE

    def _score_again(self, batch: Batch, stamp: str | None) -> None:
        start, results = self._affected_by(batch)
        if self._baseline is not None:
            stored = self._output.read(list(results.data_vars), batch.start, batch.stop)
            results = with_earlier_answers(results, stored, self._dim)
        self._output.write(start, results, **Holes.of(self._output.record).seen_in(batch, stamp).facts())

    def _affected_by(self, batch: Batch) -> tuple[int, xr.Dataset]:
        """The first of the steps whose results depend on the batch, and those results, as on all steps so far."""
        reach, length = reach_of(self._request.model).get(self._dim, 0), max(self.done, batch.stop)
        start, stop = max(0, batch.start - reach), min(batch.stop + reach, length)
        first, last = max(0, start - reach), min(stop + reach, length)
        results = self._request.results(batch.widened(first, last), self._baseline)
        return start, results.isel({self._dim: slice(start - first, stop - first)})

    def _settled(self) -> int:
        """The steps that no append still writes: once the store grows again, the append before has ended."""
        record, length = self._output.record, self._source.length
        seen = record.get("seen", 0)
        settled = seen if length > seen else record.get("settled", 0) if length == seen else 0
        self._output.remember(seen=length, settled=settled)
        return int(settled)
