"""The options of the commands, in groups. One that is not given keeps the API's default."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import xarray as xr
from typer import Option

from daskdim.clustering.shapes import ClusterScaling
from daskdim.core.axis_weights import QuadraticMetric
from daskdim.distance.metrics import MetricName
from daskdim.projection.fit import Method
from daskdim.projection.nndim.information import Estimator
from daskdim.projection.nndim.plan import Search
from daskdim.survey.gaps import Missing


def _names(help: str, *flags: str) -> Any:
    return Option(*flags, metavar="A,B", help=help)


def _count_or_word(words: str, help: str) -> Any:
    return Option(parser=lambda text: int(text) if text.lstrip("-").isdecimal() else text, metavar=words, help=help)


Order = Annotated[Any, _count_or_word("K|auto", "From 1 (Euclidean) to the rank (Mahalanobis).")]


@dataclass(frozen=True)
class Fit:
    """The options of every fit."""

    dims: Annotated[list[str] | None, _names("The sample dimensions.", "--dims", "-d")] = None
    feature_dims: Annotated[list[str] | None, _names("The feature dimensions, in place of --dims.")] = None
    variables: Annotated[list[str] | None, _names("The variables. By default, all numeric measurements.")] = None
    standardize: Annotated[bool | None, Option(help="Scale each feature to unit variance (the default).")] = None
    missing: Annotated[Missing | None, Option(help="What to do about gaps outside the masks.")] = None
    sample_weights: Annotated[str | None, Option(metavar="NAME", help="The input's variable of sample weights.")] = None
    feature_weights: Annotated[str | None, Option(metavar="NAME", help="The same for feature weights.")] = None
    random_state: Annotated[int | None, Option(help="The seed.")] = None
    decode_times: Annotated[bool, Option("--decode-times", help="Match time features by date, not number.")] = False

    def arguments(self, data: xr.Dataset) -> dict[str, Any]:
        """The API's arguments, `data` among them."""
        chosen = given(self)
        del chosen["decode_times"]
        for key in chosen.keys() & {"dims", "feature_dims", "variables"}:
            chosen[key] = [name for names in chosen[key] for name in names.split(",")]
        weights = {key: chosen[key] for key in ("sample_weights", "feature_weights") if key in chosen}
        if unknown := [name for name in weights.values() if name not in data.variables]:
            raise ValueError(f"The input has no variable {unknown[0]!r} of weights. It has {tuple(data.variables)}.")
        features = data.drop_vars([name for name in weights.values() if name in data.data_vars])
        return chosen | {key: data[name] for key, name in weights.items()} | {"data": features}


@dataclass(frozen=True)
class ProjectionFit:
    n_components: Annotated[int | None, Option("--n-components", "-n", help="How many directions to keep.")] = None
    method: Annotated[Method | None, Option(help="nnDIM (the default) or principal components.")] = None
    estimator: Annotated[Estimator | None, Option(help="The nnDIM estimator.")] = None
    n_neighbors: Annotated[int | None, Option(help="The neighbours of each query row.")] = None
    queries: Annotated[Any, _count_or_word("N|auto|all", "How many rows ask for their neighbours.")] = None
    neighbors: Annotated[Search | None, Option(help="The neighbour search.")] = None


@dataclass(frozen=True)
class DistanceFit:
    metric: Annotated[MetricName | None, Option(help="The distance; simplicial by default.")] = None
    order: Order = None
    contamination: Annotated[float | None, Option(help="The share of samples to flag as outliers.")] = None
    delta: Annotated[float | None, Option(help="The power of the simplices' volumes.")] = None
    n_simplices: Annotated[int | None, Option(help="How many simplices to sample where delta is not 2.")] = None
    n_neighbors: Annotated[int | None, Option(help="The neighbours that knn and slof look at.")] = None
    max_reference: Annotated[int | None, Option(help="The most rows that knn and slof keep.")] = None


@dataclass(frozen=True)
class ClusterFit:
    n_clusters: Annotated[int, Option("--n-clusters", "-k", help="How many clusters to find.")]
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
