"""Run any function of the parameters and a batch, with the parameters left sharded."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.errors import UsageError
from ddpkit.sharding import DATA_AXIS, Batch, PyTree, batch_size, put, to_host
from ddpkit.strategies.engine import batches
from ddpkit.strategies.engine.model_state import as_one_device
from ddpkit.strategies.engine.params import unwrap_static
from ddpkit.strategies.engine.precision import to_float32
from ddpkit.strategies.engine.state import State


def predict(state: State, mesh: Mesh, fn: Callable[..., PyTree], batch: Batch) -> PyTree:
    if not isinstance(state, State):
        raise UsageError(f"got a {type(state).__name__}: pass what strategy.place(params) returns")
    rows = batches.as_arrays(batch)
    even = batch_size(rows) % mesh.shape.get(DATA_AXIS, 1) == 0  # Otherwise the compiler shards it.
    sharding = _by_example(mesh) if even else NamedSharding(mesh, P())
    weights = replace(to_float32(state), opt_state=None)
    outputs = _predict(fn, mesh, weights, jax.tree.map(lambda x: put(x, sharding), rows))
    return jax.tree.map(to_host, outputs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predict(fn: Callable[..., PyTree], mesh: Mesh, state: State, batch: Batch) -> Any:
    params = unwrap_static(state.layouts.unpad(state.params, mesh))
    given = batches.original_form(lax.with_sharding_constraint(batch, _by_example(mesh)))
    model_state = () if state.model_state is None else (state.model_state,)
    return as_one_device(lambda: fn(params, *model_state, given))


def _by_example(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P(DATA_AXIS) if DATA_AXIS in mesh.shape else P())
