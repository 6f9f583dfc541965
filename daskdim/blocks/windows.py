"""A function of each sample and its neighbours on the grid, whichever blocks they are in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.system import CPU_COUNT
from numpy.typing import DTypeLike

from daskdim.blocks.apply import apply
from daskdim.blocks.execution import in_threads, new_key, on_one_core, share
from daskdim.blocks.source import BLOCK_ELEMENTS, Source, largest_block, split, windows_of
from daskdim.core.rows import Array, Sized
from daskdim.core.standardiser import RowMap

PATCH_ELEMENTS = 1 << 22  # of reduced rows. A function makes several copies, which together are about one block
THICK, THIN = 16, 4  # a patch's width in halos: with these, the halos add an eighth and a half to the work


@dataclass(frozen=True, eq=False)
class WindowMap(Sized):
    """A `function` of the samples within `halo` of each sample, along each sample axis.

    `function(patch, origin, core)` gets a part of the grid (*grid, numbers), which it must not change, the index
    of its first sample in the whole grid, and the slices of it that are no halo. It gives the results in that
    core (*core, *shape), and treats the patch's edges as the grid's.

    The patch holds about `patch_elements` results of the `row_map`, or raw rows without one. Blocks wait in
    memory for their neighbours, so it pays to reduce each row to a few numbers first.
    """

    row_map: RowMap | None
    function: Callable[[Array, tuple[int, ...], tuple[slice, ...]], Array]
    halo: tuple[int, ...]
    dtype: DTypeLike
    shape: tuple[int, ...] = ()
    patch_elements: int = PATCH_ELEMENTS


def apply_windows(name: str, source: Source, window_map: WindowMap) -> Any:
    """As `apply`: at once for local arrays, and lazily, in the input's sample chunks, for Dask's."""
    row_map = window_map.row_map
    halo = tuple(min(half, max(0, size - 1)) for half, size in zip(window_map.halo, source.shape, strict=True))
    limit = max(1, window_map.patch_elements // (source.n_features if row_map is None else row_map.shape[0]))
    if not source.is_local:
        return _apply_lazily(name, source, window_map, halo, limit)
    out = np.empty((*source.shape, *window_map.shape), window_map.dtype)

    def fill(window: tuple[slice, ...]) -> None:
        outer = _with_halo(window, halo, source.shape)
        rows = source.read(outer) if row_map is None else row_map(source.read(outer))
        patch = rows.reshape((*(span.stop - span.start for span in outer), -1))
        out[window] = _on_patch(window_map.function, patch, window, outer)

    for_each_core = max(1 << 14, -(-source.n_samples // CPU_COUNT))
    limit = min(limit, for_each_core, max(1, BLOCK_ELEMENTS // source.n_features))
    if out.size:
        in_threads(fill, list(windows_of(_patch_chunks([(size,) for size in source.shape], halo, limit))))
    return out


def _apply_lazily(name: str, source: Source, window_map: WindowMap, halo: tuple[int, ...], limit: int) -> Any:
    import dask.array as da

    from daskdim.blocks.chunked import Grid, sample_chunks, whole_rows
    from daskdim.blocks.overlap import overlapped

    ndim, given = len(halo), sample_chunks(source)
    if source.n_samples == 0:
        return da.empty((*source.shape, *window_map.shape), dtype=window_map.dtype, chunks=(*given, *window_map.shape))
    if window_map.row_map is None:
        rows = da.concatenate([whole_rows(array, given).astype(source.dtype) for array in source.arrays], axis=-1)
    else:
        rows = apply(f"{name}-rows", source, window_map.row_map)
    chunks = _patch_chunks(given, halo, max(limit, BLOCK_ELEMENTS // rows.shape[-1]))
    patches = rows.rechunk((*chunks, -1))
    if depth := {axis: half for axis, half in enumerate(halo) if half and len(chunks[axis]) > 1}:
        patches = overlapped(patches, depth)
    trailing = window_map.shape or (1,)  # in place of the patches' last axis, which Dask would copy to drop it
    results = da.map_blocks(
        _PatchMap(Grid(tuple(chunks)).window, halo, source.shape, limit, window_map.dtype, trailing),
        patches,
        share("window-function", window_map.function),
        name=new_key(name),
        chunks=(*chunks, *((size,) for size in trailing)),
        new_axis=range(ndim + 1, ndim + len(trailing)),
        meta=np.empty((0,) * (ndim + len(trailing)), window_map.dtype),
    )
    return (results if window_map.shape else results[..., 0]).rechunk((*given, *window_map.shape))


@dataclass(frozen=True)
class _PatchMap:
    """Takes a block with its halo through the function, in patches of about `limit` samples."""

    window_of: Callable[[Sequence[int]], tuple[slice, ...]]
    halo: tuple[int, ...]
    grid_shape: tuple[int, ...]
    limit: int
    dtype: DTypeLike
    trailing: tuple[int, ...]

    def __call__(self, block: Array, function: Callable[..., Array], block_id: Sequence[int] = ()) -> Array:
        window, block = self.window_of(block_id), np.ma.filled(block, np.nan)
        shape, corner = [span.stop - span.start for span in window], [span.start for span in window]
        first = [-span.start for span in _with_halo(window, self.halo, self.grid_shape)]
        out = np.empty((*shape, *self.trailing), self.dtype)
        for part in windows_of(_patch_chunks([(size,) for size in shape], self.halo, self.limit)):
            inner = _moved(part, corner)
            outer = _with_halo(inner, self.halo, self.grid_shape)
            results = on_one_core(_on_patch, function, block[_moved(outer, first)], inner, outer)
            out[part] = results.reshape(out[part].shape)
        return out


def _moved(window: Sequence[slice], steps: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(span.start + step, span.stop + step) for span, step in zip(window, steps))


def _with_halo(window: Sequence[slice], halo: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(
        slice(max(0, span.start - half), min(size, span.stop + half)) for span, half, size in zip(window, halo, shape)
    )


def _on_patch(function: Callable[..., Array], patch: Array, window: Sequence[slice], outer: Sequence[slice]) -> Array:
    """The results in `window`, from the patch over `outer`."""
    origin = tuple(span.start for span in outer)
    return function(patch, origin, _moved(window, [-first for first in origin]))


def _patch_chunks(chunks: Sequence[Sequence[int]], halo: Sequence[int], limit: int) -> list[tuple[int, ...]]:
    """Chunks of about `limit` samples at most, as far as each can stay several halos wide."""
    result = [_at_least(sizes, max(1, THIN * half // 2)) for sizes, half in zip(chunks, halo)]
    for halos in (THICK, THIN):
        for axis, half in enumerate(halo):
            if (largest := largest_block(result)) > 1.5 * limit:
                longest = max(1, halos * half, max(result[axis]) * limit // largest)
                result[axis] = _at_least(split([result[axis]], longest)[0], max(1, half))
    return result


def _at_least(sizes: Sequence[int], least: int) -> tuple[int, ...]:
    """Join neighbouring chunks until each has this size."""
    joined = [0]
    for size in sizes:
        if joined[-1] < least:
            joined[-1] += size
        else:
            joined.append(size)
    if len(joined) > 1 and joined[-1] < least:
        joined[-2:] = [sum(joined[-2:])]
    return tuple(joined)
