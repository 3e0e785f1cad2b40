"""Keep files current in a folder where the reader works, and never lose what they wrote."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

RECORD = ".ddpkit.json"  # for each file, the digest of the last version that the reader was given


@dataclass
class Changes:
    """What `stock` did."""

    copied: list[Path] = field(default_factory=list)
    renewed: list[Path] = field(default_factory=list)
    offered: list[Path] = field(default_factory=list)


def stock(folder: Path, files: Mapping[str, bytes]) -> Changes:
    """Add the files that `folder` lacks, and renew those that are still as they were given.

    Any other file is the reader's. If it is a lesson, its new version is put beside it, once.
    """
    given, changes = _read_record(folder), Changes()
    for name, content in files.items():
        path, version = folder / name, _digest(content)
        held = _digest(path.read_bytes()) if path.is_file() and not path.is_symlink() else None
        if _create(path, content):
            changes.copied.append(path)
        elif held == version:
            pass
        elif held and held == given.get(name):
            _replace(path, content)
            changes.renewed.append(path)
        elif path.suffix == ".ipynb" and given.get(name) != version:
            offer = path.with_suffix(f".new-{version[:6]}.ipynb")
            if _create(offer, content):
                changes.offered.append(offer)
        given[name] = version
    _replace(folder / RECORD, json.dumps(given, indent=1).encode())
    return changes


def is_as_given(path: Path) -> bool:
    """Whether nobody has saved this file since `stock` wrote it."""
    return _digest(path.read_bytes()) in _read_record(path.parent).values()


def _read_record(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / RECORD).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}  # every file then counts as the reader's


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def _create(path: Path, content: bytes) -> bool:
    """Write a file unless there is one."""
    path.parent.mkdir(exist_ok=True)
    try:
        file = path.open("xb")
    except FileExistsError:
        return False
    try:
        with file:
            file.write(content)
    except BaseException:
        path.unlink()  # the next call would take half a file for the reader's own
        raise
    return True


def _replace(path: Path, content: bytes) -> None:
    unfinished = path.with_name(f".{path.name}.unfinished")
    unfinished.write_bytes(content)
    unfinished.replace(path)
