"""A sample of a grid that keeps neighbours together: small patches, drawn so that the chunks do not matter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Rows, scramble, tiles
from daskdim.core.windows import box_sums

# A patch holds a window, within these bounds. The first is 8 x 8 on an image: a thousand separate places in a sample.
PATCH_SAMPLES = (64, 400)
MOST_CELLS_PER_ROW = 8  # where masks leave the patches nearly empty, fewer rows are drawn, to bound the memory


@dataclass(frozen=True)
class Tiling:
    """Cuts a grid into patches. For each axis: its stride in the positions, its size, a patch's side, and the reach."""

    strides: tuple[int, ...]
    shape: tuple[int, ...]
    sides: tuple[int, ...]
    reach: tuple[int, ...]

    @staticmethod
    def of(strides: Sequence[int], shape: Sequence[int], reach: Sequence[int], is_whole: bool) -> Tiling:
        """Patches that extend along the window's axes alone, or the whole grid as one."""
        # In the order of the positions, so that the order in which the dimensions are stored does not matter.
        strides, shape, reach = zip(*sorted(zip(strides, shape, reach), reverse=True))
        sides = list(shape) if is_whole else [1] * len(shape)
        while math.prod(sides) < np.clip(math.prod(2.0 * half + 1 for half in reach), *PATCH_SAMPLES):
            growing = [axis for axis, side in enumerate(sides) if reach[axis] and side < shape[axis]]
            if not growing:
                break
            sides[min(growing, key=sides.__getitem__)] += 1
        return Tiling(tuple(strides), tuple(shape), tuple(sides), tuple(reach))

    def locate(self, positions: Array) -> tuple[Array, Array]:
        """The number of each position's patch, and of its cell within the patch."""
        patches, cells = np.zeros_like(positions), np.zeros_like(positions)
        for stride, size, side in zip(self.strides, self.shape, self.sides):
            patch, cell = np.divmod(positions // stride % size, side)
            patches, cells = patches * -(-size // side) + patch, cells * side + cell
        return patches, cells

    def draw(self, share: float, seed: int, rows: Rows) -> Rows:
        """The rows that lie in a `share` of the patches."""
        return rows if share >= 1 else rows.take(scramble(self.locate(rows.positions)[0], seed) < share * 2.0**64)


@dataclass(frozen=True, eq=False)
class Patches:
    """Where rows lie in an array of `shape` (patches, *sides), as flat `slots`, and the window's `reach` in it."""

    slots: Array
    shape: tuple[int, ...]
    reach: tuple[int, ...]

    @staticmethod
    def of(rows: Rows, tiling: Tiling, wanted: int, seed: int) -> tuple[Rows, Patches]:
        """The rows in random order, and their places. About `wanted` rows were drawn."""
        rows = rows.take(np.argsort(scramble(rows.positions, seed)))
        numbers, cells = tiling.locate(rows.positions)
        patches, volume = np.unique(scramble(numbers, seed), return_inverse=True)[1], math.prod(tiling.sides)
        kept = patches < max(1, MOST_CELLS_PER_ROW * wanted // volume)
        shape = (int(patches[kept].max(initial=0)) + 1, *tiling.sides)
        return rows.take(kept), Patches((patches * volume + cells)[kept], shape, (0, *tiling.reach))

    @property
    def window_size(self) -> int:
        """The most samples that a window holds within a patch."""
        return math.prod(min(2 * half + 1, side) for half, side in zip(self.reach, self.shape))

    def sums(self, values: Array, most_reach: int | None = None) -> Array:
        """For `values` (k, rows), their sums over each row's window, cut to `most_reach`."""
        reach = [0, *(half if most_reach is None else min(half, most_reach) for half in self.reach)]
        sums, cells = np.empty_like(values), math.prod(self.shape)
        for tile in tiles(len(values), cells):
            grid = np.zeros((len(values[tile]), cells), values.dtype)
            grid[:, self.slots] = values[tile]
            boxes = box_sums(grid.reshape(-1, *self.shape), reach, [0] * len(reach))
            sums[tile] = boxes.reshape(-1, cells).take(self.slots, axis=1)
        return sums

    def means(self, values: Array, most_reach: int) -> Array:
        """For `values` (rows, k), their means over each row's window, cut to `most_reach`."""
        counts = self.sums(np.ones((1, len(values))), most_reach)
        return np.ascontiguousarray((self.sums(values.T, most_reach) / counts).T)
