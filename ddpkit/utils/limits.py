"""Upper limits for sizes and counts. Each is well above real use, so it catches only typos."""

import os
from pathlib import Path

from ddpkit.errors import UsageError

LIMITS = {
    "layers": 2**11,
    "heads": 2**12,
    "width": 2**18,
    "kv_heads": 2**12,
    "mlp_width": 2**20,
    "head_width": 2**18,
    "context": 2**24,
    "vocab_size": 2**26,
    "batch_size": 10**7,
    "microbatches": 2**12,
    "steps": 2**31 - 1,  # the state counts them in 32 bits
    "tokens": 10**7,  # of one sample
    "devices": 10**6,
    "simulated devices": 2**11,
    "processes on one machine": 2**8,
}

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def require_within(name: str, value: int | None, spelled: str = "") -> None:
    """Refuse a value above `LIMITS[name]`. `spelled` replaces `name` in the message."""
    if value is not None and value > LIMITS[name]:
        raise UsageError(
            f"{spelled or name} is {value:,}, which is past the limit: use at most {LIMITS[name]:,}"
        )


def host_bytes() -> float:
    """The most memory that this process could use: RAM and swap, or its container's limit."""
    import psutil

    if stated := os.environ.get("DDPKIT_MEMORY_GB"):
        if not stated.replace(".", "", 1).isdecimal():
            raise UsageError(f"DDPKIT_MEMORY_GB is {stated!r}: use a number, such as 64")
        return float(stated) * 1e9
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    return min(memory, int(limit)) if limit.isdecimal() else memory
