import shutil
from pathlib import Path

import pytest

from ddpkit.cli import main

RUN = Path(__file__).parents[1] / "training/stored_runs/version-1"


def sample(capsys, run, *flags):
    with pytest.raises(SystemExit) as stop:
        main(["sample", str(run), *flags])
    return stop.value.code, *capsys.readouterr()


def test_only_the_prompt_and_its_continuation_are_printed(capsys):
    flags = ["--prompt", "many", "--tokens", "9", "--temperature", "0"]
    assert sample(capsys, RUN, *flags) == (0, "many devices,\n", "")


def test_the_seed_decides_the_text(capsys):
    first, other, again = (sample(capsys, RUN, "--seed", seed) for seed in "121")
    assert first == again != other


@pytest.mark.parametrize(
    ("run", "flags", "message"),
    [
        (RUN.parent, [], "no run"),
        (RUN, ["--prompt", "Many"], "'M' are not in the model's vocabulary"),
        (RUN, ["--temperature", "-1"], "--temperature is -1.0"),
        (RUN, ["--tokens", "-1"], "--tokens is -1"),
    ],
)
def test_a_mistake_is_one_line(capsys, run, flags, message):
    status, printed, error = sample(capsys, run, *flags)
    assert (status, printed, error.count("\n")) == (2, "", 1)
    assert message in error


def test_a_run_with_no_checkpoint_says_so(capsys, tmp_path):
    run = shutil.copytree(RUN, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    status, _, error = sample(capsys, run)
    assert status == 2
    assert "no checkpoint yet" in error
