"""Blocks of rows that can be mapped and reduced, wherever they are stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from dask.delayed import Delayed

from daskdim.kernels.rows import Rows
from daskdim.passes.execution import Runner, share, task, tree
from daskdim.passes.source import Source

Part = TypeVar("Part")


@dataclass(frozen=True, eq=False)
class Table:
    """Tasks that each give `Rows`. Every pass reads them anew, unless `keeping` holds some in memory.

    `scratch` holds temporary stores, which last as long as the table. Each pass takes one of the
    `head_starts`, if any are left: the first blocks, in memory.
    """

    blocks: Sequence[Delayed]
    runner: Runner
    scratch: tuple[Any, ...] = ()
    head_starts: list[Table] = field(default_factory=list)

    @staticmethod
    def of(sources: Sequence[Source], progress: bool | None) -> Table:
        runner = Runner(sources[0].is_local, progress)
        if runner.local:
            reads = [partial(source.read_rows, window) for source in sources for window in source.windows()]
            return Table([task("read", read) for read in reads], runner)
        from daskdim.passes.chunked import blocks_of

        parts = [blocks_of(source, runner) for source in sources]
        return Table([block for blocks, _ in parts for block in blocks], runner, tuple(kept for _, kept in parts))

    @staticmethod
    def holding(rows: Rows, progress: bool | None) -> Table:
        """Rows that are already in memory."""
        windows = Source.of(rows.values).windows()
        return Table([task("read", partial(rows.take, span)) for (span,) in windows], Runner(True, progress))

    def keeping(self, share_kept: float) -> Table:
        """The same table, with about this share of its blocks read now, for the next two passes."""
        count = len(self.blocks) if share_kept >= 1 else int(share_kept * len(self.blocks))
        if count == 0 or self.runner.local or self.runner.client is not None:
            return self
        read = replace(self, blocks=self.blocks[:count]).reduce("read", lambda rows: [rows], _chained)
        kept = Table([share("rows", rows) for rows in read], Runner(True, self.runner.progress))
        return kept if count >= len(self.blocks) else replace(self, head_starts=[kept, kept])

    def map(self, name: str, kernel: Callable[..., Any], *shared: Any) -> list[Delayed]:
        """`kernel(*shared, rows)` for each block. The shared values reach each worker once."""
        inputs = [share(f"{name}-input", value) for value in shared]
        alone = len(self.blocks) == 1 and self.runner.client is None
        return [task(name, kernel, *inputs, block, alone=alone) for block in self.blocks]

    def reduce(
        self, name: str, kernel: Callable[..., Part], merge: Callable[[Sequence[Part]], Part], *shared: Any
    ) -> Part:
        """One pass: map the blocks, and merge the results in a tree."""
        if not self.head_starts:
            return self.runner.compute(name, tree(name, merge, self.map(name, kernel, *shared)))
        # The kept blocks go first, so that their last use frees them before others are read.
        rest = replace(self, blocks=self.blocks[len(self.head_starts[-1].blocks) :], head_starts=[])
        return merge(
            [self.head_starts.pop().reduce(name, kernel, merge, *shared), rest.reduce(name, kernel, merge, *shared)]
        )


def _chained(parts: Sequence[list[Rows]]) -> list[Rows]:
    return [rows for part in parts for rows in part]
