"""The optimizer and its learning-rate schedule, tuned from nanoGPT's (see docs/speed.md)."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from ddpkit.models.gpt import is_matrix
from ddpkit.sharding import PyTree, leaf_name
from ddpkit.training.config import TrainConfig

DECAY_SHARE = 0.7  # of the run


def make_schedule(config: TrainConfig) -> optax.Schedule:
    """Rise to the peak over the warm-up, hold it, then fall in a line to zero."""
    decay_steps = max(1, min(DECAY_SHARE * config.steps, config.steps - config.warmup))

    def rate(done: Any) -> Any:
        rise, fall = (done + 1) / max(config.warmup, 1), (config.steps - done) / decay_steps
        return config.peak_lr * jnp.clip(jnp.minimum(rise, fall), 0, 1)

    return rate


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    """Checkpoints store this optimizer's state, so its structure is part of their format."""
    schedule = make_schedule(config)
    if config.optimizer == "sgd":
        return optax.sgd(schedule)  # no clipping, which would hide a wrongly scaled gradient
    if config.optimizer == "muon":
        optimizer = _muon(schedule)
    else:
        optimizer = optax.adamw(
            schedule, b1=0.8, b2=0.99, weight_decay=0.1, mask=is_matrix, nesterov=True
        )
    return optax.chain(optax.clip_by_global_norm(1.0), optimizer)


def _muon(schedule: optax.Schedule) -> optax.GradientTransformation:
    """Muon evens out the directions of each block's matrices. Adam takes all other weights."""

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
        consistent_rms=0.2,  # steps of Adam's size, so that one rate serves both
        muon_weight_dimension_numbers=matrix_axes,
        adam_b1=0.8,
        adam_b2=0.99,
    )
