import jax
import pytest
from hypothesis import HealthCheck, settings

from ddpkit.devices import find_devices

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
DEVICES = find_devices(8)


@pytest.fixture(scope="session")
def devices():
    return DEVICES
