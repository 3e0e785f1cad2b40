import atexit
import os
import shutil
import tempfile
from unittest import mock

import jax
import pytest
from hypothesis import HealthCheck, settings

from ddpkit.devices import find_devices
from ddpkit.utils import cuda_plugin

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Recent GPUs default to fewer bits, which would swamp the differences that the tests look for.
jax.config.update("jax_default_matmul_precision", "highest")

# `ddpkit train` would otherwise fill the user's own cache, and read from it.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
os.environ["DDPKIT_CACHE"] = tempfile.mkdtemp()
atexit.register(shutil.rmtree, os.environ["DDPKIT_CACHE"], ignore_errors=True)
jax.config.update("jax_enable_compilation_cache", False)

# These tests compile hundreds of programs and run each for a moment, so they skip the tuning of
# machine code. The lessons, and every process that a test starts, use XLA's defaults.
QUICK_COMPILATION = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ <= (0, 10, 2):  # gone in later versions, where it would abort the process
    QUICK_COMPILATION += " --xla_cpu_use_fusion_emitters=false"
with mock.patch.dict(os.environ, XLA_FLAGS=f"{QUICK_COMPILATION} {os.getenv('XLA_FLAGS', '')}"):
    DEVICES = find_devices(8)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not cuda_plugin.installed():
        pytest.skip("needs ddpkit[rehearse]: run `make test-gpu`")


@pytest.fixture(scope="session")
def devices():
    return DEVICES
