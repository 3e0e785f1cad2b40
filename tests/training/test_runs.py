import json
import shutil
import signal
from dataclasses import replace
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ddpkit import UsageError, training
from ddpkit.data.corpus import Corpus
from ddpkit.data.sources import python_docs
from ddpkit.models.gpt import gpt_loss, init_params
from ddpkit.training import Diverged, Interrupted, TrainConfig, checkpoints
from ddpkit.training.run_folder import RunFolder
from ddpkit.training.runs import make_strategy

TEXT = python_docs()[:1237]


@pytest.fixture(scope="module", autouse=True)
def compile_once(tmp_path_factory):
    """Several runs here have the same step, and compiling it is most of their cost."""
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(str(tmp_path_factory.mktemp("compiled")))
    yield
    compilation_cache.set_cache_dir(None)
    compilation_cache.reset_cache()


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    data = tmp_path_factory.mktemp("data") / "text.txt"
    data.write_text(TEXT, encoding="utf-8")
    shape = {"layers": 1, "heads": 2, "width": 16, "context": 8}
    recipe = {"steps": 52, "batch_size": 6, "warmup": 2, "lr": 0.01}
    return TrainConfig(data=data, devices=4, checkpoint_every=20, **shape, **recipe)


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, training.train(replace(config, out=out))


@pytest.fixture
def result(finished):
    return finished[1]


@pytest.fixture
def out(finished, tmp_path):
    """A copy of the finished run, with checkpoints of steps 20, 40 and 52."""
    return shutil.copytree(finished[0], tmp_path / "run")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


def saved_steps(out):
    return [int(path.name) for path in checkpoints.list_checkpoints(out / "checkpoints")]


def tensorboard(out, tag):
    events = EventAccumulator(str(out / "tensorboard"), purge_orphaned_data=False).Reload()
    return [(event.step, event.value) for event in events.Scalars(tag)]


def test_the_folder_holds_what_the_result_does(out, result):
    lines = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert lines == result.history == training.read_history(out)
    assert [line["step"] for line in lines] == list(range(1, 53))
    assert json.loads((out / "summary.json").read_text()) == result.summary
    summary = result.summary
    assert (summary["devices"], summary["strategy"]) == (4, "ddp")
    assert summary["vocab_size"] == len(set(TEXT))
    assert summary["params"] == (len(set(TEXT)) + 8 + 3) * 16 + 12 * 16**2
    assert summary["tokens_per_s"] == pytest.approx(6 * 8 * 1000 / summary["step_ms"], rel=0.01)
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert saved_steps(out) == [20, 40, 52]
    jax.tree.map(
        np.testing.assert_array_equal, training.load_model(out).params, result.model.params
    )


def test_tensorboard_reads_the_same_numbers(out, result):
    for tag in ("loss", "grad_norm"):
        assert tensorboard(out, tag) == [(line["step"], line[tag]) for line in result.history]
    estimate = pytest.approx(result.history[49]["val_estimate"])
    assert tensorboard(out, "val_estimate") == [(50, estimate)]


def test_validation_is_the_mean_over_every_token_tail_included(result):
    model = result.model
    tokens = model.tokenizer.encode(TEXT[len(TEXT) * 9 // 10 :])
    count = len(tokens) - 1
    assert count % 8 and count // 8 % 6  # a short last window, in a short last batch
    rows = [np.pad(x, (0, -count % 8)).reshape(-1, 8) for x in (tokens[:-1], tokens[1:])]
    losses = jax.jit(gpt_loss(model.config))(model.params, {"inputs": rows[0], "targets": rows[1]})
    assert result.summary["val_loss"] == pytest.approx(np.ravel(losses)[:count].mean(), abs=1e-5)


def test_the_loop_is_plain_gradient_descent(config, capsys):
    config = replace(config, optimizer="sgd", lr=0.5, steps=3, checkpoint_every=None, seed=5)
    result = training.train(replace(config, dropout=0.1))
    gpt, corpus = result.model.config, Corpus(TEXT, result.model.tokenizer, 8)
    gradient = jax.jit(jax.value_and_grad(lambda p, batch: gpt_loss(gpt)(p, batch).mean()))
    params = init_params(gpt, 5)
    for line, rate in zip(result.history, [0.25, 0.5, 0.5], strict=True):
        loss, grads = jax.device_get(gradient(params, corpus.batch(line["step"], 6, 5, keys=True)))
        norm = np.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads)))
        assert (line["loss"], line["grad_norm"]) == pytest.approx((float(loss), norm), rel=1e-5)
        params = jax.tree.map(lambda p, g, rate=rate: np.asarray(p) - rate * g, params, grads)
    assert capsys.readouterr() == ("", "")


