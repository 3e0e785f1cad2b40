"""Each exported lesson, from the top, on Colab's versions in an environment without ddpkit."""

import re

import nbformat
import pytest

from ddpkit.course.export import export
from ddpkit.course.lessons import lessons

pytestmark = pytest.mark.places
BROKEN = {"colab": [], "colab-next": ["flax"]}
# A short lesson with collectives. `make test-long` takes every lesson, on both sets of versions.
IN_CI = {"colab": ["05"], "colab-next": []}


def cases():
    for pins, numbers in IN_CI.items():
        for lesson in lessons():
            in_ci = lesson.name.partition("_")[0] in numbers
            yield pytest.param(pins, lesson.name, marks=() if in_ci else pytest.mark.long)


@pytest.mark.parametrize(("colab", "name"), list(cases()), indirect=["colab"])
def test_an_exported_lesson_runs_and_upgrades_nothing_that_works(name, colab, once, tmp_path):
    from nbclient import NotebookClient

    assert not {"ddpkit", "tensorboardx"} & colab.packages()
    runtime = colab.layer(tmp_path / "runtime")
    notebook = nbformat.read(once("exported", export) / name, as_version=4)
    notebook.cells.append(notebook.cells[0].copy())  # the first cell can be run again
    content = tmp_path / "content"
    content.mkdir()

    client = NotebookClient(notebook, timeout=900, startup_timeout=180)
    client.create_kernel_manager().kernel_spec.argv[0] = str(runtime.python)
    client.execute(cwd=content, cleanup_kc=True)

    first_cell = notebook.cells[0]
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert re.search(r"^ddpkit \S+ is ready", "".join(o.text for o in first_cell.outputs), re.M)
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert "ddpkit" in runtime.packages()
    assert sorted(runtime.packages() & colab.packages()) == BROKEN[colab.folder.name]
    assert not list(content.iterdir())
