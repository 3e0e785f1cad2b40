"""One training step, on any mesh. What differs between strategies is only their techniques."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.models.layered import is_stacked
from ddpkit.options import LossFn, Options
from ddpkit.sharding import Batch, PyTree, batch_size, leaf_name, named_leaves, put
from ddpkit.strategies._core import batches
from ddpkit.strategies._core.layout import Layout, Layouts
from ddpkit.strategies._core.leaves import merged
from ddpkit.strategies._core.model_state import as_one_device, require_synchronized
from ddpkit.strategies._core.objective import (
    Metrics,
    Result,
    Work,
    accumulate,
    forward_and_backward,
    local_result,
    narrowed,
    total_weight,
)
from ddpkit.strategies._core.precision import MasterWeights, from_mixed, to_mixed
from ddpkit.strategies._core.state import State
from ddpkit.strategies.technique import Parameter, Technique

EVERYWHERE: Any = P()


@dataclass(frozen=True, eq=False)
class Step:
    """`step(state, batch)` gives the next state and the metrics. `Strategy` compiles it."""

    loss_fn: LossFn
    optimizer: optax.GradientTransformation
    options: Options
    mesh: Mesh
    techniques: Sequence[Technique]
    half: Any  # the 16-bit type of the weights, or None

    def __call__(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        result = self.over_mesh(self.loss_fn, state, batch, train=True)
        # The optimizer sees true shapes under jit. So a norm is that of the whole array, even of
        # one that is cut over devices: the compiler adds the communication.
        if state.layouts.any_cut:
            result = result._replace(grads=state.layouts.unpad(result.grads, self.mesh))
        loss_at = functools.partial(self.loss_at, state, batch)
        state, metrics = apply_gradients(self.optimizer, self.opened(state), result, loss_at)
        return self.stored(state), metrics

    def over_mesh(self, loss_fn: LossFn, state: State, batch: Batch, train: bool) -> Result:
        """The whole batch's metrics and, if `train`, its gradients, cut as the state is."""
        if self.options.has_state and train and self.mesh.size > 1 and not self.by_compiler:
            require_synchronized(loss_fn, self.options, state, batch)

        if self.by_compiler:  # it can shard rows that the devices do not divide
            batch = lax.with_sharding_constraint(
                batch, NamedSharding(self.mesh, P(self.batch_axes))
            )

        def summed(state: State, batch: Batch) -> Result:
            result = self.on_device(loss_fn, state, batch, train)
            return result._replace(metrics=lax.psum(result.metrics, self.batch_axes))

        state = replace(state, opt_state=None)
        state_specs = jax.tree.map(lambda _: EVERYWHERE, state)
        in_specs = replace(state_specs, params=self.weight_specs(state)), self.batch_specs(batch)
        trained = state.roles.trained(state.params) if state.roles.frozen else state.params
        grad_specs = state.layouts.specs(trained) if train else None
        out_specs = Result(grad_specs, EVERYWHERE, EVERYWHERE)
        return self.each_device(summed, in_specs, out_specs)(state, batch)

    def on_device(self, loss_fn: LossFn, state: State, batch: Batch, train: bool) -> Result:
        """What one device runs: it ends with its part of the summed gradient."""
        work = Work.of(loss_fn, self.options, state, batch, total_weight(batch, self.batch_axes))
        alone = self.microbatches * lax.psum(1, self.batch_axes) == 1
        work = replace(work, train=train, alone=alone)
        own = [each.passes for each in self.techniques if each.passes is not forward_and_backward]
        passes = own[0] if own else forward_and_backward
        for technique in reversed(self.techniques):
            passes = functools.partial(technique.run, passes)

        grads, metrics, model_state = accumulate(
            lambda piece: passes(replace(work, batch=piece)), batch, self.options.accumulate
        )
        layouts = work.layouts
        if state.roles.frozen:
            grads, layouts = state.roles.trained(grads), state.roles.trained(layouts)
        for technique in self.techniques if train else ():
            grads = technique.reduce(grads, layouts)
        return Result(grads, metrics, model_state)

    def each_device(self, fn: Callable[..., Any], in_specs: Any, out_specs: Any) -> Any:
        """`fn`, run by every device on its own blocks of the arguments."""
        if self.by_compiler:
            return lambda *args: as_one_device(lambda: fn(*args))
        # With the check on, `grad` would sum over devices by itself, before our all-reduce.
        return jax.shard_map(
            fn, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def loss_at(self, state: State, batch: Batch, params: PyTree) -> Array:
        """The loss at other parameters, left to the compiler to split. Only line searches ask."""
        held = state.layouts.unpad(state.params, self.mesh)
        trial = replace(state, params=narrowed(merged(params, held), held))
        result = as_one_device(
            lambda: local_result(self.loss_fn, self.options, trial, batch, False)
        )
        return result.metrics["loss"]

    # Between steps a state is padded, cut, and perhaps in 16 bits.

    def opened(self, state: State) -> State:
        """The state in float32 and in its true shapes, for the optimizer."""
        state = from_mixed(state) if isinstance(state.opt_state, MasterWeights) else state
        return state.unpadded(self.mesh) if state.layouts.any_cut else state

    def stored(self, state: State) -> State:
        """The inverse of `opened`."""
        if self.half is not None or state.roles.narrow:
            state = to_mixed(state, self.half)
        if not state.layouts.any_cut:
            return lax.with_sharding_constraint(state, NamedSharding(self.mesh, EVERYWHERE))
        state = state.map(lambda layout, x: layout.laid_out(x, self.mesh))
        layouts, parts = state.layouts.like(state.params), state.layouts.specs(state.params)
        for share in (each.share for each in self.techniques if each.share):
            join = functools.partial(cast(Any, share), layouts=layouts)
            joined = self.each_device(join, (parts,), self.weight_specs(state))(state.params)
            state = replace(state, params=joined)
        return state

    # Where each array lies, as the techniques say.

    def layout(
        self, name: str, shape: tuple[int, ...], note: Callable[[str], None], frozen: bool = False
    ) -> Layout:
        """How a parameter is cut. The last technique chooses first, and ZeRO takes what is left."""
        layout, stacked = Layout(shape), is_stacked(self.loss_fn, name)
        for technique in reversed(self.techniques):
            taken, along = tuple(cut.axis for cut in layout.cuts), technique.axis
            leaf = Parameter(
                name, shape, stacked, taken, self.loss_fn, along, self.mesh.shape[along], note
            )
            # A technique that shares its weights cuts only what a frozen one does not have.
            if not (frozen and technique.share) and (cut := technique.cut(leaf)):
                layout = layout.with_cut(cut, name)
        return layout

    def layouts(self, whole: State, note: Callable[[str], None] = lambda remark: None) -> Layouts:
        """The layout of every parameter."""
        shapes = {name: x.shape for name, x in named_leaves(whole.params).items()}
        frozen = whole.roles.frozen
        return Layouts(
            tuple((name, self.layout(name, x, note, name in frozen)) for name, x in shapes.items())
        )

    def padded(self, batch: Batch) -> Batch:
        """A host batch, filled up until the devices and the microbatches divide it."""
        fill = batches.repeated if self.options.has_state else batches.padded
        return fill(batch, self.batch_shards * self.microbatches)

    def put_batch(self, batch: Batch) -> Batch:
        """A `padded` batch on the devices."""
        specs = self.placed_batch_specs(batch, batch_size(batch))
        return jax.tree.map(lambda x, spec: put(x, NamedSharding(self.mesh, spec)), batch, specs)

    def placed_batch_specs(self, batch: Batch, size: int) -> PyTree:
        if self.by_compiler and size % self.mesh.size:
            return jax.tree.map(lambda _: P(), batch)  # only the compiler can shard it unevenly
        return self.batch_specs(batch)

    def weight_specs(self, state: State) -> PyTree:
        """How the weights lie between steps: cut, except along an axis that shares them."""
        shared = [technique.axis for technique in self.techniques if technique.share]
        return state.layouts.specs(state.params, without=shared)

    def batch_specs(self, batch: Batch) -> PyTree:
        """How each array of the batch lies. An example's random key is never cut in two."""

        def spec(path: Any, x: Any) -> P:
            axes = range(1 if leaf_name(path) == "key" else x.ndim)
            names = [tuple(t.axis for t in self.techniques if t.batch_axis == i) for i in axes]
            while names and not names[-1]:
                names.pop()
            return P(*names)

        return jax.tree.map_with_path(spec, batch)

    @property
    def batch_axes(self) -> tuple[str, ...]:
        """The mesh axes along which devices hold different parts of the batch."""
        return tuple(each.axis for each in self.techniques if each.batch_axis is not None)

    @property
    def batch_shards(self) -> int:
        """How many devices see different examples. Under the compiler the loss sees them all."""
        axes = [each.axis for each in self.techniques if each.batch_axis == 0]
        return 1 if self.by_compiler else math.prod(self.mesh.shape[axis] for axis in axes)

    @property
    def microbatches(self) -> int:
        """How many microbatches a device takes in a step, by accumulation and in a pipeline."""
        return self.options.accumulate * math.prod(each.microbatches for each in self.techniques)

    @property
    def by_compiler(self) -> bool:
        return any(technique.by_compiler for technique in self.techniques)


def apply_gradients(
    optimizer: optax.GradientTransformation,
    state: State,
    result: Result,
    loss_at: Callable[[PyTree], Array],
) -> tuple[State, Metrics]:
    """One optimizer step on a float32 state. `loss_at` serves optimizers that search a line."""
    trained = state.roles.trained(state.params) if state.roles.frozen else state.params
    grads = narrowed(result.grads, trained)
    if state.loss_scale is not None:
        grads = jax.tree.map(lambda g: g / state.loss_scale.scale, grads)
    metrics = {**result.metrics, "grad_norm": optax.tree.norm(grads)}
    updates, opt_state = optax.with_extra_args_support(optimizer).update(
        grads, state.opt_state, trained, value=metrics["loss"], grad=grads, value_fn=loss_at
    )
    params = optax.apply_updates(trained, updates)
    params = merged(params, state.params) if state.roles.frozen else params
    new = replace(state, params=params, opt_state=opt_state, model_state=result.model_state)
    if state.loss_scale is not None:  # a step whose gradient overflowed float16 changes nothing
        finite = jnp.isfinite(metrics["grad_norm"])
        new = jax.tree.map(lambda after, before: jnp.where(finite, after, before), new, state)
        new = replace(new, loss_scale=state.loss_scale.after(finite))
        metrics |= {"loss_scale": state.loss_scale.scale, "skipped": ~finite}
    return replace(new, step=state.step + 1), metrics
