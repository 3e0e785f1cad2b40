"""Stream a text file in any supported encoding, with any line ends."""

import codecs
import gzip
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from ddpkit.errors import UsageError

CHUNK = 2**20  # characters read at a time
UTF_8 = "utf-8-sig"  # also reads UTF-8 that has no byte-order mark
WINDOWS_1252 = "cp1252"

_SAMPLE = 2**20  # bytes that are examined to identify a file's format and encoding
# The first bytes of files that contain text but are not plain text.
_SIGNATURES = {
    b"{\\rtf": "Rich Text Format (RTF)",
    b"%PDF-": "PDF",
    b"%!PS": "PostScript",
    b"PK\x03\x04": "a ZIP archive (such as .docx, .xlsx or .epub)",
    b"\xd0\xcf\x11\xe0": "a Word or Excel document",
    b"\x1f\x8b": "compressed with gzip",
    b"PAR1\x15": "Parquet",
}
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_CONTROL_BYTES = re.compile(rb"[\x01-\x07\x0e-\x1a\x1c-\x1f]")


class NoText(UsageError):
    """A file has no text to train on. In a folder it is left out, and counted under `reason`."""

    def __init__(self, message: str, reason: str = "not text") -> None:
        super().__init__(message)
        self.reason = reason


def open_file(path: Path, mode: str = "rt", **options: Any) -> IO[Any]:
    """`open`, which also decompresses a file named .gz."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, mode, **options)


def chunks(file: IO[str]) -> Iterator[str]:
    """An open file's text, in chunks that end at a line end. The file is closed at the end."""
    # A subword tokenizer encodes each chunk alone, so stored runs depend on these boundaries.
    with file:
        yield from iter(lambda: file.read(CHUNK) + file.readline(CHUNK), "")


def encoding_of(path: Path) -> str:
    """The encoding in which the whole file decodes. It is an error if the file is not text."""
    with open_file(path, "rb") as file:
        require_text_start(path, file.read(_SAMPLE))
    if decodes(path, open_file(path, encoding=UTF_8)):
        return UTF_8

    sample = _non_ascii_sample(path)
    # Nearly any bytes are valid Windows-1252, and that includes damaged UTF-8.
    if _is_damaged_utf_8(sample):
        with open_file(path, encoding=UTF_8, errors="replace") as file:
            number = next(number for number, line in enumerate(file, 1) if "\ufffd" in line)
        raise UsageError(
            f"{path}, line {number}: the file was cut off or mixes encodings; save it again as "
            "UTF-8"
        )
    if not sample.startswith(_WIDE_MARKS):
        # Keep only the words, because the detector takes a table's punctuation for garbled text.
        sample = re.sub(rb"[^A-Za-z\x80-\xff]", b" ", sample)
    supported = ["utf_16", "utf_32", WINDOWS_1252]
    match = charset_normalizer.from_bytes(sample, cp_isolation=supported).best()
    if match is None or not decodes(path, open_file(path, encoding=match.encoding)):
        raise UsageError(
            f"{path} is damaged, or is in an encoding other than UTF-8, UTF-16, UTF-32 and "
            "Windows-1252: save it as UTF-8"
        )
    return match.encoding


def require_text_start(path: Path, start: bytes) -> None:
    """Raise `NoText` if a file's first bytes are those of a document format or a binary file."""
    for signature, name in _SIGNATURES.items():
        if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(signature):
            message = f"{path} is {name}, not plain text: save its text as UTF-8 in a .txt"
            raise NoText(message, name)
    if start.startswith((codecs.BOM_UTF8, *_WIDE_MARKS)):
        return
    if b"\0" in start or len(_CONTROL_BYTES.findall(start)) > len(start) / 20:
        raise _binary(path)


def decodes(path: Path, file: IO[str]) -> bool:
    """Whether all of the open file decodes. Raises `NoText` if it is blank or has a zero byte."""
    blank = True
    try:
        for chunk in chunks(file):
            if "\0" in chunk:
                raise _binary(path)
            blank = blank and chunk.isspace()
    except UnicodeError:
        return False
    if blank:
        raise NoText(f"{path} is empty: give a file with some text in it", "empty")
    return True


def _non_ascii_sample(path: Path) -> bytes:
    """The first block of the file that is not ASCII, which would fit any encoding."""
    with open_file(path, "rb") as file:
        blocks = iter(lambda: file.read(_SAMPLE), b"")
        sample: bytes = next(block for block in blocks if not block.isascii())
    # End a long sample on ASCII bytes, so that it does not end inside a UTF-16 character.
    end = len(sample)
    while end > _SAMPLE // 2 and not sample[end - 4 : end].isascii():
        end -= 4
    return sample[:end]


def _is_damaged_utf_8(sample: bytes) -> bool:
    if sample.startswith((codecs.BOM_UTF8, *_WIDE_MARKS)):
        return sample.startswith(codecs.BOM_UTF8)
    invalid = sample.decode(errors="replace").count("\ufffd")
    valid = len(re.findall(r"[^\x00-\x7f]", sample.decode(errors="ignore")))
    return valid > invalid


def _binary(path: Path) -> NoText:
    return NoText(
        f"{path} is binary, not text (or is UTF-16 with no byte-order mark): "
        "save it as plain text in UTF-8",
        "binary",
    )
