import subprocess
import sys
import tracemalloc

import dask
import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from support import CountedReads, clustered, table

import daskdim
from daskdim import plot

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def drawn_and_closed():
    """Much of matplotlib only fails when it draws."""
    yield
    try:
        for number in plt.get_fignums():
            plt.figure(number).canvas.draw()
    finally:
        plt.close("all")


@pytest.fixture(scope="module")
def rows():
    return table(clustered(400, 6)[0])


def points(values):
    return xr.DataArray(values, dims=(*"abc"[: values.ndim - 1], "component"))


def image(values, **coords):
    return xr.DataArray(values, coords, ("y", "x"))


def shown(ax):
    return (ax.images or ax.collections)[0].get_array()


def test_importing_daskdim_leaves_matplotlib_and_sklearn_alone():
    code = """
import sys, daskdim
assert not {"matplotlib", "sklearn"} & set(sys.modules)
sys.modules["matplotlib"] = None
import daskdim.plot
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "ImportError: daskdim.plot needs matplotlib" in result.stderr


@pytest.mark.parametrize("method", ["nndim", "pca"])
def test_spectrum_marks_the_gaussian_level_for_nndim_only(rows, method):
    model = daskdim.fit_projection(rows, "sample", n_components=2, method=method)
    every, kept, *level = plot.spectrum(model).lines
    np.testing.assert_array_equal(every.get_ydata(), model.eigenvalues)
    assert len(kept.get_ydata()) == 2
    assert [list(line.get_ydata()) for line in level] == ([[model.gaussian_level] * 2] if method == "nndim" else [])


def test_spectrum_of_a_singular_distance_leaves_out_the_null_space(rows):
    model = daskdim.fit_distance(rows.isel(feature=[0, 1, 2, 2]), "sample", order=2)
    assert [len(line.get_ydata()) for line in plot.spectrum(model).lines] == [3, 2]


def test_loadings_take_the_form_of_each_variable(rng):
    data = xr.Dataset(
        {
            "profile": (("t", "depth"), rng.random((60, 3))),
            "field": (("t", "level", "lon", "lat"), rng.random((60, 1, 5, 4))),
            "plain": ("t", rng.random(60)),
        },
        {"depth": [30, 10, 20], "lat": [40, 30, 20, 10]},
    )
    data["field"][:, 0, 1, 2] = np.nan
    model = daskdim.fit_projection(data, "t", n_components=3)
    lines, first_map, _, bars = plot.loadings(model, [2, 0]).axes
    expected = model.components.sel(component=2)
    np.testing.assert_array_equal(lines.lines[0].get_xydata().T, [[10, 20, 30], expected.profile.sortby("depth")])
    np.testing.assert_array_equal(shown(first_map).filled(np.nan), expected.field.squeeze().T)
    assert first_map.get_title() == "field component 2" and not first_map.yaxis_inverted()
    assert [bar.get_height() for bar in bars.patches] == list(model.components.plain[[2, 0]])


def test_loadings_over_three_dimensions_need_a_selection(rng):
    model = daskdim.fit_projection(xr.DataArray(rng.random((30, 2, 3, 4)), dims=("t", "z", "y", "x")), "t")
    with pytest.raises(ValueError, match=r"components.isel\({'z': 0}\)"):
        plot.loadings(model)
    assert len(plot.loadings(model.components.isel(z=0)).axes) == 3


def test_dollar_signs_in_names_stay_text(rng):
    bad = r"$\nosuchcommand{$"  # matplotlib raises if it reads this as a formula
    data = xr.Dataset(
        {
            f"a{bad}": ("t", rng.random(30)),
            f"b{bad}": (("t", bad), rng.random((30, 2))),
            f"c{bad}": (("t", f"y{bad}", "x"), rng.random((30, 2, 2))),
        },
        {bad: [bad, "$5"], "x": ("x", [1, 2], {"units": bad})},
    )
    figure = plot.loadings(daskdim.fit_projection(data, "t", n_components=1))
    figure.canvas.draw()
    texts = {text.get_text().replace(r"\$", "$") for text in figure.findobj(plt.Text)}
    assert {f"a{bad}", f"b{bad}", f"c{bad} component 0", bad, "$5", f"y{bad}", f"x [{bad}]"} <= texts


@pytest.mark.parametrize("chunks", [None, {"a": 7, "b": 13, "component": 1}])
def test_density_counts_as_numpy_does(rng, chunks):
    values = rng.standard_normal((40, 50, 3))
    values[3] = np.nan
    values[4, 0, 2] = np.inf
    data = points(values) if chunks is None else points(values).chunk(chunks)
    extent = ((-1, 2), (-2, 1))
    ax = plot.density(data.transpose("component", ...), (2, 0), bins=12, extent=extent)
    expected = np.histogram2d(values[..., 2].ravel(), values[..., 0].ravel(), 12, extent)[0]
    np.testing.assert_array_equal(shown(ax).filled(0), expected.T)
    assert shown(plot.density(data, (2, 0))).sum() == 39 * 50 - 1


def test_density_of_one_repeated_point():
    assert shown(plot.density(points(np.ones((5, 2))))).max() == 5


def test_density_holds_a_few_chunks_at_a_time():
    values = da.random.default_rng(0).random((20_000_000, 2), chunks=(100_000, 2), dtype="float32")
    ax = plt.subplots()[1]
    tracemalloc.start()
    try:
        with dask.config.set(num_workers=2):
            plot.density(points(values), bins=100, ax=ax)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert shown(ax).sum() == 20_000_000 and peak < values.nbytes / 4


def test_a_reduced_map_keeps_a_lone_outlier_and_the_mask():
    scores = np.ones((103, 201))
    scores[:40], scores[102, 200] = np.nan, 50
    cells = shown(plot.score_map(image(scores).chunk(37), pixels=21))
    assert cells.shape == (21, 21) and cells[-1, -1] == 50 and cells.mask[:8].all() and not cells.mask[8:].any()
    assert shown(plot.label_map(image(scores > 2).chunk(37), pixels=21)).sum() == 1


def test_scores_of_zero_are_not_taken_for_a_mask():
    assert not np.ma.is_masked(shown(plot.score_map(image(np.zeros((3, 3))))))


def test_maps_follow_their_coordinates():
    values = np.arange(1.0, 7).reshape(2, 3)
    ax = plot.label_map(image(values, y=[10, 20], x=[170, -170, 0]))
    assert shown(ax).tolist() == [[2, 3, 1], [5, 6, 4]] and not ax.yaxis_inverted()
    assert plot.score_map(image(values).expand_dims("time")).yaxis_inverted()
    times = pd.date_range("2020", periods=3)
    assert shown(plot.score_map(image(values, y=["north", "south"], x=times), pixels=2)).shape == (2, 2)


@pytest.mark.parametrize("count", [3, 15, 40])
def test_each_label_has_its_own_colour_and_masks_have_none(count):
    labels = np.tile(np.arange(-1, count), (2, 1))
    mesh = plot.label_map(image(labels)).collections[0]
    assert len(np.unique(mesh.to_rgba(np.arange(count)), axis=0)) == count
    np.testing.assert_array_equal(mesh.get_array().mask, labels < 0)


def test_score_distributions_are_right_for_each_order_from_one_reading(rows):
    model, counted = daskdim.fit_distance(rows, "sample"), CountedReads(rows.to_numpy(), (100, 6))
    ax = plot.score_distributions(model, counted.array, [1, 6])
    assert counted.most == 1
    for line, order in zip(ax.lines, [1, 6], strict=True):
        scores = model.with_order(order).score(rows).to_numpy()
        np.testing.assert_allclose(line.get_ydata(), (scores < line.get_xdata()[:, None]).mean(axis=1))
    labels = [line.get_label() for line in plot.score_distributions(model, rows, tail=True).lines]
    assert {"order 1", f"order {model.order}", "order 6"} <= set(labels)


@pytest.mark.parametrize(
    ("draw", "error", "message"),
    [
        (lambda: plot.spectrum(np.ones(3)), TypeError, "Projection or Distance"),
        (lambda: plot.density(image(np.ones((2, 2)))), ValueError, "'component' is missing"),
        (lambda: plot.density(points(np.ones((4, 2))), (0, 2)), ValueError, "0 to 1"),
        (lambda: plot.density(points(np.ones((4, 2))), (0,)), ValueError, "two components"),
        (lambda: plot.density(points(np.ones((4, 2))), extent=((1, 0), (0, 1))), ValueError, "rising"),
        (lambda: plot.density(points(np.ones((4, 2))), extent=(0, 1, 0, 1)), ValueError, "left, right"),
        (lambda: plot.density(points(np.full((4, 2), np.nan))), ValueError, "every sample is masked"),
        (lambda: plot.score_map(points(np.ones((2, 2, 2)))), ValueError, "two dimensions"),
        (lambda: plot.score_map(xr.Dataset()), TypeError, "DataArray"),
        (lambda: plot.label_map(image(np.full((2, 2), 0.5))), ValueError, "score_map"),
    ],
)
def test_bad_input_names_the_fix(draw, error, message):
    with pytest.raises(error, match=message):
        draw()


@pytest.mark.parametrize(
    ("fit", "options"),
    [(daskdim.fit_projection, {}), (daskdim.fit_distance, {}), (daskdim.fit_clusters, {"n_clusters": 2})],
)
def test_html_reprs_show_names_as_text(rng, fit, options):
    data = xr.Dataset({"<b>x</b>": (("<i>t", "<u>f"), rng.random((30, 3))), "<em>skipped": ("<u>f", [1, 2, 3])})
    page = fit(data, "<i>t", **options)._repr_html_()
    assert all(f"&lt;{tag}&gt;" in page and f"<{tag}>" not in page for tag in ("b", "i", "u", "em"))


def test_centers_are_lines_in_the_datas_units_and_the_colours_of_the_map(rng):
    values = clustered(400, 6)[0].reshape(20, 20, 6)
    cube = xr.DataArray(values, {"band": range(6)}, ("y", "x", "band"), attrs={"units": "W"})
    model = cube.dim.fit_clusters(("y", "x"), n_clusters=4, n_init=2)
    (ax,) = plot.centers(model).axes
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines], model.centers)
    mesh = plot.label_map(model.predict(cube)).collections[0]
    np.testing.assert_array_equal([line.get_color() for line in ax.lines], mesh.to_rgba(np.arange(4)))
    assert ax.get_ylabel() == "centre [W]"


def test_centers_of_maps_and_plain_variables_are_departures_from_the_mean(rng):
    variables = {"sst": (("time", "lat", "lon"), 280 + rng.random((40, 3, 4))), "wind": ("time", 9 * rng.random(40))}
    model = xr.Dataset(variables).dim.fit_clusters("time", n_clusters=5, n_init=1)
    *maps, bars = plot.centers(model).axes
    expected = (model.centers - model.mean) / model.scale
    np.testing.assert_allclose([each.collections[0].get_array() for each in maps], expected["sst"])
    np.testing.assert_allclose([bar.get_height() for bar in bars.patches], expected["wind"])
    (chosen,) = plot.centers(model.centers["sst"].sel(cluster=[3])).axes
    np.testing.assert_allclose(chosen.collections[0].get_array(), model.centers["sst"][3])


def test_criterion_shows_the_report_and_needs_an_automatic_count(rows):
    model = rows.dim.fit_clusters("sample", n_clusters="auto", n_init=1)
    curve, agreement, chosen = plot.criterion(model).lines
    assert tuple(curve.get_ydata()) == model.report["criterion"] and chosen.get_xdata()[0] == model.n_clusters
    assert tuple(agreement.get_ydata()) == model.report["start_agreement"]
    with pytest.raises(ValueError, match="n_clusters='auto'"):
        plot.criterion(rows.dim.fit_clusters("sample", n_clusters=2, n_init=1))
