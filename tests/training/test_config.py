import inspect
from dataclasses import fields

import pytest

from ddpkit import UsageError
from ddpkit.cli.train import train
from ddpkit.options import Options
from ddpkit.training.config import TrainConfig, parse_mesh
from ddpkit.training.optimizers import make_schedule


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"steps": 0}, "--steps is 0: use 1 or more"),
        ({"batch_size": -1}, "--batch-size is -1"),
        ({"lr": float("nan")}, "--lr is nan"),
        ({"dropout": 1.0}, "--dropout is 1.0"),
        ({"seed": -1}, "--seed is -1"),
        ({"optimizer": "adam"}, "'adam': use adamw"),
        ({"batch_size": 12, "accumulate": 5}, "use 1, 2, 3, 4, 6 or 12"),
    ],
)
def test_a_bad_setting_is_named_with_a_way_out(settings, message):
    with pytest.raises(UsageError, match=message):
        TrainConfig(**settings)


def test_every_setting_has_a_flag():
    assert {field.name for field in fields(TrainConfig)} <= set(inspect.signature(train).parameters)


def test_a_flag_and_its_option_are_one_declaration():
    flags = {each.name: each for each in fields(TrainConfig)}
    options = [each for each in fields(Options) if each.metadata]
    assert {"zero", "mesh", "accumulate"} <= {each.name for each in options}
    assert all(flags[each.name].metadata["help"] is each.metadata["help"] for each in options)
    with pytest.raises(UsageError, match="--zero is 4: use 0, 1, 2 or 3"):
        TrainConfig(zero=4)


def test_a_mesh_is_parsed():
    assert parse_mesh("data=2, tensor = 4") == {"data": 2, "tensor": 4}


@pytest.mark.parametrize("text", ["", "2,2", "data=0", "data=x", "data=2,data=2"])
def test_a_bad_mesh_gets_an_example(text):
    with pytest.raises(UsageError, match="data=2,tensor=2"):
        parse_mesh(text)


def test_another_strategy_leaves_the_old_ones_options_behind():
    stored = TrainConfig(strategy="hybrid", mesh={"tensor": 2}, devices=2, remat=True, seed=3)
    assert stored.resumed_with({"seed": 3}) == stored
    assert stored.resumed_with({"mesh": {"tensor": 4}}).devices is None
    assert stored.resumed_with({"strategy": "ddp"}) == TrainConfig(devices=2, remat=True, seed=3)


def test_the_learning_rate_warms_up_holds_and_decays():
    schedule = make_schedule(1e-3, warmup=100, steps=2000)
    rates = [float(schedule(step)) for step in (0, 99, 600, 1300, 1999)]
    assert rates == pytest.approx([1e-5, 1e-3, 1e-3, 5e-4, 1e-3 / 1400], rel=1e-4)


def test_the_warm_up_does_not_depend_on_the_length_of_the_run():
    short, long = (make_schedule(3e-3, warmup=50, steps=steps) for steps in (20, 2000))
    assert [short(step) for step in range(20)] == [long(step) for step in range(20)]


def test_a_wider_model_gets_a_lower_default_rate():
    rates = [TrainConfig(**kw).peak_lr for kw in ({"width": 32}, {}, {"model": "small"})]
    assert rates == pytest.approx([3e-3, 3e-3, 1e-3])
