import pickle

import literal
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn import datasets, decomposition
from support import CountedReads, clustered, overlap, table

import daskdim
from daskdim.survey import tall


@pytest.mark.parametrize("chunks", [None, (37, 5)])
@pytest.mark.parametrize("case", literal.REFERENCE["projection"])
def test_reference_values(case, chunks):
    name, estimator = case.split("/")
    data, expected = table(getattr(datasets, f"load_{name}")().data, chunks), literal.REFERENCE["projection"][case]
    model = data.dim.fit_projection("sample", estimator=estimator)
    assert_allclose(model.information[0], expected["information_first_row"], atol=1e-8)
    assert_allclose(model.eigenvalues, expected["eigenvalues"], atol=1e-8)
    assert_allclose(model.components[:3], expected["first_3_components"], atol=1e-8)
    scores = expected["first_row_scores"]
    assert_allclose(model.transform(data)[0, : len(scores)], scores, atol=1e-8)


@pytest.mark.parametrize("estimator", ["robust", "paper"])
@pytest.mark.parametrize(("neighbors", "tolerance"), [("exact", 1e-8), ("cells", 1e-4)])
def test_ties_copies_and_weights_follow_the_formula(rng, estimator, neighbors, tolerance):
    values, weights = rng.integers(4, size=(150, 4)).astype(float), rng.uniform(0.5, 2, 150)
    values -= np.round(values.mean(axis=0))
    if neighbors == "cells":  # float32 breaks ties by its rounding
        values += rng.normal(scale=0.1, size=values.shape)
    model = table(values, (40, 4)).dim.fit_projection(
        "sample",
        estimator=estimator,
        neighbors=neighbors,
        n_neighbors=7,
        standardize=False,
        sample_weights=xr.DataArray(weights, dims="sample"),
    )
    assert_allclose(model.information, literal.information(values, 7, estimator, weights), atol=tolerance)


@given(st.integers(1, 120), st.integers(1, 6), st.sampled_from(["all", 50]), st.sampled_from(["exact", "cells"]))
def test_chunks_change_nothing(rows, columns, queries, neighbors):
    values = clustered(120, 6)[0]
    whole, cut = (
        table(values, chunks).dim.fit_projection("sample", queries=queries, neighbors=neighbors)
        for chunks in (None, (rows, columns))
    )
    assert_allclose(cut.components, whole.components, atol=1e-10 if neighbors == "exact" else 1e-4)


@given(st.randoms())
def test_row_order_changes_nothing(random):
    values = clustered(80, 5)[0]
    shuffled = values[random.sample(range(80), 80)]
    first, second = (daskdim.fit_projection(table(rows), "sample").components for rows in (values, shuffled))
    assert_allclose(first, second, atol=1e-9)


def test_pca_agrees_with_scikit_learn():
    values = datasets.load_wine().data
    model = table(values, (50, 13)).dim.fit_projection("sample", method="pca", n_components=5)
    peer = decomposition.PCA(5).fit(literal.standardised(values))
    assert_allclose(model.components, peer.components_, atol=1e-10)
    assert_allclose(model.eigenvalues[:5], peer.explained_variance_ * 177 / 178)
    with pytest.raises(ValueError, match="pca"):
        _ = model.information


def test_clusters_that_pca_misses_are_found(rng):
    values = rng.standard_normal((2000, 6)) * 1.3
    values[:, 0] = rng.choice([-1, 1], 2000) + 0.2 * rng.standard_normal(2000)
    leading = [
        table(values).dim.fit_projection("sample", standardize=False, method=method).components[0, 0].item()
        for method in ("nndim", "pca")
    ]
    assert leading[0] > 0.95 and abs(leading[1]) < 0.1


def test_near_copies_do_not_sway_the_robust_estimator(rng):
    values = clustered(1500, 12)[0]
    spoiled = np.vstack([values, values[3] + 1e-4 * rng.standard_normal((40, 12))])
    first, second = (table(rows).dim.fit_projection("sample").components[:2] for rows in (values, spoiled))
    assert overlap(first, second) > 0.95


@pytest.mark.parametrize("neighbors", ["exact", "cells"])
@pytest.mark.parametrize(("share", "jitter"), [(0.3, 0), (0.6, 1e-7)])
def test_structure_is_found_beside_heaps_of_copies(rng, neighbors, share, jitter):
    values = clustered(1500, 8)[0]
    heap = values[0] * (1 + jitter * rng.standard_normal((round(1500 * share / (1 - share)), 8)))
    options = {"n_components": 2, "standardize": False}
    mixed = table(rng.permutation(np.vstack([values, heap]))).dim.fit_projection(
        "sample", neighbors=neighbors, **options
    )
    assert overlap(mixed.components, table(values).dim.fit_projection("sample", **options).components) > 0.85


