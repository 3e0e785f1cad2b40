"""Real processes on loopback: they equal one device, and fail promptly and by name."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from ddpkit.cluster.launcher import free_address
from ddpkit.training import TrainConfig, read_history, train

pytestmark = pytest.mark.system
LONG = pytest.mark.long

SETTINGS = {"layers": 1, "heads": 2, "width": 8, "context": 8, "batch_size": 6, "steps": 30}
SETTINGS |= {"optimizer": "sgd", "warmup": 2, "dropout": 0.1}  # SGD shows a wrong scale
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
TEXT = "the quick brown fox jumps over a lazy dog\n" * 9
DDPKIT = [sys.executable, "-m", "ddpkit"]
LAUNCH = [*DDPKIT, "launch", "--processes", "2", "--join-timeout", "200", "--"]
PATIENCE = 300  # seconds; only a hang takes this long
SCRIPT = """
import os, pathlib, signal, sys, time
from ddpkit import UsageError, cluster
from ddpkit.cluster import watch
watch.HEARTBEAT_TIMEOUT = {silence}
with cluster.join() as job:
    pathlib.Path(f"joined{{job.process_id}}").touch()
    if job.process_id == {culprit}:
        while len(list(pathlib.Path().glob("joined*"))) < job.processes:
            time.sleep(0.01)
        {deed}
    time.sleep({idle})
"""


@pytest.fixture
def start(tmp_path):
    started = []
    (tmp_path / "text.txt").write_text(TEXT)

    def start(*command, env=None, **options):
        quick = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
        options = {
            "cwd": tmp_path,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
        } | options
        env = os.environ | quick | (env or {})
        started.append(subprocess.Popen(command, env=env, encoding="utf-8", **options))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def proxy():
    """The variables of a proxy that never answers, and that nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        yield dict.fromkeys(("http_proxy", "https_proxy", "grpc_proxy"), address) | {"no_proxy": ""}
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    text = tmp_path_factory.mktemp("one") / "text.txt"
    text.write_text(TEXT)
    return train(TrainConfig(data=text, strategy="single", **SETTINGS))


def finish(process, status=0, limit=PATIENCE):
    output, _ = process.communicate(timeout=limit)  # returns once no worker holds the pipe either
    assert process.returncode == status, output
    return output


def wait_for(condition, process):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def workers_of(launcher):
    found = psutil.Process(launcher.pid).children()
    return sorted(found, key=lambda worker: worker.environ()["DDPKIT_PROCESS_ID"])


def alive(worker):
    with contextlib.suppress(psutil.NoSuchProcess):
        return worker.status() != psutil.STATUS_ZOMBIE
    return False


def assert_equal(out, one_device, devices):
    history, summary = read_history(out), json.loads((out / "summary.json").read_text())
    assert [record["step"] for record in history] == list(range(1, SETTINGS["steps"] + 1))
    for name in ("loss", "grad_norm"):
        wanted = [record[name] for record in one_device.history]
        np.testing.assert_allclose([record[name] for record in history], wanted, rtol=1e-4)
    assert summary["val_loss"] == pytest.approx(one_device.summary["val_loss"], rel=1e-5)
    assert (summary["processes"], summary["devices"]) == (2, devices)


def script(tmp_path, culprit=-1, deed="pass", silence=40, idle=600):
    """A job in which the rank `culprit` runs `deed`, once all ranks have joined."""
    code = SCRIPT.format(culprit=culprit, deed=deed, silence=silence, idle=idle)
    (tmp_path / "job.py").write_text(code)
    return "job.py"


def start_by_hand(start, name, world_size):
    env = {"DDPKIT_COORDINATOR": free_address(), "DDPKIT_PROCESSES": str(world_size)}
    env["DDPKIT_JOIN_TIMEOUT"] = "200"
    ranks = map(str, range(world_size))
    return [start(sys.executable, name, env=env | {"DDPKIT_PROCESS_ID": rank}) for rank in ranks]


