"""Blocks of rows that can be mapped and reduced, wherever they are stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from dask.delayed import Delayed

from daskdim.kernels.rows import Rows
from daskdim.passes.execution import Runner, share, task, tree
from daskdim.passes.source import Source

Part = TypeVar("Part")


@dataclass(frozen=True, eq=False)
class Table:
    """Tasks that each give `Rows`. Every pass reads them anew, so that none stays in memory.

    `scratch` holds temporary stores, which last as long as the table.
    """

    blocks: Sequence[Delayed]
    runner: Runner
    scratch: tuple[Any, ...] = ()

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

    def kept_in_memory(self) -> Table:
        """The same blocks, read now and not again."""
        blocks = self.reduce("read", lambda rows: [rows], lambda parts: [rows for part in parts for rows in part])
        return Table([share("rows", rows) for rows in blocks], Runner(True, self.runner.progress))

    def map(self, name: str, kernel: Callable[..., Any], *shared: Any) -> list[Delayed]:
        """`kernel(*shared, rows)` for each block. The shared values reach each worker once."""
        inputs = [share(f"{name}-input", value) for value in shared]
        alone = len(self.blocks) == 1 and self.runner.client is None
        return [task(name, kernel, *inputs, block, alone=alone) for block in self.blocks]

    def reduce(
        self, name: str, kernel: Callable[..., Part], merge: Callable[[Sequence[Part]], Part], *shared: Any
    ) -> Part:
        """One pass: map the blocks, and merge the results in a tree."""
        return self.runner.compute(name, tree(name, merge, self.map(name, kernel, *shared)))
