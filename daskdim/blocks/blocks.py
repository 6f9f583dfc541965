"""Blocks of rows that can be mapped and reduced, wherever they are stored."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import Any, Protocol

from dask.delayed import Delayed
from dask.system import CPU_COUNT

from daskdim.blocks.execution import Runner, share, shared_value, task
from daskdim.blocks.source import Block, Source
from daskdim.core.rows import Rows, spans

BATCH_CHUNKS = 1 << 14  # in one graph. A task takes some 10 kB in the client and the scheduler together.
LONGEST_RUN = 32  # blocks that one task takes in turn: some 20 s, which is what a lost worker then costs


class BlockList(Protocol):
    """Blocks that may be made only when a slice of them is asked for."""

    def __len__(self) -> int: ...

    def __getitem__(self, span: slice, /) -> list[Block]: ...


@dataclass(eq=False)
class Blocks:
    """The blocks of the `lists`, one list after another. Every pass reads them anew, but for those that are `kept`.

    `kept` holds the rows of the first blocks, from `reduce_and_keep` until a pass is told to `release` them.
    Each block's rows go through the `changes`. A block is made of about `chunks_in_block` chunks.
    """

    lists: Sequence[BlockList]
    runner: Runner
    chunks_in_block: float = 1
    changes: tuple[Callable[[Rows], Rows], ...] = ()
    kept: list[Rows] = field(default_factory=list)

    @staticmethod
    def of(sources: Sequence[Source], progress: bool | None) -> Blocks:
        runner = Runner(sources[0].is_local, progress)
        if runner.local:
            reads = [partial(source.read_rows, window) for source in sources for window in source.windows()]
            return Blocks([list(map(Block, reads))], runner)
        from daskdim.blocks.chunked import ChunkedBlocks

        lists = [ChunkedBlocks.of(source, runner) for source in sources]
        return Blocks(lists, runner, sum(each.n_chunks for each in lists) / sum(map(len, lists)))

    @staticmethod
    def holding(parts: Sequence[Rows], progress: bool | None) -> Blocks:
        """Rows that are already in memory."""
        cores = -(-CPU_COUNT // len(parts))
        reads = [partial(rows.take, span) for rows in parts for (span,) in Source.of(rows.values).windows(cores=cores)]
        return Blocks([list(map(Block, reads))], Runner(True, progress))

    def __len__(self) -> int:
        return sum(map(len, self.lists))

    def changed(self, name: str, change: Callable[[Rows], Rows]) -> Blocks:
        """Each block's rows after `change`."""
        return replace(self, changes=(*self.changes, change))

    def map(self, name: str, kernel: Callable[..., Any], *shared: Any) -> list[Delayed]:
        """`kernel(*shared, rows)` for each block. The shared values reach each worker once."""
        return self._map(name, kernel, self._shared(name, shared), slice(0, len(self)))

    def reduce[Part](
        self,
        name: str,
        kernel: Callable[..., Part],
        merge: Callable[[Sequence[Part]], Part],
        *shared: Any,
        release: bool = False,
    ) -> Part:
        """One pass: map the blocks, and merge the results in a tree.

        With `release`, the kept rows go first, and are freed before other blocks are read.
        """
        inputs, first = self._shared(name, shared), len(self.kept) if release else 0
        parts = [self._reduce(name, kernel, merge, inputs, 0, first)] if first else []
        del self.kept[:first]
        parts.append(self._reduce(name, kernel, merge, inputs, first, len(self)))
        return merge(parts) if first else parts[0]

    def reduce_and_keep[Part](
        self,
        share_kept: float,
        name: str,
        kernel: Callable[..., Part],
        merge: Callable[[Sequence[Part]], Part],
        *shared: Any,
    ) -> tuple[Part, Blocks]:
        """As `reduce`. Also gives these blocks with about this share of them in memory, where that helps."""
        count = min(len(self), int(share_kept * len(self)))
        too_few = count < min(len(self), CPU_COUNT * math.ceil(1 / self.chunks_in_block))  # to busy all cores
        if self.runner.local or self.runner.client is not None or too_few or self.changes:
            return self.reduce(name, kernel, merge, *shared), self
        # The kept blocks go last, so that they do not add to the memory that reading the others takes.
        inputs = self._shared(name, shared)
        later = [self._reduce(name, kernel, merge, inputs, count, len(self))] if count < len(self) else []
        with_rows = partial(_with_rows, kernel), partial(_merge_with_rows, merge)
        first, kept = self._reduce(name, *with_rows, inputs, 0, count)
        if not later:
            return first, Blocks.holding(kept, self.runner.progress)
        return merge([first, *later]), replace(self, kept=kept)

    def reduce_in_runs[Part](
        self, name: str, kernel: Callable[..., Part], merge: Callable[[Sequence[Part]], Part], *shared: Any
    ) -> Part:
        """As `reduce`, for large results: those of a run of blocks are merged where they are made."""
        inputs, fold = self.runner.share(f"{name}-input", shared), partial(_fold, kernel, merge)
        return self.runner.reduce(
            name, merge, ([task(name, fold, inputs, run) for run in runs] for runs in self.runs())
        )

    def runs(self) -> Iterator[list[Delayed]]:
        """In batches, tasks that each give an iterable over the rows of several blocks, which are read one by one.

        A task that takes such a run can carry what it learns from block to block. There is a run for each thread,
        or more where they would be too long. Blocks that need other tasks' results each make a run of their own.
        """
        for span in self._batches(0, len(self)):
            blocks = self._blocks(span)
            if not all(block.stands_alone for block in blocks):
                yield [task("read", partial(_read_as_run, block.read, self.changes), *block.needs) for block in blocks]
                continue
            reads = [partial(_read, block.read, self.changes, *map(shared_value, block.needs)) for block in blocks]
            threads = self.runner.threads
            count = min(len(reads), threads * math.ceil(len(reads) / (threads * LONGEST_RUN)))
            yield [share("run", _Run(reads[first::count])) for first in range(count)]

    def _shared(self, name: str, values: Sequence[Any]) -> Delayed:
        return self.runner.share(f"{name}-input", (self.changes, *values))

    def _batches(self, start: int, stop: int) -> Iterator[slice]:
        """Spans of blocks whose graphs are of bounded size, so that the number of chunks sets no limit."""
        step = max(self.runner.threads, int(BATCH_CHUNKS / self.chunks_in_block))
        if stop - start > step:
            # Where one block needs much of the archive, as anomalies from a lazy mean do, each batch would read that.
            (block,) = self._blocks(slice(stop - 1, stop))
            step = stop if any(len(need.dask) > BATCH_CHUNKS for need in block.needs) else step
        return spans(start, stop, step)

    def _blocks(self, span: slice) -> list[Block]:
        blocks = [Block(partial(Rows.take, rows, slice(None))) for rows in self.kept[span]]
        start, stop = span.start + len(blocks), span.stop
        for own in self.lists:
            if max(start, 0) < min(stop, len(own)):
                blocks += own[max(start, 0) : stop]
            start, stop = start - len(own), stop - len(own)
        return blocks

    def _map(self, name: str, kernel: Callable[..., Any], inputs: Delayed, span: slice) -> list[Delayed]:
        alone = len(self) == 1 and self.runner.client is None
        calls = [(partial(_read_and_apply, kernel, block.read), block.needs) for block in self._blocks(span)]
        return [task(name, call, inputs, *needs, alone=alone) for call, needs in calls]

    def _reduce[Part](
        self,
        name: str,
        kernel: Callable[..., Part],
        merge: Callable[[Sequence[Part]], Part],
        inputs: Delayed,
        start: int,
        stop: int,
    ) -> Part:
        batches = (self._map(name, kernel, inputs, span) for span in self._batches(start, stop))
        return self.runner.reduce(name, merge, batches)


