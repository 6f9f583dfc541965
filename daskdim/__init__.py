"""Projections, outlier scores and clusters for gridded archives of any size.

Importing the package registers the `.dim` accessor on xarray's Dataset and DataArray.
"""

from daskdim.api import DimAccessor, load
from daskdim.clustering.fit import cluster, fit_clusters
from daskdim.clustering.model import Clustering
from daskdim.distance.fit import fit_distance, outliers, score
from daskdim.distance.model import Distance
from daskdim.io.rasters import to_raster
from daskdim.model.base import LeftOutWarning
from daskdim.model.fitting import FitOptions
from daskdim.projection.fit import fit_projection, project
from daskdim.projection.model import Projection
from daskdim.streams.follow import Followed, follow
from daskdim.streams.stream import stream

__version__ = "0.2.0"

__all__ = [
    "Clustering",
    "DimAccessor",
    "Distance",
    "FitOptions",
    "Followed",
    "LeftOutWarning",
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
    "to_raster",
]
