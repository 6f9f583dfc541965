"""Opens a saved model of any kind."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from daskdim.kernels.frame import Frame
from daskdim.kernels.local_scores import LocalScore
from daskdim.kernels.moments import Moments
from daskdim.kernels.partition import Cluster, Partition
from daskdim.kernels.quadratic import Quadratic
from daskdim.kernels.simplices import Simplices
from daskdim.kernels.spectrum import Scaling, Spectrum
from daskdim.models import storage
from daskdim.models.clustering import Clustering
from daskdim.models.distance import Distance
from daskdim.models.layout import Field, Layout
from daskdim.models.metrics import Metric
from daskdim.models.projection import Projection

# A file can name these classes and no others.
STORED_CLASSES = (
    *(Projection, Distance, Layout, Field, Frame),
    *(Metric, Quadratic, Simplices, LocalScore, Moments, Scaling, Spectrum),
    *(Clustering, Partition, Cluster),
)


def load(path: storage.Location, storage_options: Mapping[str, Any] | None = None) -> Any:
    """Open a model that `save` wrote.

    Args:
        path: A file path or an fsspec URL.
        storage_options: Passed to fsspec.

    Returns:
        The `Projection`, `Distance` or `Clustering`.

    Raises:
        ValueError: If the file is damaged, is not a model, or comes from a newer release.
    """
    return storage.load(path, storage_options, STORED_CLASSES)