@dataclass(frozen=True)
class _Run:
    reads: Sequence[Callable[[], Rows]]

    def __iter__(self) -> Iterator[Rows]:
        return (read() for read in self.reads)


def _read(read: Callable[..., Rows], changes: Sequence[Callable[[Rows], Rows]], *needs: Any) -> Rows:
    rows = read(*needs)
    for change in changes:
        rows = change(rows)
    return rows


def _read_and_apply[Part](
    kernel: Callable[..., Part], read: Callable[..., Rows], inputs: Sequence[Any], *needs: Any
) -> Part:
    """One task does both, so that a block never travels between workers."""
    changes, *shared = inputs
    return kernel(*shared, _read(read, changes, *needs))


def _read_as_run(read: Callable[..., Rows], changes: Sequence[Callable[[Rows], Rows]], *needs: Any) -> list[Rows]:
    return [_read(read, changes, *needs)]


def _fold[Part](
    kernel: Callable[..., Part], merge: Callable[[Sequence[Part]], Part], shared: Sequence[Any], run: Iterable[Rows]
) -> Part:
    return reduce(lambda total, part: merge([total, part]), map(partial(kernel, *shared), run))


def _with_rows[Part](kernel: Callable[..., Part], *inputs: Any) -> tuple[Part, list[Rows]]:
    return kernel(*inputs), [inputs[-1]]


def _merge_with_rows[Part](
    merge: Callable[[Sequence[Part]], Part], parts: Sequence[tuple[Part, list[Rows]]]
) -> tuple[Part, list[Rows]]:
    return merge([part for part, _ in parts]), [rows for _, kept in parts for rows in kept]
