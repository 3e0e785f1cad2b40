"""Each exported lesson, from the top, on Colab's versions in an environment without ddpkit."""

import nbformat
import pytest

from ddpkit.course.export import export
from ddpkit.course.lessons import lessons

pytestmark = pytest.mark.places


@pytest.mark.parametrize("name", [lesson.name for lesson in lessons()])
def test_an_exported_lesson_runs_and_upgrades_nothing(name, colab, once, tmp_path):
    from nbclient import NotebookClient

    assert not {"ddpkit", "distributed"} & colab.packages()
    runtime = colab.layer(tmp_path / "runtime")
    notebook = nbformat.read(once("exported", export) / name, as_version=4)
    notebook.cells.append(notebook.cells[0].copy())  # the first cell can be run again
    content = tmp_path / "content"
    content.mkdir()

    client = NotebookClient(notebook, timeout=900, startup_timeout=180)
    client.create_kernel_manager().kernel_spec.argv[0] = str(runtime.python)
    client.execute(cwd=content, cleanup_kc=True)

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert outputs[0].text.startswith("ddpkit ") and "is ready" in outputs[0].text
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert "ddpkit" in runtime.packages()
    assert sorted(runtime.packages() & colab.packages()) == []
    assert not list(content.iterdir())
