"""Each process's memory in creating, saving and restoring: `python benchmarks/checkpoints.py`.

A GPT is sharded over the processes with zero3. The last two cases have shards of the same size.
It reads Linux's record of a process's peak memory.
"""

import contextlib
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

CASES = ((4, 4), (4, 16), (2, 8))  # processes, and layers of width 1024


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+)", status)[0]) * 1024 / 1e6


def worker(processes: int, layers: int, folder: str, restoring: bool) -> None:
    import jax
    import optax
    import orbax.checkpoint  # noqa: F401 (its import is no part of what is measured)

    import ddpkit
    from ddpkit.costs.memory import total_bytes
    from ddpkit.devices import find_devices
    from ddpkit.models.gpt import GPTConfig
    from ddpkit.processes import all_reduce_max, is_leader
    from ddpkit.training import checkpoints

    config = GPTConfig(vocab_size=4096, layers=layers, heads=8, width=1024, context=16)
    strategy = ddpkit.parallelize(config.loss(), optax.adam(1e-3), "zero3", find_devices(processes))
    state_mb, idle = 3 * total_bytes(config.shapes()) / 1e6, megabytes("VmRSS")

    def report(line: str) -> None:
        if is_leader():
            shard_mb = state_mb / processes
            print(f"state {state_mb:5.0f} MB, shard {shard_mb:4.0f} MB: {line}", flush=True)

    @contextlib.contextmanager
    def peak_of(what: str) -> Iterator[None]:
        Path("/proc/self/clear_refs").write_text("5")  # starts this process's record afresh
        yield
        (peak,) = all_reduce_max([round(megabytes("VmHWM") - idle)])
        report(f"{what:9} peaks {peak:4} MB above an idle process")

    if restoring:
        with peak_of("restoring"):
            jax.block_until_ready(ddpkit.restore(folder, strategy, config.shapes()))
        return
    with peak_of("creating"):
        state = jax.block_until_ready(strategy.place(config.streamed(0)))
    # Adam's averages start as zeros, which would compress to nothing.
    adam = state.opt_state[0]._replace(mu=state.params, nu=state.params)
    state = replace(state, opt_state=(jax.tree.map(abs, adam), *state.opt_state[1:]))
    jax.block_until_ready(state)
    with peak_of("saving"), checkpoints.Writer(Path(folder)) as writer:
        for step in range(3):
            started = time.monotonic()
            arrays, shapes = checkpoints.to_store(strategy, replace(state, step=state.step + step))
            assert checkpoints.is_finite(arrays)
            checkpoints.start_saving(writer, arrays, shapes, keep=1)
            held = time.monotonic() - started
            writer.wait()
            taken = time.monotonic() - started
            report(f"save {step + 1} holds training up for {held:.2f} s of its {taken:.2f} s")


if __name__ == "__main__" and sys.argv[1:]:
    from ddpkit import cluster

    with cluster.join():
        worker(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4] == "restore")
elif __name__ == "__main__":
    for processes, layers in CASES:
        launch = [sys.executable, "-m", "ddpkit", "launch", f"--processes={processes}", "--"]
        with tempfile.TemporaryDirectory() as scratch:
            for task in ("save", "restore"):
                subprocess.run(
                    [*launch, __file__, str(processes), str(layers), scratch, task], check=True
                )
