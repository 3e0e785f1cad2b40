"""Keep the memory that a CPU step has used, for the next step."""

import ctypes
import platform

# Options of glibc's mallopt, from malloc.h.
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """Tell glibc's allocator not to hand freed blocks back to the system. Call before JAX starts.

    XLA asks for a step's scratch space anew at every step. By default a block that large comes
    straight from the system, and touching each of its pages again is a page fault. The setting
    holds for the whole process, so only the command line makes it.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_ARENA_MAX, 1)  # other threads' arenas cannot hold large blocks
        mallopt(_MMAP_MAX, 0)
        mallopt(_TRIM_THRESHOLD, -1)
