"""Pictures of models and their results. Needs matplotlib, from the `plot` extra.

Lazy results are reduced chunk by chunk to the picture's resolution, and are never loaded whole.
"""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        "daskdim.plot needs matplotlib. Install it, or daskdim's `plot` extra: pip install '.[plot]' in the checkout."
    ) from error

from daskdim.plot.clusters import centers, criterion
from daskdim.plot.distributions import density, score_distributions
from daskdim.plot.fitted import loadings, spectrum
from daskdim.plot.maps import label_map, score_map

__all__ = ["centers", "criterion", "density", "label_map", "loadings", "score_distributions", "score_map", "spectrum"]