@LONG
def test_zero3_equals_one_device(start, tmp_path, one_device, proxy):
    flags = ["--data=text.txt", "--devices=4", "--strategy=zero3", "--out=run"]
    output = finish(start(*LAUNCH, "train", *FLAGS, *flags, env=proxy))
    assert output.count("Validation loss") == 1
    assert_equal(tmp_path / "run", one_device, devices=4)


def test_ddp_equals_one_device_through_a_killed_worker(start, tmp_path, one_device, proxy):
    flags = ["--data=text.txt", "--devices=4", "--out=run", "--checkpoint-every=5"]
    launcher = start(*LAUNCH, "train", *FLAGS, *flags)
    wait_for((tmp_path / "run/checkpoints/10").exists, launcher)
    workers = workers_of(launcher)
    workers[1].suspend()
    sockets = [x for worker in workers for x in worker.net_connections("tcp")]
    workers[1].kill()
    output = finish(launcher, 128 + signal.SIGKILL, limit=60)
    assert "worker 1 was killed by SIGKILL" in output
    assert "Traceback" not in output
    assert not any(map(alive, workers))
    assert {x.laddr.ip.removeprefix("::ffff:") for x in sockets} == {"127.0.0.1"}

    output = finish(start(*LAUNCH, "train", "--resume", "--out=run", env=proxy))
    assert "Resuming from" in output
    assert output.count("Validation loss") == 1
    assert_equal(tmp_path / "run", one_device, devices=4)


@LONG
@pytest.mark.skipif(not shutil.which("mpirun"), reason="Open MPI's mpirun is not installed")
def test_mpirun_equals_one_device(start, one_device):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text(TEXT)
        ddpkit, env = DDPKIT, {"HOME": folder}
        options = {"cwd": folder, "env": env}
        if os.geteuid() == 0:  # as in a container; mpirun wants an ordinary user
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
            # Our own interpreter may lie in root's home, so take the system's, with our packages.
            python = shutil.which(f"python3.{sys.version_info.minor}", path=os.defpath)
            ddpkit = [python or sys.executable, "-m", "ddpkit"]
            env["PYTHONPATH"] = f"{Path(__file__).parents[2]}:{sysconfig.get_path('purelib')}"
            try:
                finish(start(*ddpkit, "--version", **options))
            except (PermissionError, AssertionError):
                pytest.skip("mpirun does not run as root, and no other user can run this Python")
        mpirun = ["mpirun", "-n", "2", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]
        if "(Open MPI) 4" not in finish(start("mpirun", "--version", **options)):
            pytest.skip("JAX detects only Open MPI 4")
        flags = ["--data=text.txt", "--out=run", "--join-timeout=200"]
        finish(start(*mpirun, *ddpkit, "train", *FLAGS, *flags, **options))
        assert_equal(Path(folder, "run"), one_device, devices=2)


def test_sigterm_to_the_launcher_saves_and_stops(start, tmp_path):
    launcher = start(*LAUNCH, "train", *FLAGS, "--steps=1000000", "--data=text.txt", "--out=run")
    metrics = tmp_path / "run/metrics.jsonl"
    wait_for(lambda: metrics.exists() and metrics.stat().st_size, launcher)
    launcher.terminate()
    output, step = finish(launcher, 128 + signal.SIGTERM), len(read_history(tmp_path / "run"))
    assert f"after step {step}, which is saved" in output
    assert (tmp_path / f"run/checkpoints/{step}").is_dir()


FIT = """
import itertools, os, signal, numpy as np, optax, ddpkit
with ddpkit.cluster.join() as job:
    def batches():
        for step in itertools.count():
            if step == 30 and job.process_id == 1:  # Batches are fetched ahead of their steps.
                os.kill(os.getpid(), signal.SIGTERM)
            yield {"x": np.ones(2, np.float32)}
    strategy = ddpkit.parallelize(lambda w, b: (b["x"] * w) ** 2, optax.sgd(0.1), "ddp")
    ddpkit.fit(strategy, np.float32(1), batches(), steps=10**9, out="run")
"""


