"""Sums over windows, against loops over the samples."""

from functools import partial

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

from daskdim.blocks import overlap
from daskdim.blocks.source import Numbering, Source, strides_of
from daskdim.blocks.windows import WindowMap, apply_windows
from daskdim.core.standardiser import RowMap, Standardiser
from daskdim.core.windows import box_sums, ring_sums
from daskdim.labelled.layout import Layout
from daskdim.labelled.windows import Window

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
# For each axis: its size, the reach, the guard and a chunk size.
grids = st.lists(
    st.tuples(st.integers(1, 13), st.integers(0, 7), st.integers(0, 3), st.integers(1, 9)), min_size=1, max_size=3
)


def source_of(values, chunks=None):
    shape = values.shape[:-1]
    array = values if chunks is None else da.from_array(values, (*chunks, 1))
    return Source((array,), shape, Numbering(strides_of(shape)))


def with_gaps(shape):
    rng = np.random.default_rng(0)
    return np.where(rng.random((*shape, 1)) < 0.2, np.nan, rng.standard_normal((*shape, 2)))


def rings(reach, guard, patch, origin, core=()):
    return ring_sums(np.nan_to_num(patch), reach, guard, origin)[core]


@quick
@given(grids)
def test_boxes_and_rings_are_the_sums_of_their_samples(axes):
    shape, reach, guard, origin = zip(*axes)
    values = np.random.default_rng(0).integers(100, size=shape)
    boxes, around = box_sums(values, reach, origin), ring_sums(values, reach, guard, origin)
    places = np.moveaxis(np.indices(shape), 0, -1)
    for index in np.ndindex(shape):
        away = np.abs(places - index)
        inside = (away <= reach).all(axis=-1)
        assert boxes[index] == values[inside].sum()
        assert around[index] == values[inside & (away > guard).any(axis=-1)].sum()


def test_a_wild_value_reaches_only_the_windows_that_hold_it():
    values = with_gaps((30, 30)).astype(np.float32)
    values[14, 14] = 0
    clean = rings((4, 4), (1, 1), values, (0, 0))
    values[14, 14] = 1e20
    changed = (rings((4, 4), (1, 1), values, (0, 0)) != clean).any(axis=-1)
    expected = np.zeros((30, 30), bool)
    expected[10:19, 10:19], expected[13:16, 13:16] = True, False
    np.testing.assert_array_equal(changed, expected)


@quick
@given(grids, st.booleans())
def test_neither_chunks_nor_patches_change_a_bit(axes, raw):
    shape, reach, guard, chunks = zip(*axes)
    values, function = with_gaps(shape), partial(rings, reach, guard)
    row_map = None if raw else RowMap(Standardiser.identity(2), np.negative, float, shape=(2,))
    window_map = WindowMap(row_map, function, reach, float, (2,), patch_elements=64)
    expected = function(values if raw else -values, (0,) * len(shape))
    np.testing.assert_array_equal(apply_windows("test", source_of(values), window_map), expected)
    lazy = apply_windows("test", source_of(values, chunks), window_map)
    assert lazy.chunks[:-1] == da.empty(shape, chunks=chunks).chunks
    np.testing.assert_array_equal(lazy.compute(scheduler="synchronous"), expected)


@pytest.mark.parametrize(("shape", "chunks"), [((50, 61), (20, 25)), ((45, 3, 50), (22, 2, 20))])
def test_long_lines_of_blocks_are_read_twice_for_the_same_result(monkeypatch, shape, chunks):
    monkeypatch.setattr(overlap, "LINE_BYTES", 0)
    values, reads = with_gaps(shape), []
    array = da.from_array(values, (*chunks, 2)).map_blocks(lambda block: reads.append(1) or block, meta=values)
    reach = (2, 1) if len(shape) == 2 else (1, 0, 2)
    function = partial(rings, reach, (0,) * len(shape))
    for row_map in None, RowMap(Standardiser.identity(2), np.positive, float, shape=(2,)):
        reads.clear()
        source = Source((array,), shape, Numbering(strides_of(shape)))
        found = apply_windows("test", source, WindowMap(row_map, function, reach, float, (2,))).compute()
        np.testing.assert_array_equal(found, function(values, (0,) * len(shape)))
        assert len(reads) == 2 * array.npartitions


@pytest.mark.parametrize("shape", [(0, 5), (1, 5), (6, 5), ()])
@pytest.mark.parametrize("trailing", [(), (2, 3)])
@pytest.mark.parametrize("lazy", [False, True])
def test_results_have_the_shape_that_the_map_declares(shape, trailing, lazy):
    def ones(patch, origin, core):
        return np.ones(patch[core].shape[:-1] + trailing)

    source = source_of(with_gaps(shape), (2,) * len(shape) if lazy else None)
    results = np.asarray(apply_windows("test", source, WindowMap(None, ones, (1,) * len(shape), np.int8, trailing)))
    np.testing.assert_array_equal(results, np.ones(shape + trailing, np.int8), strict=True)


def samples_of(**coords):
    data = xr.DataArray(np.zeros((*map(len, coords.values()), 2)), coords, (*coords, "band"), "v")
    return Layout.of(data, {"v": data.variable}, tuple(coords)).match(data)


@pytest.mark.parametrize(
    ("coords", "widths", "reach"),
    [
        ({"row": range(4), "column": range(4)}, 5, (2, 2)),
        ({"member": range(3), "when": pd.date_range("2000", periods=4)}, 4, (0, 2)),
        ({"name": list("abc"), "lon": [340, 350, 0, 10]}, 3, (0, 1)),
        ({"sample": range(4)}, {"sample": 7}, (3,)),
    ],
)
def test_widths_apply_along_the_grid(coords, widths, reach):
    samples = samples_of(**coords)
    window = Window.of("smooth", widths, samples)
    assert window.reach(samples) == reach
    assert Window.from_state(window.state()) == window


@pytest.mark.parametrize(
    ("coords", "widths", "message"),
    [
        ({"sample": range(4)}, 5, "needs a grid"),
        ({"x": range(4)}, 2, "from 3 up"),
        ({"x": range(4)}, {"x": 1}, "from 3 up"),
        ({"x": range(4)}, {}, "names no dimension"),
        ({"x": range(4)}, {"band": 3}, "a feature dimension"),
        ({"x": range(4)}, {"y": 3}, "no dimension of the data"),
        ({"x": [0, 3, 1, 4, 2]}, 3, "sortby"),
    ],
)
def test_a_window_that_cannot_be_used_is_refused(coords, widths, message):
    with pytest.raises(ValueError, match=message):
        Window.of("smooth", widths, samples_of(**coords))


def test_a_window_is_shortened_on_one_line_and_refused_on_other_dimensions():
    window = Window.of("smooth", 5, samples_of(y=range(4), x=range(4)))
    assert window.reach(samples_of(x=range(4))) == (2,)
    assert window.reach(samples_of(time=range(2), x=range(4), y=range(3))) == (0, 2, 2)
    with pytest.raises(ValueError, match="Rename"):
        window.reach(samples_of(lat=range(4), lon=range(4)))
