"""The loop, on a model that it has never heard of."""

import errno
import fcntl
import itertools
import json
import resource
import shutil
import signal
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import ddpkit
from ddpkit import UsageError
from ddpkit.training import Diverged, Interrupted, checkpoint_files, checkpoints, signals, trainer

PARAMS = {"w": np.zeros(3, np.float32)}


def loss_fn(params, batch):
    error = batch["x"] @ params["w"] - batch["y"]
    return error**2, {"error": abs(error)}


def batch(taken, size=6):
    x = np.random.default_rng(taken).standard_normal((size, 3), np.float32)
    return {"x": x, "y": x @ np.float32([1, -2, 3])}


def by_hand(steps):
    """Momentum descent in NumPy: the weights and the losses."""
    w, velocity, losses = np.zeros(3), np.zeros(3), []
    for x, y in (batch(taken).values() for taken in range(steps)):
        losses.append(((x @ w - y) ** 2).mean())
        velocity = 0.5 * velocity + 2 * x.T @ (x @ w - y) / len(x)
        w = w - 0.1 * velocity
    return w, losses


def make(devices, name="ddp", **options):
    optimizer = optax.sgd(0.1, momentum=0.5)
    return ddpkit.parallelize(loss_fn, optimizer, name, devices, has_aux=True, **options)


@pytest.fixture(scope="module")
def strategy(devices):
    return make(devices[:4], donate=True)


def assert_is_by_hand(result, steps):
    w, losses = by_hand(steps)
    np.testing.assert_allclose(result.params["w"], w, rtol=1e-5)
    assert [line["step"] for line in result.history] == list(range(1, steps + 1))
    assert [line["loss"] for line in result.history] == pytest.approx(losses, rel=1e-4)


def assert_holds_step(error, strategy, step):
    """The exception carries the weights and the history of that many steps."""
    result = error.fit_result
    assert_is_by_hand(replace(result, params=strategy.gather(result.state)), step)


def saved_steps(out):
    return [int(path.name) for path in checkpoints.list_checkpoints(out / "checkpoints")]


def test_it_is_plain_descent_and_writes_nothing_unasked(strategy, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    result = ddpkit.fit(strategy, PARAMS, batch, steps=7)
    assert_is_by_hand(result, 7)
    assert len(result.step_seconds) == 6
    assert "7/7" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "batches",
    [lambda: batch, lambda: [batch(i) for i in range(9)], lambda: map(batch, itertools.count())],
    ids=["function", "list", "endless"],
)
def test_a_resumed_run_goes_on_under_another_strategy(batches, strategy, devices, tmp_path):
    ddpkit.fit(strategy, PARAMS, batches(), 5, tmp_path, checkpoint_every=2, quiet=True)
    assert saved_steps(tmp_path) == [2, 4, 5]
    shapes = {"w": np.full(3, np.nan, np.float32)}
    other = make(devices[:3], "zero3")
    result = ddpkit.fit(other, shapes, batches(), steps=9, out=tmp_path, resume=True)
    assert_is_by_hand(result, 9)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == result.history
    assert_is_by_hand(ddpkit.fit(other, shapes, batches(), 9, tmp_path, resume=True), 9)


def test_resuming_where_nothing_was_saved_starts_afresh(strategy, tmp_path):
    assert_is_by_hand(ddpkit.fit(strategy, PARAMS, batch, 2, tmp_path / "new", resume=True), 2)


def test_evaluation_is_the_mean_over_batches_of_any_size(strategy):
    held_out = [batch(100, size=1), batch(101, size=7)]
    result = ddpkit.fit(strategy, PARAMS, batch, 5, evaluate=iter(held_out), evaluate_every=2)
    evaluated = [line for line in result.history if "val_loss" in line]
    assert [line["step"] for line in evaluated] == [2, 4, 5]
    for line in evaluated:
        errors = np.concatenate([b["x"] @ by_hand(line["step"])[0] - b["y"] for b in held_out])
        assert line["val_loss"] == pytest.approx((errors**2).mean(), rel=1e-4)
        assert line["val_error"] == pytest.approx(abs(errors).mean(), rel=1e-4)


def test_a_signal_saves_the_step_under_way(strategy, tmp_path):
    def interrupt(line):
        if line["step"] == 3:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted, match="SIGTERM after step 4, which is saved"):
        ddpkit.fit(strategy, PARAMS, batch, 8, tmp_path, on_step=interrupt)
    assert_is_by_hand(ddpkit.fit(strategy, PARAMS, batch, 8, tmp_path, resume=True), 8)