def test_every_option_reaches_the_strategy(result):
    def options(**settings):
        strategy = make_strategy(TrainConfig(**settings), result.model.config)
        assert all(getattr(strategy.options, name, x) == x for name, x in settings.items())
        return strategy.options

    assert options(accumulate=2, remat=True, precision="mixed").bucket_bytes is None
    assert options(all_reduce="ring", compress="float16").bucket_bytes == 25 * 2**20
    assert options(all_reduce="tree", bucket_mb=0.5).bucket_bytes == 2**19
    assert options(strategy="hybrid", mesh={"data": 3}, microbatches=2, schedule="gpipe").donate


@pytest.mark.system
def test_a_signal_saves_and_the_run_goes_on_elsewhere(config, result, tmp_path):
    def interrupt(line):
        if line["step"] == 25:
            signal.raise_signal(signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(Interrupted, match=r"SIGINT after step 26.*--resume") as stop:
        training.train(replace(config, out=tmp_path), on_step=interrupt)
    assert signal.getsignal(signal.SIGINT) is handler
    assert stop.value.fit_result.state.step == 26
    assert saved_steps(tmp_path) == [20, 26]
    assert not (tmp_path / "summary.json").exists()

    moved = shutil.copy(config.data, tmp_path / "moved.txt")
    resumed = training.resume(tmp_path, strategy="auto", devices=3, data=moved)
    assert resumed.losses == pytest.approx(result.losses, abs=1e-5)
    assert (resumed.summary["strategy"], resumed.summary["devices"]) == ("auto", 3)
    assert saved_steps(tmp_path) == [26, 40, 52]


def test_a_damaged_checkpoint_and_a_torn_line_cost_only_time(out, result):
    (out / "checkpoints/52/manifest.ocdbt").write_bytes(b"")
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 53, "lo')
    with pytest.warns(UserWarning, match="52 is damaged"):
        training.resume(out)
    assert training.read_history(out) == result.history
    assert tensorboard(out, "loss") == list(enumerate(result.losses, 1))
    assert checkpoints.read_newest(out / "checkpoints").step == 52


def test_a_run_can_be_made_longer_and_says_what_that_changes(out, result):
    with pytest.warns(UserWarning, match="--steps was 52 and is now 54"):
        longer = training.resume(out, steps=54, strategy="single")
    assert (longer.history[:52], len(longer.history)) == (result.history, 54)
    assert json.loads((out / "summary.json").read_text())["steps"] == 54


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "small"}, "has --model tiny, not small"),
        ({"width": 32}, "has --width 16, not 32"),
        ({"seed": 1}, "has --seed 0, not 1"),
        ({"batch_size": 8}, "has --batch-size 6, not 8"),
        ({"optimizer": "sgd"}, "has --optimizer adamw, not sgd"),
        ({"data": "python-docs"}, "other data"),
        ({"steps": 30}, "already at step 52"),
    ],
)
def test_resuming_refuses_what_would_change_the_losses(out, changes, message):
    before = contents(out)
    with pytest.raises(UsageError, match=message):
        training.resume(out, **changes)
    assert contents(out) == before


def test_resuming_notices_an_edited_text(out, tmp_path):
    (tmp_path / "edited.txt").write_text(TEXT[1:] + TEXT[0], encoding="utf-8")
    with pytest.raises(UsageError, match="other data"):
        training.resume(out, data=tmp_path / "edited.txt")


