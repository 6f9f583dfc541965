"""The nnDIM projection: from nearest neighbours to the information matrix, and on to its axes."""

from daskdim.projection.nndim.estimate import EIGENVALUE, SEEKS_NEIGHBOURS, find_axes, take_survey

__all__ = ["EIGENVALUE", "SEEKS_NEIGHBOURS", "find_axes", "take_survey"]
