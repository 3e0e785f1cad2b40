import json
import os
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from ddpkit import UsageError
from ddpkit.data import text_files, token_files
from ddpkit.data.corpus import MAX_HELD_OUT, Corpus
from ddpkit.data.documents import Source
from ddpkit.data.file_formats import Counts
from ddpkit.data.sources import load_text
from ddpkit.data.token_files import characters_of
from ddpkit.data.tokenizers import CharTokenizer
from ddpkit.training import TrainConfig, resume, train

RUN_JSON = json.dumps({"format_version": 2, "config": {}, "data_sha256": "0"}).encode()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def read(path, validation=None):
    """The documents, and the report."""
    source, counts = Source.find(path, exclude=validation and Source.find(validation)), Counts()
    return ["".join(document) for document in source.documents(counts)], source.report(counts)


def test_a_folder_is_read_in_order_and_what_is_left_out_is_counted(tmp_path):
    files = {"b.md": b"two\r\n", "a/z.txt": "one".encode("utf-16")}
    files |= {"c.jsonl": b'{"text": "three"}\n{"text": ""}', "caf.txt": b"A caf\xe9"}
    files |= {".DS_Store": b"x", ".git/HEAD": b"x", "Thumbs.db": b"x", "e.txt": b""}
    files |= {f"d{i:02}.png": b"\0" for i in range(12)} | {"page.html": b"<p>"}
    files |= {"earlier/run.json": RUN_JSON, "earlier/metrics.jsonl": b'{"step": 1}'}
    write(tmp_path, files)
    (tmp_path / "a/circle").symlink_to(tmp_path)
    (tmp_path / "gone").symlink_to(tmp_path / "missing")
    assert read(tmp_path) == (
        ["one", "two\n", "three", "A café"],
        f"Read 4 documents from {tmp_path}, in 4 files (1 file as Windows-1252). Left out "
        ".DS_Store and 2 more (hidden); circle (a link to a parent folder); earlier (a run "
        "folder); gone (a broken link or a special file); d00.png and 11 more (binary); e.txt "
        "(empty); page.html (HTML); 1 empty record.",
    )


@pytest.mark.parametrize("settings", [b'{"trial": 3}', b'{\n "trial": 3\n}\n'])
def test_another_programs_run_json_hides_nothing(tmp_path, settings):
    write(tmp_path, {"lab/run.json": settings, "lab/notes.txt": b"notes"})
    documents, report = read(tmp_path)
    assert documents == ["notes"]
    assert report.endswith("Left out run.json (JSON without records).")


def test_the_stored_runs_are_recognised_as_run_folders():
    stored = Path(__file__).parents[1] / "training/stored_runs"
    runs = sorted(str(path.parent) for path in stored.glob("*/run.json"))
    assert len(runs) >= 3
    assert sorted(Source.find(stored).left_out["a run folder"]) == runs


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("f.txt", "€€€".encode()[:-1], "cut off"),
        ("f.csv", b"id,body\n1,words", "no 'text'"),
        ("f.jsonl", b'{"text": "words"}\n\0\0\0', "binary"),
    ],
)
def test_a_file_whose_text_cannot_be_read_stops_a_folder(tmp_path, name, content, cause):
    write(tmp_path, {"a.txt": b"fine", name: content})
    with pytest.raises(UsageError, match=f"{name}.*{cause}"):
        read(tmp_path)


def test_a_folder_without_text_is_refused_with_what_it_has(tmp_path):
    with pytest.raises(UsageError, match="has no text"):
        read(tmp_path)
    write(tmp_path, {"paper.pdf": b"%PDF-1.4"})
    with pytest.raises(UsageError, match=r"has no text.*paper\.pdf \(PDF\)"):
        read(tmp_path)