def test_resuming_no_run_a_newer_one_or_a_busy_one_says_so(out):
    with pytest.raises(UsageError, match="no run and no checkpoint"):
        training.resume(out / "typo", devices=2)
    with RunFolder(out).locked(), pytest.raises(UsageError, match="another process"):
        training.resume(out)
    shutil.rmtree(out / "checkpoints")
    with pytest.raises(UsageError, match="no checkpoint left"):
        training.resume(out)
    (out / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(UsageError, match="newer format version 99"):
        training.resume(out)
    (out / "run.json").write_text('{"format_ver')
    with pytest.raises(UsageError, match=r"run\.json is damaged"):
        training.resume(out)


def test_train_writes_over_nothing(config, out):
    before = contents(out)
    with pytest.raises(UsageError, match=r"already holds a run.*--resume"):
        training.train(replace(config, out=out))
    assert contents(out) == before
    (out / "run.json").unlink()
    with pytest.raises(UsageError, match="already exists"):
        training.train(replace(config, out=out))


def test_nan_stops_the_run_and_is_never_saved(config, tmp_path):
    wild = replace(config, optimizer="sgd", lr=1e30, checkpoint_every=1, keep_checkpoints=1)
    with pytest.raises(Diverged, match=r"NaN.*step \d.*--lr"):
        training.train(replace(wild, out=tmp_path, strategy="single"))
    leaves = checkpoints.read_newest(tmp_path / "checkpoints").leaves
    assert all(np.isfinite(x).all() for x in leaves.values())
    assert np.isfinite([line["loss"] for line in training.read_history(tmp_path)]).all()


@pytest.fixture(scope="module")
def twenty_steps(config):
    return replace(config, steps=20, dropout=0.1, batch_size=7, checkpoint_every=None)


@pytest.fixture(scope="module")
def one_device_log(twenty_steps):
    return training.train(replace(twenty_steps, strategy="single")).history


@pytest.mark.system
@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"strategy": "pmap", "devices": 3}, marks=pytest.mark.long),
        pytest.param({"strategy": "auto", "devices": 6}, marks=pytest.mark.long),
        {"strategy": "ddp", "devices": 5, "all_reduce": "ring"},
    ],
    ids=lambda changes: changes["strategy"],
)
def test_one_seed_logs_one_devices_losses(changes, twenty_steps, one_device_log):
    history = training.train(replace(twenty_steps, **changes)).history
    assert history == [pytest.approx(line, rel=2e-5) for line in one_device_log]


def test_edited_metrics_are_told_of_and_kept(out, result):
    lines = (out / "metrics.jsonl").read_text().splitlines()
    odd = ["# a note", "[1, 2]", '{"loss": 3.0}', '{"step": 4}', '{"step": "5", "loss": 1}', ""]
    edited = "\r\n".join([*lines[:3], *odd, *reversed(lines[3:]), lines[7]]).encode("utf-8-sig")
    (out / "metrics.jsonl").write_bytes(edited)
    (theirs := out / "tensorboard/events.out.tfevents.1.laptop").touch()
    with pytest.warns(UserWarning, match=r"metrics\.jsonl is damaged or was edited"):
        assert training.resume(out).history == result.history
    assert (out / "metrics.damaged.jsonl").read_bytes() == edited
    assert theirs.exists()


@pytest.mark.parametrize("text", ["", "[]", '{"val_loss": 9.0, "params": 1, "steps": 3}'])
def test_an_empty_or_stale_summary_is_written_anew(out, result, text):
    (out / "summary.json").write_text(text)
    training.resume(out)
    summary = json.loads((out / "summary.json").read_text())
    assert (summary["steps"], summary["val_loss"]) == (52, result.summary["val_loss"])


