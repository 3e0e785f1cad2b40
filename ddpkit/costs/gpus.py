"""The GPUs that ddpkit knows, with NVIDIA's figures. This module does not import JAX."""

import re
from dataclasses import dataclass

from ddpkit.errors import UsageError, either


@dataclass(frozen=True)
class GPU:
    """One GPU model. Of several versions, this is the SXM version with the most memory."""

    name: str
    reported_as: str  # a pattern for the `device_kind` of the versions with these FLOP rates
    tflops_16: float  # of dense matrix products in 16 bits
    tflops_32: float  # in float32 as JAX runs them by default, which from the A100 on is TF32
    memory_gb: float
    memory_gb_per_s: float  # the bandwidth of its HBM or GDDR
    link_gb_per_s: float  # NVLink or PCIe, in one direction
    compute_capability: tuple[int, int]
    cores: int  # streaming multiprocessors
    shared_memory_bytes: int  # the most that one block of threads can have
    clock_ghz: float
    cache_mib: int  # L2

    def peak_flops(self, precision: str) -> float:
        """The peak FLOP/s, for a `precision` as `parallelize` takes it."""
        return 1e12 * (self.tflops_32 if precision == "float32" else self.tflops_16)


GPUS = {
    gpu.name: gpu
    for gpu in (
        GPU("T4", "T4", 65, 8.1, 16, 320, 16, (7, 5), 40, 65_536, 1.59, 4),
        GPU("V100", r"V100-SXM\d-\d+GB", 125, 15.7, 32, 900, 150, (7, 0), 80, 98_304, 1.53, 6),
        GPU("L4", "L4", 121, 60, 24, 300, 31, (8, 9), 58, 101_376, 2.04, 48),
        GPU(
            "A100", r"A100[- ].*(GB|PCIe)", 312, 156, 80, 2000, 300, (8, 0), 108, 166_912, 1.41, 40
        ),
        GPU("H100", "H100 80GB HBM3", 989, 495, 80, 3350, 450, (9, 0), 132, 232_448, 1.98, 50),
        GPU("H200", "H200", 989, 495, 141, 4800, 450, (9, 0), 132, 232_448, 1.98, 60),
    )
}


def find_gpu(name: str) -> GPU:
    """The GPU with this name, in upper or lower case."""
    if str(name).upper() not in GPUS:
        raise UsageError(f"there is no GPU called {name!r}: use {either(GPUS)}")
    return GPUS[name.upper()]


def identify(device_kind: str) -> GPU | None:
    """The GPU with this `device_kind` in JAX. A slower version or a MIG slice gives None."""
    for gpu in GPUS.values():
        if re.fullmatch(f"(NVIDIA|Tesla) ({gpu.reported_as})", device_kind):
            return gpu
    return None
