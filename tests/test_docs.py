"""The README, CONTRIBUTING.md and each page of the manual: its python blocks run in order.

A block that is only a fragment opts out with `<!-- not run: the reason -->` on a line before it.
"""

import dataclasses
import os
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from ddpkit.course.lessons import lessons
from ddpkit.strategies import STRATEGIES, Options

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
STORED_RUNS = Path("tests/training/stored_runs")  # a page opens one, by its path in a clone
BLOCK = re.compile(
    r"(?P<opt_out><!-- not run: [^\n]+ -->\s*)?"
    r"^(?P<indent> *)```(?:python|py) *\n(?P<code>.*?)^(?P=indent)```",
    re.MULTILINE | re.DOTALL,
)
PROCESSES_OR_NETWORK = re.compile(
    r"actors|subprocess|ddpkit\.cluster|cluster\.join|distributed|shakespeare|init_from|pretrained"
)
LIKE_A_LESSON = {"pretrained", "actors"}  # slow pages, whose calls lessons 17 and 18 make in CI


def program(markdown):
    """The blocks to run, each line at its number in the page, so that tracebacks point there."""
    source = ""
    for block in BLOCK.finditer(markdown):
        if not block["opt_out"]:
            source += "\n" * (markdown.count("\n", 0, block.start("code")) - source.count("\n"))
            source += textwrap.dedent(block["code"])
    return source


def programs():
    for page in PAGES:
        if source := program(page.read_text(encoding="utf-8")):
            apart = bool(PROCESSES_OR_NETWORK.search(source))
            slow = apart or page.stem != "README"
            marks = [pytest.mark.system] * slow + [pytest.mark.gpu] * ("rehearse(" in source)
            marks += [pytest.mark.long] * (page.stem in LIKE_A_LESSON)
            yield pytest.param(source, apart, id=page.stem, marks=marks)


@pytest.mark.parametrize(("source", "apart"), list(programs()))
def test_a_pages_examples_run(source, apart, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / STORED_RUNS, STORED_RUNS)
    script = tmp_path / "page.py"
    script.write_text(source, encoding="utf-8")
    if not apart:
        runpy.run_path(str(script), run_name="__main__")
        return
    # Workers import the main script again, and a cluster is joined before JAX starts.
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    offline = re.search(r"^ddpkit\.\S+\.Unavailable: (.*)", done.stderr, re.M)
    if offline and os.environ.get("CI") != "true":
        pytest.skip(offline[1])
    assert done.returncode == 0, done.stderr


def test_blocks_keep_their_line_numbers_and_only_marked_ones_are_left_out():
    lines = [
        "```python", "a = 1", "```",
        "<!-- not run: a fragment -->", "", "```python", "b = ...", "```",
        "```text", "c", "```",
        "- in a list:", "  ```python", "  d = a", "  ```",
    ]  # fmt: skip
    numbered = enumerate(program("\n".join(lines)).splitlines(), 1)
    assert {number: line for number, line in numbered if line} == {2: "a = 1", 14: "d = a"}


@pytest.mark.parametrize("page", [*PAGES, *lessons()], ids=lambda path: path.stem)
def test_each_file_of_the_library_that_a_page_or_lesson_names_exists(page):
    paths = re.findall(r"`(ddpkit/[\w./]*)", page.read_text(encoding="utf-8"))
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert paths or page.suffix == ".md", "a lesson points to the file that holds its idea"


@pytest.mark.parametrize("option", [field.name for field in dataclasses.fields(Options)])
def test_the_manual_says_which_strategies_take_each_option(option):
    page = (ROOT / "docs" / "parallelize.md").read_text(encoding="utf-8")
    (listed,) = re.findall(rf"^\| `{option}` \|[^|]+\| ([^|]+) \|", page, re.MULTILINE)
    names = set(STRATEGIES) if listed == "all" else set(re.findall(r"`(\w+)`", listed))
    assert names == {name for name, kind in STRATEGIES.items() if option in kind.supports}
