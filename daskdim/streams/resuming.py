"""Opens a follower's output, and refuses to go on with another model, source or setting than began it."""

from collections.abc import Hashable
from typing import NoReturn

import numpy as np
import xarray as xr

from daskdim.core.rows import Array
from daskdim.distance.model import Distance
from daskdim.model.base import Model
from daskdim.streams.blanks import Batch, Hole, Holes, is_fill, joined
from daskdim.streams.fingerprints import has_fingerprints, with_fingerprint
from daskdim.streams.output import Output
from daskdim.streams.request import Request
from daskdim.streams.source import Snapshot

RECORD_VERSION = 2  # release 0.1 recorded none
COMPARED_BYTES = 1 << 22  # of steps that are scored again at each end of an output: thousands of samples, in one read
# Results repeat to within these shares of a typical one, also under other chunks or another BLAS.
ROUNDING = {np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-7}


def open_output(request: Request, source: Snapshot, empty: xr.Dataset) -> Output:
    """`empty` holds the results for no steps. Nothing is written to an output that is refused."""
    model = request.model._identity
    settings = {"method": request.method, "dimension": str(request.dim), "half_life": request.half_life}
    output = Output(request.output, request.dim, empty, settings | {"model": model, "version": RECORD_VERSION})
    record = output.record
    if record.get("version", 1) > RECORD_VERSION:
        raise ValueError(f"{request.output} was written by a newer release. Upgrade daskdim.")
    # Release 0.1 knew a model by its encoding, so the same fit has another identity now, unless it was saved then.
    is_old, is_known = "version" not in record, model in (record["model"], record.get("refitted"))
    if not is_known and not is_old and "refitted" not in record:
        _refuse(output, "model")
    for key, value in settings.items():
        if record.get(key) != value:
            _refuse(output, f"{key} ({record.get(key)}, not {value})")
    output.require_variables(empty)
    if is_old or not is_known:
        _require_same_steps(source, output)
        _require_same_results(request, source, output, empty, is_known)
        if is_old:
            _upgrade(source, output, list(empty.data_vars))
        output.remember(refitted=model, version=RECORD_VERSION)
    output.finish_last_write()
    return output


def require_same_source(source: Snapshot, output: Output) -> None:
    _require_same_steps(source, output)
    if (now := source.stamp(0, 1)) is None or now != output.record.get("stamp"):
        if not has_fingerprints(source, output.record):
            _refuse(output, f"source: {source.location} has other values at steps that were scored")
        output.remember(stamp=now)


def _refuse(output: Output, difference: str) -> NoReturn:
    raise ValueError(
        f"{output.location} was begun with a different {difference}. Resume with that one, or choose a new output."
    )


def _require_same_steps(source: Snapshot, output: Output) -> None:
    """The last scored step must still have its label, unless that was not written yet."""
    length, labels = output.length, source.data.variables.get(source.dim)
    is_same = source.length >= length
    if is_same and length and labels is not None:
        now = labels[length - 1 : length].to_numpy()
        then = output.read([source.dim], length - 1, length).variables[source.dim].to_numpy()
        was_blank = length > 1 and bool(is_fill(then, source.fill(source.dim)).all())
        is_same = was_blank or np.array_equal(now, then, equal_nan=labels.dtype.kind == "f")
        is_same &= labels.attrs.get("units") == output.arrays[str(source.dim)].attrs.get("units")
    if not is_same:
        raise ValueError(
            f"{source.location} no longer has the {length:,} steps of {source.dim!r} that were scored. "
            "It may only be appended to. Choose a new output."
        )


def _require_same_results(
    request: Request, source: Snapshot, output: Output, empty: xr.Dataset, model_is_known: bool
) -> None:
    """Scores the first and the last stored steps again."""
    for name, variable in empty.data_vars.items():
        old, new = output.arrays[str(name)].attrs.get("threshold", 0), variable.attrs.get("threshold", 0)
        if not np.isclose(old, new, rtol=ROUNDING[np.dtype(np.float32)], atol=0):
            _refuse(output, f"model, whose threshold was {old:.6g}{_as_released(request.model)}")
    verdicts = {
        _agree(output.read(list(empty.data_vars), *span), request.results(source.steps(*span)).compute())
        for span in _ends(source, output.length)
    }
    if False in verdicts or (verdicts == {None} and not model_is_known):
        _refuse(output, "source" if model_is_known else "model or source")


def _as_released(model: Model) -> str:
    """Advice for a detector that may differ only by today's defaults."""
    if not isinstance(model, Distance) or model._watch is None:
        return ""
    return f" (release 0.1 fitted as you would now with order={model.order} and trim=0)"


def _ends(source: Snapshot, length: int) -> list[tuple[int, int]]:
    count = min(length, max(1, COMPARED_BYTES // source.step_bytes))
    return [(start, start + count) for start in sorted({0, length - count}) if count]


def _agree(stored: xr.Dataset, again: xr.Dataset) -> bool | None:
    """Whether steps that were scored again came out as before, or None if they had no results to compare.

    Some may have had gaps that were filled since. So it is enough for most scores to agree, as none of another
    model's or source's do. Flags and clusters agree by chance, so where there are no scores, all must.
    """
    scores = [name for name, variable in stored.data_vars.items() if variable.dtype.kind == "f"]
    verdicts = []
    for name in scores or stored.data_vars:
        old, new = stored[name].to_numpy(), again[name].transpose(*stored[name].dims).to_numpy()
        answered = _has_answer(old)
        old, new = old[answered], new[answered]
        if old.size and scores:
            rounding = ROUNDING[old.dtype]
            verdicts.append(np.isclose(new, old, rounding, rounding * np.median(np.abs(old))).mean() > 0.5)
        elif old.size:
            verdicts.append(np.array_equal(new, old))
    return all(verdicts) if verdicts else None


def _has_answer(values: Array) -> Array:
    """Scores are NaN where there is none, and clusters -1. Flags do not show it."""
    return ~np.isnan(values) if values.dtype.kind == "f" else values != -1


def _upgrade(source: Snapshot, output: Output, names: list[Hashable]) -> None:
    """Gives an output of release 0.1 what the record holds today. Its steps without any result count as holes."""
    output.define_every_chunk()
    record = output.record
    for span in _ends(source, output.length):
        batch = Batch.read(source, *span)
        record |= with_fingerprint(record, batch) | Holes().after(batch).facts()
    runs: list[Hole] = []
    start = 0
    while start < output.length:
        stop = min(source.batch_end(start), output.length)
        answered = xr.Variable((source.dim,), np.zeros(stop - start, bool))
        for variable in output.read(names, start, stop).variables.values():
            others = [dim for dim in variable.dims if dim != source.dim]
            if variable.dtype != bool:
                answered |= variable.copy(data=_has_answer(variable.data)).any(others)
        if len(steps := np.flatnonzero(~answered.data)):
            runs.append(Hole(start + int(steps[0]), start + int(steps[-1]) + 1))
        start = stop
    output.remember(**record | Holes(joined(runs, source), record.get("usual_blanks")).facts())
