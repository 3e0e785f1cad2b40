"""Run lessons and store their outputs: `python scripts/refresh_outputs.py NOTEBOOK...`."""

import sys
import tempfile

import nbformat
from nbclient import NotebookClient

METADATA = {
    "kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"},
    "language_info": {"name": "python"},
}


def keep_one_copy(output: nbformat.NotebookNode) -> None:
    """A picture arrives as a PNG and as HTML that holds it. Only the HTML shows its alt text."""
    if {"image/png", "text/html"} <= output.get("data", {}).keys():
        del output.data["image/png"]
        output.metadata.pop("image/png", None)


def refresh(path: str) -> None:
    """Run a notebook in an empty folder. If a cell fails, the file stays as it was."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(
            notebook, timeout=900, kernel_name="python3", record_timing=False, coalesce_streams=True
        )
        client.execute(cwd=folder)
    # Versions, times and random cell ids would change with every run and bury the real changes.
    notebook.metadata = METADATA
    for index, cell in enumerate(notebook.cells):
        cell.id = f"cell-{index}"
        cell.metadata = {key: value for key, value in cell.metadata.items() if key == "tags"}
        for output in cell.get("outputs", []):
            keep_one_copy(output)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    for path in sys.argv[1:]:
        refresh(path)
        print("Refreshed", path)
