import itertools
import threading
import time
import weakref

import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from support import clustered, table

import daskdim

DATA = table(clustered(300, 5)[0]).assign_coords(sample=np.arange(300))
DISTANCE = daskdim.fit_distance(DATA, "sample", contamination=0.05)
TIMEOUT = 60


def pieces(size=30):
    return (DATA[start : start + size] for start in range(0, len(DATA), size))


@given(st.lists(st.integers(0, 300), max_size=8), st.integers(0, 4))
def test_any_cuts_give_the_result_of_the_whole_in_order(cuts, read_ahead):
    chunks = [DATA[start:stop] for start, stop in itertools.pairwise([0, *sorted(cuts), 300])]
    results = list(daskdim.stream(DISTANCE, chunks, read_ahead=read_ahead))
    assert [len(result) for result in results] == [len(chunk) for chunk in chunks]
    xr.testing.assert_allclose(xr.concat(results, "sample"), DISTANCE.score(DATA), rtol=1e-12)


@pytest.mark.parametrize(
    ("fit", "method", "called"),
    [
        (lambda: daskdim.fit_projection(DATA, "sample", n_components=2), None, "transform"),
        (lambda: daskdim.fit_clusters(DATA, "sample", n_clusters=3, n_init=1), None, "predict"),
        (lambda: DISTANCE, "outliers", "outliers"),
        (lambda: DISTANCE, "contributions", "contributions"),
    ],
)
def test_every_model_streams_and_lazy_chunks_come_back_computed(fit, method, called):
    model = fit()
    results = list(daskdim.stream(model, (piece.chunk(sample=50) for piece in pieces(100)), method=method))
    assert not any(result.chunks for result in results)
    xr.testing.assert_allclose(xr.concat(results, "sample"), getattr(model, called)(DATA))


@pytest.mark.parametrize("read_ahead", [0, 1, 3])
def test_an_endless_source_is_read_only_so_far_ahead(read_ahead):
    taken, reached = [], threading.Event()

    def endless():
        while True:
            taken.append(None)
            if len(taken) == 20 + read_ahead:
                reached.set()
            yield DATA[:5]

    results = daskdim.stream(DISTANCE, endless(), read_ahead=read_ahead)
    assert not taken
    for count, _ in enumerate(itertools.islice(results, 20), start=1):
        assert len(taken) <= count + read_ahead
    assert reached.wait(TIMEOUT)
    results.close()
    for thread in threading.enumerate():
        if thread.name == "daskdim-read-ahead":
            thread.join(TIMEOUT)
            assert not thread.is_alive()
    assert len(taken) == 20 + read_ahead


def test_a_result_does_not_wait_for_the_next_chunk():
    answered = threading.Event()

    def live():
        yield DATA[:5]
        assert answered.wait(TIMEOUT)
        yield DATA[5:9]

    results = daskdim.stream(DISTANCE, live(), read_ahead=4)
    assert len(next(results)) == 5
    answered.set()
    assert [len(result) for result in results] == [4]


def test_a_source_may_refill_its_buffer():
    def refilled():
        buffer = table(np.empty((30, 5)))
        for piece in pieces():
            buffer[:] = piece.to_numpy()
            yield buffer

    results = list(daskdim.stream(DISTANCE, refilled(), read_ahead=8))
    np.testing.assert_allclose(np.concatenate(results), DISTANCE.score(DATA))


@pytest.mark.parametrize("read_ahead", [0, 2])
def test_results_are_not_kept(read_ahead):
    results = daskdim.stream(DISTANCE, itertools.repeat(DATA[:5], 200), read_ahead=read_ahead)
    seen = []
    for result in results:
        seen.append(weakref.ref(result))
        assert sum(each() is not None for each in seen) <= 8
    assert len(seen) == 200


@pytest.mark.parametrize("read_ahead", [0, 4])
@pytest.mark.parametrize(
    ("third", "error", "message"),
    [
        (lambda: 1 / 0, ZeroDivisionError, "division"),
        (lambda: DATA[:, :3], ValueError, "'feature' has length 3"),
        (lambda: None, TypeError, "not NoneType"),
    ],
)
def test_an_error_comes_after_the_earlier_results(read_ahead, third, error, message):
    chunks = (third() if index == 2 else DATA for index in range(5))
    results = daskdim.stream(DISTANCE, chunks, read_ahead=read_ahead)
    assert len(next(results)) == len(next(results)) == 300
    with pytest.raises(error, match=message):
        next(results)


