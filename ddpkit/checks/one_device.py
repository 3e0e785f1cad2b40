"""The step as anyone would write it for one device. It computes nothing with a strategy's code."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ddpkit.options import LossFn
from ddpkit.sharding import DATA_AXIS, PyTree, leaf_name, named_leaves
from ddpkit.strategies import Strategy
from ddpkit.strategies.engine import batches


class OneDevice:
    """Its methods take `weights`: the trained parameters, with None for the others."""

    def __init__(self, strategy: Strategy, params: PyTree, model_state: PyTree, batch: Any) -> None:
        self.strategy, self.params, self.model_state = strategy, params, model_state
        self.batch = batches.as_arrays(batch)
        self.step = jax.jit(jax.grad(self._loss, has_aux=True))

    def metrics(self, loss_fn: LossFn, weights: PyTree) -> tuple[dict[str, Any], PyTree]:
        """The mean of the losses and of each metric, and the model's new state."""
        options, trained = self.strategy.options, named_leaves(weights)
        params = jax.tree.map_with_path(lambda at, x: trained.get(leaf_name(at), x), self.params)
        # As JAX arrays: Flax would write its new statistics into a NumPy array.
        params = jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, np.ndarray) else x, params)
        state = jax.tree.map(jnp.asarray, (self.model_state,)) if options.has_state else ()

        def call(_: Any) -> Any:
            return loss_fn(
                params, *state, batches.original_form(jax.tree.map(jnp.asarray, self.batch))
            )

        # An axis of length one, for a BatchNorm that names it.
        output = jax.tree.map(lambda x: x[0], jax.vmap(call, axis_name=DATA_AXIS)(jnp.zeros(1)))
        losses, *rest = output if options.has_state or options.has_aux else (output,)
        means = {name: self._mean(x) for name, x in (rest[-1] if options.has_aux else {}).items()}
        return {"loss": self._mean(losses).mean(), **means}, rest[0] if options.has_state else None

    def _mean(self, values: Any) -> Any:
        values = jnp.asarray(values, jnp.float32)
        if values.shape[:1] != jax.tree.leaves(self.batch)[0].shape[:1]:
            return values
        weight = jnp.asarray(self.batch.get("weight", 1.0))
        weight = weight.sum(tuple(range(values.ndim, weight.ndim)))
        weight = jnp.broadcast_to(weight.T, values.T.shape).T
        total = jnp.where(weight > 0, values * weight, 0).sum()
        return total / jnp.where(weight.any(), weight.sum(), 1)

    def _loss(self, weights: PyTree) -> tuple[Any, Any]:
        metrics, model_state = self.metrics(self.strategy.loss_fn, weights)
        return metrics["loss"], (metrics, model_state)

    def new_weights(
        self, weights: PyTree, loss: Any, grads: PyTree, allowed: dict[str, float], tolerance: float
    ) -> tuple[PyTree, dict[str, Any]]:
        """The weights after a step, and how far from them an equally right step may land."""
        optimizer = optax.with_extra_args_support(self.strategy.optimizer)
        limits = jax.tree.map_with_path(lambda path, _: allowed[leaf_name(path)], grads)

        @jax.jit
        def change(weights: PyTree, nudge: float) -> PyTree:
            nudged = jax.tree.map(lambda g, by: (g + nudge * by).astype(g.dtype), grads, limits)
            extra = {"value": loss, "grad": nudged, "value_fn": lambda w: self._loss(w)[0]}
            return optimizer.update(nudged, optimizer.init(weights), weights, **extra)[0]

        # Adam turns a gradient that is zero but for rounding into a full step of either sign.
        # So allow what the optimizer makes of the error that the gradient itself is allowed.
        def leeway(old: Any, exact: Any, up: Any, down: Any) -> Any:
            rounding = 2 * jnp.finfo(exact.dtype).eps * np.abs(old)
            return np.abs(up - down) + tolerance * np.abs(exact).max(initial=0) + rounding

        changes = [jax.device_get(change(weights, nudge)) for nudge in (0.0, 1.0, -1.0)]
        new = jax.tree.map(np.add, weights, changes[0])
        return new, named_leaves(jax.tree.map(leeway, weights, *changes))
