"""On a machine with no GPU, load JAX's CUDA plugin only when a rehearsal needs its compiler.

`ddpkit[rehearse]` installs the plugin without CUDA's libraries. JAX would load its 500 MB at every
start, and print a traceback about those libraries.
"""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from types import ModuleType

from ddpkit.utils import compat

_NAMES = ("jax_plugins.xla_cuda13", "jax_plugins.xla_cuda12")
_DRIVER_FILES = ("/dev/nvidia0", "/dev/nvidiactl", "/dev/dxg")  # without one, JAX tries no GPU
_UNCHECKED = "JAX_SKIP_CUDA_CONSTRAINTS_CHECK"


def installed() -> str | None:
    """The name of the plugin's module, if there is one."""
    if importlib.util.find_spec("jax_plugins") is None:
        return None
    return next((n for n in _NAMES if n in sys.modules or importlib.util.find_spec(n)), None)


def defer() -> None:
    """If JAX will start no GPU, have it find a stand-in that loads the plugin on first use."""
    name = installed() if _no_gpu(os.environ.get("JAX_PLATFORMS")) else None
    if name is None or name in sys.modules:
        return

    def initialize() -> None:
        del sys.modules[name]
        if _no_gpu(sys.modules["jax"].config.jax_platforms):  # the program may have changed it
            compat.before_first_cuda_topology(lambda: load(name))
        else:
            importlib.import_module(name).initialize()

    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name])["initialize"] = initialize


def load(name: str) -> None:
    """Register the plugin with JAX, without its check for libraries that compiling never calls."""
    before = os.environ.get(_UNCHECKED)
    os.environ[_UNCHECKED] = "1"
    try:
        with silenced():  # each of its libraries announces that there is no driver
            importlib.import_module(name).initialize()
    finally:
        if before is None:
            del os.environ[_UNCHECKED]


def _no_gpu(platforms: str | None) -> bool:
    return platforms == "cpu" or not (platforms or any(map(os.path.exists, _DRIVER_FILES)))


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop what compiled libraries write to stderr."""
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
