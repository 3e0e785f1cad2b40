"""What all strategies share. A strategy adds where each array lives, and what is sent."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.devices import Device, has_bfloat16
from ddpkit.errors import UsageError
from ddpkit.sharding import (
    DATA_AXIS,
    Batch,
    PyTree,
    batch_size,
    make_mesh,
    named_leaves,
    put,
    to_host,
)
from ddpkit.strategies import batches, update
from ddpkit.strategies.layout import Layout, Layouts
from ddpkit.strategies.model_state import as_one_device
from ddpkit.strategies.objective import Objective, loss_factor, narrowed
from ddpkit.strategies.options import COMMON, STATEFUL, LossFn, Options
from ddpkit.strategies.pacing import Paced
from ddpkit.strategies.state import Metrics, Result, State


class Strategy(ABC):
    """A way to run a training step on devices. Make one with `parallelize`.

    Attributes:
        step: `step(state, batch)` gives the next state and a dict of metrics.
        notes: Remarks worth showing to a person, such as which arrays could not be split.
    """

    name: ClassVar[str]
    supports: ClassVar[frozenset[str]] = COMMON | STATEFUL
    microbatches = 1

    def __init__(
        self,
        loss_fn: LossFn,
        optimizer: optax.GradientTransformation,
        devices: Sequence[Device],
        options: Options | None = None,
    ) -> None:
        if not isinstance(devices, Sequence | np.ndarray) or not len(devices):
            raise UsageError(f"devices is {devices!r}: pass a list, as ddpkit.setup() returns")
        self.loss_fn, self.optimizer, self.options = loss_fn, optimizer, options or Options()
        self.notes: list[str] = []
        self.mesh = self.make_mesh(list(devices))
        self.devices: list[Device] = list(self.mesh.devices.flat)
        self.half = update.half_dtype(self.options.precision, self.devices[0])
        if self.half is not None:
            reason = "" if has_bfloat16(self.devices[0]) else " (this device has no bfloat16)"
            self.note(f"Weights and gradients are {self.half}{reason}; master weights are float32.")
        self.step = self._compile(self._step, donate=self.options.donate)
        self._evaluate = self._compile(self._metrics)
        self._gradients = self._compile(self._unscaled_gradients)
        self._start = jax.jit(self._started)

    # What a strategy decides.

    def make_mesh(self, devices: list[Device]) -> Mesh:
        """The devices as a grid. Batches are split along its data axis."""
        return make_mesh(devices)

    def layout(self, name: str, shape: tuple[int, ...]) -> Layout:
        """How a parameter, its gradient and its optimizer state are cut. By default, not at all."""
        return Layout(shape)

    @abstractmethod
    def compute(self, objective: Objective, state: State, batch: Batch, train: bool) -> Result:
        """The whole batch's metrics and, if `train`, its gradients, laid out as `layout` says."""

    def for_optimizer(self, state: State) -> State:
        """Bring the parameters into their `layout`, if they lie otherwise between steps."""
        return state

    def for_model(self, state: State) -> State:
        """The inverse of `for_optimizer`."""
        return state

    # What users call.

    def place(self, params: PyTree, model_state: PyTree = None) -> State:
        """A fresh state on the devices. The arrays passed in are copied, and stay usable."""
        return self._place(State(params, None, model_state, np.int32(0)), fresh=True)

    def place_state(self, whole: State) -> State:
        """Put a state from any strategy's `gather_state` on the devices."""
        return self._place(whole, fresh=False)

    def place_batch(self, batch: Batch) -> Batch:
        """The batch on the devices, padded if they do not divide it."""
        rows = NamedSharding(self.mesh, P(DATA_AXIS))
        return jax.tree.map(lambda x: put(x, rows), self._divisible(batch))

    def evaluate(self, state: State, batch: Batch) -> Array:
        """The loss of a placed batch, without a step."""
        return self.evaluate_metrics(state, batch)["loss"]

    def evaluate_metrics(self, state: State, batch: Batch) -> Metrics:
        """The loss and the extra metrics of a placed batch, without a step."""
        return self._evaluate(state, batch)

    def gradients(self, state: State, batch: Batch) -> PyTree:
        """The whole gradient that `step` would hand to the optimizer."""
        return state.layouts.unpad(jax.tree.map(to_host, self._gradients(state, batch)))

    def gather(self, state: State) -> PyTree:
        """The parameters as NumPy arrays, in the structure and shapes given to `place`."""
        master = update.from_mixed(state)
        return self.gather_state(replace(master, opt_state=None)).params

    def gather_state(self, state: State) -> State:
        """The whole state as NumPy arrays, with no trace of this strategy or its devices."""
        state = update.from_mixed(self.for_host(state))
        params, opt_state = state.layouts.unpad((state.params, state.opt_state))
        return State(params, opt_state, state.model_state, state.step, state.loss_scale)

    def abstract_state(self, params: PyTree, model_state: PyTree = None) -> State:
        """The shapes and dtypes that `gather_state` gives for these parameters."""
        scale = update.first_loss_scale(self.half)
        return jax.eval_shape(
            lambda p, m: State(p, self.optimizer.init(p), m, np.int32(0), scale),
            params,
            model_state,
        )

    def note(self, remark: str) -> None:
        """Add a remark to `notes`, once."""
        if remark not in self.notes:
            self.notes.append(remark)

    def __repr__(self) -> str:
        return f"<{self.name} strategy on {len(self.devices)} device(s)>"

    # The step.

    def _step(self, state: State, batch: Batch) -> tuple[State, Metrics]:
        result = self.compute(Objective(self.loss_fn, self.options), state, batch, train=True)
        # The optimizer sees true shapes under jit. So a norm is that of the whole array, even of
        # one that is cut over devices: the compiler adds the communication.
        result = result._replace(grads=self._unpadded(state.layouts, result.grads))
        master = update.from_mixed(self.for_optimizer(state))
        params, opt_state = self._unpadded(state.layouts, (master.params, master.opt_state))
        new, metrics = update.apply_gradients(
            self.optimizer,
            replace(master, params=params, opt_state=opt_state),
            result,
            functools.partial(self._loss_at, state, batch),
        )
        return self._stored(new), metrics

    def _metrics(self, state: State, batch: Batch) -> Metrics:
        objective = Objective(self.options.eval_fn or self.loss_fn, self.options)
        return self.compute(objective, state, batch, train=False).metrics

    def _unscaled_gradients(self, state: State, batch: Batch) -> PyTree:
        grads = self.compute(Objective(self.loss_fn, self.options), state, batch, train=True).grads
        return jax.tree.map(lambda g: g.astype(np.float32) / loss_factor(state), grads)

    def _loss_at(self, state: State, batch: Batch, params: PyTree) -> Array:
        """The loss at other parameters, left to the compiler to split. Only line searches ask."""
        trial = replace(state, params=narrowed(params, state.params))
        objective = Objective(self.loss_fn, self.options)
        return as_one_device(lambda: objective.local(trial, batch, train=False).metrics["loss"])

    def _compile(self, fn: Any, donate: bool = False) -> Paced:
        return Paced(jax.jit(fn, donate_argnums=(0,) if donate else ()), self.devices)

    # Moving the state.

    def _place(self, whole: State, fresh: bool) -> State:
        if (whole.model_state is not None) != self.options.has_state:
            raise UsageError(
                "has_state=True and place(params, model_state) go together: use both or neither"
            )
        first = update.first_loss_scale(self.half)
        whole = replace(whole, loss_scale=first and (whole.loss_scale or first))
        whole = jax.tree.map(to_host, whole)
        leaves = named_leaves(whole.params).items()
        layouts = Layouts(tuple((name, self.layout(name, x.shape)) for name, x in leaves))
        state = _map_state(
            lambda at, x: put(at.pad(x), NamedSharding(self.mesh, at.spec)),
            replace(whole, layouts=layouts),
        )
        return self._start(state, None if fresh else ())

    def _started(self, state: State, resumed: tuple[()] | None) -> State:
        params, opt_state = self._unpadded(state.layouts, (state.params, state.opt_state))
        if resumed is None:  # under jit, so that no device ever holds all of a split state
            opt_state = self.optimizer.init(params)
        return self._stored(replace(state, params=params, opt_state=opt_state))

    def _stored(self, state: State) -> State:
        """From float32 and true shapes to the form in which a state lies between steps."""

        def lay_out(layout: Layout, x: Array) -> Array:
            padded = layout.sideways(layout.pad, x, self.mesh)
            return lax.with_sharding_constraint(padded, NamedSharding(self.mesh, layout.spec))

        return self.for_model(_map_state(lay_out, update.to_mixed(state, self.half)))

    def _unpadded(self, layouts: Layouts, tree: PyTree) -> PyTree:
        return layouts.map(lambda layout, x: layout.sideways(layout.unpad, x, self.mesh), tree)

    def for_host(self, state: State) -> State:
        """Each array of the state, fetched whole."""
        return jax.tree.map(to_host, state)

    def _divisible(self, batch: Batch) -> Batch:
        batch = batches.checked(batch)
        size, pieces = batch_size(batch), self.options.accumulate
        if pieces > size:
            raise UsageError(
                f"a batch of {size} cannot be accumulated in {pieces} pieces: "
                f"use an accumulate of at most {size}, or a larger batch"
            )
        fill = batches.repeated if self.options.has_state else batches.padded
        return fill(batch, self.mesh.shape[DATA_AXIS] * pieces * self.microbatches)


def _map_state(fn: Callable[[Layout, Any], Any], state: State) -> State:
    """Apply `fn(layout, leaf)`. Only the parameters and the optimizer's state are ever cut."""
    params, opt_state = state.layouts.map(fn, (state.params, state.opt_state))
    rest = Layouts().map(fn, replace(state, params=None, opt_state=None))
    return replace(rest, params=params, opt_state=opt_state)
