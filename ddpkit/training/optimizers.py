"""The optimizer and its learning-rate schedule: the recipe of Andrej Karpathy's nanoGPT."""

import optax

from ddpkit.models.gpt import is_matrix
from ddpkit.training.config import TrainConfig


def make_schedule(config: TrainConfig) -> optax.Schedule:
    """Rise to the peak over the warm-up, then fall along a cosine to a tenth of it."""
    return optax.warmup_cosine_decay_schedule(
        init_value=config.peak_lr / (config.warmup + 1),
        peak_value=config.peak_lr,
        warmup_steps=config.warmup,
        decay_steps=max(config.steps, config.warmup + 1),
        end_value=config.peak_lr / 10,
    )


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    """Checkpoints store this optimizer's state, so its structure is part of their format."""
    schedule = make_schedule(config)
    if config.optimizer == "sgd":
        return optax.sgd(schedule)  # no clipping, which would hide a wrongly scaled gradient
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(schedule, b1=0.9, b2=0.99, weight_decay=0.1, mask=is_matrix),
    )
