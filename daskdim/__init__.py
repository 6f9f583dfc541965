"""Projections, outlier scores and clusters for gridded archives of any size.

Importing the package registers the `.dim` accessor on xarray's Dataset and DataArray.
"""

from daskdim.accessor import DimAccessor
from daskdim.models.clustering import Clustering, fit_clusters
from daskdim.models.distance import Distance
from daskdim.models.distance_fit import fit_distance
from daskdim.models.fitting import FitOptions
from daskdim.models.loading import load
from daskdim.models.projection import Projection, fit_projection
from daskdim.streams.chunks import stream
from daskdim.streams.following import Followed, follow
from daskdim.verbs import cluster, outliers, project, score

__version__ = "0.1.0"

__all__ = [
    "Clustering",
    "DimAccessor",
    "Distance",
    "FitOptions",
    "Followed",
    "Projection",
    "cluster",
    "fit_clusters",
    "fit_distance",
    "fit_projection",
    "follow",
    "load",
    "outliers",
    "project",
    "score",
    "stream",
]
