import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from ddpkit import UsageError
from ddpkit.data import text_files
from ddpkit.data.documents import Source
from ddpkit.data.sources import load_text

TEXTS = ['Déjà vu, "she" said.\nAgain \u2028 and; again.', "企鹅\t🐧", "007", "NA"]
RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(records=RECORDS, **dialect):
    writer = csv.DictWriter(file := io.StringIO(), records[0], **dialect)
    writer.writeheader()
    writer.writerows(records)
    return file.getvalue()


def parquet(records=RECORDS, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO(), **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, content, field="text"):
        (tmp_path / name).write_bytes(content)
        return ["".join(document) for document in Source.find(tmp_path / name, field).documents()]

    return save_and_read


SAME = {
    "plain.JSONL": LINES.encode(),
    "escaped.ndjson": "".join(json.dumps(record) + "\n" for record in RECORDS).encode(),
    "windows.jsonl": LINES.replace("}\n", "}\r\n").encode("utf-8-sig"),
    "utf-16.jsonl": LINES.encode("utf-16"),
    "no last line end.jsonl": LINES.rstrip().encode(),
    "blank lines and texts.jsonl": LINES.replace("}\n", '}\n\n{"text": ""}\n').encode(),
    "joined files.jsonl": LINES.replace("}\n{", "}\n\ufeff{").encode(),
    "lines.jsonl.gz": gzip.compress(LINES.encode()),
    "lines.json.gz": gzip.compress(LINES.encode("utf-8-sig")),
    "lines.json": LINES.encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "array.jsonl": json.dumps(RECORDS).encode(),
    "indented array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-16"),
    "indented objects.json": "\n".join(json.dumps(x, indent=2) for x in RECORDS).encode(),
    "commas.csv": table().encode(),
    "excel.csv": table(delimiter=";").replace("text", " Text").encode("utf-8-sig"),
    "empty rows.csv": ("\n" + table() + ",\n\n9,\n").encode(),
    "one column.csv": table([{"text": text} for text in TEXTS]).encode(),
    "commas.csv.gz": gzip.compress(table().encode()),
    "tabs.tsv": table(delimiter="\t").encode("utf-16"),
    "groups.parquet": parquet(row_group_size=3),
    "nulls.parquet": parquet([*RECORDS, {"id": 9, "text": None}]),
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_the_same_documents(read, name, tmp_path):
    assert read(name, SAME[name]) == TEXTS
    assert not Source.find(tmp_path / name).is_one_text
    assert load_text(tmp_path / name) == "\n\n".join(TEXTS)


def test_a_tsv_file_without_quoting_keeps_its_quotes(read):
    texts = ['"Stop," she said.', '"Open', "plain, too", 'closed"']
    content = "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)
    assert read("a.tsv", content.encode()) == texts


def test_a_cell_may_hold_a_book(read):
    assert read("a.csv", table([{"text": "word " * 50_000}]).encode()) == ["word " * 50_000]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_another_field_or_none(read, name):
    line = '{"body": "words"}\n'
    assert read(name, line.encode(), "body") == ["words"]
    assert read(name, line.encode(), "") == [line]
    with pytest.raises(UsageError, match=r"no 'text', only \['body'\]"):
        read(name, line.encode())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'["text"]', "not an object"),
        (b'{"body": "x"}', r"no 'text', only \['body'\].*--text-field"),
        (b'{"text": null}', "is null: give a string"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (rb'{"text": "\ud83d"}', "not characters"),
    ],
    ids=range(7),
)
def test_a_malformed_line_is_named_by_file_and_number(read, line, cause):
    with pytest.raises(UsageError, match=rf"b\.jsonl, line 6: .*{cause}"):
        read("b.jsonl", LINES.encode() + b"\n" + line + b"\n")


REFUSED = {
    "cut.json": (json.dumps(RECORDS).encode()[:-9], "record 4: it is not JSON"),
    "strings.json": (b'["one", "two"]', "record 1: it is not an object"),
    "nested.json": (json.dumps({"rows": RECORDS}).encode(), r"no 'text', only \['rows'\]"),
    "cut.jsonl.gz": (gzip.compress(LINES.encode())[:-9], "damaged"),
    "plain.jsonl.gz": (LINES.encode(), "not gzip"),
    "unquoted.csv": (b"text\nfine\nOne, two\n", "line 3: it has 2 cells, and the header has 1"),
    "cut.csv": (b'id,text\n1,"One\n2,Two\n', "line 3: unexpected end"),
    "title.csv": (b"My texts\nid,text\n", r"line 1, the header row.*only \['My texts'\]"),
    "twice.csv": (b"text,text\na,b\n", "several columns"),
    "header.csv": (b"id,text\n", "has no text"),
    "short.tsv": (b"id\ttext\n1\n", "line 2: it has 1 cells"),
    "cut.parquet": (parquet()[:-9], "damaged"),
    "body.parquet": (parquet([{"body": "x"}]), r"no 'text', only \['body'\]"),
    "numbers.parquet": (parquet([{"text": 3}]), "row 1: its 'text' is 3"),
    "a.xml": (b"<texts/>", "is XML"),
    "a.yaml": (b"- text: words", "is YAML"),
    "a.ipynb": (b'{"cells": []}', "is a Jupyter notebook"),
    "a.xlsx": (b"PK\x03\x04\x14\0", "xlsx"),
    "a.arrow": (b"ARROW1\0\0", "is binary"),
    "lines.txt": (LINES.encode(), "is JSON"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_as_records_is_refused_with_the_cause(read, name):
    content, cause = REFUSED[name]
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        read(name, content)


STREAMED = {
    "a.json": lambda records: json.dumps(records).encode(),
    "a.jsonl.gz": lambda records: gzip.compress("\n".join(map(json.dumps, records)).encode(), 1),
    "a.csv": lambda records: table(records).encode(),
    "a.parquet": lambda records: parquet(records, use_dictionary=False, compression="none"),
}


@pytest.mark.parametrize("name", STREAMED)
def test_records_stream(name, tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK", 2**14)
    monkeypatch.setattr(text_files, "_SAMPLE", 2**14)
    (tmp_path / name).write_bytes(STREAMED[name]([{"text": "ten bytes " * 100}] * 20_000))
    before, sizes, arrow_bytes = pyarrow.total_allocated_bytes(), [], 0
    tracemalloc.start()
    try:
        for [text] in Source.find(tmp_path / name).documents():
            sizes.append(len(text))
            arrow_bytes = max(arrow_bytes, pyarrow.total_allocated_bytes() - before)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert sum(sizes) == 20_000_000
    assert peak + arrow_bytes < sum(sizes) / 3
