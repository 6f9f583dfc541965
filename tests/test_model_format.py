"""The names under which models are stored are part of the format, and its page lists them all."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr
from support import sensors

import daskdim  # noqa: F401

PAGE = Path(__file__).parents[1] / "docs" / "model-format.md"
USERS_OWN = {"report", "verdicts"}  # whose keys are no part of the format


def scene(n_bands=4, size=12):
    values = sensors(8 * size * size, n_bands).reshape(8, size, size, n_bands).astype("f4")
    coords = {"time": pd.date_range("2020", periods=8, freq="2QS"), "band": np.arange(n_bands) + 1}
    names = tuple(f"b{band}" for band in range(n_bands))
    return xr.DataArray(values, coords, ("time", "y", "x", "band"), "a", {"long_name": names})


def models_of_every_kind():
    tall, wide, dims = scene().dim, scene(8).dim, ("time", "y", "x")
    return {
        "nndim": tall.fit_projection(dims, n_components=2, by="time.month"),
        "mnf-rotated": tall.fit_projection(dims, n_components=2, method="mnf").rotated(),
        "wide-pca": wide.fit_projection("time", n_components=2, method="pca"),
        "detector": tall.fit_distance(dims, contamination=0.05),
        "background": tall.fit_distance(dims, contamination=0.05, background={"y": 7, "x": 7}),
        "simplices": tall.fit_distance(dims, delta=1, order=2, n_simplices=50),
        "slof": tall.fit_distance(dims, metric="slof", max_reference=60),
        "smooth": tall.fit_clusters(dims, n_clusters="auto", smooth={"y": 3, "x": 3}),
    }


def names_in(state):
    if isinstance(state, dict):
        for name, item in state.items():
            yield name
            yield from () if name in USERS_OWN else names_in(item)
    elif isinstance(state, list | tuple):
        for item in state:
            yield from names_in(item)


def test_the_page_lists_every_stored_name_and_no_other():
    tables = PAGE.read_text("utf-8").partition("## The state")[2].partition("## Format 1")[0]
    first_columns = re.findall(r"(?m)^\| (.*?) \|", tables)
    listed = {part for cell in first_columns for name in re.findall("`(.*?)`", cell) for part in name.split(".")}
    stored = {name for model in models_of_every_kind().values() for name in names_in(model._state())}
    assert stored | {"identity"} == listed
