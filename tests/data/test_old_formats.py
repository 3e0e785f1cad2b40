"""The expected values were recorded from the releases that wrote formats 1 and 2."""

import gzip

import pytest

from ddpkit.data.documents import Source

FILES = {
    "a.json": b'[{"text": "one"}]',
    "b.csv": b"id,text\r\n1,two\r\n",
    "c.jsonl": b'{"text": "three", "by": "Zo\xeb"}\n{"text": " "}\n{"text": "four"}',
    "d.jsonl.gz": gzip.compress(b'{"text": "compressed"}'),
    "e.html": b"<html>five",
    "f.rtf": b"{\\rtf1 six}",
    "g-polish.txt": "Zażółć gęślą jaźń, powiedział do mnie wczoraj.".encode("cp1250"),
    "h-16.txt": "seven é\r\n".encode("utf-16"),
    "i-32.ndjson": '{"text": "eight é"}'.encode("utf-32"),
    "j-marked.txt": "nine é".encode("utf-8-sig"),
    "k.bin": b"\0\1",
    "l-blank.txt": b" \n",
    "lab/run.json": b"{}",
    "lab/notes.txt": b"beside a run.json",
    "val.txt": b"validation",
}
LONG = "".join(f"Line {i} é.\r\n" for i in range(200_000)).encode("cp1252")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lab").mkdir()
    for name, content in FILES.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


def texts(source):
    return ["".join(document) for document in source.documents()]


def test_a_folder_of_format_2_keeps_its_files_and_its_validation_data(folder):
    validation = Source.find(folder / "val.txt", format_version=2)
    assert texts(Source.find(folder, exclude=validation, format_version=2)) == [
        '[{"text": "one"}]',
        "id,text\n1,two\n",
        "three",
        "four",
        "<html>five",
        "Za¿ó³æ gêœl¹ jaŸñ, powiedzia³ do mnie wczoraj.",
        "seven é\n",
        "eight é",
        "nine é",
        "validation",
    ]


@pytest.mark.parametrize(
    ("name", "field", "version", "expected", "is_one_text"),
    [
        (
            "c.jsonl",
            "",
            1,
            ['{"text": "three", "by": "Zoë"}\n{"text": " "}\n{"text": "four"}'],
            True,
        ),
        ("f.rtf", "", 1, ["{\\rtf1 six}"], True),
        ("g-polish.txt", "", 1, ["Za¿ó³æ gêœl¹ jaŸñ, powiedzia³ do mnie wczoraj."], True),
        ("h-16.txt", "", 1, ["seven é\n"], True),
        ("a.json", "text", 2, ['[{"text": "one"}]'], True),
        ("b.csv", "text", 2, ["id,text\n1,two\n"], True),
        ("c.jsonl", "text", 2, ["three", "four"], False),
        ("i-32.ndjson", "", 2, ['{"text": "eight é"}'], True),
    ],
)
def test_a_file_keeps_its_text_and_its_split(folder, name, field, version, expected, is_one_text):
    source = Source.find(folder / name, field, format_version=version)
    assert (texts(source), source.is_one_text) == (expected, is_one_text)


@pytest.mark.parametrize("version", [1, 2])
def test_a_long_file_keeps_the_chunks_that_a_tokenizer_encodes_alone(tmp_path, version):
    (tmp_path / "long.txt").write_bytes(LONG)
    [chunks] = Source.find(tmp_path / "long.txt", format_version=version).documents()
    assert [len(chunk) for chunk in chunks] == [1048578, 1048582, 791730]
