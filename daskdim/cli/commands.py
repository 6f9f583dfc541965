"""The commands. Each opens its input, calls the API and writes what that returns."""

import inspect
import json
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Annotated, Any

import typer
from typer import Argument, BadParameter, Option

import daskdim
from daskdim.cli.fitting import distance_and_input, fit_arguments, fit_rotated
from daskdim.cli.job import Engine, Job, StorageOptions
from daskdim.cli.options import ClusterFit, DistanceFit, Fit, ProjectionFit, given, per_dimension, with_groups
from daskdim.io.inputs import open_input
from daskdim.io.locations import Location
from daskdim.io.messages import printable
from daskdim.io.model_files import is_model
from daskdim.io.results import names_a_format, write_table
from daskdim.streams.methods import MethodName, as_dataset, stored_method_name

_PLAIN: dict[str, Any] = {
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
    "add_completion": False,
    "context_settings": {"help_option_names": ["-h", "--help"]},
}
app = typer.Typer(**_PLAIN)
fit_app = typer.Typer(help="Fit a model and save it.", **_PLAIN)
app.add_typer(fit_app, name="fit")

Source = Annotated[
    str, Argument(metavar="INPUT", help="zarr, NetCDF, GeoTIFF, ENVI or GRIB: a path, a URL or a quoted glob.")
]
Output = Annotated[str, Argument(metavar="OUTPUT", help="The results: GeoTIFF (.tif), NetCDF (.nc) or zarr.")]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="The model: NetCDF if it ends in .nc, otherwise zarr.")]
SavedDistance = Annotated[str | None, Option(metavar="PATH", help="A saved distance, in place of a fit.")]
Since = Annotated[str | None, Option(metavar="EARLIER", help="Score the change from this input, on the same grid.")]
Components = Annotated[str | None, Option(metavar="PATH", help="Also write the loadings, such as the EOFs' maps.")]
Centers = Annotated[str | None, Option(metavar="PATH", help="Also write each cluster's mean.")]
Rotate = Annotated[bool, Option("--rotate", help="Turn the components by varimax.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"daskdim {daskdim.__version__}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Projections, outlier scores and clusters for rasters and gridded archives of any size."""


@app.command()
@with_groups
def project(
    source: Source,
    output: Output,
    fit: Fit,
    own: ProjectionFit,
    job: Job,
    rotate: Rotate = False,
    components: Components = None,
) -> None:
    """Fit a projection and write each sample's coordinates."""
    function = fit_rotated if rotate else daskdim.fit_projection
    _fit_and_write(function, source, output, ("components", components), fit, own, job)


@app.command()
@with_groups
def score(source: Source, output: Output, fit: Fit, own: DistanceFit, job: Job, since: Since = None) -> None:
    """Fit a distance and write each sample's score. With --contamination, also flag that share of them."""
    verb = daskdim.score if own.contamination is None else daskdim.outliers
    target = job.result_output(output, source, since)
    with fit_arguments(source, fit, own, job, since) as (arguments, opened):
        job.write(as_dataset(verb(**arguments), "score"), target, opened)


@app.command()
@with_groups
def cluster(source: Source, output: Output, fit: Fit, own: ClusterFit, job: Job, centers: Centers = None) -> None:
    """Fit clusters and write each sample's label."""
    _fit_and_write(daskdim.fit_clusters, source, output, ("centers", centers), fit, own, job)


@app.command()
@with_groups
def top(
    source: Source,
    output: Annotated[str, Argument(metavar="OUTPUT", help="The table, as a .csv file.")],
    *,
    n: Annotated[int, Option("-n", "--count", min=1, help="How many places to list.")] = 20,
    since: Since = None,
    model: SavedDistance = None,
    fit: Fit,
    own: DistanceFit,
    job: Job,
) -> None:
    """List the most unusual places, with the features that make them so."""
    target = job.result_output(output, source, model, since, table=True)
    if model is not None and since is not None:
        raise BadParameter("Give either --model or --since.")
    if model is None and own.contamination is None:  # a fit for detection, so that the ranks are those of `outliers`
        own = replace(own, contamination=inspect.signature(daskdim.outliers).parameters["contamination"].default)
        warnings.filterwarnings("ignore", ".*the threshold for")  # on which no rank depends
    with distance_and_input(model, source, fit, own, job, since) as (fitted, opened):
        write_table(fitted.top(opened.data, n, progress=job.progress), target, overwrite=job.overwrite)


@app.command()
@with_groups
def match(
    source: Source,
    output: Output,
    *,
    at: Annotated[Any, Option(parser=per_dimension, metavar="DIM=I,..", help="The target sample's position.")] = None,
    target: Annotated[str | None, Option(metavar="PATH", help="A file of targets with the input's features.")] = None,
    model: SavedDistance = None,
    fit: Fit,
    own: DistanceFit,
    job: Job,
) -> None:
    """Write how closely each sample has a target's signature, where 1 is the same."""
    if at is None and target is None:
        raise BadParameter("Name the target with --at, such as --at y=33,x=50, or with --target.")
    location = job.result_output(output, source, model, target)
    with distance_and_input(model, source, fit, own, job) as (fitted, opened), ExitStack() as stack:
        holder = opened if target is None else stack.enter_context(job.reading(target))
        job.write(as_dataset(fitted.match(opened.data, holder.data.isel(at)), "match"), location, opened)


@fit_app.command()
@with_groups
def projection(
    source: Source, model: ModelPath, fit: Fit, own: ProjectionFit, job: Job, rotate: Rotate = False
) -> None:
    """Fit and save a projection."""
    _save_model(fit_rotated if rotate else daskdim.fit_projection, source, model, fit, own, job)


@fit_app.command()
@with_groups
def distance(source: Source, model: ModelPath, fit: Fit, own: DistanceFit, job: Job) -> None:
    """Fit and save a distance. With --contamination, it flags that share of new samples."""
    _save_model(daskdim.fit_distance, source, model, fit, own, job)


@fit_app.command()
@with_groups
def clusters(source: Source, model: ModelPath, fit: Fit, own: ClusterFit, job: Job) -> None:
    """Fit and save clusters."""
    _save_model(daskdim.fit_clusters, source, model, fit, own, job)


@dataclass(frozen=True)
class Following:
    ready: Annotated[str | None, Option(metavar="NAME", help="The input's attribute that counts complete steps.")] = (
        None
    )
    finished: Annotated[bool | None, Option("--finished", help="Take all steps as complete, and then exit.")] = None
    wait: Annotated[float | None, Option(help="Exit after this many idle seconds. By default, never.")] = None
    poll: Annotated[float | None, Option(help="The seconds between looks at the input.")] = None
    half_life: Annotated[float | None, Option(help="Let a distance follow drift, with this memory.")] = None


@app.command()
@with_groups
def apply(
    model: ModelPath,
    source: Source,
    output: Output,
    *,
    method: Annotated[MethodName | None, Option(help="What to write. By default, the model's main result.")] = None,
    signed: Annotated[bool, Option("--signed", help="Write contributions, negative where a feature is low.")] = False,
    follow: Annotated[str | None, Option(metavar="DIM", help="Append results as the input grows along DIM.")] = None,
    following: Following,
    job: Job,
) -> None:
    """Apply a saved model to an archive, or follow one that grows."""
    if follow is None and given(following):
        raise BadParameter(f"--{next(iter(given(following))).replace('_', '-')} needs --follow.")
    if follow is not None and job.overwrite:
        raise BadParameter("--follow resumes its output. To begin again, remove that in place of --overwrite.")
    if signed and (follow is not None or method not in (None, "contributions")):
        raise BadParameter("--signed goes with --method contributions, and without --follow.")
    fitted = daskdim.load(model, job.storage_options)
    name = stored_method_name(fitted, "contributions" if signed else method)
    if follow is None:
        target = job.result_output(output, source, model)
        with job.reading(source) as opened, job.cluster():
            result = getattr(fitted, name)(opened.data, **({"signed": True} if signed else {}))
            job.write(as_dataset(result, name), target, opened)
        return
    if names_a_format(target := Location.of(output, job.storage_options)) and not target.is_store():
        raise ValueError(f"--follow appends to a zarr store, not to {target.ending}. End the name in .zarr.")
    options = {"wait": 0 if following.finished else math.inf, "progress": job.progress, **given(following)}
    with job.cluster():
        done = daskdim.follow(
            fitted, source, output, follow, method=method, storage_options=job.storage_options, **options
        )
    print(f"{done.new} new steps, {done.total} in all, {done.waiting} waiting")


@app.command()
def info(
    path: Annotated[str, Argument(metavar="PATH", help="A saved model, or any input.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    storage_options: StorageOptions = None,
    engine: Engine = None,
) -> None:
    """Describe a saved model and its fit, or the variables of an archive."""
    location = Location.of(path, storage_options)
    if is_model(location):
        model = daskdim.load(path, storage_options)
        facts = {"model": type(model).__name__, **model.report}
        if hasattr(model, "threshold"):
            facts["threshold"] = model.threshold
        report = (printable(f"  {key}: {value}") for key, value in model.report.items())
        text = "\n".join([repr(model), "Report:", *report])
    else:
        with ExitStack() as stack:
            data = open_input(location, stack, engine)
            escaped = {
                name: printable(name) for name in map(str, (*data.variables, *data.dims)) if not name.isprintable()
            }
            facts, text = data.to_dict(data=False), repr(data.rename(escaped))
    _print(json.dumps(facts, indent=2, default=str) if as_json else text)


def _fit_and_write(
    function: Callable[..., Any], source: str, output: str, extra: tuple[str, str | None], fit: Fit, own: Any, job: Job
) -> None:
    """Write the model's main result. `extra` names a property of the model, and a path for it if it is wanted."""
    target, (name, path) = job.result_output(output, source), extra
    extra_target = None if path is None else job.result_output(path, source)
    if extra_target is not None and extra_target.overlaps(target):
        raise BadParameter(f"Give --{name} a path outside the output.")
    with fit_arguments(source, fit, own, job) as (arguments, opened):
        model = function(**arguments)
        model._say_what_was_left_out()
        method = stored_method_name(model, None)
        job.write(as_dataset(getattr(model, method)(opened.data), method), target, opened)
        if extra_target is not None:
            job.write(as_dataset(getattr(model, name), name), extra_target, opened)


def _save_model(function: Callable[..., Any], source: str, path: str, fit: Fit, own: Any, job: Job) -> None:
    job.check_model_output(path, source)
    with fit_arguments(source, fit, own, job) as (arguments, _):
        model = function(**arguments)
        model._say_what_was_left_out()
        model.save(path, job.storage_options)
    _print(repr(model))


def _print(text: str) -> None:
    print(*map(printable, text.split("\n")), sep="\n")
