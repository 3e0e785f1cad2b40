"""`ddpkit doctor`."""

import os
import platform
import sys
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Annotated, Any, NoReturn

from ddpkit.cli.flags import Coordinator, JoinTimeout, Processes, ProcessId, option
from ddpkit.cluster import machine
from ddpkit.cluster.job import find_job
from ddpkit.errors import UsageError

PACKAGES = ("ddpkit", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
EXTRAS = {"gpt2": ("huggingface-hub", "safetensors", "tokenizers"), "actors": ("distributed",)}
SETTINGS = ("JAX_", "XLA_", "NCCL_", "CUDA_VISIBLE_DEVICES", "DDPKIT_DEVICES")
START_REMEDIES = (
    "Check that nvidia-smi works, and that jax, jaxlib and the plugin have one version.",
    "Only one process can use a TPU: stop the other.",
    "Set JAX_PLATFORMS=cpu to work on simulated devices meanwhile.",
)


def doctor(
    devices: Annotated[int | None, option("By default those that `train` would use.")] = None,
    timeout: Annotated[float, option("The time limit of each check.", "SECONDS")] = 60,
    coordinator: Coordinator = None,
    processes: Processes = None,
    process_id: ProcessId = None,
    join_timeout: JoinTimeout = None,
) -> None:
    """Say what JAX sees on this machine, and whether its devices can communicate."""
    if not 0 < timeout <= 86_400:
        raise UsageError(f"--timeout is {timeout:g}: use seconds above 0, up to a day")
    flags = (coordinator, processes, process_id, join_timeout)
    reports = find_job(*flags).local_id == 0  # one report for each machine

    def section(title: str, lines: Iterable[str]) -> None:
        if reports:
            print(title, *(f"  {line}".rstrip() for line in lines), sep="\n", flush=True)

    section("Versions", _versions())  # first, in case JAX cannot even be imported
    section("Machine", _machine())

    from ddpkit import cluster
    from ddpkit.cluster.health import Unhealthy, check_all_reduce, remedies, within
    from ddpkit.devices import training_devices

    with cluster.join(*flags) as job:
        try:
            found = within(timeout, "starting JAX", lambda: training_devices(devices))
        except UsageError:
            raise
        except (Unhealthy, RuntimeError) as error:
            _give_up(error, START_REMEDIES)
        section("Devices", _devices(found, job.processes))
        section("Links", _links(found))
        try:
            check_all_reduce(found, timeout)
        except (Unhealthy, RuntimeError, ValueError) as error:
            _give_up(error, remedies(found))
        verdict = f"OK: all {len(found)} devices got the right sum."
        section("All-reduce", [verdict if len(found) > 1 else "OK, but one device sends nothing."])


def _versions() -> Iterable[str]:
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    yield ", ".join(map(_version, PACKAGES))
    plugins = [f"{name} {version}" for name, version in machine.jax_plugins().items()]
    yield f"accelerator plugins: {', '.join(plugins) or 'none'}"
    for extra, names in EXTRAS.items():
        yield f"extra {extra}: {', '.join(map(_version, names))}"


def _version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"{package} not installed"


def _machine() -> Iterable[str]:
    import psutil

    memory = psutil.virtual_memory()
    yield (
        f"{os.cpu_count()} CPU cores, {memory.total / 1e9:.1f} GB of memory "
        f"({memory.available / 1e9:.1f} GB available)"
    )
    yield from machine.nvidia_smi(
        "--query-gpu=index,name,driver_version,memory.total,memory.used", "--format=csv"
    ).splitlines()
    yield from (
        f"{name}={x}" for name, x in sorted(os.environ.items()) if name.startswith(SETTINGS)
    )
    # Show only the names, since a proxy's address may hold a password.
    if proxies := sorted(name for name in os.environ if name.lower().endswith("_proxy")):
        yield f"proxy variables, which workers bypass among themselves: {', '.join(proxies)}"


def _devices(devices: Sequence[Any], processes: int) -> Iterable[str]:
    from ddpkit.devices import describe, has_bfloat16

    on_cpu = devices[0].platform == "cpu"
    yield (
        describe(devices)
        + ("" if on_cpu else ", real")
        + f", in {processes} processes" * (processes > 1)
    )
    for i, device in enumerate(devices):
        facts = [device.device_kind, *[f"worker {device.process_index}"] * (processes > 1)]
        if on_cpu:
            facts.append("uses its machine's memory")
        elif device in device.client.local_devices() and (stats := device.memory_stats()):
            limit, used = (stats.get(name, 0) / 1e9 for name in ("bytes_limit", "bytes_in_use"))
            facts.append(f"{limit:.1f} GB for JAX, {used:.1f} GB in use")
        if not has_bfloat16(device):
            facts.append("no bfloat16")
        yield f"{i}: {', '.join(facts)}"
    if on_cpu and (gpus := machine.visible_gpus()):
        yield f'The driver lists {gpus} GPU(s) that JAX does not use: pip install "jax[cuda12]"'


def _links(devices: Sequence[Any]) -> list[str]:
    lines = machine.nvidia_smi("topo", "-m").expandtabs().splitlines() + machine.numa_nodes()
    if devices[0].platform == "tpu":
        lines += [f"{i}: at {tuple(device.coords)} in the grid" for i, device in enumerate(devices)]
    if devices[0].platform == "cpu":
        lines.append("CPU devices talk through memory within a process, and by TCP between them.")
    return lines or ["This machine does not report its topology."]


def _give_up(error: Exception, remedies: Sequence[str]) -> NoReturn:
    cause = str(error).strip().partition("\n")[0]
    print(f"FAILED: {cause}", "What to try", *(f"  {x}" for x in remedies), sep="\n")
    sys.stdout.flush()
    os._exit(1)  # a normal exit would wait for the call that hangs
