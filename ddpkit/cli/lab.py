"""`ddpkit lab`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ddpkit.course.lessons import copy_lessons, lessons


def lab(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[DIR]",
            help="Where your copies live. By default here, if this folder is empty or has them "
            "already, and otherwise in lessons/.",
        ),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=65535, help="[default: 8888, or the next free one]"),
    ] = None,
    browser: Annotated[
        bool, typer.Option(help="Open a browser, or only print the address.")
    ] = True,
    copy_only: Annotated[
        bool, typer.Option("--copy-only", help="Start nothing: for another editor.")
    ] = False,
) -> None:
    """Copy the lessons to a folder and open JupyterLab. Your edits are never written over."""
    folder = folder or default_folder()
    copied = len(copy_lessons(folder))
    if copied:
        print(f"Copied {copied} of the {len(lessons())} lessons to {folder.resolve()}.")
    if copied < len(lessons()):
        print(f"Kept your copies in {folder.resolve()}. Delete one to get it afresh next time.")
    if copy_only:
        return

    from jupyterlab.labapp import LabApp

    sys.stdout.flush()
    LabApp.launch_instance(jupyterlab_flags(folder, port, browser))


def default_folder() -> Path:
    """The current folder, unless the lessons would land among other things."""
    names = {path.name for path in Path().iterdir() if not path.name.startswith(".")}
    has_lessons = names & {lesson.name for lesson in lessons()}
    return Path() if has_lessons or not names else Path("lessons")


def jupyterlab_flags(folder: Path, port: int | None, browser: bool) -> list[str]:
    """JupyterLab at the first lesson. It listens on this machine only, and asks for its token."""
    flags = [
        "--ip=127.0.0.1",
        f"--ServerApp.root_dir={folder.resolve()}",
        f"--LabApp.default_url=/lab/tree/{lessons()[0].name}",
        "--LabApp.news_url=None",  # no pop-up over the lesson
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--allow-root",  # as in most containers
    ]
    if port:
        flags += [f"--port={port}", "--ServerApp.port_retries=0"]
    if not browser:
        flags.append("--no-browser")
    return flags
