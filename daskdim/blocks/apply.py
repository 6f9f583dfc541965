"""A function of each row, over a whole source: at once for local arrays, lazily for Dask's."""

from typing import Any

import numpy as np

from daskdim.blocks.execution import in_threads
from daskdim.blocks.source import Source
from daskdim.core.standardiser import RowMap


def apply(name: str, source: Source, row_map: RowMap) -> Any:
    """An array with the source's sample axes, and then those of the map's results."""
    if not source.is_local:
        from daskdim.blocks.lazy import apply_lazily

        return apply_lazily(name, source, row_map)
    windows = source.windows(1 << 12) if row_map.is_costly else source.windows()
    if len(windows) == 1:
        return row_map(source.read(windows[0])).reshape((*source.shape, *row_map.shape))
    out = np.empty((*source.shape, *row_map.shape), row_map.dtype)

    def fill(window: tuple[slice, ...]) -> None:
        out[window] = row_map(source.read(window)).reshape(out[window].shape)

    in_threads(fill, windows)
    return out
