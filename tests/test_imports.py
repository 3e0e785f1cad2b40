"""Imports point one way, down this list, and no two modules need each other."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "ddpkit"
COURSE = ["__main__", "cli", "course", "plots"]
TOOLS = ["bench", "training actors", "costs", "cluster models data"]
CORE = [
    "checks",
    "strategies",
    "layers options fusion processes",
    "collectives",
    "sharding",
    "devices",
    "utils resources",
    "errors",
]
LAYERS = COURSE + TOOLS + CORE
HEIGHT = {name: -i for i, layer in enumerate(LAYERS) for name in layer.split()}


def module_name(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in PACKAGE.rglob("*.py")}
del MODULES["__init__"]  # the front door, which is above everything


def imported(path):
    """The modules of ddpkit that a file imports anywhere, inside its functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            base = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (base + alias.name for alias in node.names):
                if name.startswith("ddpkit."):
                    name = name.removeprefix("ddpkit.")
                    yield name if name in MODULES else name.rpartition(".")[0] or "__init__"


IMPORTS = {name: set(imported(path)) for name, path in MODULES.items()}


def test_no_import_points_upward_or_sideways():
    wrong = [
        f"{name} imports {need}"
        for name, needs in IMPORTS.items()
        for need in needs
        for mine, theirs in [(name.partition(".")[0], need.partition(".")[0])]
        if theirs != mine and HEIGHT.get(theirs, 1) >= HEIGHT[mine]
    ]
    assert not wrong


def test_there_is_no_cycle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_only_compat_reaches_into_jax():
    inside = {name for name in IMPORTS if "jax._src" in MODULES[name].read_text(encoding="utf-8")}
    assert inside == {"utils.compat"}


@pytest.mark.system
def test_every_module_imports_without_resource_as_on_windows():
    names = [f"ddpkit.{name}" for name in IMPORTS if name != "__main__"]
    # psutil, which Dask imports, needs it on Linux and not on Windows.
    code = f"import sys, psutil; sys.modules['resource'] = None; import {', '.join(names)}"
    subprocess.run([sys.executable, "-c", code], check=True)
