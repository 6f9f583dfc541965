"""The commands. Each opens its input, calls the API and writes what that returns."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import typer
from typer import Argument, BadParameter, Option

import daskdim
from daskdim.cli.job import Job, StorageOptions, open_input
from daskdim.cli.options import ClusterFit, DistanceFit, Fit, ProjectionFit, given, with_groups
from daskdim.io.locations import Location
from daskdim.io.model_files import is_model, refuse_other_data
from daskdim.streams.methods import MethodName, as_dataset, has_time_features, stored_method_name

_PLAIN: dict[str, Any] = {
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
    "add_completion": False,
    "context_settings": {"help_option_names": ["-h", "--help"]},
}
app = typer.Typer(**_PLAIN)
fit_app = typer.Typer(help="Fit a model and save it.", **_PLAIN)
app.add_typer(fit_app, name="fit")

Input = Annotated[str, Argument(metavar="INPUT", help="A zarr store or NetCDF file: a path or an fsspec URL.")]
Output = Annotated[str, Argument(metavar="OUTPUT", help="The results: NetCDF if it ends in .nc, otherwise zarr.")]
ModelPath = Annotated[str, Argument(metavar="MODEL", help="The model: NetCDF if it ends in .nc, otherwise zarr.")]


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
    """Projections, outlier scores and clusters for zarr and NetCDF archives of any size."""


@app.command()
@with_groups
def project(source: Input, output: Output, fit: Fit, own: ProjectionFit, job: Job) -> None:
    """Fit a projection and write each sample's coordinates."""
    _write_results(daskdim.project, source, output, fit, own, job)


@app.command()
@with_groups
def score(source: Input, output: Output, fit: Fit, own: DistanceFit, job: Job) -> None:
    """Fit a distance and write each sample's score. With --contamination, also flag that share of them."""
    _write_results(daskdim.score if own.contamination is None else daskdim.outliers, source, output, fit, own, job)


@app.command()
@with_groups
def cluster(source: Input, output: Output, fit: Fit, own: ClusterFit, job: Job) -> None:
    """Fit clusters and write each sample's label."""
    _write_results(daskdim.cluster, source, output, fit, own, job)


@fit_app.command()
@with_groups
def projection(source: Input, model: ModelPath, fit: Fit, own: ProjectionFit, job: Job) -> None:
    """Fit and save a projection."""
    _save_model(daskdim.fit_projection, source, model, fit, own, job)


@fit_app.command()
@with_groups
def distance(source: Input, model: ModelPath, fit: Fit, own: DistanceFit, job: Job) -> None:
    """Fit and save a distance. With --contamination, it flags that share of new samples."""
    _save_model(daskdim.fit_distance, source, model, fit, own, job)


@fit_app.command()
@with_groups
def clusters(source: Input, model: ModelPath, fit: Fit, own: ClusterFit, job: Job) -> None:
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


@app.command()
@with_groups
def apply(
    model: ModelPath,
    source: Input,
    output: Output,
    *,
    method: Annotated[MethodName | None, Option(help="What to write. By default, the model's main result.")] = None,
    follow: Annotated[str | None, Option(metavar="DIM", help="Append results as the input grows along DIM.")] = None,
    following: Following,
    job: Job,
) -> None:
    """Apply a saved model to an archive, or follow one that grows."""
    if follow is None and given(following):
        raise BadParameter(f"--{next(iter(given(following)))} needs --follow.")
    if follow is not None and job.overwrite:
        raise BadParameter("--follow resumes its output. To begin again, remove that in place of --overwrite.")
    fitted = daskdim.load(model, job.storage_options)
    name = stored_method_name(fitted, method)
    if follow is None:
        target = job.output(output, source, model)
        with job.reading(source, times=has_time_features(fitted)) as data:
            job.write(as_dataset(getattr(fitted, name)(data), name), target)
        return
    options = {"wait": 0 if following.finished else math.inf, "progress": job.progress, **given(following)}
    with job.cluster():
        done = daskdim.follow(
            fitted, source, output, follow, method=method, storage_options=job.storage_options, **options
        )
    print(f"{done.new} new steps, {done.total} in all, {done.waiting} waiting")


@app.command()
def info(
    path: Annotated[str, Argument(metavar="PATH", help="A saved model, a zarr store or a NetCDF file.")],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    storage_options: StorageOptions = None,
) -> None:
    """Describe a saved model and its fit, or the variables of an archive."""
    with open_input(Location.of(path, storage_options), times=False) as data:
        facts, text = data.to_dict(data=False), repr(data)
    if is_model(data):
        model = daskdim.load(path, storage_options)
        facts = {"model": type(model).__name__, **model.report}
        if hasattr(model, "threshold"):
            facts["threshold"] = model.threshold
        text = "\n".join([repr(model), "Report:", *(f"  {key}: {value}" for key, value in model.report.items())])
    print(json.dumps(facts, indent=2, default=str) if as_json else text)


def _write_results(verb: Callable[..., Any], source: str, output: str, fit: Fit, own: Any, job: Job) -> None:
    target = job.output(output, source)
    with job.reading(source, times=fit.decode_times) as data:
        job.write(as_dataset(verb(**fit.arguments(data), **given(own), progress=job.progress), verb.__name__), target)


def _save_model(function: Callable[..., Any], source: str, path: str, fit: Fit, own: Any, job: Job) -> None:
    refuse_other_data(job.output(path, source))
    with job.reading(source, times=fit.decode_times) as data:
        model = function(**fit.arguments(data), **given(own), progress=job.progress)
    model.save(path, job.storage_options)
    print(repr(model))
