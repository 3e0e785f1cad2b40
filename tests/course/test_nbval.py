"""notebooks/conftest.py, on notebooks that go wrong."""

import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest

CELLS = {
    "crashes": ["x = 1", "import os; os.write(2, b'last ' + b'words'); os._exit(1)", "x"],
    "deprecated": ["import warnings; warnings.warn('old call', DeprecationWarning)"],
    "shares_a_kernel": ["x = 0", *(f"x += 1; assert x == {i}" for i in range(1, 9))],
}


@pytest.mark.system
def test_a_failure_names_the_lesson_and_cell_and_shows_stderr(tmp_path):
    shutil.copy(Path(__file__).parents[2] / "notebooks" / "conftest.py", tmp_path)
    for name, sources in CELLS.items():
        cells = [nbformat.v4.new_code_cell(source) for source in sources]
        nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / f"{name}.ipynb")
    command = [sys.executable, "-m", "pytest", "--nbval-lax", "--nbval-current-env", "-n", "2"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert "FAILED crashes.ipynb::Cell 1" in report.stdout
    assert "The kernel died" in report.stdout
    assert "last words" in report.stdout
    assert "FAILED deprecated.ipynb::Cell 0" in report.stdout
    assert "2 failed, 10 passed, 1 skipped" in report.stdout
