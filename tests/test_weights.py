import literal
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from daskdim.core.axis_weights import metric_weights


@pytest.mark.parametrize("case", literal.REFERENCE["weights"], ids=lambda case: f"{case['name']}-{case['order']}")
def test_reference_weights(case):
    eigenvalues, order = np.array(case["eigenvalues"]), case["order"]
    assert_allclose(metric_weights(eigenvalues, "simplicial", order).values, case["simplicial"], rtol=1e-10)
    weights = metric_weights(eigenvalues, "minimal_variance", order)
    assert weights.bounded == (case["name"] == "goes_negative")
    if not weights.bounded:
        assert_allclose(weights.values, case["minimal_variance_unconstrained"], rtol=1e-10)


def test_the_bounded_line_is_the_one_through_the_bound():
    (case,) = (case for case in literal.REFERENCE["weights"] if case["name"] == "goes_negative")
    eigenvalues = np.array(case["eigenvalues"])
    bound, below = 0.1 / eigenvalues[0], eigenvalues[0] - eigenvalues
    slope = (len(eigenvalues) - bound * eigenvalues.sum()) / (eigenvalues @ below)
    assert_allclose(metric_weights(eigenvalues, "minimal_variance", 2).values, bound + slope * below, rtol=1e-10)


@given(st.integers(0, 1000), st.integers(2, 4), st.integers(0, 2))
def test_minimal_variance_solves_the_bounded_problem(seed, order, zeros):
    eigenvalues = np.append(np.sort(np.random.default_rng(seed).lognormal(0, 1.2, 30))[::-1], [0] * zeros)
    eigenvalues /= eigenvalues[0]
    powers = np.vander(eigenvalues, order)
    peer = minimize(
        lambda c: np.mean((eigenvalues * (powers @ c)) ** 2),
        np.eye(order)[-1] * len(eigenvalues) / eigenvalues.sum(),
        constraints=[
            {"type": "eq", "fun": lambda c: np.mean(eigenvalues * (powers @ c)) - 1},
            {"type": "ineq", "fun": lambda c: powers @ c - 0.1},
        ],
        options={"ftol": 1e-14, "maxiter": 1000},
    )
    weights = metric_weights(eigenvalues, "minimal_variance", order).values
    assert weights.min() >= 0.1
    assert_allclose(eigenvalues @ weights, len(eigenvalues))
    assert_allclose(np.mean((eigenvalues * weights) ** 2), peer.fun, rtol=1e-6)


def test_order_500_of_1000_against_long_arithmetic():
    eigenvalues = np.geomspace(1e3, 1e-3, 1000)
    weights = metric_weights(eigenvalues, "simplicial", 500).values
    with mpmath.workdps(2500):
        sums = [mpmath.mpf(1)] + [mpmath.mpf(0)] * 500
        for value in map(mpmath.mpf, eigenvalues):
            sums[1:] = [total + value * lower for total, lower in zip(sums[1:], sums)]
        for index in (0, 400, 999):
            without = mpmath.polyval(sums[:500], -mpmath.mpf(eigenvalues[index]), asc=False)
            assert_allclose(weights[index], float(without / (500 * sums[500])), rtol=1e-9)
    flattest = metric_weights(eigenvalues, "minimal_variance", 500).values
    assert flattest.min() > 0
    assert_allclose(eigenvalues @ flattest, 1000)
    assert_allclose((eigenvalues * flattest)[:100], eigenvalues[0] * flattest[0], rtol=1e-9)


def test_few_distinct_eigenvalues_end_the_polynomial_early():
    eigenvalues = np.array([4.0, 4, 4, 1, 1, 0])
    assert_allclose(
        metric_weights(eigenvalues, "minimal_variance", 5).values, 1.2 * np.array([0.25] * 3 + [1, 1, 1.25])
    )


def test_high_minimal_variance_orders_are_refused_on_singular_data():
    with pytest.raises(ValueError, match="1 to 50"):
        metric_weights(np.append(np.linspace(9, 1, 80), 0), "minimal_variance", 51)
