"""The package's own rules: its layers and its start-up."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import daskdim

PACKAGE = Path(daskdim.__file__).parent
LAYERS = ["core", "neighbours", "blocks", "survey", "labelled", "io", "model", "projection", "distance", "clustering"]
LAYERS += ["streams", "api", "plot", "sklearn", "cli"]
MATHEMATICS = """
core/* neighbours/* survey/estimation survey/fills survey/gaps survey/gram survey/summary survey/wild
projection/loadings projection/steps projection/nndim/dither projection/nndim/information
distance/background distance/compiled distance/detector distance/features distance/neighbour_scores distance/peaks
distance/quadratic distance/simplices distance/tail distance/watch
clustering/counting clustering/kmeans clustering/partition clustering/patches clustering/screening clustering/seeding
clustering/shapes clustering/voting
""".split()  # noqa: SIM905
FILES = [path for path in sorted(PACKAGE.rglob("*.py")) if not path.name.startswith("__")]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def libraries_behind(path, seen=None):
    """All that a file imports, directly or through the package's other files."""
    seen = set() if seen is None else seen
    for name in set(imports_of(path)) - seen:
        seen.add(name)
        for module in name, name.rpartition(".")[0]:
            if (file := PACKAGE.parent / f"{module.replace('.', '/')}.py").exists():
                libraries_behind(file, seen)
    return {name.partition(".")[0] for name in seen}


def test_layers_import_only_downward():
    for path in FILES:
        layer = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imports_of(path):
            if name.startswith("daskdim."):
                assert LAYERS.index(name.split(".")[1]) <= LAYERS.index(layer), (path, name)


@pytest.mark.parametrize("pattern", MATHEMATICS)
def test_mathematics_knows_neither_dask_nor_xarray(pattern):
    paths = list(PACKAGE.glob(f"{pattern}.py"))
    assert paths
    for path in paths:
        assert not libraries_behind(path) & {"dask", "distributed", "xarray"}, path


def test_blocks_and_the_survey_know_no_labels():
    for path in (*PACKAGE.glob("blocks/*.py"), *PACKAGE.glob("survey/*.py")):
        assert "xarray" not in libraries_behind(path), path


@pytest.mark.parametrize(
    ("fit", "verb"),
    [
        ("fit_projection", "project"),
        ("fit_distance", "score"),
        ("fit_distance", "outliers"),
        ("fit_clusters", "cluster"),
    ],
)
def test_every_option_shows_in_the_signatures(fit, verb):
    fitting, whole, first = (inspect.signature(getattr(daskdim, name)).parameters for name in (fit, verb, "project"))
    assert list(fitting) == list(whole)
    assert all(fitting[name] == whole[name] for name in fitting if name != "contamination")
    assert all(fitting[name] == first[name] for name in daskdim.FitOptions.__annotations__)


def test_heavy_libraries_load_only_when_needed():
    program = """
import sys, numpy, xarray, daskdim
heavy = {"dask.array", "distributed", "matplotlib", "numba", "pynndescent", "sklearn", "typer", "zarr"}
print(*heavy & set(sys.modules), end="|")
xarray.DataArray(numpy.random.default_rng(0).random((2000, 50))).dim.project("dim_0")
print(*{"daskdim.neighbours.compiled", "pynndescent"} & set(sys.modules), end="")
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "|"
