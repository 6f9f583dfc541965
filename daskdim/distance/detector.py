"""What a detector is: a rule that is fitted to rows and then scores rows.

A new one is a class with the methods of `Detector`, and a line in `metrics.DETECTORS`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from daskdim.core import arguments
from daskdim.core.axis_weights import Order
from daskdim.core.rows import Array, Rows, State
from daskdim.core.spectrum import Spectrum

Facts = dict[str, Any]
ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]
RequireMemory = Callable[[float, str, str], None]  # the bytes needed, what needs them, and the fix


@dataclass(frozen=True)
class DistanceOptions:
    """The arguments of `fit_distance` that define the score."""

    name: str
    order: Order = "auto"
    delta: float = 2.0
    n_simplices: int = 10_000
    n_neighbors: int = 10
    max_reference: int = 1_000_000

    def checked(self) -> DistanceOptions:
        options = DistanceOptions(
            self.name,
            arguments.count("order", self.order, "auto"),
            arguments.between("delta", self.delta, 0, np.inf),
            arguments.count("n_simplices", self.n_simplices),
            arguments.count("n_neighbors", self.n_neighbors),
            arguments.count("max_reference", self.max_reference, least=4),
        )
        if options.delta != 2 and options.name != "simplicial":
            raise ValueError(f"delta belongs to metric='simplicial'. Leave it at 2 for {options.name!r}.")
        if options.order != "auto" and not options.has_orders:
            raise ValueError(f"metric={options.name!r} has no order. Leave it at 'auto'.")
        return options

    @property
    def has_orders(self) -> bool:
        return self.name in ("simplicial", "minimal_variance")

    @property
    def is_automatic(self) -> bool:
        """Whether the user left the order open, so that a fit for detection may trim, and watch several."""
        return self.has_orders and self.order == "auto" and self.delta == 2

    def state(self) -> State:
        return {
            "name": self.name,
            "order": self.order,
            "delta": self.delta,
            "n_simplices": self.n_simplices,
            "n_neighbors": self.n_neighbors,
            "max_reference": self.max_reference,
        }

    @staticmethod
    def from_state(state: State) -> DistanceOptions:
        return DistanceOptions(**state)


@dataclass(frozen=True, eq=False)
class Baseline:
    """What a detector is fitted to: the `spectrum` of all rows, and a uniform `sample` of their coordinates.

    The fit may spread its work over the cores with `parallel_map`.
    """

    spectrum: Spectrum
    sample: Rows
    seed: int
    parallel_map: ParallelMap
    require_memory: RequireMemory


class Detector(Protocol):
    """Scores the coordinates of rows, about `tile_elements` values at a time. No score is negative or NaN."""

    tile_elements: ClassVar[int]

    @staticmethod
    def plan(options: DistanceOptions, n_rows: int, width: int, require_memory: RequireMemory) -> int:
        """How many sampled rows the fit needs. It is asked before any data is read, and may refuse the job."""

    @staticmethod
    def fit(options: DistanceOptions, baseline: Baseline) -> tuple[Detector, Facts]:
        """The detector, and what the report says of it."""

    def __call__(self, coordinates: Array) -> Array: ...

    def precision(self, dtype: np.dtype) -> np.dtype:
        """The type in which to compute, for rows of this type."""

    def state(self) -> State: ...

    @staticmethod
    def from_state(state: State) -> Detector: ...
