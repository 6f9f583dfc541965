"""The simplicial distance for any exponent delta, from sampled simplices.

The volume of the simplex on x and k rows is the volume of its base, times the distance from x to the
base's affine hull, over k. So each base is factored once, and the distances are matrix products.
"""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from daskdim.core.rows import Array, Rows, Sized, State, tiles
from daskdim.distance.detector import Baseline, DistanceOptions, Facts, RequireMemory
from daskdim.distance.quadratic import Quadratic

VERTEX_ROWS = 32_768  # the sample from which simplices take their vertices: about as many as the default ones have
CALIBRATION_ROWS = 4096  # their mean score is made 1, which sets the scale to about 2%


@dataclass(frozen=True, eq=False)
class Hulls(Sized):
    """Affine hulls: orthonormal `directions` (s, k - 1, p), the `feet` (s, p) nearest 0, and `shares` in P."""

    directions: Array
    feet: Array
    shares: Array

    @staticmethod
    def of(vertices: Array, subsets: Array, weights: Array, delta: float) -> Hulls:
        count, order = subsets.shape
        directions, logs = np.empty((count, order - 1, vertices.shape[1])), np.empty(count)
        for tile in tiles(count, order * vertices.shape[1]):
            corners = vertices[subsets[tile]]
            edges = corners[:, 1:] - corners[:, :1]
            basis, triangle = np.linalg.qr(edges.transpose(0, 2, 1))
            heights = np.abs(np.diagonal(triangle, axis1=1, axis2=2))
            heights = np.where(heights > 1e-12 * np.linalg.norm(corners, axis=2).max(axis=1, keepdims=True), heights, 0)
            with np.errstate(divide="ignore"):  # a flat base has no volume
                logs[tile] = delta * np.log(heights).sum(axis=1)
            directions[tile] = basis.transpose(0, 2, 1)
        logs += np.log(weights)[subsets].sum(axis=1)
        if not np.isfinite(logs).any():
            raise ValueError(f"Every sampled simplex of order {order} is flat. Lower `order` or raise `n_simplices`.")
        shares, anchors = np.exp(logs - logs.max()), vertices[subsets[:, 0]]
        feet = anchors - np.einsum("sk,skp->sp", np.einsum("skp,sp->sk", directions, anchors), directions)
        return Hulls(directions, feet, shares / shares.sum())

    def mean_power(self, points: Array, delta: float) -> Array:
        """P(x), up to a constant factor, computed in the points' own precision."""
        terms, shares = self._in_float32 if points.dtype == np.float32 else self._terms
        lengths = np.vecdot(points, points)
        columns = np.vstack([points.T, np.ones_like(lengths)])
        # A point on a hull is left with rounding, which a small exponent would magnify.
        rounding = lengths * (1e-6 if points.dtype == np.float32 else 1e-13)
        total = np.zeros(len(points))
        for tile in tiles(len(terms), terms.shape[1] * len(points), least=4):
            products = (terms[tile].reshape(-1, len(columns)) @ columns).reshape(-1, terms.shape[1], len(points))
            squares = products[:, 0] + lengths
            squares -= np.einsum("skn,skn->sn", products[:, 1:], products[:, 1:])
            squares[squares < rounding] = 0
            squares **= delta / 2
            total += shares[tile] @ squares
        return total

    @cached_property
    def _terms(self) -> tuple[Array, Array]:
        """Applied to (x, 1), each hull's rows give |x - foot|^2 - |x|^2, and then x along its directions."""
        count, height, width = self.directions.shape
        terms = np.zeros((count, height + 1, width + 1))
        terms[:, 0, :-1], terms[:, 0, -1] = -2 * self.feet, np.vecdot(self.feet, self.feet)
        terms[:, 1:, :-1] = self.directions
        return terms, self.shares

    @cached_property
    def _in_float32(self) -> tuple[Array, ...]:
        return tuple(array.astype(np.float32) for array in self._terms)

    def log_power_and_slope(self, point: Array, delta: float) -> tuple[float, Array]:
        along = self.directions @ point
        steps = point - self.feet - np.einsum("sk,skp->sp", along, self.directions)
        squares = np.maximum(np.vecdot(steps, steps), 1e-30)
        terms = self.shares * squares ** (delta / 2)
        return float(np.log(terms.sum())), delta * (terms / squares) @ steps / terms.sum()