def test_bad_arguments_are_refused_at_the_call():
    with pytest.raises(TypeError, match="call model.score"):
        daskdim.stream(DISTANCE, DATA)
    with pytest.raises(TypeError, match="daskdim.load"):
        daskdim.stream("model.zarr", [])
    with pytest.raises(ValueError, match="no method 'predict'. Choose one of score, outliers"):
        daskdim.stream(DISTANCE, [], method="predict")
    with pytest.raises(ValueError, match="read_ahead must be a whole number from 0"):
        daskdim.stream(DISTANCE, [], read_ahead=-1)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for number, piece in enumerate(pieces(50)):
        piece.drop_vars("sample").rename("level").to_netcdf(folder / f"{number}.nc")
    return sorted(folder.iterdir())


def without_xarray(path):
    with netCDF4.Dataset(path) as file:
        return table(np.asarray(file["level"][:]))


class Slow(daskdim.Distance):
    def score(self, data):
        time.sleep(0.15)
        return super().score(data)


def slow_distance():
    return Slow._from_state(DISTANCE._state())


@pytest.mark.parametrize(
    "opened",
    [
        xr.open_dataset,
        xr.load_dataarray,
        lambda path: xr.open_dataset(path, chunks={}),
        lambda path: xr.load_dataarray(path) + 0,
        without_xarray,
    ],
    ids=["lazy", "loaded", "dask", "computed", "netCDF4"],
)
def test_a_netcdf_source_never_runs_beside_the_caller(files, opened, monkeypatch):
    """netCDF-C is not thread-safe, and the caller may use it between any two results."""
    caller_runs, clashes = False, []

    def noted(function):
        def call(*args):
            clashes.append(caller_runs)
            result = function(*args)
            clashes.append(caller_runs)
            return result

        return call

    wrapper = xr.backends.netCDF4_.NetCDF4ArrayWrapper
    monkeypatch.setattr(wrapper, "__getitem__", noted(wrapper.__getitem__))
    results = []
    for result in daskdim.stream(DISTANCE, map(noted(opened), files), read_ahead=4):
        caller_runs = True
        time.sleep(0.01)
        results.append(result)
        caller_runs = False
    assert clashes and not any(clashes)
    np.testing.assert_allclose(np.concatenate(results), DISTANCE.score(DATA))


def test_netcdf_files_are_read_ahead_of_slow_work_and_errors_keep_their_place(files):
    taken = []
    chunks = (taken.append(path) or xr.open_dataset(path) for path in [*files[:3], files[0].with_name("absent.nc")])
    results = daskdim.stream(slow_distance(), chunks, read_ahead=2)
    for count in (1, 2, 3):
        assert len(next(results)) == 50 and len(taken) <= count + 2
    with pytest.raises(FileNotFoundError):
        next(results)


def test_a_result_does_not_wait_for_the_next_netcdf_file(files, monkeypatch):
    monkeypatch.setattr("daskdim.streams.read_ahead.PROMPT_SECONDS", TIMEOUT)
    answers = []

    def live():
        for count, path in enumerate(files):
            assert len(answers) == count
            yield xr.open_dataset(path)

    for result in daskdim.stream(DISTANCE, live(), read_ahead=4):
        answers.append(result)
    assert len(answers) == len(files)


def test_a_window_takes_whole_scenes_and_refuses_pieces_of_one(rng):
    coords = {"time": np.arange(6), "y": -30.0 * np.arange(8), "x": 30.0 * np.arange(8)}
    cube = xr.DataArray(rng.normal(size=(6, 8, 8, 3)), coords, ("time", "y", "x", "band"))
    in_space, in_time = (
        daskdim.fit_clusters(cube, list(coords), n_clusters=2, n_init=1, smooth=widths)
        for widths in ({"y": 3, "x": 3}, {"time": 3})
    )
    xr.testing.assert_equal(xr.concat(daskdim.stream(in_space, iter(cube)), "time"), in_space.predict(cube))
    elsewhere = cube.assign_coords(x=cube["x"] + 1000)
    assert len(list(daskdim.stream(in_space, [cube, elsewhere, cube.drop_vars(["x", "y"])]))) == 3
    for model, chunks in [
        (in_space, [cube[:, :4], cube[:, 4:]]),
        (in_time, [cube[:3], cube[3:]]),
        (in_time, [cube[0], cube[1]]),
        (in_time, [cube.drop_vars("time")] * 2),
    ]:
        with pytest.raises(ValueError, match="continue one another.*map.model.predict"):
            list(daskdim.stream(model, chunks))
