"""The README, CONTRIBUTING.md and each page of the manual: its python blocks run in order.

A block that is only a fragment opts out with `<!-- not run: the reason -->` on a line before it.
"""

import ast
import json
import os
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import pytest

from ddpkit.course.lessons import lessons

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


def test_the_table_of_options_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "options_table.py"))
    page = script["PAGE"].read_text(encoding="utf-8")
    assert script["table"]() in page, "run python scripts/options_table.py"


def names_on_the_api_page():
    """Those with an entry, and those in the table of modules and their names."""
    page = (ROOT / "website" / "api.rst").read_text(encoding="utf-8")
    names = set(re.findall(r"^\.\. auto(?:function|class|exception):: ([\w.]+)", page, re.M))
    for pattern in (r"automodule:: (\S+)\n +:members: (.*)", r"\* - ``(\S+)``((?:\n {5}.*)+)"):
        for module, members in re.findall(pattern, page):
            names |= {f"{module}.{member}" for member in re.findall(r"\w+", members)}
    return names


def names_used_by(lesson):
    """The dotted names that a lesson imports from ddpkit, or reaches through one of its modules."""
    cells = json.loads(lesson.read_text(encoding="utf-8"))["cells"]
    sources = ["".join(cell["source"]) for cell in cells]  # Solutions are in Markdown cells.
    imports = re.findall(r"^ *(from ddpkit\S* import (?:\([^)]*\)|.*))", "\n".join(sources), re.M)
    bound = {"ddpkit": "ddpkit"}
    for node in ast.parse("\n".join(imports)).body:
        bound |= {each.asname or each.name: f"{node.module}.{each.name}" for each in node.names}
    names = set(bound.values())
    for first, rest in re.findall(r"(?<![\w./])(\w+)((?:\.\w+)+)", "\n".join(sources)):
        if name := bound.get(first):
            for part in rest[1:].split("."):
                if is_module(name):
                    name += f".{part}"
            names.add(name)
    return {name for name in names if not is_module(name)}


def is_module(name):
    return isinstance(find(name), ModuleType)


def find(name):
    """What a dotted name stands for. As in a lesson, an attribute comes before a submodule."""
    module, _, last = name.rpartition(".")
    if module and hasattr(parent := find(module), last):
        return getattr(parent, last)
    return pkgutil.resolve_name(name)


@pytest.mark.parametrize("lesson", lessons(), ids=lambda path: path.stem)
def test_the_api_page_lists_every_name_that_a_lesson_uses(lesson):
    used = names_used_by(lesson)
    assert "ddpkit.course.grade" in used
    assert sorted(used - names_on_the_api_page()) == []


def test_every_name_on_the_api_page_exists():
    assert not any(is_module(name) for name in names_on_the_api_page())
