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

from daskdim.kernels.rows import Rows
from daskdim.passes.execution import Part, Runner, in_threads, share, task, tree
from daskdim.passes.source import Source


@dataclass(frozen=True, eq=False)
class Table:
    """Tasks that each give `Rows`. Every pass reads them anew, unless `reduce_and_keep` holds some in memory.

    `scratch` holds temporary stores, which last as long as the table. A large chunk is read once for its
    `blocks_in_chunk`. `head_start` holds the rows of the first blocks, until the next pass takes them.
    """

    blocks: Sequence[Delayed]
    runner: Runner
    scratch: tuple[Any, ...] = ()
    blocks_in_chunk: int = 1
    head_start: list[Rows] = field(default_factory=list)

    @staticmethod
    def of(sources: Sequence[Source], progress: bool | None) -> Table:
        runner = Runner(sources[0].is_local, progress)
        if runner.local:
            reads = [partial(source.read_rows, window) for source in sources for window in source.windows()]
            return Table([task("read", read) for read in reads], runner)
        from daskdim.passes.chunked import blocks_of, sample_chunks

        parts = [blocks_of(source, runner) for source in sources]
        blocks = [block for own, _ in parts for block in own]
        chunks = sum(math.prod(map(len, sample_chunks(source))) for source in sources)
        return Table(blocks, runner, tuple(kept for _, kept in parts), -(-len(blocks) // chunks))

    @staticmethod
    def holding(parts: Sequence[Rows], progress: bool | None) -> Table:
        """Rows that are already in memory."""
        cores = -(-CPU_COUNT // len(parts))
        reads = [partial(rows.take, span) for rows in parts for (span,) in Source.of(rows.values).windows(cores=cores)]
        return Table([task("read", read) for read in reads], Runner(True, progress))

    def changed(self, name: str, change: Callable[[Rows], Rows]) -> Table:
        """The table of each block's rows after `change`."""
        blocks = self._after(0).map(name, call, change)
        return replace(self, blocks=blocks, head_start=in_threads(change, self._take_head_start()))

    def map(self, name: str, kernel: Callable[..., Any], *shared: Any) -> list[Delayed]:
        """`kernel(*shared, rows)` for each block. The shared values reach each worker once."""
        inputs = [share(f"{name}-input", value) for value in shared]
        kept = [share("rows", rows) for rows in self._take_head_start()]
        alone = len(self.blocks) == 1 and self.runner.client is None
        return [task(name, kernel, *inputs, block, alone=alone) for block in (*kept, *self.blocks[len(kept) :])]

    def reduce(
        self, name: str, kernel: Callable[..., Part], merge: Callable[[Sequence[Part]], Part], *shared: Any
    ) -> Part:
        """One pass: map the blocks, and merge the results in a tree."""
        if not self.head_start:
            return self.runner.compute(name, tree(name, merge, self.map(name, kernel, *shared)))
        # The kept blocks go first, so that they are freed before others are read.
        rest = self._after(len(self.head_start))
        first = Table.holding(self._take_head_start(), self.runner.progress).reduce(name, kernel, merge, *shared)
        return merge([first, rest.reduce(name, kernel, merge, *shared)])

    def reduce_and_keep(
        self,
        share_kept: float,
        name: str,
        kernel: Callable[..., Part],
        merge: Callable[[Sequence[Part]], Part],
        *shared: Any,
    ) -> tuple[Part, Table]:
        """As `reduce`. Also gives the table with about this share of its blocks in memory, where that helps."""
        count = min(len(self.blocks), int(share_kept * len(self.blocks)))
        rest = self._after(count)
        too_few = count < CPU_COUNT * self.blocks_in_chunk  # to busy all cores while they alone are read
        if self.runner.local or self.runner.client is not None or (rest.blocks and too_few):
            return self.reduce(name, kernel, merge, *shared), self
        # The kept blocks go last, so that they do not add to the memory that reading the others takes.
        later = [rest.reduce(name, kernel, merge, *shared)] if rest.blocks else []
        head = replace(self, blocks=self.blocks[:count])
        first, kept = head.reduce(name, partial(_with_rows, kernel), partial(_merge_with_rows, merge), *shared)
        if not later:
            return first, Table.holding(kept, self.runner.progress)
        return merge([first, *later]), replace(self, head_start=kept)

    def _after(self, count: int) -> Table:
        return replace(self, blocks=self.blocks[count:], head_start=[])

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
