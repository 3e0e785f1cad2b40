"""The lessons that ship with ddpkit, and the reader's own copies of them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ddpkit.course.lab_folder import Changes, sync_files
from ddpkit.course.links import redirect
from ddpkit.errors import UsageError
from ddpkit.resources import bundled

_MANUAL = "manual"  # The manual is copied to this folder, beside the lessons.


def lessons() -> list[Path]:
    """The original notebooks, in the order of the course: 09, 09b, 10."""
    return sorted(bundled("notebooks").glob("[0-9][0-9]*.ipynb"))


def make_folder(folder: Path) -> None:
    """Create the folder that lessons are written to, if it is not there."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file, and the lessons need a folder: choose another name")
    folder.mkdir(parents=True, exist_ok=True)


def without_outputs(lesson: Path, relink: Callable[[str], str]) -> dict[str, Any]:
    """A lesson with its links rewritten and no outputs, which would give away each "predict"."""
    notebook = json.loads(lesson.read_bytes())
    for cell in notebook["cells"]:
        if cell["cell_type"] == "code":
            cell.update(outputs=[], execution_count=None)
        else:
            cell["source"] = relink("".join(cell["source"])).splitlines(keepends=True)
    return notebook


def update_copies(folder: Path) -> Changes:
    """Bring the lessons in `folder`, and the manual that they link to, up to date."""
    make_folder(folder)
    copies = {
        lesson.name: json.dumps(without_outputs(lesson, _relink_lesson), indent=1).encode()
        for lesson in lessons()
    }
    pages = {
        f"{_MANUAL}/{page.name}": _relink_page(page.read_text(encoding="utf-8")).encode()
        for page in bundled("docs").glob("*.md")
    }
    sync_files(folder, pages)
    return sync_files(folder, copies)


def _relink_lesson(markdown: str) -> str:
    return redirect(markdown, "notebooks", _path_in_lab_folder)


def _relink_page(markdown: str) -> str:
    return redirect(markdown, "docs", lambda path: _path_in_lab_folder(path, up="../"))


def _path_in_lab_folder(path: str, up: str = "") -> str | None:
    home, _, name = path.partition("/")
    return {"notebooks": f"{up}{name}", "docs": f"{up}{_MANUAL}/{name}"}.get(home)
