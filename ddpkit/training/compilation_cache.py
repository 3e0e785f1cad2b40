"""Keep compiled programs on disk, so that the next run with the same settings starts at once."""

import jax

from ddpkit.resources import cache_folder
from ddpkit.utils import compat

_MAX_BYTES = 10**9  # Beyond this size, JAX evicts the least recently used programs.
_WORTH_KEEPING_SECONDS = 0.2


def keep_compiled_programs() -> None:
    """Turn on JAX's compilation cache, unless the user has given it a folder of their own.

    The setting holds for the whole process, so only the command line calls this.
    """
    # GPU processes tune a program together, so one that found it on disk would stall the others.
    if jax.config.values["jax_compilation_cache_dir"] or compat.joined_processes() > 1:
        return
    if not jax.config.values["jax_enable_compilation_cache"]:
        return
    if (folder := cache_folder("compiled")) is None:
        return
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", _MAX_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _WORTH_KEEPING_SECONDS)
