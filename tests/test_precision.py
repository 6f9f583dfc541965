"""The float32 shortcuts, against the same sums in float64."""

import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import clustered, table

from daskdim.core.moments import Moments
from daskdim.projection.nndim import information
from daskdim.survey import survey

KINDS = {
    "normal": lambda rng, shape: rng.standard_normal(shape) + rng.standard_normal((shape[0], 1)),
    "offset": lambda rng, shape: rng.standard_normal(shape) + 1e5,
    "counts": lambda rng, shape: rng.poisson(3, shape),
    "8 bits": lambda rng, shape: np.round(8 * rng.standard_normal(shape) + 40 * rng.standard_normal((shape[0], 1))),
    "mostly zero": lambda rng, shape: rng.exponential(size=shape) * (rng.random(shape) < 0.1),
    "two levels": lambda rng, shape: 0.37 * (rng.random(shape) < 0.3),
    "heavy tails": lambda rng, shape: rng.standard_cauchy(shape),
    "mixed units": lambda rng, shape: rng.standard_normal(shape) * np.geomspace(1e-6, 1e6, shape[1]),
}


@given(st.sampled_from(sorted(KINDS)), st.integers(16, 40), st.booleans())
def test_quick_moments_keep_the_variance_of_every_direction(kind, width, weighted):
    rng = np.random.default_rng(width)
    values = KINDS[kind](rng, (20_000, width)).astype("f4")
    weights = rng.random(20_000) if weighted else None
    moments, exact = Moments.of(values, weights, quick=True), np.cov(values.T.astype(float), aweights=weights, ddof=0)
    spread = np.sqrt(exact.diagonal())
    ratios = scipy.linalg.eigvalsh(*(matrix / spread / spread[:, None] for matrix in (moments.covariance, exact)))
    assert_allclose(ratios, 1, atol=3e-5)
    assert_allclose((moments.mean - np.average(values.astype(float), 0, weights)) / spread, 0, atol=1e-5)


def test_quick_moments_do_use_float32(rng):
    values = rng.standard_normal((20_000, 20), "f4")
    assert 1e-10 < np.abs(Moments.of(values, quick=True).variance - values.var(axis=0, dtype=float)).max() < 1e-6


@pytest.mark.parametrize("fault", ["dependent", "constant", "tiny", "huge", "one wild row"])
def test_quick_moments_fall_back_where_float32_would_do_harm(rng, fault):
    values = rng.standard_normal((20_000, 20), "f4")
    if fault == "one wild row":
        values[777] = 1e6
    else:
        columns = {"dependent": values[:, 1] + values[:, 2], "constant": 0.1}
        values[:, 0] = (columns | {"tiny": 1e-24 * values[:, 0], "huge": 1e20 * values[:, 0]})[fault]
    assert_array_equal(Moments.of(values, quick=True).scatter, Moments.of(values).scatter)


@pytest.mark.parametrize("metric", ["simplicial", "mahalanobis"])
@pytest.mark.parametrize("copies", [0, 3])
def test_a_large_archive_keeps_its_rank_and_scores(monkeypatch, metric, copies):
    values = clustered(30_000, 20)[0].astype("f4")
    data = table(np.column_stack([values, 2 * values[:, :copies]]), (10_000, 30))
    exact = data.dim.fit_distance("sample", metric=metric)
    monkeypatch.setattr(survey, "QUICK_ELEMENTS", 0)
    quick = data.dim.fit_distance("sample", metric=metric)
    assert quick.report["rank"] == 20
    assert_allclose(quick.score(data), exact.score(data), rtol=1e-5)


def narrow_sums_error(monkeypatch, values, **options):
    narrow = table(values).dim.fit_projection("sample", **options).information
    monkeypatch.setattr(information, "MILD", 0)
    wide = table(values).dim.fit_projection("sample", **options).information
    return float(np.abs(narrow - wide).max() / wide.max())


def test_float32_sums_over_neighbours_keep_six_digits(monkeypatch):
    assert 0 < narrow_sums_error(monkeypatch, clustered(12_000, 20)[0].astype("f4")) < 1e-6


@pytest.mark.parametrize("estimator", ["robust", "paper"])
@pytest.mark.parametrize("jitter", [0.1, 0.01, 0.003])
def test_a_tight_group_far_out_does_not_spoil_the_sums(monkeypatch, rng, estimator, jitter):
    values = clustered(12_000, 20)[0].astype("f4")
    values[:25] = 10 + jitter * rng.standard_normal((25, 20))
    assert narrow_sums_error(monkeypatch, values, estimator=estimator) < 1e-5


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-10), ("f4", 1e-4)])
def test_scores_of_many_features_follow_the_formula(rng, dtype, tolerance):
    values = (rng.standard_normal((1000, 300)) + rng.standard_normal((1000, 1))).astype(dtype)
    centred = values - values.mean(axis=0, dtype=float)
    expected = np.vecdot(centred, np.linalg.solve(np.cov(centred.T, ddof=0), centred.T).T)
    assert_allclose(table(values).dim.score("sample", metric="mahalanobis"), expected, rtol=tolerance)


@pytest.mark.parametrize("options", [{}, {"contamination": 0.01}, {"background": {"sample": 9}}])
@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_float32_contributions_and_matches_are_those_of_float64(monkeypatch, options, unit):
    values = (unit * clustered(3000, 12)[0]).astype("f4")
    values[5, 3], values[6, 2], values[7] = 1e15 * unit, np.nan, np.nan
    data = table(values)
    model = data.dim.fit_distance("sample", standardize=False, **options)

    def results():
        shares = model.contributions(data, signed=True)
        return shares / abs(shares).max("feature"), *(() if "background" in options else [model.match(data, data[9])])

    exact = results()
    monkeypatch.setattr("daskdim.distance.metrics.FLOAT32_ELEMENTS", 0)
    for quick, wanted in zip(results(), exact):
        assert_allclose(quick, wanted, atol=1e-4)
