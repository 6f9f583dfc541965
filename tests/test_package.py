"""The package's own rules: its layers and its start-up."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import daskdim

PACKAGE = Path(daskdim.__file__).parent
MAY_IMPORT = {"kernels": {"kernels"}, "passes": {"kernels", "passes"}, "models": {"kernels", "passes", "models"}}
MUST_NOT_KNOW = {"kernels": {"dask", "distributed", "xarray"}, "passes": {"xarray"}, "models": set()}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_layers_import_only_downward(layer):
    for path in (PACKAGE / layer).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            names = [node.module] if isinstance(node, ast.ImportFrom) else []
            names += [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for top, _, rest in (name.partition(".") for name in names):
                assert top not in MUST_NOT_KNOW[layer], path
                assert top != "daskdim" or rest.partition(".")[0] in MAY_IMPORT[layer], path


def test_heavy_libraries_load_only_when_needed():
    program = """
import sys, numpy, xarray, daskdim
heavy = {"dask.array", "distributed", "matplotlib", "numba", "pynndescent", "sklearn", "typer", "zarr"}
print(*heavy & set(sys.modules), end="|")
xarray.DataArray(numpy.random.default_rng(0).random((2000, 50))).dim.project("dim_0")
print(*{"daskdim.kernels.search.compiled", "pynndescent"} & set(sys.modules), end="")
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout == "|"
