"""A few wild rows set no scale, axis or cluster, and nothing else is taken for them."""

import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.decomposition import PCA
from sklearn.metrics import adjusted_rand_score
from sklearn.preprocessing import scale
from support import CountedReads, clustered, sensors, table

import daskdim

pytestmark = pytest.mark.filterwarnings("ignore::daskdim.LeftOutWarning")


def pca(data, **options):
    return data.dim.fit_projection("sample", method="pca", n_components=3, **options)


@pytest.mark.parametrize("wild", [-9999, 65535, 9.97e36, np.finfo(float).max])
@pytest.mark.parametrize("features", [slice(3, 4), slice(None)], ids=["one", "all"])
@pytest.mark.parametrize(("n_rows", "n_wild"), [(100, 1), (3000, 40), (60_000, 1)])
def test_the_fit_is_that_of_the_other_rows(wild, features, n_rows, n_wild):
    values = sensors(n_rows)
    values[:n_wild, features] = wild
    model = table(values, (n_rows // 3, 12)).dim.fit_distance("sample")
    assert model.report["rows_trimmed"] == n_wild and model.report["rows_masked"] == 0
    scores = model.score(table(values))
    assert_allclose(scores[n_wild:], table(values[n_wild:]).dim.score("sample", trim=0), rtol=1e-8)
    assert scores[:n_wild].min() > scores[n_wild:].max()


def test_wild_values_of_many_sizes_among_gaps(rng):
    values = sensors(4000)
    values[np.arange(8), np.arange(8)] = np.geomspace(1e4, 1e30, 8)
    values[8:][rng.random((3992, 12)) < 0.1] = np.nan
    model = pca(table(values))
    assert model.report["rows_trimmed"] == 8
    assert_allclose(model.components, pca(table(values[8:])).components, atol=1e-6)


def test_an_undeclared_fill_in_a_fifth_of_the_rows():
    values = sensors(2000)
    values[:400] = -9999
    assert_allclose(pca(table(values)).eigenvalues, pca(table(values[400:])).eigenvalues)


def test_two_fills_in_one_feature():
    values = sensors(2000)
    values[:100, 3], values[100:200, 3] = -9999, 65535
    assert pca(table(values)).report["rows_wild"] == 200


@pytest.mark.parametrize("n_rows", [8, 20, 50])
def test_few_rows(n_rows):
    values = sensors(n_rows, 4)
    values[3, 2] = -9999
    assert_allclose(pca(table(values)).mean, np.delete(values, 3, 0).mean(axis=0))


@pytest.mark.parametrize(("level", "wild", "standardize"), [(5, 1e20, True), (5, -9999, False), (0, -9999, False)])
def test_a_wild_value_in_a_constant_feature(level, wild, standardize):
    values = sensors(1000)
    values[:, 0], values[7, 0] = level, wild
    assert pca(table(values), standardize=standardize).mean[0] == level


@pytest.mark.parametrize("shape", [(2000, 200), (200, 1100)])
def test_wild_values_in_most_samples_and_features_are_refused(rng, shape):
    values = np.where(rng.random(shape) < 0.01, -9999, sensors(*shape))
    with pytest.raises(ValueError, match="Mask those values"):
        pca(table(values))


@pytest.mark.parametrize(("offset", "dtype"), [(10**15, "i8"), (-(10**18), "i8"), (2**63 + 2**62, "u8")])
def test_huge_integers_keep_their_last_digits(tmp_path, offset, dtype):
    counts = (100 * sensors(500, 4)).astype(dtype)
    shifted = counts + np.array([offset, 0, offset, offset], dtype)
    table(shifted, (200, 2)).dim.fit_distance("sample").save(tmp_path / "model.nc")
    model = daskdim.load(tmp_path / "model.nc")
    assert_allclose(model.score(table(shifted)), table(counts).dim.score("sample"), rtol=1e-9)
    assert_allclose(model.mean, shifted.mean(axis=0))


def test_a_pixel_that_is_saturated_in_all_bands_though_wild_in_none():
    values = sensors(5000, 30)
    values[:8] = 45
    assert pca(table(values)).report["rows_trimmed"] == 8


def test_nndim_and_clusters_ignore_wild_rows():
    values, labels = clustered(2000, 6)
    clean = table(values[3:]).dim.fit_projection("sample")
    values[:3, 1] = 1e20
    assert_allclose(table(values).dim.fit_projection("sample").components, clean.components, atol=1e-9)
    assert adjusted_rand_score(labels[3:], table(values).dim.cluster("sample", n_clusters=4)[3:]) > 0.99


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("cells", [slice(7, 8), slice(None)], ids=["one", "all"])
def test_wide_data(standardize, cells):
    values = sensors(80, 1500)
    values[5, cells] = -9999
    model = pca(table(values, (80, 400)), standardize=standardize)
    assert (model.report["route"], model.report["rows_trimmed"]) == ("wide", 1)
    assert_allclose(
        model.components, pca(table(np.delete(values, 5, 0)), standardize=standardize).components, atol=1e-8
    )


def test_wide_data_with_a_wild_value_in_most_samples_loses_those_features():
    values = sensors(80, 1500)
    values[np.arange(50), np.arange(50)] = 1e20
    model = pca(table(values), standardize=False)
    assert (model.report["rows_used"], model.report["features_dropped"]) == (80, 50)
    assert_allclose(model.eigenvalues, pca(table(values[:, 50:]), standardize=False).eigenvalues)


TAME = {
    "cauchy": lambda rng, shape: rng.standard_cauchy(shape),
    "lognormal": lambda rng, shape: rng.lognormal(0, 2, shape),
    "student rows": lambda rng, shape: rng.normal(size=shape) / np.sqrt(rng.chisquare(3, (shape[0], 1))),
    "sparse": lambda rng, shape: rng.exponential(size=shape) * (rng.random(shape) < 0.02),
    "rare binary": lambda rng, shape: np.eye(*shape) + (rng.random(shape) < 0.001),
    "centred rare binary": lambda rng, shape: scale(np.eye(*shape)),
    "rare group": lambda rng, shape: rng.normal(size=shape) + 15 * (np.arange(shape[0]) % 100 == 0)[:, None],
}


@pytest.mark.parametrize("shape", [(500, 6), (40_000, 6)])
@pytest.mark.parametrize("kind", TAME)
def test_tails_and_rare_features_are_kept_in_one_reading(rng, kind, shape):
    values = TAME[kind](rng, shape)
    reads = CountedReads(values, (shape[0] // 4, 6))
    assert_allclose(pca(reads.array).eigenvalues, PCA().fit(scale(values)).explained_variance_ * (1 - 1 / shape[0]))
    assert reads.most == 1


@pytest.mark.parametrize("kind", TAME)
def test_tails_of_a_wide_field_are_kept(rng, kind):
    assert pca(table(TAME[kind](rng, (100, 2000)))).report["rows_trimmed"] == 0


def test_a_wild_step_of_one_variable_beside_another_in_larger_units():
    humidity = sensors(30, 1000) / 100
    humidity[4] = -99
    data = xr.Dataset({"pressure": table(1000 * sensors(30, 1000)), "humidity": table(humidity)})
    assert pca(data).report["rows_trimmed"] == 1


def test_quiet_cells_of_a_wide_field_are_not_wild(rng):
    values = sensors(100, 1500)
    values[:, :300] = -1.8 + np.maximum(rng.lognormal(-9, 3, (100, 300)) - 1e-4, 0).clip(max=3)
    assert pca(table(values)).report["rows_trimmed"] == 0


@given(st.integers(1, 700), st.integers(0, 10))
def test_chunks_and_row_order_do_not_matter(chunk, seed):
    values = sensors(700)
    values[:5, 2] = 1e6
    shuffled = table(np.random.default_rng(seed).permutation(values), (max(chunk, 40), 12))
    assert_allclose(pca(shuffled).eigenvalues, pca(table(values[5:])).eigenvalues)


@pytest.mark.parametrize("n_features", [12, 1100])
def test_a_share_of_the_highest_scorers_is_left_out_of_any_fit(n_features):
    values = sensors(400, n_features)
    values[:20, ::2] += 12
    data = table(values, (150, n_features))
    models = pca(data, trim=0.1), data.dim.fit_clusters("sample", n_clusters=2, trim=0.1)
    for model in (*models, data.dim.fit_distance("sample", trim=0.1)):
        assert model.report["rows_trimmed"] == pytest.approx(40, abs=1)
        assert abs(model.mean - values[20:].mean(axis=0))[::2].mean() < 0.3  # of the 0.6 that those rows add


def test_trim_0_keeps_every_row():
    values = sensors(500)
    values[0] = 1e4
    assert_allclose(pca(table(values), trim=0).mean, values.mean(axis=0))


@pytest.mark.parametrize("trim", [-0.1, 0.7, "yes", None, True])
def test_a_bad_trim_is_refused(trim):
    with pytest.raises((ValueError, TypeError), match="trim"):
        pca(table(sensors(50)), trim=trim)


def test_a_verb_says_once_what_it_left_out(recwarn):
    values = sensors(500)
    values[0], values[1], values[2, 1:] = 1e9, np.nan, np.nan
    data = xr.Dataset({"level": table(values), "site": ("sample", ["a"] * 500), "crs": ((), 0, {"crs_wkt": ""})})
    with pytest.warns(daskdim.LeftOutWarning) as caught:
        data.dim.outliers("sample")
    (warning,) = caught
    assert "1 sample with wild values; 1 sample with gaps; 1 variable: 'site'" in str(warning.message)
    assert warning.filename == __file__
    data.level[3:].where(data.sample[3:] != 9).dim.outliers("sample")
    assert not recwarn


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_constant_that_changes_counts_the_same_in_any_unit(unit):
    values = np.column_stack([np.full(500, 3.0), sensors(500)])
    units = np.append(unit, np.ones(12))
    plain, model = (table(values * factors).dim.fit_distance("sample") for factors in (1, units))
    values[:, 0] *= 1.5
    assert_allclose(model.score(table(values * units)), plain.score(table(values)))
    assert model.score(table(values * units)).min() > 100


def test_float16_is_as_exact_as_its_values(rng):
    values = np.column_stack([rng.normal(300, 0.1, 1000), rng.normal(size=(1000, 2))]).astype("f2")
    assert_allclose(table(values).dim.score("sample"), table(values.astype("f4")).dim.score("sample"), rtol=1e-6)


def scene_with_margin(fill, width, dtype="i2"):
    """Reflectances whose range is as wide as their distance from the fill, and the same with a margin of it."""
    values = (400 * np.exp(0.5 * scale(sensors(3600))).clip(0.3, 20)).astype(dtype).reshape(60, 60, -1)
    padded = np.pad(values, ((0, 0), (0, width), (0, 0)), constant_values=fill)
    return (xr.DataArray(each, dims=("y", "x", "band")) for each in (values, padded))


@pytest.mark.parametrize(("fill", "dtype"), [(-9999, "i2"), (-999, "f4"), (0, "u2")])
@pytest.mark.parametrize("width", [1, 20, 140])
def test_an_undeclared_margin_is_no_part_of_a_fit(fill, dtype, width):
    clean, scene = scene_with_margin(fill, width, dtype)
    wanted, model = (each.dim.fit_projection(("y", "x"), method="pca") for each in (clean, scene.chunk(x=25)))
    assert model.report["rows_wild"] == 60 * width
    assert_allclose(model.components, wanted.components, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"background": 9}, {"by": "zone"}, {"metric": "knn"}])
@pytest.mark.parametrize("chunks", [None, 25])
def test_an_undeclared_margin_takes_no_flag_from_the_scene(options, chunks):
    _, scene = scene_with_margin(-9999, 30)
    scene = scene.assign_coords(zone=("y", np.arange(60) % 2))
    found = (scene.chunk(x=chunks) if chunks else scene).dim.outliers(("y", "x"), **options)
    assert found.outlier[:, :60].sum() == 36


def test_an_update_leaves_out_an_undeclared_margin():
    clean, scene = scene_with_margin(-9999, 90)
    model = clean.dim.fit_distance(("y", "x"))
    assert_allclose(model.update(scene).scale, model.scale)


def test_dry_days_and_a_tables_group_of_zeros_are_data(rng):
    rain = rng.exponential(size=(60, 60, 5)) * (rng.random((60, 60, 5)) < 0.6) * (rng.random((60, 60, 1)) < 0.5)
    for wet in (rain, rng.exponential(size=rain.shape) * rain.any(axis=2, keepdims=True)):
        assert xr.DataArray(wet).dim.fit_distance(("dim_0", "dim_1")).report["rows_wild"] == 0
    assert pca(table(np.vstack([np.zeros((100, 5)), rng.normal(10, 1, (300, 5))]))).report["rows_wild"] == 0


@pytest.mark.parametrize("fill", [-9999, 32767])
@pytest.mark.parametrize("step", [4, 60])
def test_lines_of_a_customary_fill_in_one_band_set_no_scale(fill, step):
    scene, _ = scene_with_margin(0, 0)
    wanted = scene.isel(y=np.arange(60) % step > 0).dim.fit_distance(("y", "x"))
    scene[::step, :, 3] = fill
    assert_allclose(scene.dim.fit_distance(("y", "x")).scale, wanted.scale)


def test_a_customary_fill_is_left_out_of_every_band_however_rare(rng):
    values = (1000 * scale(sensors(100_000)) + 5000).astype("i2")
    values[np.arange(300), rng.integers(12, size=300)] = -9999
    assert pca(table(values)).report["rows_wild"] == 300


def test_a_customary_fill_in_most_rows_is_refused():
    values = sensors(1000)
    values[:600, 2] = -99.9
    with pytest.raises(ValueError, match="About 60% of the samples hold a wild value"):
        pca(table(values))


def test_wild_values_in_every_row_are_refused_unless_the_features_are_binary(rng):
    indicators = scale(np.eye(80)[:, 1:]) + 1e-7 * rng.normal(size=(80, 79))  # as whitening leaves 80 rows
    assert pca(table(indicators)).report["rows_wild"] == 0
    with pytest.raises(ValueError, match="About 100% of the samples hold a wild value"):
        pca(table(np.where(np.eye(40).repeat(2, axis=0), 1e20, rng.normal(size=(80, 40)))))


def test_a_mask_of_0_and_65535_is_a_feature(rng):
    values = np.column_stack([sensors(1000), 65535 * (rng.random(1000) < 0.1)])
    assert pca(table(values)).report["rows_wild"] == 0


@pytest.mark.parametrize("kind", ["steps", "cells", "clouds"])
def test_wide_data_loses_what_holds_a_customary_fill(rng, kind):
    values = (rng.normal(size=(60, 3)) @ rng.normal(size=(3, 1500)) + rng.normal(size=(60, 1500))).astype("f4")
    spoilt, others = {
        "steps": (np.s_[:15], np.s_[15:]),
        "cells": (np.s_[:40, :200], np.s_[:, 200:]),
        "clouds": (rng.random(values.shape) < 0.2, None),
    }[kind]
    values[spoilt] = -999
    if others is None:
        with pytest.raises(ValueError, match="undeclared fill"):
            pca(table(values))
    else:
        assert_allclose(pca(table(values, (60, 400))).eigenvalues, pca(table(values[others])).eigenvalues, rtol=1e-6)


def test_a_sensor_that_saturates_has_no_wild_values(rng):
    assert pca(table(rng.normal(40_000, 12_000, (3000, 5)).clip(0, 65535).astype("u2"))).report["rows_wild"] == 0
