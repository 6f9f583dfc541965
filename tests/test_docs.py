"""Runs the scripts in examples/, and the Python blocks of the README and of each page of the docs."""

import re
import runpy
import textwrap
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(
    r"(?P<skip><!-- not run -->\s*?\n)?^(?P<indent> *)```python\b.*\n(?P<code>(?:.*\n)*?)(?P=indent)```", re.M
)

plt.switch_backend("agg")


def blocks_of(text):
    """Each block to run, after as many empty lines as make a traceback point into the page."""
    return [
        "\n" * text.count("\n", 0, match.start("code")) + textwrap.dedent(match["code"])
        for match in BLOCK.finditer(text)
        if not match["skip"]
    ]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks_of(page.read_text("utf-8"))]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


def test_blocks_are_found_and_skipped():
    text = "```python\na\n```\n<!-- not run -->\n```python\nb\n```\n```sh\nc\n```\n- item\n\n  ```python\n  d\n  ```\n"
    assert blocks_of(text) == ["\na\n", "\n" * 13 + "d\n"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page):
    namespace = {"__name__": "__main__"}
    for block in blocks_of(page.read_text("utf-8")):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda script: script.name)
def test_example_runs_and_writes_only_to_output(script, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
    assert {path.name for path in tmp_path.iterdir()} <= {"output"}