@dataclass(frozen=True, eq=False)
class Simplices(Sized):
    """(c * (P(x) / P(centre) - 1)) ** (2 / delta), for bases that are `subsets` (s, k) of the `vertices`.

    The vertices are in units of `unit`, which keeps their powers finite.
    """

    vertices: Array
    weights: Array
    subsets: Array
    delta: float
    unit: float
    centre: Array
    factor: float = 1.0

    tile_elements: ClassVar[int] = 1 << 15

    @staticmethod
    def plan(options: DistanceOptions, n_rows: int, width: int, require_memory: RequireMemory) -> int:
        order = 1 if options.order == "auto" else options.order
        require_memory(
            20 * options.n_simplices * (order + 2) * (width + 3),  # in float64 twice, and in float32
            f"Holding {options.n_simplices:,} simplices of order {order} in {width:,} dimensions",
            "Lower `order` or `n_simplices`.",
        )
        return VERTEX_ROWS

    @staticmethod
    def fit(options: DistanceOptions, baseline: Baseline) -> tuple[Simplices, Facts]:
        spectrum, sample = baseline.spectrum, baseline.sample
        quadratic, facts = Quadratic.of(options, spectrum)
        order, rank = facts["order"], spectrum.rank
        Simplices.plan(replace(options, order=order), len(sample), sample.values.shape[1], baseline.require_memory)
        steps = spectrum.axes[:, :rank] / np.sqrt(quadratic.weights[:rank])
        model = Simplices.of(sample, order, options.delta, options.n_simplices, baseline.seed, steps)
        kept = {key: facts[key] for key in ("metric", "order", "delta", "rank")}
        return model, kept | {"n_simplices": len(model.subsets)}

    @staticmethod
    def of(sample: Rows, order: int, delta: float, count: int, seed: int, steps: Array) -> Simplices:
        """From a uniform sample. `steps` (p, p) are directions along which P bends about equally."""
        from scipy.optimize import minimize

        chosen, subsets = np.unique(_subsets(len(sample), order, count, seed), return_inverse=True)
        vertices = sample.take(chosen)
        unit = float(np.sqrt(np.vecdot(sample.values, sample.values).mean()))
        model = Simplices(
            vertices.values / unit, vertices.weights_or_ones(), subsets, delta, unit, np.zeros(len(steps))
        )
        hulls, steps = model._hulls, steps / unit

        def objective(moves: Array) -> tuple[float, Array]:
            value, slope = hulls.log_power_and_slope(steps @ moves, delta)
            return value, slope @ steps

        options = {"ftol": 1e-15, "gtol": 1e-10, "maxiter": 300}
        best = minimize(objective, np.zeros(steps.shape[1]), jac=True, method="L-BFGS-B", options=options)
        model = replace(model, centre=steps @ best.x)
        vars(model)["_hulls"] = hulls
        rows = sample.take(slice(CALIBRATION_ROWS))
        scores = np.concatenate([model(rows.values[tile]) for tile in tiles(len(rows), 1, elements=512)])
        mean = float(np.average(scores, weights=rows.weights))
        if not 0 < mean < np.inf:
            raise ValueError(
                f"No fitted row scores above the centre at delta={delta} and order {order}, with {len(sample):,} rows. "
                "Lower `order`, or choose a delta of 1 or more."
            )
        model = replace(model, factor=1 / mean)
        vars(model)["_hulls"] = hulls
        return model

    def state(self) -> State:
        return {
            "vertices": self.vertices,
            "weights": self.weights,
            "subsets": self.subsets,
            "delta": self.delta,
            "unit": self.unit,
            "centre": self.centre,
            "factor": self.factor,
        }

    @staticmethod
    def from_state(state: State) -> Simplices:
        return Simplices(
            state["vertices"],
            state["weights"],
            state["subsets"],
            state["delta"],
            state["unit"],
            state["centre"],
            state["factor"],
        )

    def __call__(self, coordinates: Array) -> Array:
        excess = self._hulls.mean_power(coordinates / self.unit, self.delta) / self._least_power - 1
        return self.factor * np.fmin(np.maximum(excess, 0), np.inf) ** (2 / self.delta)  # only overflow gives NaN

    def precision(self, dtype: np.dtype) -> np.dtype:
        """float32 for float32 rows, unless the hulls pass so near the rows that its rounding would show."""
        mild = 1 <= self.delta <= 4 and 1e-10 < self.unit < 1e10 and self._least_power ** (2 / self.delta) > 0.01
        return dtype if mild else np.dtype(float)

    @cached_property
    def _hulls(self) -> Hulls:
        return Hulls.of(self.vertices, self.subsets, self.weights, self.delta)

    @cached_property
    def _least_power(self) -> float:
        return float(self._hulls.mean_power(self.centre[None], self.delta)[0])


def _subsets(n_rows: int, order: int, count: int, seed: int) -> Array:
    """`count` random subsets of the rows, or all subsets where there are no more."""
    if math.comb(n_rows, order) <= count:
        return np.array(list(itertools.combinations(range(n_rows), order)))
    generator = np.random.default_rng(seed)
    # Whole shuffles use every row equally often, which is more accurate than independent draws.
    per_shuffle = n_rows // order
    shuffles = [generator.permutation(n_rows)[: per_shuffle * order] for _ in range(-(-count // per_shuffle))]
    return np.concatenate(shuffles).reshape(-1, order)[:count]
