"""Asynchronous training: one actor owns the weights, and no worker waits for another."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ddpkit.actors.common import Client, choose_workers, require_count
from ddpkit.options import LossFn
from ddpkit.sharding import Batch, PyTree, batch_size
from ddpkit.strategies.engine.loss import contribution

BatchFn = Callable[[int], Batch]


@dataclass(frozen=True)
class Update:
    """One gradient that the server applied."""

    worker: int
    batch: int  # the number that `batch_fn` was given
    staleness: int  # updates applied between this worker's pull and its push
    loss: float  # at the weights that the worker pulled


@dataclass(frozen=True)
class AsyncRun:
    """The final weights, and the updates in the order applied: enough to replay the run."""

    params: PyTree
    updates: list[Update]

    @property
    def staleness(self) -> np.ndarray:
        """The staleness of each update."""
        return np.array([update.staleness for update in self.updates])

    @property
    def losses(self) -> np.ndarray:
        """The loss of each update."""
        return np.array([update.loss for update in self.updates])


def train_async(
    client: Client,
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    batch_fn: BatchFn,
    *,
    steps: int,
    workers: int | None = None,
) -> AsyncRun:
    """Apply the gradients of `batch_fn(0)` to `batch_fn(steps - 1)`, each once, as they arrive.

    `loss_fn(params, batch)` is what `parallelize` takes. The order depends on timing, so two runs
    differ unless there is one worker, which is ordinary training. Replaying the result's `updates`
    on one process gives the same weights, and `plots.staleness` draws them. Their staleness is at
    most `workers - 1` on average.

    `batch_fn` must depend on its argument alone, since a dead worker's batch is done again. If the
    server's worker dies, the run fails, and has no checkpoint.
    """
    require_count("steps", steps)
    addresses = choose_workers(client, workers)
    params = jax.device_get(params)

    def submit_to(address: str, task: Callable[..., Any], *args: Any, **options: Any) -> Any:
        # If the worker at `address` dies, Dask may run the task again on another worker.
        placement = {"workers": [address], "allow_other_workers": True}
        return client.submit(task, *args, pure=False, **placement, **options)

    server = submit_to(addresses[0], ParameterServer, params, optimizer, steps, actor=True)
    trainers = [submit_to(address, Trainer, loss_fn, batch_fn, params) for address in addresses]
    # Wait until every trainer has compiled, or the fastest might finish a short run alone.
    client.gather([client.submit(bool, trainer, pure=False) for trainer in trainers])
    with client.as_current():  # a handle would otherwise talk through the newest client
        handle = server.result()
    try:
        loops = [
            submit_to(address, Trainer.run, trainers[worker], server, worker)
            for worker, address in enumerate(addresses)
        ]
        client.gather(loops)
    except BaseException:
        # Dask cannot interrupt a task, so after an error or Ctrl-C the server must end the loops.
        with suppress(Exception):  # it may be the server that died
            handle.stop().result(timeout=10)
        raise
    return handle.report().result()


class ParameterServer:
    """The weights and the optimizer. Dask runs an actor's calls one at a time: no lock needed."""

    def __init__(self, params: PyTree, optimizer: optax.GradientTransformation, steps: int) -> None:
        self.params, self.opt_state = params, optimizer.init(params)
        self.apply = jax.jit(partial(_apply, optimizer))
        self.batches = iter(range(steps))
        self.pulled: dict[int, tuple[int, int]] = {}  # worker -> its batch, and the version it read
        self.updates: list[Update] = []  # the weights' version is the length of this list

    def pull(self, worker: int) -> tuple[int, PyTree] | None:
        """A batch's number and the current weights, or None when no batch is left."""
        # A worker that pulls twice died before its push and was restarted: it gets the same batch.
        batch = self.pulled[worker][0] if worker in self.pulled else next(self.batches, None)
        if batch is None:
            return None
        self.pulled[worker] = batch, len(self.updates)
        return batch, jax.device_get(self.params)

    def push(self, worker: int, loss: float, grads: PyTree) -> None:
        """Apply a gradient at once, however stale it is."""
        batch, version = self.pulled.pop(worker)
        self.params, self.opt_state = self.apply(self.params, self.opt_state, grads)
        self.updates.append(Update(worker, batch, len(self.updates) - version, loss))

    def stop(self) -> None:
        """Hand out no more batches."""
        self.batches = iter(())

    def report(self) -> AsyncRun:
        """The run so far."""
        return AsyncRun(jax.device_get(self.params), list(self.updates))


class Trainer:
    """A worker's loop: pull the weights, compute a gradient, and push it."""

    def __init__(self, loss_fn: LossFn, batch_fn: BatchFn, params: PyTree) -> None:
        self.batch_fn = batch_fn
        self.loss_and_grads = jax.jit(jax.value_and_grad(partial(_mean_loss, loss_fn)))
        self.loss_and_grads(params, batch_fn(0))  # compile now

    def run(self, server: Any, worker: int) -> None:
        """Work until the server has no batch left. Each call on `server` is a message."""
        while job := server.pull(worker).result():
            batch, params = job
            loss, grads = self.loss_and_grads(params, self.batch_fn(batch))
            server.push(worker, float(loss), jax.device_get(grads)).result()


def _mean_loss(loss_fn: LossFn, params: PyTree, batch: Batch) -> jax.Array:
    total = batch["weight"].sum() if "weight" in batch else batch_size(batch)
    return contribution("loss", loss_fn(params, batch), batch, jnp.where(total > 0, total, 1))


def _apply(
    optimizer: optax.GradientTransformation, params: PyTree, opt_state: PyTree, grads: PyTree
) -> tuple[PyTree, PyTree]:
    updates, opt_state = optimizer.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state
