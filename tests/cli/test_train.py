import json
import subprocess
import sys
import tracemalloc
from unittest import mock

import pytest

from ddpkit.cli import main
from ddpkit.cli.train import _sample
from ddpkit.training import TrainConfig

SMALL = ["--layers", "1", "--heads", "1", "--width", "8", "--context", "8", "--steps", "3"]


@pytest.fixture(autouse=True)
def text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 9)
    (tmp_path / "short.txt").write_text("too short")
    (tmp_path / "empty.txt").touch()


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def test_train_fills_a_fresh_folder_and_sample_reads_it(tmp_path, capsys):
    (tmp_path / "runs/001").mkdir(parents=True)
    assert run("train", *SMALL, "--data", "text.txt", "--strategy", "single", "--devices", "4") == 0
    printed = capsys.readouterr().out
    summary = json.loads((tmp_path / "runs/002/summary.json").read_text())
    assert f"Validation loss: {summary['val_loss']:.4f}" in printed
    assert "single uses 1 of --devices 4" in printed
    assert run("sample", "runs/002") == 0
    assert capsys.readouterr().out in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data empty.txt", "is empty"),
        ("--data short.txt", "too short"),
        ("--val-data missing.txt", "there is no file"),
        ("--data shakspeare", "python-docs or shakespeare"),
        ("--model huge", "tiny"),
        ("--heads 3", "heads"),
        ("--strategy dpp", "ddp"),
        ("--all-reduce star", "ring"),
        ("--precision int4", "mixed"),
        ("--accumulate 5", "1, 2, 4, 8 or 16"),
        ("--mesh data", "data=2,tensor=2"),
        ("--mesh data=2", "mesh"),
        ("--microbatches 2", "microbatches"),
        ("--devices 0", "1 or more"),
        ("--devices 100000", "use at most 2,048"),
        ("--strategy hybrid --mesh data=1000,tensor=1000", "use at most 2,048"),
        ("--layers 1000000", "--layers is 1,000,000, which is past the limit"),
        ("--width 1000000000000000000", "past the limit"),
        ("--batch-size 1000000000", "past the limit"),
        ("--strategy gpipe --microbatches 1000000", "past the limit"),
        ("--width 200000 --layers 2000", "GB of memory, and the machine has"),
        ("--width 4096 --batch-size 10000000", "GB of memory, and the machine has"),
        ("--resume", "--out"),
        ("--out text.txt", "is a file"),
        ("--out s3://bucket/run", "is a URL"),
        ("--val-data text.txt", "nothing is left to train on"),
        ("--out text.txt/run", "Not a directory"),
    ],
)
def test_a_mistake_is_one_line_and_leaves_nothing(tmp_path, capsys, flags, message):
    assert run("train", *SMALL, "--data", "text.txt", *flags.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.system
@pytest.mark.parametrize("memory", ["1e9", "16"])  # With 16 GB, it searches for enough devices.
def test_plan_allocates_nothing_for_a_huge_model(memory):
    assert run("plan", "--model", "gpt2") == 0  # imports count for nothing
    tracemalloc.start()
    try:
        assert run(*f"plan --model gpt2 --layers 200 --width 240000 --memory {memory}".split()) == 0
        assert tracemalloc.get_traced_memory()[1] < 20e6  # one array of biases would be 200 MB
    finally:
        tracemalloc.stop()


def test_the_machines_memory_can_be_stated(monkeypatch, capsys):
    monkeypatch.setenv("DDPKIT_MEMORY_GB", "0.1")
    assert run("train", "--model", "small") == 2
    assert "the machine has 0.1 GB" in capsys.readouterr().err


@pytest.mark.system
def test_help_does_not_wait_for_jax():
    code = "import sys, ddpkit.cli; print({'jax', 'matplotlib', 'orbax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.long
def test_the_default_runs_sample_is_prose_and_no_table(capsys):
    assert run("train", "--out", "run") == 0
    sample = capsys.readouterr().out.partition("tokens/s\n")[2].partition("The run is in")[0]
    assert all(paragraph.startswith("The ") for paragraph in sample.strip().split("\n\n"))
    assert sum(map(str.isalpha, sample)) > 0.6 * len(sample) > 100
    assert "+--" not in sample and "===" not in sample


def test_the_sample_stops_before_a_table():
    model = mock.Mock()
    model.sample.side_effect = lambda prompt, seed: f"{prompt}{'word ' * 25}{seed}:\n\n+----+"
    assert _sample(model, TrainConfig()) == f"The {'word ' * 25}0:\n\nThe {'word ' * 25}1:"
