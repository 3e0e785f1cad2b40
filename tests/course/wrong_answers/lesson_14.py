import numpy as np
from jax import lax


def all_tensor(devices, machine_size, heads, state_gb, memory_gb):
    shares = min(k for k in range(1, devices + 1) if devices % k == 0 and state_gb <= k * memory_gb)
    return devices // shares, 1, shares


def summed_along(*axes):
    return lambda grads, specs: lax.psum(sum((g**2).sum() for g in grads.values()), axes) ** 0.5


WRONG = {
    "14.1": [
        (lambda shape, axis: np.arange(np.prod(shape)).reshape(-1, shape[axis]), "another axis")
    ],
    "14.2": [
        (all_tensor, "leave a machine"),
        (lambda devices, *_: (devices, 1, 1), "does not fit"),
        (lambda devices, *_: (1, devices, 1), "(8, 1, 1) is better"),
    ],
    "14.3": [
        (summed_along("data", "stage", "tensor"), "Copies were counted"),
        (summed_along("stage", "tensor"), "counted twice"),
    ],
}
