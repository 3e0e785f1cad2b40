"""ZeRO: data parallelism in which each device keeps only its part of what would be copies.

Stage 1 splits the optimizer's state, stage 2 the gradients too, stage 3 also the parameters.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.models.layered import LayeredModel, ends
from ddpkit.sharding import DATA_AXIS, Batch, PyTree, leaf_name
from ddpkit.strategies.base import Strategy
from ddpkit.strategies.ddp import DDP
from ddpkit.strategies.just_in_time import Fetch, after, just_in_time
from ddpkit.strategies.layout import Cut, Layout
from ddpkit.strategies.objective import Objective, accumulate, rematerialized, total_weight
from ddpkit.strategies.options import LossFn
from ddpkit.strategies.state import Result, State


def zero_axis(shape: tuple[int, ...], n: int, stacked: bool = False) -> int | None:
    """The axis that needs the least padding to be cut in `n`; None if every axis is too short.

    A `stacked` leaf is never cut along its first axis, so that layers can be fetched one by one.
    """
    axes = [axis for axis in range(stacked, len(shape)) if shape[axis] >= n]
    return min(axes, key=lambda axis: -shape[axis] % n / shape[axis], default=None)


def zero_layout(shape: tuple[int, ...], n: int, stacked: bool = False) -> Layout:
    """An array cut along its `zero_axis`, or left whole if it has none."""
    axis = zero_axis(shape, n, stacked)
    return Layout(shape, () if axis is None else (Cut.evenly(axis, DATA_AXIS, shape[axis], n),))


def reduce_scatter(layout: Layout, whole: Array) -> Array:
    """This device's part of the sum of `whole` over the devices."""
    if not layout.cuts:
        return lax.psum(whole, DATA_AXIS)
    axis = layout.cuts[0].axis
    return lax.psum_scatter(layout.pad(whole), DATA_AXIS, scatter_dimension=axis, tiled=True)


def all_gather(layout: Layout, part: Array) -> Array:
    """The whole array, from every device's part."""
    if not layout.cuts:
        return part
    return layout.unpad(lax.all_gather(part, DATA_AXIS, axis=layout.cuts[0].axis, tiled=True))


def own_part(layout: Layout, whole: Array) -> Array:
    """This device's part of an array that it holds whole."""
    if not layout.cuts:
        return whole
    axis, size = layout.cuts[0].axis, layout.cuts[0].sizes[0]
    return lax.dynamic_slice_in_dim(layout.pad(whole), lax.axis_index(DATA_AXIS) * size, size, axis)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scattering(layout: Layout, part: Array, whole: Array) -> Array:
    """`whole`, whose gradient is reduce-scattered to `part` as soon as it has been computed."""
    return whole


scattering.defvjp(
    lambda layout, part, whole: (whole, None),
    lambda layout, _, grad: (reduce_scatter(layout, grad), None),
)


class Zero1(DDP):
    """Whole parameters and gradients on every device, which updates only its own part."""

    name = "zero1"
    supports = Strategy.supports

    def layout(self, name: str, shape: tuple[int, ...]) -> Layout:
        stacked = isinstance(self.loss_fn, LayeredModel) and name.partition("/")[0] == "blocks"
        layout = zero_layout(shape, len(self.devices), stacked)
        if not layout.cuts:
            self.note(f"{name or 'The parameter'} {shape} is too small to split: it is replicated.")
        return layout

    def on_device(self, objective: Objective, state: State, batch: Batch, train: bool) -> Result:
        result = objective.local(state, batch, train)
        return result._replace(grads=state.layouts.map(reduce_scatter, result.grads))

    def param_specs(self, state: State) -> PyTree:
        return P()

    def for_optimizer(self, state: State) -> State:
        specs = state.layouts.specs(state.params)
        cut = self._each_device(lambda params: state.layouts.map(own_part, params), P(), specs)
        return replace(state, params=cut(state.params))

    def for_model(self, state: State) -> State:
        layouts = _leafwise(state)
        gather = functools.partial(jax.tree.map, all_gather, layouts)
        join = self._each_device(gather, state.layouts.specs(state.params), P())
        params = lax.with_sharding_constraint(join(state.params), NamedSharding(self.mesh, P()))
        return replace(state, params=params)

    def _each_device(self, fn: Callable[[PyTree], PyTree], before: Any, after: Any) -> Any:
        return jax.shard_map(
            fn, mesh=self.mesh, in_specs=(before,), out_specs=after, check_vma=False
        )


