"""What users hold: a compiled step, and the ways to get arrays onto its devices and back."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding

from ddpkit.devices import Device, has_bfloat16
from ddpkit.errors import UsageError
from ddpkit.options import COMMON, STATEFUL, LossFn, Options
from ddpkit.sharding import (
    CONTEXT_AXIS,
    TENSOR_AXIS,
    Batch,
    PyTree,
    batch_size,
    make_mesh,
    named_leaves,
    put,
    to_host,
)
from ddpkit.strategies._core import batches, mistakes, precision, predicting, shards
from ddpkit.strategies._core.guard import Guard
from ddpkit.strategies._core.layout import Layouts
from ddpkit.strategies._core.leaves import sorted_out, unboxed
from ddpkit.strategies._core.objective import Metrics, loss_factor
from ddpkit.strategies._core.pacing import Paced
from ddpkit.strategies._core.scheduling import jitted
from ddpkit.strategies._core.state import State
from ddpkit.strategies._core.step import Step
from ddpkit.strategies.auto import annotated
from ddpkit.strategies.ddp import chosen_all_reduce, data_parallel
from ddpkit.strategies.technique import Technique


class Strategy:
    """A way to run a training step on devices. Make one with `parallelize`.

    - `step(state, batch)` gives the next state and a dict of metrics.
    - `mesh` holds the devices, and `techniques` what happens along each of its axes.
    - `notes` lists remarks worth showing to a person, such as which arrays could not be split.
    """

    name: ClassVar[str]
    supports: ClassVar[frozenset[str]] = COMMON | STATEFUL
    microbatches = 1
    _zero_stage: ClassVar[int | None] = None  # 0 for ddp, and None if `auto` cannot stand in
    _is_custom: ClassVar[bool] = False  # whether the user chose the techniques
    _step_type: ClassVar[type[Step]] = Step

    def __init__(
        self,
        loss_fn: LossFn,
        optimizer: optax.GradientTransformation,
        devices: Sequence[Device],
        options: Options | None = None,
    ) -> None:
        mistakes.require_devices(devices)
        self.loss_fn, self.optimizer, self.options = loss_fn, optimizer, options or Options()
        self.notes: list[str] = []
        self.mesh = self.make_mesh(list(devices))
        self.devices: list[Device] = list(self.mesh.devices.flat)
        self.techniques = tuple(self._techniques(self.options))
        self.microbatches *= math.prod(technique.microbatches for technique in self.techniques)
        self.half = precision.half_dtype(self.options.precision, self.devices[0])
        if self.half is not None:
            reason = "" if has_bfloat16(self.devices[0]) else " (this device has no bfloat16)"
            self.note(f"Weights and gradients are {self.half}{reason}; master weights are float32.")

        self._step = self._make_step()
        self._guard, self._has_placed_a_batch = self._make_guard(), False
        self.step = Guarded(self, self._compile(self._train_step, self.options.donate), loss_fn)
        self._evaluate = Guarded(
            self, self._compile(self._metrics), self.options.eval_fn or loss_fn
        )
        self._gradients = Guarded(self, self._compile(self._unscaled_gradients), loss_fn)
        self._start = jax.jit(self._started, static_argnames="fresh")
        self._start_in_place = jax.jit(self._started, static_argnames="fresh", donate_argnums=0)

    def make_mesh(self, devices: list[Device]) -> Mesh:
        """The devices as a grid."""
        return make_mesh(devices)

    def place(self, params: PyTree, model_state: PyTree = None) -> State:
        """A fresh state on the devices. The arrays passed in are copied, and stay usable.

        `params` may be a function of no arguments. Each device then creates only its own parts.
        """
        if not shards.is_deferred(params):
            return self._place(State(params, None, model_state, np.int32(0)), fresh=True)
        whole = self._sorted(State(shards.shapes_of(params), None, model_state, np.int32(0)))

        def fill(wanted: State) -> State:
            rest = replace(whole, params=None, layouts=wanted.layouts)
            state = jax.tree.map(shards.own_parts, rest, replace(wanted, params=None))
            return replace(state, params=shards.created(params, wanted.params))

        return self._assembled(whole, fill, fresh=True)

    def place_state(self, whole: State) -> State:
        """Put a state from any strategy's `gather_state` on the devices."""
        return self._place(whole, fresh=False)

    def place_batch(self, batch: Batch) -> Batch:
        """The batch on the devices, padded if they do not divide it."""
        return self._step.put_batch(self._divisible(batch))

    def evaluate(self, state: State, batch: Batch) -> Array:
        """The loss of a placed batch, without a step."""
        return self.evaluate_metrics(state, batch)["loss"]

    def evaluate_metrics(self, state: State, batch: Batch) -> Metrics:
        """The loss and the extra metrics of a placed batch, without a step."""
        return self._evaluate(state, batch)

    def predict(self, state: State, fn: Callable[..., PyTree], batch: Batch) -> PyTree:
        """`fn(params, batch)` for every example of an unplaced batch, in order, as NumPy arrays.

        `fn` sees whole weights and no padding, and the compiler splits its work. With
        `has_state=True` it is `fn(params, model_state, batch)`.
        """
        mistakes.require_unspent(state)
        return predicting.predict(self._on_the_mesh(state), self.mesh, fn, batch)

    def own_examples(self, size: int) -> np.ndarray:
        """Which examples of a batch of `size` this process's devices take. It need load no more.

        With `probe=False`, it may leave the others of a batch as zeros.
        """
        numbers = self._step.padded({"": np.arange(size)})
        spec = self._step.placed_batch_specs(numbers, batch_size(numbers))[""]
        sharding = NamedSharding(self.mesh, spec)
        places = sharding.addressable_devices_indices_map(numbers[""].shape).values()
        return np.unique(np.concatenate([numbers[""][at] for at in places]))

    def gradients(self, state: State, batch: Batch) -> PyTree:
        """The whole gradient that `step` would hand to the optimizer: None for a frozen leaf."""
        return state.layouts.unpad(jax.tree.map(to_host, self._gradients(state, batch)))

    def gather(self, state: State) -> PyTree:
        """The parameters as NumPy arrays, in the structure and shapes given to `place`."""
        return self.gather_state(replace(precision.from_mixed(state), opt_state=None)).params

    def gather_state(self, state: State) -> State:
        """The whole state as NumPy arrays, with no trace of this strategy or its devices.

        It must fit in the host's memory, and with several processes all must call this.
        """
        state = precision.from_mixed(self.for_host(state))
        params, opt_state = state.layouts.unpad((state.params, state.opt_state))
        rest = state.model_state, state.step, state.loss_scale
        return State(unboxed(params), opt_state, *rest, roles=state.roles)

    def for_host(self, state: State) -> State:
        """Each array of the state as it is stored, fetched whole."""
        return jax.tree.map(to_host, state)

    def abstract_state(self, params: PyTree, model_state: PyTree = None) -> State:
        """The shapes and dtypes that `gather_state` gives for these parameters."""
        scale = precision.first_loss_scale(self.half)
        params, roles = sorted_out(shards.shapes_of(params), self.options.trainable)

        def first(params: PyTree, model_state: PyTree) -> State:
            opt_state = self.optimizer.init(roles.trained(params))
            return State(params, opt_state, model_state, np.int32(0), scale)

        state = jax.eval_shape(first, params, model_state)
        return replace(state, params=unboxed(state.params), roles=roles)

    def note(self, remark: str) -> None:
        """Add a remark to `notes`, once."""
        if remark not in self.notes:
            self.notes.append(remark)

    def __repr__(self) -> str:
        return f"<{self.name} strategy on {len(self.devices)} device(s)>"

    def _techniques(self, options: Options) -> Sequence[Technique]:
        return [data_parallel(chosen_all_reduce(options))]

    def _make_step(self) -> Step:
        parts = self.loss_fn, self.optimizer, self.options, self.mesh, self.techniques, self.half
        return self._step_type(*parts)

    def _make_guard(self) -> Guard:
        options, partitioned = self.options, None
        is_plain = options.all_reduce == "psum" and not (options.compress or options.bucket_bytes)
        if options.probe and self._zero_stage is not None and is_plain and options.accumulate == 1:
            partitioned = replace(self._step, techniques=[annotated(self.mesh, self._zero_stage)])
        shards_model = any(self.mesh.shape.get(axis, 1) > 1 for axis in (TENSOR_AXIS, CONTEXT_AXIS))
        is_hand_written = self._is_custom or shards_model or callable(options.all_reduce)
        return Guard(self._step, partitioned, is_hand_written, self.note)

    def _compile(self, fn: Any, donate: bool = False) -> Paced:
        return Paced(jitted(fn, (0,) if donate else (), self.devices), self.devices)

    def _train_step(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        step, batch = self._guard.choose(self.loss_fn, state, batch)
        return step(state, batch)

    def _metrics(self, state: State, batch: Batch) -> Metrics:
        loss_fn = self.options.eval_fn or self.loss_fn
        step, batch = self._guard.choose(loss_fn, state, batch)
        return step.over_mesh(loss_fn, state, batch, train=False).metrics

    def _unscaled_gradients(self, state: State, batch: Batch) -> PyTree:
        step, batch = self._guard.choose(self.loss_fn, state, batch)
        grads = step.over_mesh(self.loss_fn, state, batch, train=True).grads
        return jax.tree.map(lambda g: g / jnp.float32(loss_factor(state)), grads)

    def _sorted(self, whole: State) -> State:
        """With each leaf's role, and with a loss scale if this precision needs one."""
        if (whole.model_state is not None) != self.options.has_state:
            raise UsageError(
                "has_state=True and place(params, model_state) go together: use both or neither"
            )
        first = precision.first_loss_scale(self.half)
        params, roles = sorted_out(whole.params, self.options.trainable)
        narrow = [pair for pair in whole.roles.narrow if pair[0] not in roles.frozen]
        roles = replace(roles, narrow=roles.narrow or tuple(narrow))
        scale = first and (whole.loss_scale or first)
        return replace(whole, params=params, loss_scale=scale, roles=roles)

    def _place(self, whole: State, fresh: bool) -> State:
        whole = jax.tree.map(to_host, self._sorted(whole))
        if self._spans_processes:
            remedy = "create them from the same seed, or the same file, in every process"
            mistakes.require_same_everywhere(whole.params, "their parameters", remedy)
        state = replace(whole, layouts=self._layouts(whole)).map(
            lambda layout, x: put(layout.pad(x), NamedSharding(self.mesh, layout.spec))
        )
        return self._start(state, fresh=fresh)

    def _assembled(self, whole: State, fill: shards.Fill, fresh: bool) -> State:
        """As `_place`, for a `_sorted` state of shapes, whose arrays `fill` gives in parts."""
        shapes = jax.eval_shape(lambda state: state, whole)
        shapes = replace(shapes, layouts=self._layouts(shapes))
        state = shards.assembled(shapes, self.mesh, fill)
        with warnings.catch_warnings():  # donated, so that a device never holds its part twice
            warnings.filterwarnings("ignore", "Some donated buffers were not usable")
            return self._start_in_place(state, fresh=fresh)

    def _layouts(self, whole: State) -> Layouts:
        if self.mesh.shape.get(TENSOR_AXIS, 1) > 1:
            mistakes.warn_of_unknown_cuts(self.loss_fn, list(named_leaves(whole.params)))
        layouts = self._step.layouts(whole, self.note)
        if all(layout.shape == layout.padded_shape for _, layout in layouts.by_name):
            return layouts
        return layouts.beside(
            jax.eval_shape(self.optimizer.init, whole.roles.trained(whole.params))
        )

    def _started(self, state: State, fresh: bool) -> State:
        state = state.unpadded(self.mesh)
        if fresh:  # under jit, so that no device ever holds all of a split state
            state = replace(state, opt_state=self.optimizer.init(state.roles.trained(state.params)))
        return self._step.stored(state)

    def _divisible(self, batch: Batch) -> Batch:
        batch = batches.checked(batch)
        size, pieces = batch_size(batch), self.options.accumulate
        if pieces > size:
            raise UsageError(
                f"a batch of {size} cannot be accumulated in {pieces} pieces: "
                f"use an accumulate of at most {size}, or a larger batch"
            )
        if self._spans_processes and self.options.probe and not self._has_placed_a_batch:
            remedy = "give every process the whole batch, of which it takes its own devices' part"
            mistakes.require_same_everywhere(batch, "their first batch", remedy)
        self._has_placed_a_batch = True
        self._guard.has_fractional_weights |= not np.isin(batch.get("weight", 1), (0, 1)).all()
        return self._step.padded(batch)

    def _is_placed(self, batch: Batch) -> bool:
        return all(isinstance(x, jax.Array) and x.committed for x in jax.tree.leaves(batch))

    def _global_shapes(self, state: State, batch: Batch) -> tuple[State, Batch]:
        return state, batch

    def _on_the_mesh(self, state: State) -> State:
        return state

    @property
    def _spans_processes(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1


class Guarded:
    """A compiled `call(state, batch)` that probes `loss_fn` first, and explains its failures."""

    def __init__(self, strategy: Strategy, call: Paced, loss_fn: LossFn) -> None:
        self.lower = call.lower
        self._strategy, self._call, self._loss_fn = strategy, call, loss_fn

    def __call__(self, state: State, batch: Batch, probe: bool = True) -> Any:
        strategy = self._strategy
        mistakes.require_unspent(state)
        try:
            if probe and strategy.options.probe:
                strategy._guard.require_exact(self._loss_fn, *strategy._global_shapes(state, batch))
            return self._call(state, batch)
        except UsageError:
            raise
        except Exception:
            mistakes.explain_failure(strategy, state, batch)
            raise

    def mismatch(self, state: State, batch: Batch) -> str | None:
        """What the probe finds, also with `probe=False`."""
        strategy = self._strategy
        return strategy._guard.mismatch(self._loss_fn, *strategy._global_shapes(state, batch))
