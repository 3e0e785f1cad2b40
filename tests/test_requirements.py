"""pyproject.toml against the pins that CI installs."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def pins(name):
    lines = (ROOT / "requirements" / name).read_text().splitlines()
    return dict(line.split("==") for line in lines if line[:1].isalpha())


@pytest.mark.parametrize("need", [*PROJECT["dependencies"], *EXTRAS["actors"], *EXTRAS["gpt2"]])
def test_each_lower_bound_is_a_version_that_ci_runs(need):
    oldest = pins("colab.txt") | pins("oldest.txt")
    need = Requirement(need)
    assert str(need.specifier) == f">={oldest.get(need.name)}"
