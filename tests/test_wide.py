import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from support import overlap, table

import daskdim
from daskdim.blocks import chunked, lazy
from daskdim.survey import survey


def field(seed, steps=30):
    """Two variables on a masked grid, with more features than samples."""
    rng = np.random.default_rng(seed)
    sst, salt = rng.standard_normal((steps, 6, 8)), rng.standard_normal((steps, 2, 6, 8))
    sst += 3 * rng.choice([-1, 1], (steps, 1, 1)) * np.linspace(-1, 1, 8)
    sst[:, 0, :3], salt[:, 1, 4], sst[:, 5, 5] = np.nan, np.nan, 2.5
    return xr.Dataset(
        {
            "sst": (("time", "y", "x"), sst),
            "salt": (("time", "z", "y", "x"), salt),
            "index": ("time", sst[:, 3, 3] ** 2),
        },
        {"y": np.linspace(-60, 60, 6)},
    )


def both_routes(monkeypatch, fit):
    tall = fit()
    monkeypatch.setattr(survey, "WIDE", 10)
    wide = fit()
    assert (tall.report["route"], wide.report["route"]) == ("tall", "wide")
    assert {
        key: wide.report[key] for key in tall.report if key.startswith(("rows", "features"))
    }.items() <= tall.report.items()
    return tall, wide


@pytest.mark.parametrize("missing", ["omit", "drop", "mean"])
@pytest.mark.parametrize("chunks", [None, {"time": 1}, {"y": 2, "x": 3}])
@pytest.mark.parametrize("estimator", ["robust", "paper"])
def test_the_wide_projection_equals_the_tall_one(monkeypatch, missing, chunks, estimator):
    data = field(0)
    data["sst"][4, 2, 2] = np.nan
    data = data.where(data.time != 9).isel(time=[*range(30), 0])
    data = data if chunks is None else data.chunk(chunks)
    weights = {
        "sample_weights": xr.DataArray(np.arange(31.0) % 7, dims="time"),
        "feature_weights": dict.fromkeys(["sst", "salt"], np.cos(np.deg2rad(data.y))),
    }
    tall, wide = both_routes(
        monkeypatch, lambda: data.dim.fit_projection("time", missing=missing, estimator=estimator, **weights)
    )
    assert_allclose(wide.eigenvalues, tall.eigenvalues, rtol=1e-7)
    xr.testing.assert_allclose(wide.components, tall.components, atol=1e-7)
    xr.testing.assert_allclose(wide.transform(field(1)), tall.transform(field(1)), atol=1e-6)
    assert wide.components.sst[:, 0, :3].isnull().all() and wide.components.sst.dims == ("component", "y", "x")


@pytest.mark.parametrize(
    "options",
    [{}, {"metric": "minimal_variance"}, {"metric": "mahalanobis"}, {"metric": "slof"}, {"delta": 1, "order": 2}],
    ids=str,
)
def test_the_wide_distance_equals_the_tall_one(monkeypatch, tmp_path, options):
    data, fresh = field(0).chunk(x=3), xr.concat([field(1), field(0)], "time")
    tall, wide = both_routes(monkeypatch, lambda: data.dim.fit_distance("time", contamination=0.2, **options))
    wide.save(tmp_path / "wide.zarr")
    assert_allclose(daskdim.load(tmp_path / "wide.zarr").score(fresh), tall.score(fresh), rtol=1e-6)
    assert_allclose(wide.threshold, tall.threshold, rtol=1e-6)
    if not options:
        xr.testing.assert_allclose(wide.contributions(fresh), tall.contributions(fresh), atol=1e-8)
        with pytest.raises(ValueError, match="too wide"):
            _ = wide.matrix


