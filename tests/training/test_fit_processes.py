"""`fit` in real processes, of which one fails, and with a data loader's worker processes."""

import json
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import ddpkit

pytestmark = pytest.mark.system

PATIENCE = 300  # seconds; only a hang takes this long
LIKE = {"w": np.zeros(3, np.float32)}
MODEL = """
import json, multiprocessing, pathlib, sys
import numpy as np, optax, ddpkit

def batch(taken):
    return {"x": np.full((4, 3), taken + 1, np.float32)}

def fit(out, batches=batch, steps=40, **options):
    params = {"w": np.zeros(3, np.float32)}
    return ddpkit.fit(strategy, params, batches, steps, out, quiet=True, **options)

def make_strategy():
    options = {"donate": True, "probe": False}
    return ddpkit.parallelize(lambda p, b: b["x"] @ p["w"], optax.sgd(1.0), "zero3", **options)
"""
ONE_FAILS = """
from ddpkit.training import trainer

with ddpkit.cluster.join() as job:
    strategy, rank = make_strategy(), job.process_id

    def fail(when):
        if when and rank == 1:
            raise OSError("a corrupt image")
        return {}

    def poisoned(taken):
        return {"x": batch(taken)["x"] * (np.nan if (taken, rank) == (13, 1) else 1)}

    cases = {
        "loader": {"batches": lambda taken: fail(taken == 21) or batch(taken)},
        "on_step": {"on_step": lambda record: fail(record["step"] == 5)},
        "evaluate": {"evaluate": lambda step, _: fail(step == 8)},
        "nan": {"batches": poisoned},
        f"unshared{rank}": {},
    }
    errors = {}
    for out, options in cases.items():
        try:
            fit(out, **options)
        except Exception as error:
            errors[out.rstrip("01")] = f"{type(error).__name__}: {error}"
    pathlib.Path(f"errors{rank}.json").write_text(json.dumps(errors))

    def evaluate(step, state):  # process 0 is left waiting in a collective
        fail(True)
        return {"val_loss": strategy.evaluate(state, strategy.place_batch(batch(0)))}

    trainer.FAILED_WAIT_SECONDS = 1
    fit("abandoned", evaluate=evaluate)
"""
WITH_WORKERS = """
context = multiprocessing.get_context("fork")

def from_a_pool():  # its workers are forked inside `fit`, and inherit its signal handlers
    with context.Pool(2) as pool:
        for taken in range(10**9):
            yield pool.apply(batch, (taken,))

def from_a_queue():  # its worker is forked now, and dies without a word
    def work():
        for taken in range(10**9):
            queue.put(batch(taken))

    queue = context.Queue(1)
    context.Process(target=work, daemon=True).start()
    return lambda _: queue.get()

batches = globals()[sys.argv[1]]()
ddpkit.setup(2)
strategy = make_strategy()
try:
    fit("run", batches, 10**9)
except ddpkit.training.Interrupted as stop:
    print(stop, flush=True)
    sys.exit(stop.exit_status)
"""


def assert_saved(out, step):
    """Step n subtracts n from every weight, and the log has every step up to the checkpoint."""
    assert [path.name for path in (out / "checkpoints").iterdir()] == [str(step)]
    assert ddpkit.load_params(out, LIKE)["w"].tolist() == [-step * (step + 1) / 2] * 3
    assert len((out / "metrics.jsonl").read_text().splitlines()) == step


@pytest.fixture
def start(tmp_path):
    started = []

    def start(script, *command):
        (tmp_path / "script.py").write_text(MODEL + script)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        quick = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
        options = {"cwd": tmp_path, "env": os.environ | quick, **pipes}
        started.append(subprocess.Popen([sys.executable, *command], process_group=0, **options))
        return started[-1]

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_when_one_process_fails_all_save_the_same_step_and_none_hangs(start, tmp_path):
    launch = ["-m", "ddpkit", "launch", "--processes=2", "--join-timeout=200", "--", "script.py"]
    process = start(ONE_FAILS, *launch)
    output, _ = process.communicate(timeout=PATIENCE)
    assert process.returncode and "a corrupt image" in output, output

    healthy, failed = (json.loads((tmp_path / f"errors{i}.json").read_text()) for i in (0, 1))
    for case in ("loader", "on_step", "evaluate"):
        assert failed[case] == "OSError: a corrupt image"
        assert healthy[case] == "RuntimeError: process 1 raised OSError: a corrupt image"
    assert "batch of step 14 holds NaN" in healthy["nan"] and "'x'" in failed["nan"]
    for case, step in {"loader": 21, "nan": 13}.items():
        assert_saved(tmp_path / case, step)
    for case, step in {"on_step": 5, "evaluate": 8}.items():  # they stop when they next agree
        (saved,) = (int(path.name) for path in (tmp_path / case / "checkpoints").iterdir())
        assert step <= saved <= step + 8
        assert_saved(tmp_path / case, saved)
    assert healthy["unshared"].startswith("UsageError: process 1 does not see the files")
    assert failed["unshared"].startswith("UsageError: process 1 does not see the files")
    assert not (tmp_path / "unshared0/metrics.jsonl").exists()


@pytest.mark.parametrize(
    "loader", ["from_a_pool", pytest.param("from_a_queue", marks=pytest.mark.long)]
)
def test_sigterm_to_the_loaders_workers_too_saves_and_stops(loader, start, tmp_path):
    process, log = start(WITH_WORKERS, "script.py", loader), tmp_path / "run/metrics.jsonl"
    deadline = time.monotonic() + PATIENCE
    while not (log.exists() and log.read_text().count("\n") > 3):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGTERM)  # as a scheduler does
    output, _ = process.communicate(timeout=PATIENCE)
    step = log.read_text().count("\n")
    assert process.returncode == 128 + signal.SIGTERM, output
    assert f"SIGTERM after step {step}, which is saved" in output
    assert_saved(tmp_path / "run", step)