@LONG
def test_sigterm_to_one_worker_of_a_script_saves_and_gives_its_status(start, tmp_path):
    (tmp_path / "script.py").write_text(FIT)
    output = finish(start(*LAUNCH, "script.py"), 128 + signal.SIGTERM)
    step = re.search(r"Stopped by SIGTERM after step (\d+), which is saved", output)[1]
    assert (tmp_path / "run/checkpoints" / step).is_dir()


def test_two_launchers_meet_and_refuse_different_flags(start):
    meet = [*LAUNCH[:-1], "--machines=2", f"--coordinator={free_address()}"]
    command = ["--", "train", *FLAGS, "--data=text.txt", "--out=run"]
    for launcher in [start(*meet, f"--machine={i}", *command, f"--seed={i}") for i in (0, 1)]:
        assert "the processes differ in --seed:" in finish(launcher, 2)


@pytest.mark.parametrize("present", [0, pytest.param(1, marks=LONG)])
def test_a_worker_that_never_arrives_is_named(start, present):
    flags = [f"--coordinator={free_address()}", "--processes=2", f"--process-id={present}"]
    output = finish(start(*DDPKIT, "train", *flags, "--join-timeout=1"), 3)
    assert output.startswith(f"Error: worker {1 - present} did not arrive")


KILL = "os.kill(os.getpid(), signal.SIGKILL)"
FREEZE = "os.kill(os.getpid(), signal.SIGSTOP)"


@pytest.mark.parametrize(
    ("world_size", "culprit", "deed", "status", "said"),
    [
        pytest.param(3, 1, KILL, 3, " died", marks=pytest.mark.every_version),
        (2, 1, FREEZE, 3, " has been silent"),
        (2, 1, "1 / 0", 3, " raised ZeroDivisionError"),
        (2, 1, "raise UsageError('no such file')", 2, ": no such file"),
        pytest.param(2, 0, FREEZE, 3, " has been silent", marks=LONG),
        pytest.param(2, 0, "1 / 0", 3, " raised ZeroDivisionError", marks=LONG),
        pytest.param(2, 1, "sys.exit(7)", 3, " exited with 7", marks=LONG),
        pytest.param(2, 1, "raise KeyboardInterrupt", 130, ": Stopped by SIGINT", marks=LONG),
    ],
)
def test_without_a_launcher_the_survivors_name_the_lost(
    start, tmp_path, world_size, culprit, deed, status, said
):
    name = script(tmp_path, culprit, deed, silence=8 if deed == FREEZE else 40)
    survivors = start_by_hand(start, name, world_size)
    del survivors[culprit]
    for survivor in survivors:
        assert f"worker {culprit} on {socket.gethostname()}{said}" in finish(survivor, status)


@LONG
def test_without_a_launcher_the_survivor_names_a_dead_coordinator(start, tmp_path):
    survivor = start_by_hand(start, script(tmp_path, 0, KILL), 2)[1]
    output, _ = survivor.communicate(timeout=PATIENCE)
    assert survivor.returncode, output  # JAX may abort it before it can exit with 3
    assert f"worker 0 on {socket.gethostname()} died" in output


@pytest.mark.parametrize(
    "busy", [pytest.param(0, marks=pytest.mark.every_version), pytest.param(1, marks=LONG)]
)
def test_a_worker_that_is_busy_for_longer_than_the_heartbeat_timeout_is_not_lost(
    start, tmp_path, busy
):
    spin = "end = time.monotonic() + 7\n        while time.monotonic() < end: pass"
    for worker in start_by_hand(start, script(tmp_path, busy, spin, silence=4, idle=0), 2):
        assert "Error" not in finish(worker)


@LONG
def test_a_pause_of_the_whole_job_is_not_a_failure(start, tmp_path):
    wait = "while not os.path.exists('go'): time.sleep(0.01)"
    workers = start_by_hand(start, script(tmp_path, 0, wait, silence=4, idle=0), 2)
    wait_for(lambda: len(list(tmp_path.glob("joined*"))) == 2, workers[0])
    for number, seconds in ((signal.SIGSTOP, 7), (signal.SIGCONT, 2)):
        for worker in workers:
            worker.send_signal(number)
        time.sleep(seconds)
    (tmp_path / "go").touch()
    for worker in workers:
        assert "Error" not in finish(worker)