def test_batches_that_run_out_lose_nothing(strategy, tmp_path):
    with pytest.raises(UsageError, match="ran out after step 3, which is saved"):
        ddpkit.fit(strategy, PARAMS, map(batch, range(3)), 8, tmp_path)
    assert saved_steps(tmp_path) == [3]


def test_it_writes_over_no_run(strategy, tmp_path):
    ddpkit.fit(strategy, PARAMS, batch, 3, tmp_path)
    before = (tmp_path / "metrics.jsonl").read_text()
    with pytest.raises(UsageError, match="already holds a run: pass resume=True"):
        ddpkit.fit(strategy, PARAMS, batch, 3, tmp_path)
    with pytest.raises(UsageError, match="already at step 3"):
        ddpkit.fit(strategy, PARAMS, batch, 2, tmp_path, resume=True)
    assert (tmp_path / "metrics.jsonl").read_text() == before


def test_broken_weights_behind_a_finite_loss_are_not_saved(devices, tmp_path):
    wild = ddpkit.parallelize(loss_fn, optax.sgd(np.inf), "single", devices, has_aux=True)
    with pytest.raises(Diverged, match="state holds NaN or infinity after step 1"):
        ddpkit.fit(wild, PARAMS, batch, 1, tmp_path)
    assert not saved_steps(tmp_path)


def test_neither_a_skipped_float16_step_nor_a_broken_metric_is_divergence(devices):
    def steep(params, batch):
        return 100 * (batch["y"].astype(jnp.float16) * params), {"ratio": batch["y"] / 0}

    strategy = ddpkit.parallelize(
        steep, optax.sgd(0.1), "single", devices, precision="float16", has_aux=True
    )
    (line,) = ddpkit.fit(strategy, np.float32(1), [{"y": np.ones(2)}], 1).history
    assert (line["skipped"], line["grad_norm"], line["ratio"]) == (1, None, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "steps is 0"),
        ({"steps": 2.5}, "steps is 2.5"),
        ({"batches": batch(0)}, "got a dict where batches are needed"),
        ({"batches": [batch(0)]}, "1 batches for 3 steps"),
        ({"evaluate": batch(0)}, "got a dict where batches are needed"),
        ({"evaluate_every": 2}, "set evaluate"),
        ({"resume": True}, "resume needs a folder"),
        ({"checkpoint_every": 2}, "checkpoint_every needs a folder"),
        ({"out": __file__}, "is a file"),
        ({"evaluate": []}, "evaluate holds no batches"),
        ({"evaluate": iter([])}, "evaluate holds no batches"),
        ({"evaluate": itertools.repeat(batch(0))}, "evaluate seems endless"),
    ],
)
def test_mistakes(arguments, message, strategy):
    with pytest.raises(UsageError, match=message):
        ddpkit.fit(strategy, PARAMS, **{"batches": batch, "steps": 3, **arguments})