class Zero2(Zero1):
    """Gradients are scattered layer by layer during the backward pass, and never held whole."""

    name = "zero2"

    def on_device(self, objective: Objective, state: State, batch: Batch, train: bool) -> Result:
        wholes, layouts = state.params, _leafwise(state)
        parts = jax.tree.map(own_part, layouts, wholes)

        def fetch(layouts: PyTree, held: PyTree) -> PyTree:
            return jax.tree.map(lambda layout, pair: scattering(layout, *pair), layouts, held)

        def loss_fn(parts: PyTree, *args: Any) -> Any:
            pairs = jax.tree.map(lambda part, whole: (part, whole), parts, wholes)
            return _fetching(objective, layouts, fetch, keep=True)(pairs, *args)

        on_parts = Objective(loss_fn, replace(objective.options, remat=False))
        return on_parts.local(replace(state, params=parts), batch, train)


class Zero3(Zero1):
    """Parameters are gathered when the forward pass needs them, and again for the backward pass."""

    name = "zero3"
    param_specs = DDP.param_specs
    for_optimizer = DDP.for_optimizer
    for_model = DDP.for_model

    def on_device(self, objective: Objective, state: State, batch: Batch, train: bool) -> Result:
        if not isinstance(objective.loss_fn, LayeredModel):
            return _leaf_by_leaf(objective, state, batch, train)

        def fetch_leaf(layout: Layout, part: Array) -> Array:
            return scattering(layout, part, all_gather(layout, lax.stop_gradient(part)))

        fetch = functools.partial(jax.tree.map, fetch_leaf)
        loss_fn = _fetching(objective, _leafwise(state), fetch, keep=False)
        return Objective(loss_fn, replace(objective.options, remat=False)).local(
            state, batch, train
        )


def _leaf_by_leaf(objective: Objective, state: State, batch: Batch, train: bool) -> Result:
    """Stage 3 for a model that shows no layers: each array is gathered where it is first used."""
    layouts, parts = _leafwise(state), state.params
    total, run = total_weight(batch), objective.backward if train else objective.forward
    shapes = jax.tree.map(lambda at, x: jax.ShapeDtypeStruct(at.shape, x.dtype), layouts, parts)

    def fetch(layout: Layout, part: Array) -> Fetch:
        return lambda inputs: all_gather(layout, after(part, inputs))

    def on_piece(piece: Batch) -> Result:
        result = just_in_time(
            lambda params: run(replace(state, params=params), piece, total), shapes, fetches
        )
        return result._replace(grads=state.layouts.map(reduce_scatter, result.grads))

    fetches = jax.tree.map(fetch, layouts, parts)
    return accumulate(on_piece, batch, objective.options.accumulate)


def _fetching(
    objective: Objective, layouts: PyTree, fetch: Callable[[PyTree, PyTree], PyTree], keep: bool
) -> LossFn:
    """The loss as a function of what a device holds, of which `fetch` makes whole parameters.

    Unless `keep`, what was fetched is dropped after the forward pass.
    """
    model, remat = objective.loss_fn, objective.options.remat

    def on_held(fn: LossFn, layouts: PyTree) -> LossFn:
        def wrapped(held: PyTree, *args: Any) -> Any:
            def call(held: PyTree) -> Any:
                return fn(fetch(layouts, held), *args)

            if keep or remat:  # rematerialization drops the fetched weights anyway
                return call(held)
            # Keep the results of matrix products. The rest, the fetching included, is done again.
            return jax.checkpoint(call, policy=jax.checkpoint_policies.dots_saveable)(held)

        return wrapped

    if not isinstance(model, LayeredModel):
        loss_fn = on_held(model, layouts)
        return rematerialized(loss_fn) if remat else loss_fn

    block = on_held(model.block, jax.tree.map(_one_layer, layouts["blocks"]))
    # Outside a loop, the compiler would be free to hold every layer's weights or gradients at once.
    layered = replace(model, block=block, remat=remat or model.remat, unroll=False)
    # The embedding serves both ends of the model, so it is fetched once and kept.
    return lambda held, batch: layered(
        {**fetch(ends(layouts), ends(held)), "blocks": held["blocks"]}, batch
    )


def _one_layer(stacked: Layout) -> Layout:
    return Layout(stacked.shape[1:], tuple(cut._replace(axis=cut.axis - 1) for cut in stacked.cuts))


def _leafwise(state: State) -> PyTree:
    """The layouts in the structure of the parameters, of which a device may see only parts."""
    by_name = dict(state.layouts.by_name)
    return jax.tree.map_with_path(lambda path, _: by_name[leaf_name(path)], state.params)
