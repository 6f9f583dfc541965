"""Features are those of the fit, or are refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from support import clustered

import daskdim
from daskdim.labelled.units import differ
from daskdim.labelled.weights import area_weights

COLOURS = ("blue", "green", "red", "nir")
WAVELENGTHS = np.array([0.48, 0.56, 0.66, 0.83])


@pytest.fixture
def scene():
    return xr.DataArray(clustered(60, 4)[0], {"band": [1, 2, 3, 4]}, ("pixel", "band"))


@pytest.fixture
def field(rng):
    coords = {"lat": [-50.0, 0, 60], "lon": np.arange(6) * 60 + 0.1}
    return xr.DataArray(rng.normal(size=(40, 3, 6)), coords, ("time", "lat", "lon"), "t")


@pytest.fixture
def saved(tmp_path):
    def fit(data, dims="pixel"):
        data.dim.fit_distance(dims).save(tmp_path / "model.nc")
        return daskdim.load(tmp_path / "model.nc")

    return fit


def renumbered(scene, order):
    return scene.isel(band=order).assign_coords(band=np.arange(len(order)) + 1)


@pytest.mark.parametrize("values", [WAVELENGTHS, list(COLOURS)])
def test_a_coordinate_finds_numbered_and_unlabelled_bands(scene, saved, values):
    scene = scene.assign_coords(kind=("band", values))
    model, expected = saved(scene), scene.dim.score("pixel")
    for other in (renumbered(scene, [2, 0, 3, 1]), scene[:, ::-1].drop_vars("band"), scene[:, ::-1]):
        assert_allclose(model.score(other), expected)
    assert_allclose(saved(renumbered(scene, [3, 1])).score(scene), scene[:, [3, 1]].dim.score("pixel"))
    with pytest.raises(ValueError, match="'kind'.*drop_vars"):
        model.score(scene.assign_coords(kind=("band", [*values[:3], values[3] * 2])))


def test_what_may_differ_between_two_scenes_of_one_sensor(scene, saved):
    def scene_of(year, shift):
        described = [f"L7_{year}_B{number:0{year % 2 + 1}} ({each})" for number, each in enumerate(COLOURS)]
        coords = {
            "wavelength": ("band", WAVELENGTHS + shift),
            "is_good": ("band", [1, 1, 1, year % 2]),
            "checked": ("band", pd.date_range(str(year), periods=4)),
            "time": pd.Timestamp(str(year)),
            "common_name": ("band", np.array(["blue", None, {"a": 1}, "nir"], object)),
        }
        return scene.assign_coords(coords).assign_attrs(long_name=(*described[:3], described[3] if shift else None))

    assert_allclose(saved(scene_of(2000, 0)).score(scene_of(2003, 0.003)), scene.dim.score("pixel"))


def test_labels_do_not_outweigh_a_coordinate_that_contradicts_them(scene, field, saved):
    named = scene.assign_coords(band=list("abcd"), wavelength=("band", WAVELENGTHS), battery=("band", [3, 4, 5, 6]))
    model = saved(named)
    model.score(named.assign_coords(battery=named.battery - 2))
    for wavelength in (WAVELENGTHS[::-1], WAVELENGTHS + 0.1):
        with pytest.raises(ValueError, match="'wavelength'"):
            model.score(named.assign_coords(wavelength=("band", wavelength)))
    curved = field.rename(lat="j", lon="i").assign_coords(lat=lambda x: x.j + x.i / 100)
    with pytest.raises(ValueError, match="'lat'"):
        saved(curved, "time").score(curved.assign_coords(lat=curved.lat + 5))


def test_another_level_or_zone_is_refused(field, saved):
    model = saved(field.assign_coords(level=500, member=1), "time")
    assert "level" not in model.mean.coords
    model.score(field.assign_coords(level=500.0, member=2))
    with pytest.raises(ValueError, match="level=500.*level=850"):
        model.score(field.assign_coords(level=850))
    tile = field.rename(lat="y", lon="x")
    first, second = (tile.assign_coords(crs=((), 0, {"crs_wkt": "", "central_meridian": at})) for at in (9, 15))
    with pytest.raises(ValueError, match="central_meridian=15"):
        saved(first, "time").score(second)


def test_band_descriptions_tell_bands_apart(scene, saved):
    model = saved(scene.assign_attrs(long_name=COLOURS))
    other = renumbered(scene, [3, 2, 1, 0]).assign_attrs(long_name=COLOURS[::-1])
    for wrong in (other, scene.assign_attrs(long_name=("blue", "green", "red", "swir"))):
        with pytest.raises(ValueError, match="description.*long_name"):
            model.score(wrong)
    for right in (other.sel(band=[4, 3, 2, 1]), scene.assign_attrs(long_name=COLOURS)[:, ::-1], scene):
        assert_allclose(model.score(right), scene.dim.score("pixel"))
    first, second = (
        xr.Dataset({f"band_{k}": ("pixel", scene.values[:, k], {"long_name": name}) for k, name in enumerate(names)})
        for names in (COLOURS, COLOURS[::-1])
    )
    with pytest.raises(ValueError, match="description"):
        saved(first).score(second)


def test_repeated_labels_match_only_themselves(scene, saved):
    repeated = scene.assign_coords(band=[0.1, 0.2, 0.2, 0.3])
    model = saved(repeated)
    assert_allclose(model.score(repeated.assign_coords(band=repeated.band.astype("f4"))), scene.dim.score("pixel"))
    for labels in ([0.1, 0.2, 0.4, 0.3], [0.3, 0.2, 0.2, 0.1]):
        with pytest.raises(ValueError, match="'band' repeated the label 0.2"):
            model.score(scene.assign_coords(band=labels))


@pytest.mark.parametrize(
    "spellings",
    [
        ("K", "kelvin", "degK", "degrees_K", "Kelvin"),
        ("degC", "°C", "degree_Celsius", "deg C", "Celsius", "degrees C"),
        ("m s-1", "m/s", "m s**-1", "m.s^-1", "meters per second", "m s⁻¹"),
        ("kg m-2 s-1", "kg/m2/s", "kg / (m**2 s)", "kg m^-2 sec^-1"),
        ("hPa", "millibars", "mb"),
        ("1", "dimensionless", "kg/kg"),
    ],
)
def test_spellings_of_one_unit_agree(spellings):
    assert not any(differ(first, second) for first in spellings for second in (*spellings, ""))
    assert all(differ(each, other) for each in spellings for other in ("degF", "Pa", "km/h", "%", "g/kg", "0.01 K"))


def test_other_units_are_refused(scene, saved):
    for fitted, given in (
        ("K", "degC"),
        ("mW", "MW"),
        (("1", "1", "1", "K"), ("1", "1", "1", "degC")),
        (("K", "K", "K", "K"), "degC"),
        ("K", ("K", "K", "K", "degC")),
    ):
        model = saved(scene.assign_attrs(units=fitted))
        model.score(scene.assign_attrs(units=fitted)[:, ::-1])
        with pytest.raises(ValueError, match="units.*(degC|MW)"):
            model.score(scene.assign_attrs(units=given))
    deep, deeper = (scene.assign_coords(band=scene.band.assign_attrs(units=units)) for units in ("m", "km"))
    with pytest.raises(ValueError, match="coordinate 'band' are 'km'"):
        saved(deep).score(deeper)


def test_times_match_however_they_are_counted(scene, saved):
    def counted(numbers, units):
        return scene.assign_coords(band=("band", numbers, {"units": units}))

    days = counted([1, 2, 3, 4], "days since 2000-01-01")
    hours = counted([0, 24, 48, 72], "hours since 2000-01-02")
    dated = scene.assign_coords(band=pd.date_range("2000-01-02", periods=4))
    leads = counted([1, 2, 3, 4], "days"), counted([24, 48, 72, 96], "hours")
    for fitted, given in ((days, hours), (days, dated), (dated, hours), leads):
        assert_allclose(saved(fitted).score(given[:, ::-1]), scene.dim.score("pixel"))
    for units in ("days since 2001-01-01", "hours since 2000-01-01", "months since 2000-01-01"):
        with pytest.raises(ValueError, match="'band'"):
            saved(days).score(counted([1, 2, 3, 4], units))


def test_longitudes_match_in_either_convention(field, saved):
    western = field.assign_coords(lon=((field.lon + 180) % 360 - 180).astype("f4")).sortby("lon")
    expected = field.dim.score("time")
    assert_allclose(saved(field, "time").score(western), expected)
    assert_allclose(saved(western, "time").score(field), expected)
    first, second = (each.stack(cell=("lat", "lon")) for each in (field, western))
    assert_allclose(saved(first, "time").score(second), expected)
    assert_allclose(saved(first.reset_index("cell"), "time").score(first.reset_index("cell")), expected)
    weights = (each.isel(time=0, drop=True) ** 2 for each in (field, western))
    assert_allclose(*(field.dim.score("time", feature_weights=each) for each in weights))
    with pytest.raises(ValueError, match="lacks the labels"):
        saved(field.rename(lon="depth"), "time").score(western.rename(lon="depth"))


@pytest.mark.parametrize("chunks", [None, 7])
@pytest.mark.parametrize(("dims", "role"), [("time", "feature_weights"), (("lat", "lon"), "sample_weights")])
def test_weights_may_be_repeated_to_the_shape_of_the_data(field, dims, role, chunks):
    field = (field if chunks is None else field.chunk(chunks)).assign_attrs(valid_range=[-9, -0.5])
    area = np.cos(np.deg2rad(field.lat))
    expected = field.drop_attrs().dim.score(dims, **{role: area})
    for weights in (area.broadcast_like(field), (xr.ones_like(field) * area).where(field > -1)):
        assert_allclose(field.drop_attrs().dim.score(dims, **{role: weights}), expected)
    with pytest.raises(ValueError, match="varies along the dimension 'time'"):
        field.drop_attrs().dim.score(dims, **{role: field**2}).compute()


def test_repeated_weights_skip_a_variable_without_their_features(field):
    data, area = field.to_dataset().assign(index=field[:, 0, 0].drop_vars(["lat", "lon"]) ** 2), 2 + field.lat / 90
    assert_allclose(*(data.dim.score("time", feature_weights=each) for each in (area, area.broadcast_like(field))))


def test_area_weights_find_latitude_and_its_role(field):
    expected = np.cos(np.deg2rad([-50, 0, 60]))
    for data in (
        field,
        field.rename(lat="row").assign_coords(row=("row", field.lat.values, {"units": "degrees_north"})),
        field.rename(lat="y").assign_coords(crs=((), 0, {"grid_mapping_name": "latitude_longitude"})),
        field.rename(lat="j").drop_vars("j").assign_coords(latitude=("j", field.lat.values)).to_dataset(),
    ):
        assert_allclose(area_weights(data, "time")["feature_weights"], expected)
        assert_allclose(area_weights(data, feature_dims="time")["sample_weights"], expected)
    with pytest.raises(ValueError, match="need a latitude"):
        area_weights(field.rename(lat="y"), "time")


class Opaque(xr.Index):
    """An index that pandas cannot stand for, over any number of coordinates."""

    @classmethod
    def from_variables(cls, variables, *, options):
        return cls()


@pytest.mark.parametrize("dims", ["time", ("lat", "lon"), ("time", "lat")])
def test_indexes_that_pandas_cannot_stand_for(field, saved, dims):
    custom = field.drop_indexes(["lat", "lon"]).set_xindex(["lat", "lon"], Opaque)
    model, expected = saved(custom, dims), field.dim.score(dims)
    assert_allclose(model.score(custom), expected)
    assert_allclose(model.score(field.isel(lon=slice(None, None, -1))).sortby(list(expected.indexes)), expected)
    assert_allclose(model.contributions(custom), model.contributions(field))
    assert_allclose(*(each.dim.score(dims, **area_weights(each, dims)) for each in (custom, field)))


@pytest.mark.parametrize(
    "job",
    [
        lambda x: x.dim.project(("y", "x"), n_components=2),
        lambda x: x.dim.project(("y", "x"), n_components=2, method="mnf"),
        lambda x: x.dim.cluster(("y", "x"), n_clusters=2, n_init=1),
        lambda x: x.dim.outliers(("y", "x"), contamination=0.1).score,
        lambda x: x.dim.score(("y", "x"), by=xr.DataArray(np.arange(8) // 4, dims="y")),
    ],
)
def test_every_job_takes_such_an_index(job):
    coords = {"y": np.arange(8.0), "x": np.arange(9.0), "band": [1, 2, 3]}
    image = xr.DataArray(clustered(72, 3)[0].reshape(8, 9, 3), coords)
    assert_allclose(job(image.drop_indexes(["y", "x"]).set_xindex(["y", "x"], Opaque)), job(image))


def test_a_tree_or_a_list_gets_advice_that_fits(field):
    with pytest.raises(TypeError, match=r"tree\['/ocean'\].to_dataset\(\)"):
        daskdim.score(xr.DataTree.from_dict({"ocean": field.to_dataset()}), "time")
    with pytest.raises(TypeError, match="xr.concat"):
        daskdim.score([field, field], "time")
