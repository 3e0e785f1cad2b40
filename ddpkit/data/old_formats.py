"""Read a file as runs of formats 1 and 2 did, so that they resume with the tokens that they had."""

import codecs
from collections.abc import Iterable, Iterator
from pathlib import Path

from ddpkit.data.records import json_line_texts
from ddpkit.data.text_files import UTF_8, WINDOWS_1252, chunks, decodes, require_text_start
from ddpkit.errors import UsageError


def has_records(path: Path, text_field: str) -> bool:
    """Every other file was plain text, also a .json or .csv file."""
    return bool(text_field) and path.suffix.lower() in (".jsonl", ".ndjson")


def documents_in(path: Path, text_field: str, format_version: int) -> Iterator[Iterable[str]]:
    """Each document of a file, in chunks."""
    with path.open("rb") as raw:
        start = raw.read(2**20)
    if format_version == 2:  # format 1 took RTF and PostScript for text
        require_text_start(path, start)
    encodings = [UTF_8, WINDOWS_1252]
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]

    if has_records(path, text_field):
        with path.open(encoding=encodings[0], errors="replace") as file:
            yield from ([text] for text in json_line_texts(path, file, text_field) if text.strip())
        return
    for encoding in encodings:
        if decodes(path, path.open(encoding=encoding)):
            yield chunks(path.open(encoding=encoding))
            return
    raise UsageError(f"{path} is damaged: put back the file that the run was trained on")
