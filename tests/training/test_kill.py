"""Real processes, stopped by real signals, end with the losses of an undisturbed run."""

import json
import os
import pty
import random
import signal
import subprocess
import sys
import time

import pytest

from ddpkit.training import checkpoints

pytestmark = pytest.mark.system

STEPS = 120
FLAGS = f"""--layers 1 --heads 2 --width 16 --context 8 --batch-size 64 --devices 2 --dropout 0.1
--steps {STEPS} --warmup 5 --lr 0.01 --keep-checkpoints 2""".split()
PATIENCE = 300  # seconds; only a hang takes this long


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    started = []
    # Every process here has the same step, and compiling it is most of their cost.
    env = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("compiled"))}
    env["JAX_ENABLE_COMPILATION_CACHE"] = "true"
    env["XLA_FLAGS"] = "--xla_backend_optimization_level=0"

    def start(out, *flags, **options):
        command = [sys.executable, "-m", "ddpkit", "train", *FLAGS, "--out", str(out), *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        started.append(subprocess.Popen(command, env=env, **pipes | options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


def finish(process, status=0):
    output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, output
    assert "Traceback" not in output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.002)


def lines(out):
    path = out / "metrics.jsonl"
    return path.read_text().splitlines() if path.exists() else []


def val_loss(out):
    return json.loads((out / "summary.json").read_text())["val_loss"]


def kill(process):
    process.kill()
    finish(process, -signal.SIGKILL)


@pytest.fixture(scope="module")
def undisturbed(start, tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed")
    finish(start(out))
    assert len(lines(out)) == STEPS
    return out


@pytest.mark.parametrize("thorough", [False, pytest.param(True, marks=pytest.mark.long)])
def test_kill_9_at_any_moment_loses_nothing(thorough, start, undisturbed, tmp_path):
    out, chance = tmp_path / "run", random.Random(0)
    flags = ("--checkpoint-every", "7", "--resume")

    if thorough:
        process = start(out, *flags)  # before the first checkpoint
        wait_for((out / "run.json").exists, process)
        process.kill()
        assert "starting afresh" in finish(process, -signal.SIGKILL)

        for step in sorted(chance.sample(range(10, 60), 2)):  # anywhere
            process = start(out, *flags)
            wait_for(lambda step=step: len(lines(out)) > step, process)
            time.sleep(chance.uniform(0, 0.05))
            kill(process)

    def saving():
        unfinished = (out / "checkpoints").glob("*.unfinished*")
        return any(int(path.name.split(".")[0]) > reached + 7 for path in unfinished)

    reached, process = len(lines(out)), start(out, *flags)
    while True:  # in the middle of a save: frozen first, to be sure of it
        wait_for(saving, process)
        process.send_signal(signal.SIGSTOP)
        if saving():
            break
        process.send_signal(signal.SIGCONT)
    kill(process)

    output = finish(start(out, *flags))
    assert "Resuming from" in output
    assert "damaged" not in output
    assert lines(out) == lines(undisturbed)
    assert val_loss(out) == val_loss(undisturbed)
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["119", "120"]


@pytest.mark.long  # CI sends these signals in test_fit_processes.py and test_runs.py
def test_sigterm_and_ctrl_c_save_and_stop(start, undisturbed, tmp_path):
    for number in (signal.SIGTERM, signal.SIGINT):
        reached = len(lines(tmp_path))
        process = start(tmp_path, "--checkpoint-every", "9", "--resume")
        wait_for(lambda reached=reached: len(lines(tmp_path)) > reached + 2, process)
        process.send_signal(number)
        output = finish(process, 128 + number)
        step = checkpoints.read_newest(tmp_path / "checkpoints").step
        assert reached < step == len(lines(tmp_path)) < STEPS
        assert f"{number.name} after step {step}, which is saved" in output
    finish(start(tmp_path, "--resume"))
    assert lines(tmp_path) == lines(undisturbed)


def test_a_terminal_that_closes_loses_no_step(start, undisturbed, tmp_path):
    window, terminal = pty.openpty()
    process = start(tmp_path, stdout=terminal, stderr=terminal)
    os.close(terminal)
    wait_for(lambda: len(lines(tmp_path)) > 2, process)
    os.close(window)  # from here on, whatever it prints fails
    process.send_signal(signal.SIGHUP)
    assert process.wait(PATIENCE) != -signal.SIGHUP
    assert 2 < checkpoints.read_newest(tmp_path / "checkpoints").step == len(lines(tmp_path))
    finish(start(tmp_path, "--resume"))
    assert lines(tmp_path) == lines(undisturbed)


@pytest.mark.parametrize("races", [1, pytest.param(50, marks=pytest.mark.long)])
def test_two_commands_that_race_for_a_folder_never_damage_it(races, start, undisturbed, tmp_path):
    began = time.monotonic()
    if races > 1:
        finish(start(tmp_path / "alone"))
    whole_run = time.monotonic() - began
    for race in range(races):  # the second starts at any moment from the first's start to its end
        out, flags = tmp_path / str(race), ["--checkpoint-every", "40", *["--resume"] * (race % 2)]
        first = start(out, *flags)
        time.sleep(whole_run * race / races)
        both = first, start(out, *flags)
        outputs = [process.communicate(timeout=PATIENCE)[0] for process in both]
        statuses = sorted(process.returncode for process in both)
        assert statuses == [0, 2] or (statuses == [0, 0] and "--resume" in flags), outputs
        assert "Traceback" not in "".join(outputs)
        assert lines(out) == lines(undisturbed)
        assert val_loss(out) == val_loss(undisturbed)
        assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["120", "80"]
        assert checkpoints.find_newest(out / "checkpoints/120").step == STEPS


@pytest.mark.parametrize(
    ("most_bytes", "message"),
    [
        (2**20, "could not save"),
        pytest.param(2**16, "could not write the tokens", marks=pytest.mark.long),
    ],
)
def test_a_full_disk_gets_a_message_and_no_traceback(most_bytes, message, tmp_path):
    limited = f"import resource as r; r.setrlimit(r.RLIMIT_FSIZE, ({most_bytes},) * 2)"
    command = [sys.executable, "-c", f"{limited}; import ddpkit.cli; ddpkit.cli.main()", "train"]
    flags = [*FLAGS, "--width=512", "--steps=3", "--checkpoint-every=1", f"--out={tmp_path}"]
    done = subprocess.run([*command, *flags], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done.stderr
    assert message in done.stderr