def test_constant_and_dependent_features(rng):
    values = clustered(300, 3)[0]
    wider = np.column_stack([values, values[:, 0] + values[:, 1], np.full(300, 0.1)])
    model = table(wider, (70, 5)).dim.fit_projection("sample")
    without = table(wider[:, :4]).dim.fit_projection("sample")
    assert len(model.eigenvalues) == 3
    assert (model.components[:, 4] == 0).all()
    assert_allclose(model.components[:, :4], without.components, atol=1e-9)


def test_an_offset_in_float32_keeps_the_axes():
    values = clustered(1000, 6)[0]
    plain, offset = (table(rows).dim.fit_projection("sample") for rows in (values, (values + 1e4).astype("f4")))
    assert overlap(plain.components[:2], offset.components[:2]) > 0.999


@pytest.mark.parametrize("chunks", [None, (64, 2)])
def test_all_components_rebuild_the_data(chunks):
    data = table(clustered(200, 5)[0] * 7 + 3, chunks).assign_coords(feature=list("abcde"))
    model = data.dim.fit_projection("sample", n_components=5)
    coordinates = model.transform(data)
    xr.testing.assert_allclose(model.inverse_transform(coordinates.T.isel(component=slice(None, None, -1))), data)
    assert_allclose(model.inverse_transform(coordinates * 0)[0], data.mean("sample"))


def test_a_projection_can_be_projected():
    once = table(clustered(200, 6)[0]).dim.project("sample", n_components=4)
    model = once.dim.fit_projection("sample", n_components=2)
    assert model.components.dims == ("component", "input_component")
    assert model.transform(once).shape == (200, 2)


@pytest.mark.parametrize(
    "options", [{}, {"queries": "all"}, {"estimator": "paper"}, {"queries": 500, "neighbors": "exact"}]
)
def test_a_fit_reads_three_times_at_most_and_transform_is_lazy(monkeypatch, options):
    monkeypatch.setattr(tall, "KEPT_BYTES", 0)
    reads = CountedReads(clustered(40_000, 8)[0], (5000, 8))
    model = reads.array.dim.fit_projection("sample", **options)
    assert 1 <= reads.most <= 3
    reads.counts.clear()
    result = model.transform(reads.array)
    assert reads.most == 0
    result.compute()
    assert reads.most == 1


def test_models_are_immutable_and_picklable():
    data = table(clustered(100, 4)[0])
    model = data.dim.fit_projection("sample")
    before = model.transform(data)
    model.components.values[:] = 0
    with pytest.raises(TypeError):
        model.report["rows_used"] = 0
    with pytest.raises(AttributeError):
        model.n_components = 1
    xr.testing.assert_identical(pickle.loads(pickle.dumps(model)).transform(data), before)
    assert "nndim" in repr(model)


def test_progress_goes_to_stderr_when_asked_for(capsys):
    data = table(clustered(100, 4)[0], (20, 4))
    data.dim.fit_projection("sample")
    assert capsys.readouterr() == ("", "")
    data.dim.fit_projection("sample", progress=True)
    out, err = capsys.readouterr()
    assert out == "" and "moments: 100%" in err


def test_nearly_equal_rows_lose_no_digits_in_the_papers_estimator(rng):
    values = rng.standard_normal((120, 4))
    values[:20] = values[0] + 1e-6 * rng.standard_normal((20, 4))
    model = table(values).dim.fit_projection("sample", estimator="paper", n_neighbors=6, standardize=False)
    assert_allclose(model.information, literal.information(values, 6, "paper"), rtol=1e-7)


@pytest.mark.parametrize(("count", "width"), [(8000, 3), (120_000, 3), (120_000, 6)])
@pytest.mark.parametrize("saturated", [0, 0.6])
def test_the_steps_of_8_bit_bands_are_not_taken_for_clusters(rng, count, width, saturated):
    direction = np.append([1, -1], np.zeros(width - 2))
    values = np.rint(rng.normal(100, 4, (count, width)) + 30 * (np.arange(count) % 2)[:, None] * direction)
    values[rng.random(count) < saturated] = values[0]
    model = table(values.astype("u1"), (7000, width)).dim.fit_projection("sample")
    assert overlap(model.components[0], direction) > 0.95 and model.report["features_dithered"]
    turned = table(values[:, ::-1]).dim.fit_projection("sample")
    assert_allclose(abs(turned.components[0, ::-1]), abs(model.components[0]), atol=0.01)


def test_probes_see_their_exact_copies_as_copies(rng):
    values = rng.standard_normal((40_000, 8), "f4")
    values[::2, 0] += 6
    values[-2000:] = values[:2000]
    assert table(values).dim.fit_projection("sample", estimator="paper").components[0, 0] > 0.95


@pytest.mark.parametrize("level", [271.35, 3e12])
def test_a_feature_that_differs_by_one_rounding_step_is_constant(rng, level):
    values = clustered(500, 4)[0].astype("f4")
    wobbling = np.where(rng.random(500) < 0.5, np.float32(level), np.nextafter(np.float32(level), np.float32(np.inf)))
    model = table(np.column_stack([values, wobbling])).dim.fit_projection("sample")
    assert_allclose(model.components[:, :4], table(values).dim.fit_projection("sample").components, atol=1e-4)
