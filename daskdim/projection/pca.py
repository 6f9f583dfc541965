"""Principal components, or EOFs: the directions of most variance."""

import numpy as np

from daskdim.core.rows import Array
from daskdim.model.fitting import FitInput
from daskdim.projection.method import Axes, ProjectionOptions
from daskdim.projection.nndim.information import principal_range
from daskdim.survey.survey import Survey

EIGENVALUE = "variance"
SEEKS_NEIGHBOURS = False


def take_survey(given: FitInput, options: ProjectionOptions) -> Survey:
    return given.survey(residual=False, rank=options.rank)


def find_axes(survey: Survey, options: ProjectionOptions) -> Axes:
    return Axes(*principal_range(survey.spectrum), are_orthonormal=True)


def north_errors(variances: Array, n_rows: int) -> Array:
    """Each eigenvalue's sampling error, after North, Bell, Cahalan and Moeng (1982)."""
    return variances * np.sqrt(2 / n_rows)


def count_distinct(variances: Array, n_rows: int) -> int:
    """How many leading eigenvalues each exceed the next by more than their sampling error."""
    is_distinct = -np.diff(variances, append=0) > north_errors(variances, n_rows)
    return int(np.cumprod(is_distinct).sum())
