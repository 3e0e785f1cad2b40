"""What `place` and `place_batch` would give, as shapes with shardings. Nothing is allocated."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.errors import UsageError
from ddpkit.sharding import DATA_AXIS, Batch, PyTree, batch_size
from ddpkit.strategies._core import batches, precision
from ddpkit.strategies._core.leaves import is_inexact, sorted_out
from ddpkit.strategies._core.state import State
from ddpkit.strategies._core.strategy import Strategy


def placed_shapes(
    strategy: Strategy, params: PyTree, batch: Batch, model_state: PyTree = None
) -> tuple[State, Batch]:
    """The two arguments of `strategy.step`, for `lower`. Arrays and shapes both will do."""
    state, batch = _state(strategy, params, model_state), _batch(strategy, batch)
    if strategy.name != "pmap":
        return state, batch
    n = len(strategy.devices)  # every array has a leading axis of devices
    return (
        jax.tree.map(lambda x: _on(strategy, x, P(DATA_AXIS), (n, *x.shape)), state),
        jax.tree.map(
            lambda x: _on(strategy, x, P(DATA_AXIS), (n, len(x) // n, *x.shape[1:])), batch
        ),
    )


def _state(strategy: Strategy, params: PyTree, model_state: PyTree) -> State:
    if (model_state is not None) != strategy.options.has_state:
        raise UsageError("has_state=True and model_state go together: use both or neither")
    step, scale = strategy._step, precision.first_loss_scale(strategy.half)
    # As shapes first, or a 16-bit array would be copied to widen it.
    params = jax.tree.map(lambda x: _shape(x) if _is_float_array(x) else x, params)
    params, roles = sorted_out(params, strategy.options.trainable)
    whole = _shape(State(params, None, model_state, np.int32(0), scale, roles=roles))
    whole = replace(whole, layouts=strategy._layouts(whole))
    padded = jax.eval_shape(lambda state: state.map(lambda layout, x: layout.pad(x)), whole)
    stored = jax.eval_shape(lambda state: strategy._started(state, fresh=True), padded)
    state = stored.map(lambda layout, x: _on(strategy, x, layout.spec))
    specs = step.weight_specs(stored)
    weights = jax.tree.map(lambda x, spec: _on(strategy, x, spec), stored.params, specs)
    return replace(state, params=weights)


def _batch(strategy: Strategy, batch: Batch) -> Batch:
    given = batches.checked(jax.tree.map(_stand_in, batch))
    # Examples with nothing in them show how far the batch is padded, and whether it gets weights.
    divided = strategy._divisible({"": np.empty((batch_size(given), 0))})
    weighted = "weight" in given
    if "weight" in divided:
        given = {"weight": divided["weight"], **given}
    if isinstance(divided, batches.Padded):
        given = batches.Padded(given, divided.size, weighted)
    size = batch_size(divided)
    return jax.tree.map(
        lambda x, spec: _on(strategy, x, spec, (size, *x.shape[1:])),
        _shape(given),
        strategy._step.placed_batch_specs(given, size),
    )


def _stand_in(x: Any) -> Any:
    """An array for a shape. All its numbers are the same one, so it takes no memory."""
    if not isinstance(x, jax.ShapeDtypeStruct):
        return x
    if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return jnp.zeros(x.shape, x.dtype)
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def _is_float_array(x: Any) -> bool:
    return isinstance(x, np.ndarray | jax.Array) and is_inexact(x)


def _shape(tree: PyTree) -> PyTree:
    return jax.eval_shape(lambda tree: tree, tree)


def _on(strategy: Strategy, x: Any, spec: P, shape: tuple[int, ...] | None = None) -> Any:
    sharding = NamedSharding(strategy.mesh, spec)
    return jax.ShapeDtypeStruct(x.shape if shape is None else shape, x.dtype, sharding=sharding)
