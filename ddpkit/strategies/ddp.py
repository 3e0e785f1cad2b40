"""Data parallelism with `shard_map`: each device takes some examples, and gradients are summed."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec as P

from ddpkit.collectives import find_all_reduce
from ddpkit.fusion import compressed, fused
from ddpkit.sharding import DATA_AXIS, Batch, PyTree
from ddpkit.strategies.base import Strategy
from ddpkit.strategies.model_state import require_shared_state
from ddpkit.strategies.objective import Objective
from ddpkit.strategies.options import SUMMING
from ddpkit.strategies.state import Result, State


class DDP(Strategy):
    """Every device holds the whole model. The other hand-written strategies build on this one."""

    name = "ddp"
    supports = Strategy.supports | SUMMING

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        all_reduce: Callable[[PyTree, str], PyTree] = find_all_reduce(self.options.all_reduce)
        if self.options.bucket_bytes:
            all_reduce = fused(all_reduce, self.options.bucket_bytes)
        if self.options.compress:
            all_reduce = compressed(all_reduce, self.options.compress)
        self.all_reduce = all_reduce

    def on_device(self, objective: Objective, state: State, batch: Batch, train: bool) -> Result:
        """What each device runs: it returns its part of the summed gradient, and its own shares."""
        result = objective.local(state, batch, train)
        return result._replace(grads=self.all_reduce(result.grads, DATA_AXIS) if train else None)

    def param_specs(self, state: State) -> PyTree:
        """How the parameters lie between steps."""
        return state.layouts.specs(state.params)

    def compute(self, objective: Objective, state: State, batch: Batch, train: bool) -> Result:
        self._require_shared_state(objective, state, batch, train)
        state = replace(state, opt_state=None)
        state_specs = replace(jax.tree.map(lambda _: P(), state), params=self.param_specs(state))
        everywhere: Any = P()
        grad_specs = state.layouts.specs(state.params) if train else None
        return jax.shard_map(
            functools.partial(self._summed, objective, train=train),
            mesh=self.mesh,
            in_specs=(state_specs, P(DATA_AXIS)),
            out_specs=Result(grad_specs, everywhere, everywhere),
            # With the check on, `grad` would sum over devices by itself, before our all-reduce.
            check_vma=False,
        )(state, batch)

    def _summed(self, objective: Objective, state: State, batch: Batch, train: bool) -> Result:
        result = self.on_device(objective, state, batch, train)
        return result._replace(metrics=lax.psum(result.metrics, DATA_AXIS))

    def _require_shared_state(
        self, objective: Objective, state: State, batch: Batch, train: bool
    ) -> None:
        if train and self.options.has_state and len(self.devices) > 1:
            whole = replace(state, params=state.layouts.unpad(state.params))
            require_shared_state(lambda part: objective.forward(whole, part, 1).model_state, batch)
