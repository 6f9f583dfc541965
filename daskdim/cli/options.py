"""The options of the commands, in groups. One that is not given keeps the API's default."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

import xarray as xr
from typer import BadParameter, Option

from daskdim.clustering.shapes import ClusterScaling
from daskdim.core.axis_weights import QuadraticMetric
from daskdim.distance.metrics import MetricName
from daskdim.labelled.weights import area_weights
from daskdim.projection.fit import Method
from daskdim.projection.nndim.information import Estimator
from daskdim.projection.nndim.plan import Search
from daskdim.survey.gaps import Missing


def _names(help: str, *flags: str) -> Any:
    return Option(*flags, metavar="A,B", help=help)


def _number(text: str) -> int | float | str:
    """A word such as "auto" passes, for the API to judge."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def _number_or_word(words: str, help: str, *flags: str) -> Any:
    return Option(*flags, parser=_number, metavar=words, help=help)


def per_dimension(text: str) -> dict[str, Any]:
    """Parses "y=5,x=7"."""
    pairs = [part.rpartition("=") for part in text.split(",")]
    if not all(name for name, _, _ in pairs):
        raise BadParameter("Give a value for each dimension, such as y=5,x=7.")
    return {name: _number(value) for name, _, value in pairs}


def _window(help: str) -> Any:
    return Option(
        parser=lambda text: (per_dimension if "=" in text else _number)(text), metavar="N|DIM=N,..", help=help
    )


Order = Annotated[Any, _number_or_word("K|auto", "From 1 (Euclidean) to the rank (Mahalanobis).")]


@dataclass(frozen=True)
class Fit:
    """The options of every fit."""

    dims: Annotated[list[str] | None, _names("The sample dimensions, such as y,x.", "--dims", "-d")] = None
    feature_dims: Annotated[list[str] | None, _names("The feature dimensions, in place of --dims.")] = None
    variables: Annotated[list[str] | None, _names("The variables. By default, all numeric measurements.")] = None
    standardize: Annotated[bool | None, Option(help="Scale each feature to unit variance (the default).")] = None
    missing: Annotated[Missing | None, Option(help="What to do about gaps outside the masks.")] = None
    trim: Annotated[Any, _number_or_word("SHARE|auto", "How many outliers to keep out of the fit; 0 keeps all.")] = None
    by: Annotated[str | None, Option(metavar="NAME", help="Centre each group, such as time.month, on its own.")] = None
    area_weights: Annotated[bool | None, Option("--area-weights", help="Weigh by the cosine of latitude.")] = None
    sample_weights: Annotated[str | None, Option(metavar="NAME", help="The input's variable of sample weights.")] = None
    feature_weights: Annotated[str | None, Option(metavar="NAME", help="The same for feature weights.")] = None
    random_state: Annotated[int | None, Option(help="The seed.")] = None
    decode_times: Annotated[bool | None, Option(help="Read times as dates (the default), or as numbers.")] = None

    def arguments(self, data: xr.Dataset) -> dict[str, Any]:
        """The API's arguments, `data` among them."""
        chosen = {key: value for key, value in given(self).items() if key not in ("area_weights", "decode_times")}
        selection = {
            key: [name for names in chosen[key] for name in names.split(",")] if key in chosen else None
            for key in ("dims", "feature_dims", "variables")
        }
        names = {key: chosen[key] for key in ("sample_weights", "feature_weights") if key in chosen}
        if unknown := [name for name in names.values() if name not in data.variables]:
            raise ValueError(f"The input has no variable {unknown[0]!r} of weights. It has {tuple(data.variables)}.")
        weights: dict[str, Any] = {key: data[name] for key, name in names.items()}
        data = data.drop_vars([name for name in names.values() if name in data.data_vars])
        if self.by in data.data_vars:  # such as a map of regions, which is then not a feature
            data = data.set_coords(self.by)
        if self.area_weights:
            for key, areas in area_weights(data, **selection).items():
                weights[key] = weights[key] * areas if key in weights else areas
        return chosen | selection | weights | {"data": data}


@dataclass(frozen=True)
class ProjectionFit:
    n_components: Annotated[
        Any, _number_or_word("N|SHARE", "How many to keep, or for PCA their share of variance.", "--n-components", "-n")
    ] = None
    method: Annotated[Method | None, Option(help="How the axes are chosen; nndim by default.")] = None
    estimator: Annotated[Estimator | None, Option(help="The nnDIM estimator.")] = None
    n_neighbors: Annotated[int | None, Option(help="The neighbours of each query row.")] = None
    queries: Annotated[Any, _number_or_word("N|auto|all", "How many rows ask for their neighbours.")] = None
    neighbors: Annotated[Search | None, Option(help="The neighbour search.")] = None


@dataclass(frozen=True)
class DistanceFit:
    metric: Annotated[MetricName | None, Option(help="The distance; simplicial by default.")] = None
    order: Order = None
    contamination: Annotated[float | None, Option(help="The share of samples to flag as outliers.")] = None
    background: Annotated[Any, _window("Score each sample against its surroundings within this window.")] = None
    delta: Annotated[float | None, Option(help="The power of the simplices' volumes.")] = None
    n_simplices: Annotated[int | None, Option(help="How many simplices to sample where delta is not 2.")] = None
    n_neighbors: Annotated[int | None, Option(help="The neighbours that knn and slof look at.")] = None
    max_reference: Annotated[int | None, Option(help="The most rows that knn and slof keep.")] = None


@dataclass(frozen=True)
class ClusterFit:
    n_clusters: Annotated[Any, _number_or_word("K|auto", "How many clusters to find.", "--n-clusters", "-k")]
    smooth: Annotated[Any, _window("Let the samples within this window inform each label.")] = None
    metric: Annotated[QuadraticMetric | None, Option(help="Each cluster's distance; simplicial by default.")] = None
    order: Order = None
    scaling: Annotated[ClusterScaling | None, Option(help="How the clusters' distances are made comparable.")] = None
    n_init: Annotated[int | None, Option(help="How many starts to try.")] = None
    max_iter: Annotated[int | None, Option(help="The most iterations.")] = None
    tol: Annotated[float | None, Option(help="Stop once the mean score changes by a smaller share.")] = None


def given(group: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(group).items() if value is not None}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer the fields of a command's dataclass parameters as options, so that each is declared once."""
    declared = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in declared.items() if dataclasses.is_dataclass(each.annotation)
    }

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        built = {
            name: kind(**{field.name: values.pop(field.name) for field in dataclasses.fields(kind)})
            for name, kind in groups.items()
        }
        command(**values, **built)

    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, each in declared.items()
        for parameter in (_fields(groups[name]) if name in groups else [each])
    ]
    vars(flat)["__signature__"] = inspect.Signature(parameters)
    flat.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return flat


def _fields(group: type) -> list[inspect.Parameter]:
    return list(inspect.signature(group, eval_str=True).parameters.values())
