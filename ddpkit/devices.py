"""Find the machine's accelerators, or simulate devices on its CPU."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax

from ddpkit.errors import UsageError
from ddpkit.utils import compat
from ddpkit.utils.limits import require_within

Device: TypeAlias = Any  # jax.Device is a C++ class that type checkers cannot see

DEFAULT_SIMULATED = 8
_PASSED_OVER: set[str] = set()  # `setup` simulates devices on these platforms. Lessons add TPUs.
_GPU_MEMORY_SETTINGS = (
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_CLIENT_MEM_FRACTION",
)


class DeviceCountError(UsageError, RuntimeError):
    """More devices were asked for than this process can have."""


def setup(n: int | None = None) -> list[Device]:
    """Devices to work on, announced in one line. Safe to call again.

    These are the machine's accelerators when it has enough (`n`, or two by default), and otherwise
    `n` simulated CPU devices. `n` defaults to the `DDPKIT_DEVICES` variable, and then to 8.
    """
    devices = find_devices(n)
    print(f"Using {describe(devices)}.")
    return devices


def find_devices(n: int | None = None) -> list[Device]:
    """What `setup` returns, without the announcement."""
    n = _requested(n)
    if compat.joined_processes() > 1:
        return _of_all_processes(n)
    prepare(n or DEFAULT_SIMULATED)
    real = [device for device in accelerators() if device.platform not in _PASSED_OVER]
    if len(real) >= (n or 2):
        return real[:n]
    if n is None and len(jax.devices("cpu")) > 1:
        return jax.devices("cpu")[:DEFAULT_SIMULATED]  # an earlier call may have chosen fewer
    return _simulated(n or DEFAULT_SIMULATED)


def training_devices(n: int | None = None) -> list[Device]:
    """Devices for a long run: the accelerators, even a single one; simulated only without any."""
    n = _requested(n)
    if compat.joined_processes() > 1:
        return _of_all_processes(n)
    # More simulated devices than cores only add work, and 2 or 4 suit every strategy on `tiny`.
    simulated = n or (4 if (os.cpu_count() or 1) >= 4 else 2)
    prepare(simulated)
    real = accelerators()
    if not real:
        return _simulated(simulated) if n else jax.devices("cpu")[:simulated]
    if n and n > len(real):
        raise DeviceCountError(
            f"{n} devices were asked for, but this machine has {describe(real)}: ask for at most "
            f"{len(real)}, or set JAX_PLATFORMS=cpu to simulate {n} on the CPU"
        )
    return real[:n]


def prepare(simulated: int) -> None:
    """Make the settings that JAX reads only once, when it starts. Later calls change nothing."""
    require_within("simulated devices", simulated, "the number of devices in one process")
    if not any(name in os.environ for name in _GPU_MEMORY_SETTINGS):
        # By default the first notebook takes most of a GPU's memory and starves the second.
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    with contextlib.suppress(RuntimeError):  # raised once JAX has started
        jax.config.update("jax_num_cpu_devices", simulated)


def accelerators() -> list[Device]:
    """The GPUs or TPUs that JAX sees. This starts JAX."""
    return [device for device in jax.devices() if device.platform != "cpu"]


def is_simulated(devices: Sequence[Device]) -> bool:
    """Whether these devices are slices of one CPU, which share its cores and memory."""
    return len(devices) > 1 and devices[0].platform == "cpu"


def has_bfloat16(device: Device) -> bool:
    """False for NVIDIA GPUs before Ampere, such as the T4 and V100. CPUs emulate bfloat16."""
    major, dot, _ = str(getattr(device, "compute_capability", "")).partition(".")
    return not (dot and major.isdigit() and int(major) < 8)


def describe(devices: Sequence[Device]) -> str:
    """A phrase such as "2 × Tesla T4", which says so when the devices are simulated."""
    if is_simulated(devices):
        return f"{len(devices)} simulated CPU devices (they share the same cores: no speed-up)"
    if devices[0].platform == "cpu":
        return "1 CPU device"
    return f"{len(devices)} × {devices[0].device_kind}"


def _requested(n: int | None) -> int | None:
    source, value = "the device count", n if n is None else str(n)
    if value is None:
        source, value = "DDPKIT_DEVICES", os.environ.get("DDPKIT_DEVICES", "").strip() or None
    if value is not None and not (value.isdecimal() and int(value) > 0):
        raise UsageError(f"{source} is {value!r}: use a whole number of 1 or more")
    return None if value is None else int(value)


def _of_all_processes(n: int | None) -> list[Device]:
    """Equally many from each process: by default all its accelerators, or one CPU device."""
    processes = compat.joined_processes()
    if n and n % processes:
        raise UsageError(
            f"{n} device(s) in all do not split over {processes} processes: use a multiple of "
            f"{processes}, and a strategy other than single"
        )
    prepare(n // processes if n else 1)
    groups = [jax.local_devices(i) for i in range(processes)]
    most = min(map(len, groups))
    if n and n > most * processes:
        raise DeviceCountError(
            f"{n} devices were asked for, but the {processes} processes have {most} each: ask for "
            f"at most {most * processes}, or start again with JAX_PLATFORMS=cpu to simulate {n}"
        )
    return [device for group in groups for device in group[: n // processes if n else most]]


def _simulated(n: int) -> list[Device]:
    found = jax.devices("cpu")
    if len(found) < n:
        raise DeviceCountError(
            f"{n} devices were asked for, but JAX has already started with {len(found)}: restart "
            f"the kernel (or Python) and call ddpkit.setup({n}) before any other JAX operation"
        )
    return found[:n]
