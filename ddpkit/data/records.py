"""Stream one field of each record in a JSON, CSV, TSV or Parquet file."""

import csv
import json
from collections import deque
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

from ddpkit.data.text_files import NoText, open_file
from ddpkit.errors import UsageError

_LONGEST_CELL = 2**31 - 1  # the csv module's default of 131,072 characters is too short for a book


def json_texts(path: Path, encoding: str, field: str) -> Iterator[str]:
    """The texts of a file that holds JSON lines, an array of objects, or indented objects."""
    with open_file(path, encoding=encoding) as file:
        # The limit keeps an array that is all on one line out of memory.
        first = next(line for line in iter(lambda: file.readline(2**16), "") if line.strip())
        file.seek(0)
        is_array = first.lstrip().startswith("[")
        is_indented = first.endswith("\n") and not first.rstrip().endswith("}")
        if is_array or is_indented:
            records = _json_values(path, file, "item" if is_array else "")
        else:
            records = _json_lines(path, file)
        for number, (place, record) in enumerate(records):
            try:
                yield _text_of(record, field, place)
            except UsageError as error:
                # One object without the field is a file of settings, such as dataset_info.json.
                is_alone = number == 0 and not is_array and next(records, None) is None
                if is_alone and path.suffix.lower() == ".json":
                    raise NoText(str(error), "JSON without records") from None
                raise


def json_line_texts(path: Path, file: IO[str], field: str) -> Iterator[str]:
    """The texts of an open file of JSON lines."""
    return (_text_of(record, field, place) for place, record in _json_lines(path, file))


def table_texts(path: Path, encoding: str, field: str) -> Iterator[str]:
    """The texts of a CSV or TSV file. Its header shows which delimiter it has."""
    csv.field_size_limit(_LONGEST_CELL)
    with open_file(path, encoding=encoding) as file:
        header = next(line for line in file if line.strip())
    # Spreadsheets in many countries write semicolons. A lone column goes by the file's suffix.
    delimiters = "\t,;" if ".tsv" in path.name.lower() else ",;\t"
    delimiter = max(delimiters, key=lambda each: len(next(csv.reader([header], delimiter=each))))
    column = partial(_column, path, encoding, field, delimiter=delimiter)
    if delimiter == "\t":
        # Many programs write TSV without quoting, so a file with bad quotes is read that way.
        try:
            deque(column(), maxlen=0)
        except UsageError:
            return column(quoting=csv.QUOTE_NONE)
    return column()


def parquet_texts(path: Path, field: str) -> Iterator[str]:
    """The texts of a Parquet file. A null is an empty text."""
    import pyarrow.parquet  # slow to import

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            _require_field(field, file.schema_arrow.names, str(path))
            batches = file.iter_batches(batch_size=256, columns=[field])
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            for number, value in enumerate(values, 1):
                yield "" if value is None else _string(value, field, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise UsageError(f"{path} is damaged or not Parquet ({error}): copy it again") from None


def _json_lines(path: Path, file: IO[str]) -> Iterator[tuple[str, Any]]:
    """Each line's value, after its place for error messages."""
    for number, line in enumerate(file, 1):
        if line.isspace():
            continue
        place = f"{path}, line {number}"
        try:
            # Files that were concatenated keep their byte-order marks.
            yield place, json.loads(line.removeprefix("\ufeff"), strict=False)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too deep or too long")
            raise UsageError(
                f"{place}: it is not JSON ({cause}): put one whole object on each line"
            ) from None


def _json_values(path: Path, file: IO[str], prefix: str) -> Iterator[tuple[str, Any]]:
    """Each value at ijson's `prefix`, after its place for error messages."""
    import ijson

    as_utf_8 = SimpleNamespace(read=lambda size: file.read(size).encode())
    number = 0
    try:
        for number, value in enumerate(ijson.items(as_utf_8, prefix, multiple_values=True), 1):
            yield f"{path}, record {number}", value
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(
            f"{path}, record {number + 1}: it is not JSON ({cause}): write an array of objects "
            "without NaN, or one object on each line"
        ) from None


def _column(path: Path, encoding: str, field: str, **dialect: Any) -> Iterator[str]:
    """The cells below the header `field`, which may be in another case."""
    remedy = "put quotes around each text, and double the quotes inside it"
    with open_file(path, encoding=encoding) as file:
        reader = csv.reader(file, strict=True, **dialect)
        rows = (row for row in reader if any(map(str.strip, row)))
        try:
            names = [name.strip() for name in next(rows, [])]
            if field not in names:
                names = [field if name.lower() == field.lower() else name for name in names]
            _require_field(field, names, f"{path}, line {reader.line_num}, the header row")
            for row in rows:
                if len(row) != len(names):
                    raise UsageError(
                        f"{path}, line {reader.line_num}: it has {len(row)} cells, and the header "
                        f"has {len(names)}: give each column a cell, {remedy}"
                    )
                yield row[names.index(field)]
        except csv.Error as error:
            raise UsageError(f"{path}, line {reader.line_num}: {error}: {remedy}") from None


def _text_of(record: Any, field: str, place: str) -> str:
    if not isinstance(record, dict):
        raise UsageError(f'{place}: it is not an object: write each record as {{"{field}": "..."}}')
    _require_field(field, list(record), place)
    return _string(record[field], field, place)


def _require_field(field: str, names: list[str], place: str) -> None:
    if field not in names:
        raise UsageError(
            f"{place}: it has no {field!r}, only {names[:10]!s:.200}: name one with --text-field, "
            "or give --text-field '' to read the file as plain text"
        )
    if names.count(field) > 1:
        raise UsageError(f"{place}: several columns are named {field!r}: rename all but one")


def _string(value: Any, field: str, place: str) -> str:
    if not isinstance(value, str):
        shown = json.dumps(value, default=str)
        raise UsageError(f"{place}: its {field!r} is {shown:.40}: give a string")
    try:
        value.encode()
    except UnicodeEncodeError:  # JSON can spell half of a surrogate pair
        raise UsageError(
            f"{place}: it holds bytes that are not characters: save it as UTF-8"
        ) from None
    return value