def test_by_default_it_saves_every_three_minutes(strategy, tmp_path, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(trainer, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def slow_batch(taken):
        now[0] += 50
        return batch(taken)

    result = ddpkit.fit(strategy, PARAMS, slow_batch, 10, tmp_path, quiet=True)
    assert saved_steps(tmp_path) == [4, 9, 10]  # the clock is read before a step
    assert_is_by_hand(result, 10)


def test_a_full_disk_leaves_whole_files_from_which_it_goes_on(strategy, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(record):
        if record["step"] == 4:
            room = (tmp_path / "metrics.jsonl").stat().st_size + 20
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))

    options = {"checkpoint_every": 3, "quiet": True}
    try:
        with pytest.raises(
            UsageError, match="the disk is full, so free some space and resume"
        ) as full:
            ddpkit.fit(strategy, PARAMS, batch, 8, tmp_path, on_step=fill_the_disk, **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_holds_step(full.value, strategy, 6)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2, 3, 4]
    assert_is_by_hand(ddpkit.fit(strategy, PARAMS, batch, 8, tmp_path, True, **options), 8)


def test_someone_elses_metrics_are_not_written_over(strategy, tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"epoch": 1}')
    with pytest.raises(UsageError, match="already holds a run"):
        ddpkit.fit(strategy, PARAMS, batch, 2, tmp_path)


def test_training_goes_on_during_a_save_and_does_not_change_it(strategy, tmp_path, monkeypatch):
    gone_on, finish = threading.Event(), checkpoint_files._finish

    def held_back(*args):
        assert gone_on.wait(60), "training waited for the save"
        finish(*args)

    def on_step(record):
        if record["step"] == 7:
            assert saved_steps(tmp_path) == []
            gone_on.set()

    monkeypatch.setattr(checkpoint_files, "_finish", held_back)
    options = {"checkpoint_every": 4, "on_step": on_step, "gather": False}
    result = ddpkit.fit(strategy, lambda: {"w": jnp.zeros(3)}, batch, 8, tmp_path, **options)
    assert result.params is None and saved_steps(tmp_path) == [4, 8]
    saved = ddpkit.load_params(tmp_path / "checkpoints/4", PARAMS)["w"]
    np.testing.assert_allclose(saved, by_hand(4)[0], rtol=1e-5)  # though the state was donated


def raising(error, when=True):
    if when:
        raise error
    return {}


def then_raising(error, steps):
    yield from map(batch, range(steps))
    raise error


# For an error, the arguments of `fit` that raise it once five steps have been taken.
FAILURES = {
    "loader": lambda error: {"batches": then_raising(error, 5)},
    "evaluate": lambda error: {"evaluate": lambda *_: raising(error), "evaluate_every": 5},
    "on_step": lambda error: {"on_step": lambda line: raising(error, line["step"] == 4)},
}


@pytest.mark.parametrize("culprit", FAILURES)
def test_the_last_good_step_is_saved_before_an_error_is_raised(culprit, strategy, tmp_path):
    error = OSError("a corrupt image")
    arguments = {"batches": batch, **FAILURES[culprit](error)}
    with pytest.raises(OSError, match="Step 5 is saved") as raised:
        ddpkit.fit(strategy, PARAMS, steps=8, out=tmp_path, **arguments)
    assert raised.value is error and saved_steps(tmp_path) == [5]
    assert_is_by_hand(ddpkit.fit(strategy, PARAMS, batch, 8, tmp_path, resume=True), 8)


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize("culprit", FAILURES)
def test_without_a_folder_the_error_holds_the_last_good_step(culprit, kind, strategy):
    with pytest.raises(kind) as raised:
        ddpkit.fit(strategy, PARAMS, steps=8, **{"batches": batch, **FAILURES[culprit](kind())})
    assert_holds_step(raised.value, strategy, 5)


def test_a_short_last_batch_that_the_step_refuses_loses_nothing(devices, tmp_path):
    def scalar_mean(params, batch):
        return loss_fn(params, batch)[0].mean()

    optimizer = optax.sgd(0.1, momentum=0.5)
    strategy = ddpkit.parallelize(scalar_mean, optimizer, "pmap", devices[:2], donate=True)
    with pytest.raises(UsageError, match="Step 3 is saved") as raised:
        ddpkit.fit(strategy, PARAMS, [*map(batch, range(3)), batch(3, size=5)], 4, tmp_path)
    assert_holds_step(raised.value, strategy, 3)
    np.testing.assert_allclose(ddpkit.load_params(tmp_path, PARAMS)["w"], by_hand(3)[0], rtol=1e-5)


def test_a_step_that_fails_after_consuming_its_state_keeps_its_own_error(
    strategy, tmp_path, monkeypatch
):
    def failing_step(state, batch, step=strategy.step):
        result = step(state, batch)
        return raising(MemoryError(), int(result[0].step) == 4) or result

    monkeypatch.setattr(strategy, "step", failing_step)
    with pytest.raises(MemoryError) as raised:
        ddpkit.fit(strategy, PARAMS, batch, 8, tmp_path, checkpoint_every=2)
    assert saved_steps(tmp_path) == [2] and not hasattr(raised.value, "fit_result")


def test_an_error_after_a_diverged_step_saves_no_nan(devices, tmp_path):
    wild = ddpkit.parallelize(loss_fn, optax.sgd(np.inf), "single", devices, has_aux=True)
    with pytest.raises(Diverged) as raised:
        ddpkit.fit(wild, PARAMS, then_raising(OSError(), 1), 8, tmp_path)
    assert not saved_steps(tmp_path) and not hasattr(raised.value, "fit_result")


@pytest.mark.parametrize("workers", ["hang", "raise"])
def test_a_signal_that_also_ends_the_loaders_workers(workers, strategy, tmp_path, monkeypatch):
    def batches():
        yield from map(batch, range(5))
        signal.raise_signal(signal.SIGTERM)
        raising(RuntimeError("a worker was killed"), workers == "raise")
        threading.Event().wait(300)
        waited_out.append(True)

    waited_out = []
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.05)
    with pytest.raises(Interrupted, match="SIGTERM after step 5, which is saved"):
        ddpkit.fit(strategy, PARAMS, batches(), 8, tmp_path)
    assert saved_steps(tmp_path) == [5] and not waited_out


