import codecs
import gzip
import tracemalloc

import numpy as np
import pytest

from ddpkit import UsageError
from ddpkit.data import text_files, token_files
from ddpkit.data.corpus import Corpus
from ddpkit.data.documents import Source
from ddpkit.data.sources import SIZE_LIMIT, load_text
from ddpkit.data.tokenizers import CharTokenizer

TEXT = "“Déjà vu,” she said – it cost €5.\n\tThen a second line.\n" * 20
WINDOWS = TEXT.replace("\n", "\r\n")


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "text.txt").write_bytes(content)
        return tmp_path / "text.txt"

    return save


SAME = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "utf-16 little": codecs.BOM_UTF16_LE + WINDOWS.encode("utf-16-le"),
    "utf-16 big": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "crlf": WINDOWS.encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
}


@pytest.mark.parametrize("piece", [7, text_files.CHUNK])
@pytest.mark.parametrize("form", SAME)
def test_every_usual_form_gives_the_same_text(saved, monkeypatch, form, piece):
    monkeypatch.setattr(text_files, "CHUNK", piece)
    assert load_text(saved(SAME[form])) == TEXT


def test_windows_1252_gives_the_same_text_and_says_so(saved):
    with pytest.warns(UserWarning, match="Windows-1252"):
        assert load_text(saved(WINDOWS.encode("cp1252"))) == TEXT


@pytest.mark.filterwarnings("ignore:.*reading it as Windows-1252")
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("plain words\n" * 400 + TEXT, "cp1252"),
        ("| café | `--a` | 1 |\n|---|---|---|\n" + "| some words | `--flag` | 1 |\n" * 4, "cp1252"),
        ("€" * 2000, "utf-8"),
        ("╔═╗ × ÷ ¬ ±\n" * 500, "utf-8"),
        ("One 🐧🐧 word\n" * 2 + "A 🐧🐧🐧🐧 and a word\n" * 500, "utf-16"),
        ("One 🐧🐧 words\n" * 3 + "A 🐧🐧🐧🐧 and a word\n" * 500, "utf-16"),
    ],
    ids=["late accents", "a table", "no ascii", "symbols", "emoji", "emoji, shifted"],
)
def test_the_encoding_does_not_depend_on_where_the_sample_ends(saved, monkeypatch, text, encoding):
    for size in range(4000, 4040, 4):
        monkeypatch.setattr(text_files, "_SAMPLE", size)
        assert load_text(saved(text.encode(encoding))) == text


REFUSED = {
    "nothing": (b"", "empty"),
    "only a mark": (codecs.BOM_UTF8, "empty"),
    "only blanks": (b" \r\n\n", "empty"),
    "random bytes": (np.random.default_rng(0).bytes(5000), "binary"),
    "control bytes": (bytes(range(1, 128)) * 9, "binary"),
    "a late zero": (b"a" * (text_files.CHUNK + 9) + b"\0", "binary"),
    "utf-16 unmarked": (TEXT.encode("utf-16-le"), "no byte-order mark"),
    "utf-16 cut": (TEXT.encode("utf-16")[:-1], "damaged"),
    "utf-8 cut": (TEXT.encode() + "€".encode()[:2], "cut off"),
    "utf-8 with a stray byte": (b"A caf\xc3\xa9.\n" * 9 + b"caf\xe9\n", "line 10.*mixes encodings"),
    "marked utf-8 with a stray byte": (codecs.BOM_UTF8 + b"A caf\xe9.", "mixes encodings"),
    "japanese": (
        "吾輩は猫である。名前はまだ無い。\n".encode("shift_jis") * 9,
        "encoding other than",
    ),
    "polish": ("Zażółć gęślą jaźń, powiedział.\n".encode("cp1250") * 9, "encoding other than"),
    "cyrillic": ("Все счастливые семьи похожи\n".encode("cp1251") * 9, "encoding other than"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_what_is_not_text_is_refused_with_the_cause(saved, form):
    content, cause = REFUSED[form]
    with pytest.raises(UsageError, match=cause):
        load_text(saved(content))


def test_a_folder_a_missing_file_and_a_huge_one_are_refused(tmp_path):
    with pytest.raises(UsageError, match="is a folder"):
        load_text(tmp_path)
    with pytest.raises(UsageError, match=r"no file .*python-docs or shakespeare"):
        load_text(tmp_path / "missing.txt")
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(SIZE_LIMIT + 1)  # sparse, so it takes no space
    with pytest.raises(UsageError, match=r"too large.*2 GB"):
        load_text(tmp_path / "huge.txt")


def test_memory_stays_within_four_times_the_file(saved, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK", 2**14)
    monkeypatch.setattr(token_files, "_GROUP", 2**14)
    path = saved(("One emoji 🙂 widens a whole string.\n" + "plain words\n" * 300_000).encode())
    tracemalloc.start()
    try:
        source = Source.find(path)
        Corpus.read(source, CharTokenizer(token_files.characters_of(source)), context=64)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * path.stat().st_size


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (rb"{\rtf1\ansi Some words.\par}", "RTF"),
        (b"%PDF-1.4\n1 0 obj", "PDF"),
        (b"PK\x03\x04\x14\0", "docx"),
        (gzip.compress(TEXT.encode(), mtime=0), "gzip"),
    ],
    ids=["rtf", "pdf", "docx", "gzip"],
)
def test_a_document_is_refused_by_its_formats_name(saved, content, name):
    with pytest.raises(UsageError, match=f"{name}.*not plain text"):
        load_text(saved(content))


def test_markup_is_read_only_when_asked_for(saved):
    path = saved(b"\n<!DOCTYPE html><p>Words")
    with pytest.raises(UsageError, match="is HTML"):
        load_text(path)
    assert load_text(path, text_field="") == "\n<!DOCTYPE html><p>Words"
