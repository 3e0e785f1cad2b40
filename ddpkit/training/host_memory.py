"""Keep the memory that a CPU step has used, for the next step."""

import ctypes
import platform

from ddpkit.models.presets import PRESETS
from ddpkit.training.config import TrainConfig

# Options of glibc's mallopt, from malloc.h.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_MAX, _ARENA_MAX = -1, -2, -4, -8
THREAD_HEAP_BYTES = 64 * 2**20  # glibc's limit for every heap but the main one
_SCRATCH_BYTES = 100  # per token, layer and hidden unit, as the compiler reports for `tiny`


def keep_freed_memory(config: TrainConfig | None = None) -> None:
    """Tell glibc's allocator not to hand freed blocks back to the system. Call before JAX starts.

    XLA asks for a step's scratch space anew at every step. By default a block that large comes
    straight from the system, and touching each of its pages again is a page fault. The setting
    holds for the whole process, so only the command line calls this.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_MAX, 0)
    mallopt(_TRIM_THRESHOLD, -1)
    if config and suits_thread_heaps(config):
        mallopt(_TOP_PAD, THREAD_HEAP_BYTES)
    else:
        mallopt(_ARENA_MAX, 1)


def suits_thread_heaps(config: TrainConfig) -> bool:
    """Several devices are quicker with a heap each, if a step's scratch space fits in one."""
    if config.init_from or config.strategy == "single" or config.devices == 1:
        return False
    layers, width, context = (
        getattr(config, name) or PRESETS[config.model][name]
        for name in ("layers", "width", "context")
    )
    scratch = _SCRATCH_BYTES * config.batch_size * context * layers * width
    return scratch < THREAD_HEAP_BYTES