@pytest.fixture
def corpus(tmp_path, monkeypatch):
    """The training file has the size of the validation file, and other bytes."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"data/train.txt": b"train", "held/val.txt": b"valid"})
    return tmp_path


@pytest.mark.parametrize("place", ["data/val.txt", "data/a/b/val.txt"])
@pytest.mark.parametrize("make", [shutil.copy, os.symlink, os.link])
@pytest.mark.parametrize("validation", ["held", "held/val.txt", None])
def test_validation_data_in_the_training_folder_is_left_out(corpus, place, make, validation):
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    make(corpus / "held/val.txt", place)
    assert read("data", validation or corpus / place) == (
        ["train"],
        "Read 1 document from data, in 1 file. Left out val.txt (validation data).",
    )


@pytest.mark.parametrize("make", [shutil.copytree, os.symlink])
def test_a_validation_folder_in_the_training_folder_is_left_out(corpus, make):
    write(corpus, {"held/deeper/more.txt": b"more"})
    make(corpus / "held", "data/inner")
    assert read("data", "data/inner")[0] == read("data", "held")[0] == ["train"]
    assert read("data")[0] == ["more", "valid", "train"]


@pytest.mark.parametrize(
    ("data", "validation"),
    [
        ("data/train.txt", "data/train.txt"),
        ("data/train.txt", "copy.txt"),
        ("data/train.txt", "data"),
        ("data", "."),
        ("python-docs", "python-docs"),
    ],
)
def test_training_data_that_is_all_validation_data_is_refused(corpus, data, validation):
    shutil.copy("data/train.txt", "copy.txt")
    with pytest.raises(UsageError, match="nothing is left to train on"):
        read(data, validation)


def test_one_text_file_keeps_its_tokens_and_its_split(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "CHUNK", 2**16)
    (tmp_path / "text.txt").write_text("Many devices.\n\nOne answer.\n" * 100_000)
    tokenizer = CharTokenizer(characters_of(source := Source.find(tmp_path / "text.txt")))
    mapped = Corpus.read(source, tokenizer, 8)
    held = Corpus(load_text(tmp_path / "text.txt"), tokenizer, 8)
    assert mapped.sha256 == held.sha256
    assert len(mapped.validation) == len(held.validation) == 270_000
    assert np.array_equal(mapped.batch(3, 4, 0)["inputs"], held.batch(3, 4, 0)["inputs"])
    assert len(Corpus.read(Source.find(tmp_path), tokenizer, 8).validation) == MAX_HELD_OUT
    part = mapped.batch(3, 4, 0, only=np.array([2]))["inputs"]
    assert np.array_equal(part, held.batch(3, 4, 0)["inputs"] * np.c_[[0, 0, 1, 0]])


def test_memory_does_not_grow_with_the_corpus(tmp_path, monkeypatch):
    path = tmp_path / "data.jsonl"
    monkeypatch.setenv("DDPKIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(text_files, "_SAMPLE", 2**14)
    monkeypatch.setattr(token_files, "_GROUP", 2**14)
    monkeypatch.setattr(text_files, "CHUNK", 2**14)
    path.write_text((json.dumps({"text": "plain words " * 100}) + "\n") * 8000)
    tracemalloc.start()
    Corpus.read(source := Source.find(path), CharTokenizer(characters_of(source)), 8).batch(1, 4, 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < path.stat().st_size / 5


def test_val_data_is_all_that_validates_and_a_resumed_run_keeps_it(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"body": "aaaaaaaaaaaa"}\n')
    (tmp_path / "b.txt").write_text("abababab")
    shape = {"layers": 1, "heads": 1, "width": 4, "context": 4, "devices": 1, "lr": 0.1}
    data = {"data": tmp_path / "a.jsonl", "text_field": "body", "val_data": tmp_path / "b.txt"}
    result = train(TrainConfig(steps=20, warmup=0, out=tmp_path / "run", **shape, **data))
    assert result.summary["vocab_size"] == 2
    assert result.losses[-1] < 1 < result.summary["val_loss"]
    assert resume(tmp_path / "run").summary["val_loss"] == result.summary["val_loss"]
