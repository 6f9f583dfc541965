"""Applies a model to a zarr store as it grows."""

from __future__ import annotations

import math
import time
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from daskdim.blocks.execution import progress_bar
from daskdim.core import arguments
from daskdim.io.locations import Location, PathOrStore
from daskdim.io.replacing import sole_writer
from daskdim.model.base import Model
from daskdim.streams.methods import MethodName, stored_method_name

if TYPE_CHECKING:
    from daskdim.streams.catch_up import Follower

PATIENCE_SECONDS = 60.0  # steps that wait for longer are probably not part of an append under way


@dataclass(frozen=True)
class Followed:
    """How far `follow` came, in steps along the followed dimension.

    Attributes:
        new: The steps that this call scored.
        total: The steps in the output.
        waiting: The source's further steps, which are not known to be complete.
    """

    new: int
    total: int
    waiting: int


def follow(
    model: Model,
    source: PathOrStore,
    output: PathOrStore,
    dim: Hashable,
    *,
    method: MethodName | None = None,
    half_life: float | None = None,
    ready: str | None = None,
    finished: bool = False,
    wait: float = 0,
    poll: float = 1,
    storage_options: Mapping[str, Any] | None = None,
    progress: bool | None = None,
) -> Followed:
    """Apply a model to the steps that a zarr store has gained, and append the results to another.

    The output is the same however often this is called and wherever it is killed. It never shows a step
    before all its results are written.

    The producer makes one append at a time, and never changes or removes a value. By default, a step that
    holds fill values where an unfinished append would leave them waits until they are overwritten or the
    next append begins. If it is still blank then, it is remembered, and scored again once it is filled.
    If the producer writes out of order, use `ready`.

    Args:
        model: A `Projection`, `Distance` or `Clustering`. To resume, it must be the one that began the output.
        source: The growing zarr store: a path, an fsspec URL or a store object. It may move between calls.
        output: The zarr store of results, which the first call creates.
        dim: The sample dimension along which the source grows.
        method: The model's method to call. By default `transform`, `predict`, or `score`, and `outliers`
            for a model with a threshold.
        half_life: Lets a distance's baseline and threshold follow slow drift: a step's weight halves for every
            so many steps after it. Flagged samples are not learnt from. The output also holds each step's
            `threshold`.
        ready: The name of an attribute of the source's group, which the producer sets to the number of
            complete steps after each append. Those steps are then taken as they are.
        finished: Take all steps as they are, since no append is under way and none has failed.
        wait: Return once there has been nothing to score for this many seconds. `math.inf` never returns.
        poll: The seconds between looks at the source.
        storage_options: Passed to fsspec, for whichever of the two stores is a URL.
        progress: Whether to show progress. By default, for long work on a terminal or in a notebook.

    Raises:
        ValueError: If the output was begun with another model or source, the source has lost steps, or a step
            holds fill values that would pass for numbers and that no append is going to replace.
        FileExistsError: If `output` holds anything else.
    """
    from daskdim.streams.catch_up import Follower  # loads zarr
    from daskdim.streams.request import Request

    name = stored_method_name(model, method)
    poll = arguments.between("poll", poll, 0, math.inf)
    wait = wait if wait == 0 else arguments.between("wait", wait, 0, math.inf, or_high=True)
    if arguments.flag("finished", finished) and (wait or ready is not None):
        raise ValueError("`finished` says that nothing more is being written. Leave out `wait` and `ready`.")
    half_life = None if half_life is None else arguments.between("half_life", half_life, 0, math.inf)
    origin, target = Location.of(source, storage_options), Location.of(output, storage_options)
    request = Request(model, name, origin, target, dim, ready, finished, half_life)
    with origin.hiding_secrets(), target.hiding_secrets():
        request.check()
        with sole_writer(target):
            return _keep_up(Follower(request), wait, poll, progress)


def _keep_up(follower: Follower, wait: float, poll: float, progress: bool | None) -> Followed:
    with progress_bar("follow", "step", progress) as bar:
        first, last_scored, warned = follower.done, time.monotonic(), False
        while True:
            for count in follower.catch_up():
                bar.update(count)
                last_scored, warned = time.monotonic(), False
            idle = time.monotonic() - last_scored
            if not warned and idle >= min(wait, PATIENCE_SECONDS) and (reason := follower.why_waiting()):
                warnings.warn(reason, stacklevel=3)
                warned = True
            if idle >= wait:
                return Followed(follower.done - first, follower.done, follower.waiting)
            time.sleep(min(poll, wait - idle))
