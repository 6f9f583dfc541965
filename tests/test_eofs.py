"""What users of EOF libraries ask of a projection: shares of variance, North's rule, rotation and correlations."""

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn import datasets, decomposition
from support import clustered, table

import daskdim
from daskdim.blocks.execution import Runner

METHODS = ["nndim", "pca", "discriminant", "lpp", "mnf"]


def field(rng, width):
    """Four local patterns over `width` cells, the first of them masked, with noise."""
    cells = np.linspace(0, 1, width)
    patterns = np.exp(-(((cells - np.linspace(0.1, 0.9, 4)[:, None]) / 0.2) ** 2))
    values = rng.standard_normal((90, 4)) * (4, 3, 2.5, 2) @ patterns + 0.3 * rng.standard_normal((90, width))
    values[:, 0] = np.nan
    return xr.DataArray(values, {"time": np.arange(90), "lat": 140 * cells - 70}, ("time", "lat"))


@pytest.mark.parametrize("width", [12, 1300])
@pytest.mark.parametrize("is_rotated", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_shares_and_correlations_are_those_of_the_results(rng, tmp_path, method, is_rotated, width):
    data = field(rng, width)
    model = data.dim.fit_projection("time", n_components=3, method=method, feature_weights=np.cos(data.lat / 57))
    (model.rotated() if is_rotated else model).save(tmp_path / "model.nc")
    rebuilt, model = model.inverse_transform(model.transform(data)), daskdim.load(tmp_path / "model.nc")
    scores = model.transform(data)
    assert_allclose(model.correlations, xr.corr(scores, data, "time"), atol=1e-8)
    assert_allclose(model.inverse_transform(scores), rebuilt, atol=1e-8)
    assert_allclose(model.transform(rebuilt), scores, atol=1e-8)
    parts = [model.inverse_transform(scores.sel(component=which)) for which in (0, 1, 2, [0, 1, 2])]
    shares = [(part / model.scale).var("time").sum() / (data / model.scale).var("time").sum() for part in parts]
    assert_allclose([*model.explained_variance_ratio, model.explained_variance_ratio.sum()], shares, rtol=1e-8)


@pytest.mark.parametrize("share", [0.3, 0.9, 0.999])
def test_a_share_keeps_what_scikit_learn_keeps(share):
    values = datasets.load_digits().data
    model = table(values).dim.fit_projection("sample", method="pca", n_components=share, standardize=False)
    assert_allclose(model.explained_variance_ratio, decomposition.PCA(share).fit(values).explained_variance_ratio_)
    assert np.isnan(model.correlations[:, 0]).all()  # the corner of a digit is always blank


def test_a_share_is_for_pca_and_below_one():
    data = table(clustered(50, 4)[0])
    with pytest.raises(ValueError, match="pca"):
        data.dim.project("sample", n_components=0.9)
    with pytest.raises(TypeError, match="n_components"):
        data.dim.project("sample", n_components=1.0, method="pca")


@pytest.mark.parametrize(("variances", "distinct"), [((9, 4, 3.9, 1), 1), ((9, 8.5, 2, 1), 0), ((9, 7, 4, 1), 4)])
def test_norths_rule_stops_at_the_first_pair_within_its_error(rng, variances, distinct):
    noise = rng.standard_normal((200, 4))  # so each error is a tenth of its eigenvalue
    values = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.sqrt(variances)
    assert table(values).dim.fit_projection("sample", method="pca", standardize=False).n_significant == distinct


def test_no_turn_of_two_rotated_patterns_raises_the_varimax_criterion(rng):
    data = field(rng, 30)
    rotated = data.dim.fit_projection("time", method="pca", n_components=4, standardize=False).rotated()
    loadings = (rotated.components * np.sqrt(rotated.eigenvalues)).values[:, 1:]
    loadings /= np.linalg.norm(loadings, axis=0)
    for first, second in zip(*np.triu_indices(4, 1)):
        turns = np.exp(1j * np.linspace(0, np.pi / 2, 90, endpoint=False))[:, None]
        turned = (loadings[first] + 1j * loadings[second]) * turns
        assert np.argmax((turned.real**2).var(axis=1) + (turned.imag**2).var(axis=1)) == 0
    assert_allclose(np.cov(rotated.transform(data).T, bias=True), np.diag(rotated.eigenvalues), atol=1e-8)
    assert (np.diff(rotated.eigenvalues) < 0).all()
    assert_allclose(rotated.rotated().components, rotated.components, atol=1e-4)
    with pytest.raises(ValueError, match="rotated"):
        _ = rotated.n_significant


def test_too_many_components_of_a_huge_square_are_refused_before_reading(monkeypatch):
    monkeypatch.setattr(Runner, "compute", None)
    data = table(da.zeros((500_000, 500_001), chunks=50_000))
    with pytest.raises(ValueError, match=r"200,000 components.* GB"):
        data.dim.fit_projection("sample", n_components=200_000, method="pca")
