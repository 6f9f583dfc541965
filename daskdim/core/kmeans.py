"""Lloyd's iteration for plain K-means, which the cells search and the clustering's starts share."""

from collections.abc import Callable

import numpy as np

from daskdim.core.rows import Array


def lloyd(
    points: Array, weights: Array, centres: Array, assign: Callable[[Array], Array], iterations: int
) -> tuple[Array, Array]:
    """The centres and the points' labels. `assign` labels the points from centres. An empty centre stays put."""
    from scipy.sparse import csc_array

    centres, labels = centres.copy(), assign(centres)
    for _ in range(iterations):
        members = csc_array((weights, labels, np.arange(len(points) + 1)), (len(centres), len(points)))
        totals = np.bincount(labels, weights, len(centres))[:, None]
        np.divide(members @ points, totals, out=centres, where=totals > 0)
        labels, previous = assign(centres), labels
        if np.array_equal(labels, previous):
            break
    return centres, labels