def test_workers_end_with_a_killed_launcher(start, tmp_path):
    launcher = start(*LAUNCH, script(tmp_path))
    wait_for(lambda: len(list(tmp_path.glob("joined*"))) == 2, launcher)
    workers = workers_of(launcher)
    launcher.kill()
    finish(launcher, -signal.SIGKILL, limit=60)
    assert len(workers) == 2
    assert not any(map(alive, psutil.wait_procs(workers, timeout=2)[1]))


def test_doctor_turns_a_hang_into_a_diagnosis(start, tmp_path):
    (tmp_path / "idle.py").write_text(
        "import time, ddpkit\nwith ddpkit.cluster.join():\n    ddpkit.setup()\n    time.sleep(600)"
    )
    env = {"DDPKIT_COORDINATOR": free_address(), "DDPKIT_PROCESSES": "2"}
    start(sys.executable, "idle.py", env=env | {"DDPKIT_PROCESS_ID": "1"})
    output = finish(
        start(*DDPKIT, "doctor", "--timeout=8", env=env | {"DDPKIT_PROCESS_ID": "0"}), 1
    )
    assert "in 2 processes" in output
    assert "FAILED: an all-reduce over 2 devices did not finish within 8 s\nWhat to try" in output


DISAGREEING = """
import numpy as np, optax, ddpkit
from ddpkit import cluster
with cluster.join() as job:
    own, ones = np.full(4, job.process_id, np.float32), np.ones(4, np.float32)
    strategy = ddpkit.parallelize(lambda w, b: (b["x"] * w) ** 2, optax.sgd(0.1), "ddp")
    for call in (
        lambda: strategy.place({"w": own}),
        lambda: strategy.place_batch({"x": own}),
        lambda: strategy.place_batch({"x": ones[: 2 + 2 * job.process_id]}),
    ):
        try:
            call()
        except ddpkit.UsageError as error:
            print(f"{error}\\n", end="", flush=True)
    batch = strategy.place_batch({"x": np.float32([0, 0, 2, 2])})
    print(f"loss {strategy.step(strategy.place(np.float32(1)), batch)[1]['loss']}\\n", end="")
"""


def test_processes_that_disagree_are_told_how_to_agree(start, tmp_path):
    (tmp_path / "script.py").write_text(DISAGREEING)
    output = finish(start(*LAUNCH, "script.py"))
    assert output.count("differ in their parameters (at w): create them from the same seed") == 2
    assert output.count("first batch (at x): give every process the global batch") == 4
    assert output.count("loss 2.0") == 2
    assert "Warning" not in output


IN_PARTS = """
import jax, numpy as np, optax, ddpkit
from ddpkit import cluster
with cluster.join() as job:
    def init():
        return {"w": jax.numpy.arange(5.0)}
    strategy = ddpkit.parallelize(lambda p, b: b["x"] @ p["w"], optax.sgd(1), "zero3")
    ddpkit.save("saved", strategy, strategy.place(init))
    state = ddpkit.restore("saved", strategy, init)
    held = state.params["w"].addressable_data(0)
    found = strategy.predict(state, lambda p, b: b["x"] @ p["w"], {"x": np.eye(5)[::-2]})
    print(f"{job.process_id}: {held} {found} {strategy.own_examples(5)}\\n", end="")
"""


def test_each_process_creates_restores_and_loads_its_own_part(start, tmp_path):
    (tmp_path / "script.py").write_text(IN_PARTS)
    output = finish(start(*LAUNCH, "script.py"))
    assert "0: [0. 1. 2.] [4. 2. 0.] [0 1 2]" in output
    assert "1: [3. 4. 0.] [4. 2. 0.] [0 3 4]" in output  # its padding is a copy of example 0
