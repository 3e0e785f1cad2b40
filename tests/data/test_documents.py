import json
import os
import tracemalloc

import numpy as np
import pytest

from ddpkit import UsageError
from ddpkit.data import text_files, token_files
from ddpkit.data.corpus import MOST_HELD_OUT, Corpus
from ddpkit.data.documents import Source
from ddpkit.data.sources import load_pieces
from ddpkit.data.token_files import characters_of, tokens_of
from ddpkit.data.tokenizers import CharTokenizer
from ddpkit.training import TrainConfig, resume, train

DOCUMENTS = ["Déjà vu.\nAgain \u2028 and again.", "企鹅 🐧", "The end."]
LINES = "".join(json.dumps({"id": 1, "text": x}, ensure_ascii=False) + "\n" for x in DOCUMENTS)


def text_of(path, field="text"):
    source = Source.find(path, field)
    tokenizer = CharTokenizer(characters_of(source))
    return tokenizer.decode(tokens_of(source, tokenizer).ids)


SAME = {
    "plain": LINES.encode(),
    "escaped": "".join(json.dumps({"text": x}) + "\n" for x in DOCUMENTS).encode(),
    "windows": LINES.replace("}\n", "}\r\n").encode("utf-8-sig"),
    "utf-16": LINES.encode("utf-16"),
    "no last line end": LINES.rstrip().encode(),
    "blank lines and texts": LINES.replace("}\n", '}\n\n{"text": ""}\n').encode(),
    "joined files": LINES.replace("}\n{", "}\n\ufeff{").encode(),
}


@pytest.mark.parametrize("form", SAME)
def test_json_lines_are_documents_with_a_blank_line_between(form, tmp_path):
    (tmp_path / "data.JSONL").write_bytes(SAME[form])
    assert text_of(tmp_path / "data.JSONL") == "\n\n".join(DOCUMENTS)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not JSON"),
        (b"[" * 100_000, "not JSON"),
        (b'["text"]', "no object"),
        (b'{"body": "x"}', r"no 'text', only \['body'\].*--text-field"),
        (b'{"text": null}', "is null: give a string"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
    ],
    ids=range(6),
)
def test_a_malformed_line_is_named_by_file_and_number(line, cause, tmp_path):
    (tmp_path / "a.txt").write_text("fine")
    (tmp_path / "b.jsonl").write_bytes(LINES.encode() + b"\n" + line + b"\n")
    with pytest.raises(UsageError, match=rf"b\.jsonl, line 5: .*{cause}"):
        text_of(tmp_path)


def test_another_field_or_none(tmp_path):
    (tmp_path / "data.jsonl").write_text(line := '{"body": "words"}\n')
    assert text_of(tmp_path / "data.jsonl", "body") == "words"
    assert text_of(tmp_path / "data.jsonl", "") == line


def test_a_folder_is_read_in_order_without_its_clutter(tmp_path):
    files = {"b.md": b"two\r\n", "a/z.txt": "one".encode("utf-16"), "c.jsonl": b'{"text": "three"}'}
    files |= {".DS_Store": b"x", ".git/HEAD": b"x", "Thumbs.db": b"x", "d.png": b"\0", "e.txt": b""}
    files |= {"earlier/run.json": b"{}", "earlier/metrics.jsonl": b'{"step": 1}'}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (tmp_path / "a/circle").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match=r"leaving out 2 file.*d\.png"):
        assert text_of(tmp_path) == "one\n\ntwo\n\n\nthree"
    (tmp_path / "f.txt").write_bytes("€€€".encode()[:-1])
    with pytest.raises(UsageError, match=r"f\.txt.*cut off"):
        text_of(tmp_path)
    (tmp_path / "nothing").mkdir()
    with pytest.raises(UsageError, match="has no text"):
        text_of(tmp_path / "nothing")


def test_one_text_file_keeps_its_tokens_and_its_split(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK", 2**16)
    (tmp_path / "text.txt").write_text("Many devices.\n\nOne answer.\n" * 100_000)
    tokenizer = CharTokenizer(characters_of(source := Source.find(tmp_path / "text.txt")))
    mapped = Corpus.read(source, tokenizer, 8)
    held = Corpus(load_pieces(tmp_path / "text.txt"), tokenizer, 8)
    assert mapped.sha256 == held.sha256
    assert len(mapped.validation) == len(held.validation) == 270_000
    assert np.array_equal(mapped.batch(3, 4, 0)["inputs"], held.batch(3, 4, 0)["inputs"])
    assert len(Corpus.read(Source.find(tmp_path), tokenizer, 8).validation) == MOST_HELD_OUT
    part = mapped.batch(3, 4, 0, only=np.array([2]))["inputs"]
    assert np.array_equal(part, held.batch(3, 4, 0)["inputs"] * np.c_[[0, 0, 1, 0]])


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("DDPKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(token_files, "WORTH_KEEPING", 0)
    (tmp_path / "data.jsonl").write_text(LINES, encoding="utf-8")
    return tmp_path / "data.jsonl"


def test_tokens_are_kept_until_the_source_changes(kept, monkeypatch):
    first, before = text_of(kept), kept.stat()
    with monkeypatch.context() as patch:
        patch.setattr(Source, "documents", None)
        assert text_of(kept) == first
    files = set(kept.parent.glob("cache/tokens/*"))
    kept.write_text(LINES.replace("The end", "The den"), encoding="utf-8")
    os.utime(kept, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` would leave it
    assert text_of(kept) == first.replace("The end", "The den")
    assert set(kept.parent.glob("cache/tokens/*")) == files


@pytest.mark.parametrize("suffix", ["tokens", "json"])
def test_a_cache_that_was_cut_short_is_made_again(kept, suffix):
    first = text_of(kept)
    for path in kept.parent.glob(f"cache/tokens/*.{suffix}"):
        path.write_bytes(path.read_bytes()[:9])
    assert text_of(kept) == first


def test_a_cache_that_cannot_be_made_is_done_without(kept, monkeypatch):
    monkeypatch.setenv("DDPKIT_CACHE", str(kept))
    assert text_of(kept) == "\n\n".join(DOCUMENTS)


def test_memory_does_not_grow_with_the_corpus(kept, monkeypatch):
    monkeypatch.setattr(token_files, "_GROUP", 2**14)
    monkeypatch.setattr(text_files, "CHUNK", 2**14)
    kept.write_text((json.dumps({"text": "plain words " * 100}) + "\n") * 8000)
    tracemalloc.start()
    Corpus.read(source := Source.find(kept), CharTokenizer(characters_of(source)), 8).batch(1, 4, 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < kept.stat().st_size / 5


def test_val_data_is_all_that_validates_and_a_resumed_run_keeps_it(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "aaaaaaaaaaaa"}\n')
    (tmp_path / "b.txt").write_text("abababab")
    shape = {"layers": 1, "heads": 1, "width": 4, "context": 4, "devices": 1, "lr": 0.1}
    data = {"data": tmp_path / "a.jsonl", "text_field": "body", "val_data": tmp_path / "b.txt"}
    result = train(TrainConfig(steps=20, warmup=0, out=tmp_path / "run", **shape, **data))
    assert result.summary["vocab_size"] == 2
    assert result.losses[-1] < 1 < result.summary["val_loss"]
    assert resume(tmp_path / "run").summary["val_loss"] == result.summary["val_loss"]