def test_nan_in_the_data_is_named_and_the_steps_before_it_are_saved(strategy, tmp_path):
    batches = [batch(i) for i in range(8)]
    batches[5]["x"][2, 0] = np.nan
    with pytest.raises(Diverged, match="batch of step 6 holds NaN or infinity in 'x'") as raised:
        ddpkit.fit(strategy, PARAMS, batches, 8, tmp_path)
    assert "learning rate" not in str(raised.value) and saved_steps(tmp_path) == [5]
    assert_is_by_hand(ddpkit.fit(strategy, PARAMS, batch, 8, tmp_path, resume=True), 8)


def test_nan_that_the_loss_does_not_read_is_harmless(strategy):
    result = ddpkit.fit(strategy, PARAMS, lambda i: {**batch(i), "z": np.full(6, np.nan)}, 4)
    assert_is_by_hand(result, 4)


@pytest.mark.parametrize(
    ("rate", "ys", "cause"),
    [
        (0.1, [0], "at step 1, before any update"),
        (0.1, [1, 1, 1, 1, 0], "at step 5, although the loss had not been growing"),
        (1e6, [1] * 9, "untouched; start a new run with a lower learning rate"),
    ],
)
def test_only_a_growing_loss_is_blamed_on_the_learning_rate(rate, ys, cause, devices):
    strategy = ddpkit.parallelize(lambda w, y: w**2 - jnp.log(y), optax.sgd(rate), "single")
    with pytest.raises(Diverged, match=cause) as raised:
        ddpkit.fit(strategy, np.float32(1), [np.float32([y]) for y in ys], len(ys))
    assert raised.value.blames_learning_rate == (rate > 1)


def test_float16_gives_up_once_the_loss_scale_can_fall_no_further(devices):
    strategy = ddpkit.parallelize(
        lambda w, y: y * jnp.linalg.norm(w), optax.sgd(0.1), "single", precision="float16"
    )
    with pytest.raises(Diverged, match=r"skipped step 16.*loss scale of 1") as raised:
        ddpkit.fit(strategy, np.zeros(3, np.float32), lambda _: np.ones(2, np.float32), 300)
    assert "learning rate" not in str(raised.value)


def test_an_evaluation_replaces_no_metric_of_the_step(strategy):
    result = ddpkit.fit(strategy, PARAMS, batch, 2, evaluate=lambda *_: {"loss": 7, "score": 8})
    assert_is_by_hand(result, 2)
    assert (result.history[-1]["val_loss"], result.history[-1]["score"]) == (7, 8)


@pytest.mark.parametrize(
    "create", [lambda: (batch(i) for i in range(20)), lambda: map(batch, range(20))]
)
def test_a_partly_used_iterator_is_not_skipped_twice(create, strategy, tmp_path):
    ddpkit.fit(strategy, PARAMS, used := create(), 3, tmp_path)
    with pytest.raises(UsageError, match="partly used this iterator"):
        ddpkit.fit(strategy, PARAMS, used, 6, tmp_path, resume=True)
    assert_is_by_hand(ddpkit.fit(strategy, PARAMS, create(), 6, tmp_path, resume=True), 6)


def test_resuming_erases_no_line_of_the_log(strategy, tmp_path):
    ddpkit.fit(strategy, PARAMS, batch, 4, tmp_path, checkpoint_every=2)
    log = (tmp_path / "metrics.jsonl").read_text()
    shutil.rmtree(tmp_path / "checkpoints/4")
    ddpkit.fit(strategy, PARAMS, batch, 4, tmp_path, resume=True)
    assert (tmp_path / "metrics.unsaved.jsonl").read_text().splitlines() == log.splitlines()[2:]

    (tmp_path / "metrics.jsonl").write_text(f"# a note\n{log}")
    with pytest.warns(UserWarning, match=r"was edited.*metrics\.damaged\.jsonl"):
        assert_is_by_hand(ddpkit.fit(strategy, PARAMS, batch, 4, tmp_path, resume=True), 4)
    assert (tmp_path / "metrics.damaged.jsonl").read_text() == f"# a note\n{log}"

    shutil.rmtree(tmp_path / "checkpoints")
    assert_is_by_hand(ddpkit.fit(strategy, PARAMS, batch, 1, tmp_path, resume=True), 1)
    assert (tmp_path / "metrics.unsaved1.jsonl").read_text() == log


