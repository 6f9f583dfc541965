"""The eigenvalue that a method reaches on Gaussian data, which has no structure.

It depends on the size, the spectrum and the persistence of the data, and no formula gives it. So the method is run
on surrogates that have all three.
"""

from dataclasses import dataclass, replace

import numpy as np

from daskdim.blocks.execution import on_one_core
from daskdim.blocks.source import Source
from daskdim.core.rows import Array, Sized, State
from daskdim.core.spectrum import EPSILON, Scaling, descending_eigh
from daskdim.neighbours.exact import TimeWindow
from daskdim.projection.grid import Grid, Line
from daskdim.projection.method import Method, ProjectionOptions, solver_of
from daskdim.projection.nndim.information import Estimator, principal_range
from daskdim.projection.persistence import LONGEST_WINDOW, Persistence
from daskdim.survey.route import take_survey
from daskdim.survey.survey import Survey, SurveyOptions

# Surrogates only resemble the data. On red noise of many shapes, these two give about 1 false alarm in 100.
CONFIDENCE, ALLOWANCE = 0.997, 1.1
MOST_ROWS = 3000  # of a surrogate, for speed; more rows would give a lower level, so the error is on the safe side
MOST_DIRECTIONS = 512  # likewise; with more, the rows are cut in proportion
DRAWS, FEWER_DRAWS = 24, 8  # the fewer for more than `MANY_VALUES`, where they vary little and take long
MANY_VALUES = 200_000
WIDE_SHARE = 0.5  # with this many directions for each row, the components of a series are waves, and not AR(1)


@dataclass(frozen=True, eq=False)
class Surrogates(Sized):
    """Gaussian data like that of a fit: `n_rows` rows of `n_features`, with these principal `variances`.

    For a wide series they are made from the `series` itself, in principal coordinates.
    """

    n_rows: int
    n_features: int
    variances: Array
    persistence: Persistence
    series: Array | None
    estimator: Estimator
    n_neighbors: int | None

    @staticmethod
    def of(survey: Survey, persistence: Persistence, options: ProjectionOptions) -> Surrogates:
        """At a size that is quick to fit, with no more rows for each direction or feature than the data has."""
        variances, principal = principal_range(survey.spectrum)
        rank, correlations, series = len(variances), persistence.correlations, None
        kept = np.linspace(0, rank - 1, min(rank, MOST_DIRECTIONS)).round().astype(int)
        weights = survey.sample.weights_or_ones() / survey.sample.weights_or_ones().max()
        effective = int(survey.n_rows * weights.mean() ** 2 / (weights**2).mean())  # Kish's effective sample size
        n_rows = min(MOST_ROWS, max(len(kept) + 1, effective * len(kept) // rank))
        if correlations is not None:
            persistence = replace(persistence, correlations=correlations[kept])
        if options.grid.time is not None and correlations is not None and rank >= WIDE_SHARE * survey.n_rows:
            start = np.argsort(options.grid.time.keys(survey.sample.positions))[:n_rows]
            series = survey.standardiser.encode_rows(survey.sample.take(start), float).values @ principal
            if rank > MOST_DIRECTIONS:
                series -= series.mean(axis=0)
                squares, scores = on_one_core(descending_eigh, series @ series.T)
                series = (scores * np.sqrt(squares.clip(0)))[:, :MOST_DIRECTIONS]
        n_features = survey.n_varying * len(kept) // rank
        return Surrogates(
            n_rows, n_features, variances[kept], persistence, series, options.estimator, options.n_neighbors
        )

    def level(self, method: Method, seed: int) -> float:
        """A bound on the leading eigenvalue of one more surrogate, whose logarithm is taken to be normal."""
        from scipy.special import stdtrit

        rng = np.random.default_rng(seed)
        draws = FEWER_DRAWS if self.n_rows * len(self.variances) > MANY_VALUES else DRAWS
        peaks = np.log([self._leading_eigenvalue(method, rng) for _ in range(draws)])
        margin = stdtrit(draws - 1, CONFIDENCE) * np.sqrt(1 + 1 / draws)
        return float(ALLOWANCE * np.exp(peaks.mean() + margin * peaks.std(ddof=1)))

    def _draw(self, length: int, rng: np.random.Generator) -> Array:
        """Rows with exactly the data's covariance: a draw from it would spread its spectrum a second time."""
        if self.series is not None:
            from scipy.fft import dct, idct

            # Random signs on the waves keep all that is linear. Cosines, unlike Fourier's waves, do not join the ends.
            return np.asarray(idct(dct(self.series, axis=0) * rng.choice((-1, 1), (self.n_rows, 1)), axis=0))
        noise = rng.standard_normal((self.n_rows, len(self.variances)))
        scores = np.linalg.qr(_red_noise(noise, self.persistence.correlations, length))[0]
        return np.asarray(scores * np.sqrt(self.variances * self.n_rows))

    def _leading_eigenvalue(self, method: Method, rng: np.random.Generator) -> float:
        rank, length = len(self.variances), min(self.persistence.window.length, self.n_rows)
        window = TimeWindow(1, length, min(self.persistence.window.steps, int(LONGEST_WINDOW * length)))
        source = Source.of(on_one_core(self._draw, length, rng))
        scaling = Scaling(False, np.ones(rank), np.full(rank, EPSILON))
        survey = take_survey(source, SurveyOptions(scaling, "raise", 0, False, sample_size=self.n_rows, residual=False))
        grid = Grid((Line("row", 1, self.n_rows),))
        options = ProjectionOptions(grid, estimator=self.estimator, n_neighbors=self.n_neighbors, window=window)
        return float(solver_of(method).find_axes(replace(survey, n_varying=self.n_features), options).eigenvalues[0])

    def state(self) -> State:
        return vars(self) | {"persistence": self.persistence.state()}

    @staticmethod
    def from_state(state: State) -> Surrogates:
        return replace(Surrogates(**state), persistence=Persistence.from_state(state["persistence"]))


def _red_noise(noise: Array, correlations: Array | None, length: int) -> Array:
    """Centred AR(1) series from white `noise`, one after the other, each of this `length`."""
    if correlations is not None:
        # A short record understates its persistence by this much (Kendall, 1954).
        correlations = np.minimum(correlations + (1 + 3 * correlations) / len(noise), 1).clip(-1)
        renewal = np.sqrt(np.maximum(1 - correlations**2, 1 / len(noise) ** 2))
        for step in range(1, length):
            now = noise[step::length]
            now[:] = renewal * now + correlations * noise[step - 1 :: length][: len(now)]
    return noise - noise.mean(axis=0)
