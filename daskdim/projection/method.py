"""What a projection method is given and gives back.

A new method is a module of this package that follows `Solver`, and its name in `Method`.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, Protocol, cast

from daskdim.core.rows import Array
from daskdim.neighbours.exact import NO_WINDOW, TimeWindow
from daskdim.projection.grid import Grid
from daskdim.survey.survey import Survey

if TYPE_CHECKING:
    from daskdim.model.fitting import FitInput
    from daskdim.projection.nndim.information import Estimator
    from daskdim.projection.nndim.plan import Queries, Search

Method = Literal["nndim", "pca", "discriminant", "lpp", "mnf"]


@dataclass(frozen=True)
class ProjectionOptions:
    """The user's choices, and the `grid` that the samples lie on.

    At least `rank` directions are wanted. Rows within the time `window` are not each other's nearest neighbours.
    """

    grid: Grid
    rank: int = 0
    estimator: Estimator = "robust"
    n_neighbors: int | None = None
    queries: Queries = "auto"
    neighbors: Search = "auto"
    window: TimeWindow = NO_WINDOW


@dataclass(frozen=True, eq=False)
class Axes:
    """Descending `eigenvalues` (r), and their `directions` (coordinates, r) in the survey's coordinates.

    The directions are orthonormal, or give uncorrelated components, or both.
    """

    eigenvalues: Array
    directions: Array
    are_orthonormal: bool = False
    are_uncorrelated: bool = True
    report: dict[str, Any] = field(default_factory=dict)
    information: Array | None = None


class Solver(Protocol):
    """The module of a method."""

    EIGENVALUE: str  # what an eigenvalue measures, to label a plot
    SEEKS_NEIGHBOURS: bool  # whether it searches for nearest rows, and so is misled by persistence

    def take_survey(self, given: FitInput, options: ProjectionOptions) -> Survey:
        """Refuse what cannot work, and then make the first pass."""

    def find_axes(self, survey: Survey, options: ProjectionOptions) -> Axes:
        """Solve the method's eigenproblem, with any further passes."""


def solver_of(method: Method) -> Solver:
    return cast(Solver, import_module(f"daskdim.projection.{method}"))