def test_resuming_does_not_ignore_what_save_wrote(strategy, tmp_path):
    ddpkit.save(tmp_path, strategy, strategy.place(PARAMS))
    with pytest.raises(UsageError, match=r"written by ddpkit\.save.*move them into"):
        ddpkit.fit(strategy, PARAMS, batch, 2, tmp_path, resume=True)


def test_a_checkpoint_numbered_past_its_step_is_not_taken_for_damaged(strategy, tmp_path):
    folder = tmp_path / "checkpoints"
    ddpkit.fit(strategy, PARAMS, batch, 4, tmp_path, checkpoint_every=2, quiet=True)
    rolled_back = ddpkit.restore(folder / "2", strategy, PARAMS)
    assert ddpkit.save(folder, strategy, rolled_back, keep=1).name == "5"
    assert_is_by_hand(ddpkit.fit(strategy, PARAMS, batch, 2, tmp_path, resume=True), 2)
    assert saved_steps(tmp_path) == [5]
    shapes = {"w": np.full(3, np.nan, np.float32)}
    assert_is_by_hand(ddpkit.fit(strategy, shapes, batch, 3, tmp_path, resume=True), 3)
    np.testing.assert_allclose(ddpkit.load_params(tmp_path, PARAMS)["w"], by_hand(3)[0], rtol=1e-5)


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket/run", Path("s3://bucket/run")])
def test_a_url_is_refused_before_anything_is_written(url, strategy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (
        lambda: ddpkit.fit(strategy, PARAMS, batch, 2, url),
        lambda: ddpkit.save(url, strategy, strategy.place(PARAMS)),
        lambda: ddpkit.load_params(url, PARAMS),
        lambda: ddpkit.training.train(ddpkit.training.TrainConfig(out=url, devices=1)),
    ):
        with pytest.raises(UsageError, match="is a URL"):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_without_flock_a_requeued_job_resumes(number, strategy, tmp_path, monkeypatch):
    ddpkit.fit(strategy, PARAMS, batch, 2, tmp_path)
    monkeypatch.setattr(fcntl, "flock", lambda *_: raising(OSError(number, "no locks")))
    (tmp_path / ".lock").write_text("4321\nanother-node\n")  # filelock's marker of a killed job
    assert_is_by_hand(ddpkit.fit(strategy, PARAMS, batch, 4, tmp_path, resume=True), 4)


@pytest.mark.parametrize("name", ["pmap", "zero3"])
def test_a_trained_model_loads_without_a_strategy(name, devices, tmp_path):
    def with_state(params, state, batch):
        mean = jax.lax.pmean(batch["y"].mean(), ddpkit.DATA_AXIS)
        return params["keep"](loss_fn(params, batch)[0]), {"sum": state["sum"] + mean}

    def identity(x):
        return x

    params = {**PARAMS, "keep": identity, "ids": np.arange(5), "frozen": np.ones(3, jnp.bfloat16)}
    first = {"sum": np.float32(0)}
    options = {"has_state": True, "trainable": lambda name: name == "w"}
    strategy = ddpkit.parallelize(with_state, optax.sgd(0.1, 0.5), name, devices[:2], **options)
    result = ddpkit.fit(strategy, params, batch, 3, tmp_path, model_state=first)

    loaded = ddpkit.load_params(tmp_path, params)
    np.testing.assert_allclose(loaded["w"], by_hand(3)[0], rtol=1e-5)
    assert type(loaded["w"]) is np.ndarray and loaded["keep"] is identity
    assert (loaded["ids"].tolist(), loaded["frozen"].dtype) == ([0, 1, 2, 3, 4], jnp.bfloat16)
    total = pytest.approx(sum(batch(i)["y"].mean() for i in range(3)), rel=1e-5)
    assert result.model_state["sum"] == total
    assert ddpkit.load_model_state(tmp_path, first)["sum"] == total
    assert strategy.gather_state(ddpkit.restore(tmp_path, strategy, params, first)).step == 3
