"""Parallelism by annotation: we give shardings, and the compiler (GSPMD) inserts collectives."""

from dataclasses import replace
from typing import Any

import jax
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.layers.layered import LayeredModel, non_block_params
from ddpkit.sharding import DATA_AXIS, PyTree
from ddpkit.strategies.engine.layout import Layout
from ddpkit.strategies.engine.loss import Result, Work
from ddpkit.strategies.technique import Passes, Technique
from ddpkit.strategies.zero import shard_evenly


def annotated(mesh: Mesh, zero: int = 0) -> Technique:
    """The one-device program on a sharded batch. With `zero`, the state is sharded as well."""
    if not zero:
        return Technique(DATA_AXIS, batch_axis=0, by_compiler=True)

    def replicated(tree: PyTree, layouts: PyTree) -> PyTree:  # This becomes an all-gather.
        unpadded = jax.tree.map(Layout.unpad, layouts, tree)
        return lax.with_sharding_constraint(unpadded, NamedSharding(mesh, P()))

    def sharded(tree: PyTree, layouts: PyTree) -> PyTree:  # A sum becomes a reduce-scatter.
        return jax.tree.map(lambda layout, x: layout.constrain(x, mesh), layouts, tree)

    def run(passes: Passes, work: Work) -> Result:
        model, params = work.loss_fn, jax.tree.map(Layout.unpad, work.layouts, work.params)
        if zero == 3 and isinstance(model, LayeredModel):
            # Left to itself, the compiler may gather the whole stack before the loop over layers.
            layer = jax.tree.map(Layout.one_layer, work.layouts["blocks"])

            def block(shards: PyTree, *args: Any) -> Any:
                return work.loss_fn.block(replicated(shards, layer), *args)

            model = model.with_block(block, reshard_after_forward=True)
            params = {
                **params,
                **replicated(non_block_params(params), non_block_params(work.layouts)),
            }
        result = passes(replace(work, loss_fn=model, params=params))
        if zero == 1 or not work.train:
            return result
        return result._replace(grads=sharded(result.grads, work.layouts))

    with_zero = Technique(DATA_AXIS, batch_axis=0, cut=shard_evenly, run=run, by_compiler=True)
    if zero == 1:
        return replace(with_zero, reduce=sharded, share=replicated)
    return replace(with_zero, share=replicated) if zero == 2 else with_zero
