"""From a command's input and options to the arguments of a fit, or to a fitted model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import xarray as xr
from typer import BadParameter

import daskdim
from daskdim.cli.job import Input, Job, say
from daskdim.cli.options import DistanceFit, Fit, given
from daskdim.io.inputs import require_same_meaning
from daskdim.labelled.decoding import decode_dataset
from daskdim.labelled.variables import select


@contextmanager
def fit_arguments(
    source: str, fit: Fit, own: Any, job: Job, since: str | None = None
) -> Iterator[tuple[dict[str, Any], Input]]:
    """Gives the arguments of a fit and its open input. If all goes well, says which variables it used."""
    with job.reading(source, dates=fit.decode_times is not False) as opened, job.cluster(), ExitStack() as stack:
        arguments: dict[str, Any] = fit.arguments(opened.data) | given(own) | {"progress": job.progress}
        if since is not None:
            earlier = stack.enter_context(job.reading(since)).data
            require_same_meaning([earlier, opened.data], ["The earlier date", "the later one"])
            arguments["data"] = _change_since(earlier, arguments)
        yield arguments, replace(opened, data=arguments["data"])
    samples, used = _selected(arguments)
    features = {name: [str(dim) for dim in variable.dims if dim not in samples] for name, variable in used.items()}
    names = [f"{name}({', '.join(dims)})" if dims else str(name) for name, dims in features.items()]
    say(f"used {', '.join(names)}, with samples along {', '.join(map(str, samples))}")


@contextmanager
def distance_and_input(
    model: str | None, source: str, fit: Fit, own: DistanceFit, job: Job, since: str | None = None
) -> Iterator[tuple[Any, Input]]:
    """The saved distance if there is one, and otherwise one that is fitted to the input."""
    if model is None:
        with fit_arguments(source, fit, own, job, since) as (arguments, opened):
            fitted = daskdim.fit_distance(**arguments)
            fitted._say_what_was_left_out()
            yield fitted, opened
        return
    if options := given(fit) | given(own):
        raise BadParameter(f"--{next(iter(options)).replace('_', '-')} is an option of a fit, and --model has its own.")
    if not isinstance(fitted := daskdim.load(model, job.storage_options), daskdim.Distance):
        raise ValueError(f"--model takes a Distance, not a {type(fitted).__name__}. Make one with `fit distance`.")
    with job.reading(source) as opened, job.cluster():
        yield fitted, opened


def fit_rotated(**arguments: Any) -> Any:
    return daskdim.fit_projection(**arguments).rotated()


def _change_since(earlier: xr.Dataset, arguments: dict[str, Any]) -> xr.Dataset:
    """The `data` of a fit's arguments less `earlier`. Each is standardised, which takes out gain and haze."""
    later = arguments["data"]
    dims, used = _selected(arguments)
    if absent := [name for name in used if name not in earlier]:
        raise ValueError(f"The earlier date lacks the variable {absent[0]!r}. It has {tuple(earlier.data_vars)}.")
    dates = [decode_dataset(date[list(used)]) for date in (later, earlier)]
    # A single step, such as the date itself, differs by design.
    dates[1] = dates[1].drop_vars([name for name, coord in dates[1].coords.items() if coord.size == 1])
    try:
        xr.align(*dates, join="exact")
    except ValueError as error:
        raise ValueError(f"The two dates must have the same grid and bands: {error}") from None
    for index, date in enumerate(dates):
        fitted = daskdim.fit_distance(date, dims, metric="euclidean", progress=arguments["progress"])
        dates[index] = (date - fitted.mean) / fitted.scale
    return later.drop_vars(list(later.data_vars)).assign((dates[0] - dates[1]).data_vars)


def _selected(arguments: dict[str, Any]) -> tuple[Any, Any]:
    """The sample dimensions and the variables that a fit takes."""
    return select(*(arguments[key] for key in ("data", "dims", "feature_dims", "variables")))[:2]
