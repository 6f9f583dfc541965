"""Blocks of rows that can be mapped and reduced, wherever they are stored."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import call
from typing import Any

from dask.delayed import Delayed
from dask.system import CPU_COUNT

from daskdim.blocks.execution import Part, Runner, in_threads, share, task, tree
from daskdim.blocks.source import Source
from daskdim.core.rows import Rows


@dataclass(frozen=True, eq=False)
class Blocks:
    """Tasks that each give `Rows`. Every pass reads them anew, unless `reduce_and_keep` holds some in memory.

    `scratch` holds temporary stores, which last as long as the table. A large chunk is read once for its
    `blocks_in_chunk`. `head_start` holds the rows of the first blocks, until the next pass takes them.
    """

    tasks: Sequence[Delayed]
    runner: Runner
    scratch: tuple[Any, ...] = ()
    blocks_in_chunk: int = 1
    head_start: list[Rows] = field(default_factory=list)

    @staticmethod
    def of(sources: Sequence[Source], progress: bool | None) -> Blocks:
        runner = Runner(sources[0].is_local, progress)
        if runner.local:
            reads = [partial(source.read_rows, window) for source in sources for window in source.windows()]
            return Blocks([task("read", read) for read in reads], runner)
        from daskdim.blocks.chunked import blocks_of, sample_chunks

        parts = [blocks_of(source, runner) for source in sources]
        tasks = [block for own, _ in parts for block in own]
        chunks = sum(math.prod(map(len, sample_chunks(source))) for source in sources)
        return Blocks(tasks, runner, tuple(kept for _, kept in parts), -(-len(tasks) // chunks))

    @staticmethod
    def holding(parts: Sequence[Rows], progress: bool | None) -> Blocks:
        """Rows that are already in memory."""
        cores = -(-CPU_COUNT // len(parts))
        reads = [partial(rows.take, span) for rows in parts for (span,) in Source.of(rows.values).windows(cores=cores)]
        return Blocks([task("read", read) for read in reads], Runner(True, progress))

    def changed(self, name: str, change: Callable[[Rows], Rows]) -> Blocks:
        """The table of each block's rows after `change`."""
        tasks = self._after(0).map(name, call, change)
        return replace(self, tasks=tasks, head_start=in_threads(change, self._take_head_start()))

    def map(self, name: str, kernel: Callable[..., Any], *shared: Any) -> list[Delayed]:
        """`kernel(*shared, rows)` for each block. The shared values reach each worker once."""
        inputs = [share(f"{name}-input", value) for value in shared]
        kept = [share("rows", rows) for rows in self._take_head_start()]
        alone = len(self.tasks) == 1 and self.runner.client is None
        return [task(name, kernel, *inputs, block, alone=alone) for block in (*kept, *self.tasks[len(kept) :])]

    def reduce(
        self, name: str, kernel: Callable[..., Part], merge: Callable[[Sequence[Part]], Part], *shared: Any
    ) -> Part:
        """One pass: map the blocks, and merge the results in a tree."""
        if not self.head_start:
            return self.runner.compute(name, tree(name, merge, self.map(name, kernel, *shared)))
        # The kept blocks go first, so that they are freed before others are read.
        rest = self._after(len(self.head_start))
        first = Blocks.holding(self._take_head_start(), self.runner.progress).reduce(name, kernel, merge, *shared)
        return merge([first, rest.reduce(name, kernel, merge, *shared)])

    def reduce_and_keep(
        self,
        share_kept: float,
        name: str,
        kernel: Callable[..., Part],
        merge: Callable[[Sequence[Part]], Part],
        *shared: Any,
    ) -> tuple[Part, Blocks]:
        """As `reduce`. Also gives the table with about this share of its blocks in memory, where that helps."""
        count = min(len(self.tasks), int(share_kept * len(self.tasks)))
        rest = self._after(count)
        too_few = count < CPU_COUNT * self.blocks_in_chunk  # to busy all cores while they alone are read
        if self.runner.local or self.runner.client is not None or (rest.tasks and too_few):
            return self.reduce(name, kernel, merge, *shared), self
        # The kept blocks go last, so that they do not add to the memory that reading the others takes.
        later = [rest.reduce(name, kernel, merge, *shared)] if rest.tasks else []
        head = replace(self, tasks=self.tasks[:count])
        first, kept = head.reduce(name, partial(_with_rows, kernel), partial(_merge_with_rows, merge), *shared)
        if not later:
            return first, Blocks.holding(kept, self.runner.progress)
        return merge([first, *later]), replace(self, head_start=kept)

    def _after(self, count: int) -> Blocks:
        return replace(self, tasks=self.tasks[count:], head_start=[])

    def _take_head_start(self) -> list[Rows]:
        kept = self.head_start.copy()
        self.head_start.clear()
        return kept


def _with_rows(kernel: Callable[..., Part], *inputs: Any) -> tuple[Part, list[Rows]]:
    return kernel(*inputs), [inputs[-1]]


def _merge_with_rows(
    merge: Callable[[Sequence[Part]], Part], parts: Sequence[tuple[Part, list[Rows]]]
) -> tuple[Part, list[Rows]]:
    return merge([part for part, _ in parts]), [rows for _, kept in parts for rows in kept]
