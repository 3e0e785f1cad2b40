import os

import distributed
import numpy as np
import optax
import pytest

from ddpkit import UsageError, actors
from ddpkit.actors.parameter_server import ParameterServer

pytestmark = pytest.mark.system

START, LR = {"w": np.ones(3, np.float32)}, 0.02


def loss_fn(params, batch):
    return (batch["x"] @ params["w"] - batch["y"]) ** 2


def batch_fn(number):
    x = np.random.default_rng(number).normal(size=(8, 3)).astype(np.float32)
    return {"x": x, "y": x @ np.float32([2, -3, 0.5])}


def replay(schedule, batch_fn=batch_fn, momentum=0.0):
    """SGD in NumPy, each gradient taken `staleness` versions back: the weights and the losses."""
    versions, velocity, losses = [START["w"].astype(float)], 0.0, []
    for number, staleness in schedule:
        batch = batch_fn(number)
        weight = batch.get("weight", np.ones(8))
        error = batch["x"] @ versions[-1 - staleness] - batch["y"]
        velocity = momentum * velocity + 2 * (weight * error) @ batch["x"] / weight.sum()
        versions.append(versions[-1] - LR * velocity)
        losses.append(np.average(error**2, weights=weight))
    return versions[-1], losses


def assert_replays(run, steps, **options):
    assert sorted(update.batch for update in run.updates) == list(range(steps))
    weights, losses = replay([(u.batch, u.staleness) for u in run.updates], **options)
    np.testing.assert_allclose(run.params["w"], weights, atol=1e-5)
    np.testing.assert_allclose(run.losses, losses, rtol=1e-4, atol=1e-5)


def test_one_worker_is_plain_sgd(client):
    run = actors.train_async(client, loss_fn, optax.sgd(LR), START, batch_fn, steps=12, workers=1)
    assert [(u.batch, u.staleness) for u in run.updates] == [(i, 0) for i in range(12)]
    assert_replays(run, 12)


@pytest.mark.parametrize("momentum", [pytest.param(0.0, marks=pytest.mark.long), 0.5])
def test_replaying_the_record_gives_the_same_weights(client, momentum):
    name = f"overtaken-{momentum}"

    def with_a_straggler(number):  # batch 1 is held up until batch 9 has been handed out
        if number == 9:
            distributed.Event(name).set()
        if number == 1:
            assert distributed.Event(name).wait(60)
        return batch_fn(number)

    optimizer = optax.sgd(LR, momentum)
    run = actors.train_async(client, loss_fn, optimizer, START, with_a_straggler, steps=24)
    assert_replays(run, 24, momentum=momentum)
    assert run.staleness.max() >= 5
    assert run.staleness.sum() <= 2 * 24  # an update can age only the other two workers' gradients
    as_if_fresh, _ = replay([(u.batch, 0) for u in run.updates], momentum=momentum)
    assert np.abs(as_if_fresh - run.params["w"]).max() > 1e-3


def test_weights_and_a_scheduler_joined_by_address(client):
    def weighted(number):
        return batch_fn(number) | {"weight": np.float32([3, 1, 0, 0, 1, 1, 0, 2])}

    def per_token(params, batch):
        return loss_fn(params, batch)[:, None].repeat(8, axis=1)

    with actors.connect(address=client.scheduler.address) as guest:
        run = actors.train_async(guest, per_token, optax.sgd(LR), START, weighted, steps=9)
    assert_replays(run, 9, batch_fn=weighted)


@pytest.mark.long
def test_fewer_steps_than_workers(client):
    assert_replays(actors.train_async(client, loss_fn, optax.sgd(LR), START, batch_fn, steps=1), 1)


def test_staleness_counts_the_updates_between_pull_and_push():
    server = ParameterServer(START, optax.sgd(LR), steps=4)
    for event in ["0?", "1?", "1!", "1?", "1!", "0!", "0?", "0!"]:
        worker = int(event[0])
        server.pull(worker) if event[1] == "?" else server.push(worker, 0.0, START)
    record = [(u.worker, u.batch, u.staleness) for u in server.report().updates]
    assert record == [(1, 1, 0), (1, 2, 0), (0, 0, 2), (0, 3, 0)]
    assert server.pull(0) is None


def test_an_error_in_a_worker_reaches_the_caller_and_stops_the_rest(client):
    def failing(number):
        return batch_fn(number if number != 5 else -1)

    with pytest.raises(ValueError, match="non-negative"):
        actors.train_async(client, loss_fn, optax.sgd(LR), START, failing, steps=10**9)
    for address in client.nthreads():  # each has one thread, so it answers only once it is free
        assert client.submit(abs, -1, workers=[address], pure=False).result(60) == 1


def test_a_dead_worker_loses_no_batch(client, tmp_path):
    _, victim, _ = sorted(client.nthreads())  # the server lives on the first
    marker = str(tmp_path / "died")

    def deadly(number):
        here = distributed.get_worker().address
        if number and here == victim:
            distributed.Event("dying").set()
            os.mkdir(marker)
            os._exit(1)
        if number:
            assert distributed.Event("dying").wait(60)
        return batch_fn(number)

    run = actors.train_async(client, loss_fn, optax.sgd(LR), START, deadly, steps=12)
    assert os.path.exists(marker)
    assert_replays(run, 12)
    client.wait_for_workers(3, timeout=120)
    assert set(client.run(os.getenv, "JAX_PLATFORMS").values()) == {"cpu"}  # its successor too


@pytest.mark.parametrize(
    ("options", "message"),
    [({"steps": 0}, "steps is 0"), ({"steps": 1, "workers": 4}, "the cluster has 3")],
)
def test_bad_input(client, options, message):
    with pytest.raises(UsageError, match=message):
        actors.train_async(client, loss_fn, optax.sgd(LR), START, batch_fn, **options)


def test_a_scalar_loss_cannot_be_weighted(client):
    def weighted(number):
        return batch_fn(number) | {"weight": np.ones(8)}

    def mean(params, batch):
        return loss_fn(params, batch).mean()

    with pytest.raises(UsageError, match="one value for each example"):
        actors.train_async(client, mean, optax.sgd(LR), START, weighted, steps=1, workers=1)
