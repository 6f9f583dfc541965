"""How long a series remembers its past.

In a smooth series a row's nearest neighbours are the adjacent time steps. Their tiny steps would pass for structure.
"""

from dataclasses import dataclass

import numpy as np

from daskdim.core.rows import Array, Sized, State
from daskdim.neighbours.exact import NO_WINDOW, TimeWindow
from daskdim.projection.grid import Line
from daskdim.survey.survey import Survey

FORGOTTEN = 0.2  # the correlation that ends the window; on red noise, the eigenvalues fall no further beyond it
LONGEST_WINDOW = 0.1  # of the record; a longer one leaves all rows the same few neighbours, and raises them again
LAG_GROWTH = 1.25  # from one lag that is tried to the next
FEWEST_PAIRS = 16  # for a correlation; a sample of a huge archive has few rows that are close in time
MOST_PAIRS = 4096  # these give a correlation to within 0.02
CHANCE = 3  # standard errors by which a correlation must exceed 0 to count


@dataclass(frozen=True, eq=False)
class Persistence(Sized):
    """The `window` within which rows are not neighbours, and each principal component's lag-1 `correlations`."""

    window: TimeWindow = NO_WINDOW
    correlations: Array | None = None

    @staticmethod
    def of(survey: Survey, time: Line | None) -> Persistence:
        """From the pairs of sampled rows that are at one place, at ever longer lags."""
        if time is None:
            return Persistence()
        variances, axes = survey.spectrum.eigenvalues, survey.spectrum.axes
        freedom = variances.sum() ** 2 / (variances**2).sum()
        longest, lag, steps, correlations = int(LONGEST_WINDOW * time.length), 1, 0, None
        while lag <= longest:
            last = min(int(lag * LAG_GROWTH), longest)
            earlier, later = _pairs(survey, time, lag, last)
            if len(earlier) >= FEWEST_PAIRS:
                overall = _correlation(earlier.ravel(), later.ravel())
                if correlations is None and overall > CHANCE / np.sqrt(len(earlier) * freedom):
                    correlations = _correlation(earlier @ axes, later @ axes)
                    correlations = correlations if lag == 1 else correlations.clip(0) ** (2 / (lag + last))
                if correlations is None or overall < FORGOTTEN:
                    break
                steps = last
            lag = last + 1
        if correlations is None:
            return Persistence()
        return Persistence(TimeWindow(time.stride, time.length, steps), correlations)

    def independent_share(self, variances: Array) -> float:
        """How much a row tells about a covariance with these principal `variances`, beside an independent one.

        This is Bartlett's (1935) effective sample size for the variance of an AR(1) series.
        """
        if self.correlations is None:
            return 1.0
        square = float(np.average(self.correlations, weights=variances)) ** 2
        return (1 - square) / (1 + square)

    def state(self) -> State:
        return {"window": list(self.window), "correlations": self.correlations}

    @staticmethod
    def from_state(state: State) -> Persistence:
        return Persistence(TimeWindow(*state["window"]), state["correlations"])


def _pairs(survey: Survey, time: Line, least: int, most: int) -> tuple[Array, Array]:
    """The coordinates of sampled rows, and of those from `least` to `most` steps after them."""
    pairs = time.pairs(survey.sample.positions, least, most)
    chosen = np.argsort(pairs[0])[:MOST_PAIRS]  # the sample is in random order
    earlier, later = (survey.standardiser.encode_rows(survey.sample.take(end[chosen]), float).values for end in pairs)
    return earlier, later


def _correlation(earlier: Array, later: Array) -> Array:
    """Of centred values, along the first axis."""
    squares = (earlier**2 + later**2).sum(axis=0)
    return 2 * (earlier * later).sum(axis=0) / np.maximum(squares, np.finfo(float).tiny)
