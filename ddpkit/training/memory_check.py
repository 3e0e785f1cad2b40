"""Refuse a run that cannot fit in memory, from its shapes alone."""

import jax
import numpy as np

from ddpkit.costs.footprint import model_memory
from ddpkit.costs.memory import parallel_config, total_bytes
from ddpkit.errors import UsageError
from ddpkit.models.description import ModelConfig
from ddpkit.strategies import Strategy
from ddpkit.utils.limits import host_bytes

REMEDY = (
    "use a smaller model, --batch-size or --context, or --accumulate, --remat or --zero 3; "
    "`ddpkit plan` shows what fits"
)


def check_memory(model: ModelConfig, strategy: Strategy, batch_size: int) -> None:
    """Raise `UsageError` if the run needs more memory than the host or a device has."""
    shapes = model.shapes()
    how = parallel_config(strategy, shapes, {"inputs": np.broadcast_to(np.int8(0), batch_size)})
    step, device = model_memory(model, how), strategy.mesh.local_devices[0]
    # The host holds its devices' initial weights, and a batch's tokens with their 64-bit indices.
    own_weights = min(total_bytes(shapes), 2 * step.parameters * len(strategy.mesh.local_devices))
    on_host = own_weights + 16 * batch_size * model.context
    if device.platform == "cpu":  # simulated devices share the machine's memory
        on_host += step.total * len(strategy.mesh.local_devices)
    if on_host > (limit := host_bytes()):
        raise UsageError(
            f"this run needs about {on_host / 1e9:,.1f} GB of memory, and the machine has "
            f"{limit / 1e9:,.1f} GB: {REMEDY}. DDPKIT_MEMORY_GB overrides the machine's figure"
        )
    # Activations are left out, since a fused attention kernel needs far fewer than the formula.
    if step.state > (limit := (device.memory_stats() or {}).get("bytes_limit", np.inf)):
        raise UsageError(
            f"the weights, gradients and optimizer alone take {step.state / 1e9:,.1f} GB of each "
            f"device's memory, and JAX may use {limit / 1e9:,.1f} GB: {REMEDY}"
        )


def is_out_of_memory(error: BaseException) -> bool:
    exhausted = isinstance(error, jax.errors.JaxRuntimeError) and "RESOURCE_EXHAUSTED" in str(error)
    return exhausted or isinstance(error, MemoryError)