@pytest.mark.parametrize("repeated", [0, 3])
def test_float32_products_change_no_rank_and_hardly_an_axis(monkeypatch, rng, repeated):
    values = (rng.standard_normal((90, 3)) * [3, 2, 1] @ rng.standard_normal((3, 6000)) + 50).astype("f4")
    values += rng.standard_normal(values.shape)
    values[90 - repeated :] = values[:repeated]
    exact = table(values, (90, 3000)).dim.fit_projection("sample", method="pca", n_components=3)
    monkeypatch.setattr(survey, "QUICK_ELEMENTS", 0)
    quick = table(values, (90, 3000)).dim.fit_projection("sample", method="pca", n_components=3)
    assert quick.report["rank"] == 89 - repeated
    assert np.array_equal(quick.eigenvalues, exact.eigenvalues) == bool(repeated)
    assert_allclose(quick.eigenvalues, exact.eigenvalues, rtol=1e-4)
    assert_allclose(quick.components, exact.components, atol=1e-6)


def test_60_samples_of_50000_features(rng):
    values = rng.standard_normal((60, 4)) * [9, 7, 5, 3] @ rng.standard_normal((4, 50_000)) + rng.random((60, 50_000))
    data = table(values, (60, 7000))
    model = data.dim.fit_projection("sample", method="pca", n_components=4, standardize=False)
    assert_allclose(model.components, PCA(4, svd_solver="full").fit(values).components_, atol=1e-9)
    with pytest.raises(ValueError, match="too wide"):
        _ = data.dim.fit_projection("sample").information


@pytest.mark.parametrize("shape", [(400, 150), (150, 400)])
def test_a_randomised_svd_reduces_data_that_is_large_on_both_sides(monkeypatch, rng, shape):
    mixing = rng.standard_normal((5, shape[1])) * np.array([[6], [5], [4], [3], [2]])
    values, fresh = (
        rng.standard_normal((n, 5)) @ mixing + rng.standard_normal((n, shape[1])) for n in (shape[0], 2000)
    )
    data = table(values, (50, 70))
    exact = data.dim.fit_projection("sample", method="pca", n_components=5)
    for name, value in {"WIDE": 10, "LARGEST_SQUARE": 100, "SKETCH_RANK": 30}.items():
        monkeypatch.setattr(survey, name, value)
    model = data.dim.fit_projection("sample", method="pca", n_components=5)
    assert model.report["randomized_svd_rank"] == 30 and 0.9 < model.report["variance_kept"] < 1
    assert_allclose(model.components, exact.components, atol=1e-6)
    components = data.dim.fit_projection("sample", n_components=10).components.values
    assert_allclose(components @ components.T, np.eye(10), atol=1e-9)
    distance = data.dim.fit_distance("sample", contamination=0.1)
    assert_allclose(data.dim.score("sample").mean(), 1, rtol=1e-6)
    assert 0.04 < distance.flag(table(fresh)).mean() < 0.18
    assert overlap(model.components, exact.components) == pytest.approx(1)


@pytest.mark.parametrize("chunks", [{"time": 1}, {"y": 1, "x": 3}, {"time": (7, 0, 23), "y": 4}], ids=str)
@pytest.mark.parametrize("dims", ["time", ("y", "x")])
def test_chunks_that_cut_across_the_rows_of_a_large_archive(monkeypatch, chunks, dims):
    data = field(0)[["sst", "salt"]]
    monkeypatch.setattr(survey, "WIDE", 100)
    options = {"dims": dims, "missing": "mean"}
    expected = data.dim.project(**options), data.dim.score(**options)
    for module in (chunked, lazy):
        monkeypatch.setattr(module, "SLAB_BYTES", 6000)
    monkeypatch.setattr(chunked, "BLOCK_ELEMENTS", 400)
    cut = data.chunk(chunks)
    for result, wanted in zip((cut.dim.project(**options), cut.dim.score(**options)), expected):
        xr.testing.assert_allclose(result, wanted, atol=1e-7)
        assert all(result.chunksizes[dim] == cut.chunksizes[dim] for dim in np.atleast_1d(dims))
