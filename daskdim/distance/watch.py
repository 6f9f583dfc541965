"""Watches several orders at once, since each one alone is blind in some directions.

A low order misses a small move along a thin axis, and a high one drowns a large move among many thin axes.
The constants were chosen on the sets in docs/evidence-distances.md.
"""

from dataclasses import dataclass, replace

import numpy as np

from daskdim.core.rows import Array, Sized, State
from daskdim.core.spectrum import Spectrum
from daskdim.distance.detector import DistanceOptions
from daskdim.distance.quadratic import Quadratic

ROWS_PER_AXIS = 4  # with fewer, the thin axes are sampling noise, and no higher order is watched
QUANTILES = (0.5, 0.9, 0.999)  # an order's centre, its unit, which outliers seldom reach, and its far tail
HIGHER_GAIN, LOWER_GAIN = 1.25, 0.7  # higher orders catch faults that the main one cannot see; lower ones seldom do
FLAT_ROWS_PER_AXIS = 2  # with fewer, the fitted rows score nearly alike at the higher orders
FLAT_POWER = 0.3  # of the ratio of orders, as the gain of a lower one where the higher ones are flat
KNEE = 3.0  # units above the centre: Gaussian rows pass it once in 10,000
FLAT_KNEE = 1.5  # of those orders, so that a row which stands out even from a flat order still comes first
TAIL_GAIN = 0.15  # beyond the knee, so that noisy bands do not outrank what the main order finds


@dataclass(frozen=True, eq=False)
class Watch(Sized):
    """The highest of the `quadratic`'s scores at its `orders`, each put on the scale of the first, the main one.

    The root of a score is counted in `units` above its `centres`. Beyond its `knees` it counts `slopes` times
    as much.
    """

    quadratic: Quadratic
    orders: Array
    centres: Array
    units: Array
    knees: Array
    slopes: Array

    @staticmethod
    def around(main: Quadratic, order: int, n_rows: int) -> Watch:
        """The `main` score, of this `order`, and the orders 1, 2, 4, ... and the top one, yet to be `calibrated`."""
        top = min(main.spectrum.rank, max(1, n_rows // ROWS_PER_AXIS))
        orders = np.array([order, *sorted({top, *(2**power for power in range(top.bit_length()))} - {order})])
        ones = np.ones(len(orders))
        return Watch(several_orders(main, orders), orders, 0 * ones, ones, ones, ones)

    def calibrated(self, scores: Array, n_fitted: float = np.inf) -> Watch:
        """With the scales that make these `scores` (rows, orders) comparable.

        If they are of the fitted rows themselves, `n_fitted` is their number. Where that is small, the fit has
        absorbed much of what is odd about each, and the more so the higher the order.
        """
        roots = np.sqrt(np.minimum(scores[~np.isnan(scores[:, 0])], np.finfo(np.float32).max), dtype=float)
        centres, highs, tails = np.quantile(roots, QUANTILES, axis=0)
        # Where nearly all rows score alike, the fitted rows' mean score has to give the unit.
        units = np.where(highs - centres > 1e-6 * highs, highs - centres, np.sqrt(self.quadratic.mean_scores))
        reaches = np.maximum((tails - centres) / units, 1)
        gains = np.where(self.orders < self.orders[0], LOWER_GAIN, HIGHER_GAIN)
        knees = np.full(len(gains), KNEE)
        if n_fitted < FLAT_ROWS_PER_AXIS * self.quadratic.spectrum.rank:
            gains = np.maximum(self.orders[0] / self.orders, 1) ** FLAT_POWER
            knees[gains > 1] = FLAT_KNEE
        gains[0] = 1
        return replace(self, centres=centres, units=units / gains, knees=knees, slopes=TAIL_GAIN * reaches[0] / reaches)

    def following(self, main: Quadratic) -> Watch:
        """The same orders and scales around a main score whose baseline has drifted."""
        return replace(self, quadratic=several_orders(main, self.orders))

    def highest(self, scores: Array) -> Array:
        """From the scores at each order (rows, orders)."""
        return self.comparable(scores).max(axis=0)

    def comparable(self, scores: Array) -> Array:
        """The scores (rows, orders) on the main order's scale, as (orders, rows)."""
        centres, units, knees, slopes = np.array([self.centres, self.units, self.knees, self.slopes], scores.dtype)[
            ..., None
        ]
        levels = np.sqrt(scores.T, order="C")
        levels -= centres
        levels /= units
        beyond = np.maximum(levels - knees, 0)
        np.minimum(levels, knees, out=levels)
        levels += np.multiply(beyond, slopes, out=beyond)
        levels *= units[0]
        levels += centres[0]
        np.square(np.maximum(levels, 0, out=levels), out=levels)
        levels[0] = scores[:, 0]
        return levels

    def state(self) -> State:
        """Without the spectrum, which the main score stores."""
        scales = {"centres": self.centres, "units": self.units, "knees": self.knees, "slopes": self.slopes}
        return {"weights": self.quadratic.weights, "orders": self.orders} | scales

    @staticmethod
    def from_state(state: State, spectrum: Spectrum) -> Watch:
        quadratic = Quadratic(spectrum, state["weights"])
        return Watch(quadratic, state["orders"], state["centres"], state["units"], state["knees"], state["slopes"])


def several_orders(main: Quadratic, orders: Array) -> Quadratic:
    """The main score, and then the simplicial ones at the later `orders`, as far as the rank allows."""
    spectrum = main.spectrum
    others = [Quadratic.of(DistanceOptions("simplicial", min(int(k), spectrum.rank)), spectrum)[0] for k in orders[1:]]
    return Quadratic(spectrum, np.column_stack([each.weights for each in (main, *others)]))