@pytest.fixture
def with_val_data(config, tmp_path):
    """A finished run that validates on first.txt. second.txt is nearly the same text."""
    (tmp_path / "first.txt").write_text(TEXT[:300], encoding="utf-8")
    (tmp_path / "second.txt").write_text(TEXT[:299], encoding="utf-8")
    settings = {"val_data": tmp_path / "first.txt", "out": tmp_path / "run"}
    return training.train(replace(config, **settings))


def test_the_summary_follows_the_validation_data_and_keeps_its_timings(with_val_data, tmp_path):
    before = with_val_data.summary
    after = training.resume(tmp_path / "run", val_data=tmp_path / "second.txt").summary
    assert json.loads((tmp_path / "run/summary.json").read_text()) == after
    assert after["val_loss"] != before["val_loss"] == pytest.approx(after["val_loss"], rel=0.01)
    assert after["step_ms"] == before["step_ms"] > 0


def test_a_character_in_the_validation_file_is_blamed_on_that_file(with_val_data, tmp_path):
    (tmp_path / "second.txt").write_text("the 企鹅", encoding="utf-8")
    with pytest.raises(UsageError, match=r"^in .*second\.txt, the characters '企鹅'") as refusal:
        training.resume(tmp_path / "run", val_data=tmp_path / "second.txt")
    assert "other data" not in str(refusal.value)


def test_validation_data_in_the_training_folder_stays_out_for_the_whole_run(
    config, tmp_path, capsys
):
    data, out = tmp_path / "data", tmp_path / "run"
    data.mkdir()
    for name, text in {"data/a": TEXT, "data/b": TEXT[:99], "data/c": TEXT[:9], "d": "the"}.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    first = training.train(replace(config, data=data, val_data=data / "b", out=out), quiet=False)
    printed = capsys.readouterr().out
    assert f"{len(TEXT) + 2 + 9:,} tokens to train and 99 to validate" in printed
    assert "Left out b (validation data)" in first.summary["data_report"] in printed
    for changes in ({"val_data": tmp_path / "d"}, {}):
        assert training.resume(out, **changes).losses == first.losses
    with pytest.raises(UsageError, match="--val-data takes c out of"):
        training.resume(out, val_data=data / "c")


@pytest.mark.parametrize("of_format_1", [False, True])
def test_another_models_tokenizer_is_named_as_the_cause(out, result, of_format_1):
    characters = result.model.tokenizer.characters[1:] + "é"  # as many as before
    if of_format_1:  # which stored no checksum, so that only the size can tell
        stored, characters = json.loads((out / "run.json").read_text()), "abc"
        del stored["tokenizer_crc32"]
        (out / "run.json").write_text(json.dumps(stored))
    (out / "tokenizer.json").write_text(json.dumps({"characters": characters}))
    for use in (training.load_model, training.resume):
        with pytest.raises(UsageError, match=r"tokenizer\.json belongs to another model"):
            use(out)


def test_too_many_steps_leave_a_run_able_to_resume(out, result):
    before = contents(out)
    with pytest.raises(UsageError, match="--steps is 3,000,000,000, which is past the limit"):
        training.resume(out, steps=3 * 10**9)
    assert contents(out) == before
    stored = json.loads((out / "run.json").read_text())  # as format 1 left it after that
    stored["config"]["steps"] = 3 * 10**9
    (out / "run.json").write_text(json.dumps(stored))
    with pytest.warns(UserWarning, match="--steps was"):
        assert training.resume(out, steps=52).history == result.history


def test_a_run_that_another_has_finished_meanwhile_is_left_alone(config, finished, tmp_path):
    class Overtaken(RunFolder):  # between its first look and its lock
        def locked(self):
            shutil.copytree(finished[0], self.path, dirs_exist_ok=True)
            return super().locked()

    for start in (
        lambda out: training.train(replace(config, out=out)),
        lambda out: training.resume(out, data=config.data, steps=3, context=8),
    ):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        overtaken = mock.patch("ddpkit.training.runs.RunFolder", Overtaken)
        with overtaken, pytest.raises(UsageError, match=r"already holds a run|meanwhile"):
            start(out)
        assert sorted(contents(out).values()) == sorted(contents(finished[0]).values())
