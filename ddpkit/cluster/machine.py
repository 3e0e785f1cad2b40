"""What the operating system and NVIDIA's driver say about this machine, without starting JAX."""

import os
import re
import subprocess
from importlib import metadata
from pathlib import Path

NUMA = Path("/sys/devices/system/node")


def nvidia_smi(*arguments: str) -> str:
    """What `nvidia-smi` prints, or nothing if it is missing, fails or hangs."""
    try:
        done = subprocess.run(
            ["nvidia-smi", *arguments], capture_output=True, timeout=10, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return re.sub(r"\x1b\[[\d;]*m", "", done.stdout.decode(errors="replace")).rstrip()


def visible_gpus() -> int:
    """How many NVIDIA GPUs this process may see."""
    if os.environ.get("JAX_PLATFORMS", "").strip() == "cpu":
        return 0
    listed = sum(line.startswith("GPU ") for line in nvidia_smi("-L").splitlines())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return listed
    return min(listed, sum(name.strip() not in ("", "-1") for name in chosen.split(",")))


def usable_gpus() -> int:
    """`visible_gpus`, if this JAX was installed with CUDA."""
    return visible_gpus() if any("cuda" in name for name in jax_plugins()) else 0


def jax_plugins() -> dict[str, str]:
    """The installed packages that give JAX its accelerators, with their versions."""
    found = {
        (package.name or "").replace("_", "-"): package for package in metadata.distributions()
    }
    wanted = re.compile(r"jax-.*-(plugin|pjrt)|libtpu")
    return {name: found[name].version for name in sorted(found) if wanted.fullmatch(name)}


def numa_nodes() -> list[str]:
    """A line for each NUMA node, a group of cores with memory of its own. Linux only."""
    lines = []
    for node in sorted(NUMA.glob("node[0-9]*"), key=lambda path: int(path.name[4:])):
        facts = [
            f"{label} {(node / name).read_text().strip()}"
            for label, name in (("cores", "cpulist"), ("distances", "distance"))
            if (node / name).is_file()
        ]
        lines.append(", ".join([f"NUMA node {node.name[4:]}", *facts]))
    return lines
