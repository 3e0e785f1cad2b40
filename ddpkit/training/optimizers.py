"""The optimizer and its learning-rate schedule, tuned from nanoGPT's (see docs/speed.md)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ddpkit.models.gpt import is_matrix
from ddpkit.sharding import PyTree, leaf_name

DECAY_FRACTION = 0.7  # of the run


def make_schedule(peak_lr: float, warmup: int, steps: int) -> optax.Schedule:
    """Warm up linearly to the peak, hold it, then decay linearly to zero."""
    decay_steps = max(1, min(DECAY_FRACTION * steps, steps - warmup))

    def rate(done: Any) -> Any:
        rise, fall = (done + 1) / max(warmup, 1), (steps - done) / decay_steps
        return peak_lr * jnp.clip(jnp.minimum(rise, fall), 0, 1)

    return rate


def make_optimizer(name: str, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Checkpoints store this optimizer's state, so its structure is part of their format."""
    if name == "sgd":
        return optax.sgd(schedule)  # no clipping, which would hide a wrongly scaled gradient
    if name == "muon":
        optimizer = _muon(schedule)
    else:
        optimizer = optax.adamw(
            schedule, b1=0.8, b2=0.99, weight_decay=0.1, mask=is_matrix, nesterov=True
        )
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def _muon(schedule: optax.Schedule) -> optax.GradientTransformation:
    """Muon orthogonalizes the updates of the blocks' matrices. Adam trains all other weights."""

    def matrix_axes(params: PyTree) -> PyTree:
        each_layer = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
        return jax.tree.map_with_path(
            lambda path, _: each_layer if leaf_name(path).endswith("kernel") else None, params
        )

    return optax.contrib.muon(
        schedule,
        ns_steps=3,  # of the usual 5, which cost more and trained no better
        beta=0.9,
        weight_decay=0.1,
        consistent_rms=0.2,  # updates of Adam's size, so that one rate serves both
        muon_weight_dimension_numbers=matrix_axes,
        adam_b1=0.8,
        adam_b2=0.99,
    )
