"""Ways to spread a training step over devices, each of which gives the one-device result."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import optax

from ddpkit.devices import Device, find_devices
from ddpkit.errors import UsageError, either
from ddpkit.options import COMMON, STATEFUL, SUMMING, LossFn, Options
from ddpkit.sharding import STAGE_AXIS, TENSOR_AXIS, make_mesh
from ddpkit.strategies._core.objective import Work
from ddpkit.strategies._core.state import State
from ddpkit.strategies._core.strategy import Strategy
from ddpkit.strategies.auto import annotated
from ddpkit.strategies.hybrid import Hybrid, along_data, checked_mesh
from ddpkit.strategies.pmap import Pmap
from ddpkit.strategies.technique import Technique
from ddpkit.strategies.zero import zero1, zero2, zero3

__all__ = ["STRATEGIES", "Options", "State", "Strategy", "Technique", "Work", "parallelize"]

_ANY_MODEL = COMMON | STATEFUL
_ON_A_MESH = COMMON | {"all_reduce", "mesh", "zero"}
_PIPELINED = _ON_A_MESH | {"microbatches"}


def _row(name: str, supports: frozenset[str], base: Any = Strategy, **more: Any) -> Any:
    """A kind of strategy: its name, the options that it takes, and how it differs from `base`."""
    body = {"name": name, "supports": supports, "__module__": __name__, **more}
    return type(base)(name, (base,), body)


def _one_axis(name: str, supports: Any, technique: Callable[..., Technique], **more: Any) -> Any:
    """All the devices lie along the data axis, with `technique(mesh, options)` on it."""
    return _row(name, supports, _techniques=lambda s, options: [technique(s.mesh, options)], **more)


STRATEGIES: dict[str, type[Strategy]] = {
    "single": _one_axis(
        "single",
        _ANY_MODEL,
        lambda mesh, _: annotated(mesh),
        make_mesh=lambda self, devices: make_mesh(devices[:1]),
    ),
    "pmap": Pmap,
    "ddp": _one_axis(
        "ddp", _ANY_MODEL | SUMMING | {"zero"}, lambda _, asked: along_data(asked), _zero_stage=0
    ),
    "auto": _one_axis("auto", _ANY_MODEL | {"zero"}, lambda mesh, o: annotated(mesh, o.zero)),
    "zero1": _one_axis("zero1", _ANY_MODEL, lambda *_: zero1(), _zero_stage=1),
    "zero2": _one_axis("zero2", _ANY_MODEL, lambda *_: zero2(), _zero_stage=2),
    "zero3": (_fsdp := _one_axis("zero3", _ANY_MODEL, lambda *_: zero3(), _zero_stage=3)),
    "fsdp": _fsdp,
    "tensor": _row("tensor", _ON_A_MESH, Hybrid, own_axis=TENSOR_AXIS),
    "gpipe": _row("gpipe", _PIPELINED, Hybrid, own_axis=STAGE_AXIS, schedule="gpipe"),
    "1f1b": _row("1f1b", _PIPELINED, Hybrid, own_axis=STAGE_AXIS, schedule="1f1b"),
    "hybrid": Hybrid,
}


def parallelize(
    loss_fn: LossFn,
    optimizer: optax.GradientTransformation,
    name: str | Sequence[Technique] = "ddp",
    devices: Sequence[Device] | None = None,
    **options: Any,
) -> Strategy:
    """A strategy that minimizes the mean of `loss_fn(params, batch)` on `devices`.

    `loss_fn` returns one loss for each example or token, and knows nothing of devices. `optimizer`
    is any of Optax's. `devices` defaults to those of `setup()`. `name` is one of these, or a list
    with one `Technique` for each axis of the mesh:

    - for any model: `single`, `pmap`, `ddp`, `auto`, `zero1`, `zero2`, `zero3` (or `fsdp`)
    - for a `LayeredModel`: also `tensor`, `gpipe`, `1f1b`, `hybrid`

    **Returns** a `Strategy`. Its `place(params)` gives a state, `step(state, place_batch(batch))`
    gives the next state and the metrics, and `gather(state)` gives the parameters back.

    ```python
    import numpy as np, optax, ddpkit

    def loss_fn(w, batch):
        return (batch["x"] @ w - batch["y"]) ** 2

    batch = {"x": np.eye(4), "y": np.arange(4.0)}
    strategy = ddpkit.parallelize(loss_fn, optax.sgd(2.0), "ddp", ddpkit.setup(), donate=True)
    state = strategy.place(np.zeros(4))
    state, metrics = strategy.step(state, strategy.place_batch(batch))
    assert np.allclose(strategy.gather(state), batch["y"])
    ```

    **Options.** One that the strategy has no use for is a `UsageError`.

    | Option | Meaning |
    |---|---|
    | `accumulate=1` | Take each batch in this many pieces, and update once. |
    | `remat=False` | Recompute activations in the backward pass. |
    | `precision="float32"` | Or `"mixed"`, `"bfloat16"` or `"float16"`. |
    | `donate=False` | `step` uses up the state passed in, and reuses its memory. |
    | `has_aux=False` | `loss_fn` also returns, last, a dict of metrics. |
    | `has_state=False` | `loss_fn(params, model_state, batch)` also returns the next state. |
    | `eval_fn=None` | What `evaluate` calls in place of `loss_fn`. |
    | `trainable=None` | Booleans like the parameters, or a function of a leaf's name. |
    | `probe=True` | Make the step equal one device's, or refuse it. |
    | `all_reduce="psum"` | Or `"ring"`, `"tree"`, `"doubling"`, `"halving"` or `"server"`. |
    | `bucket_bytes=None` | Send gradients in buckets of up to this size. |
    | `compress=None` | Send gradients as `"float16"` or `"bfloat16"`. |
    | `mesh=None` | Devices along `"data"`, `"stage"`, `"tensor"` and `"context"`, as a dict. |
    | `microbatches=None` | The pieces of a batch in a pipeline: by default, one for each stage. |
    | `schedule=None` | The pipeline of `hybrid`: `"1f1b"` by default, or `"gpipe"`. |
    | `zero=0` | The ZeRO stage along the data axis. |
    """
    chosen = find_strategy(name) if isinstance(name, str) else _made_of(name)
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    for option, value in options.items():
        if option not in defaults:
            raise UsageError(f"there is no option called {option!r}: use {either(defaults)}")
        if option not in chosen.supports and value != defaults[option]:
            others = [other for other, kind in STRATEGIES.items() if option in kind.supports]
            raise UsageError(
                f"the strategy {chosen.name} has no use for {option}={value!r}: "
                f"leave it out, or use the strategy {either(others)}"
            )
    asked = Options(**options)
    if name == "ddp" and asked.zero:
        chosen = STRATEGIES[f"zero{asked.zero:.0f}"]
    return chosen(loss_fn, optimizer, find_devices() if devices is None else devices, asked)


def find_strategy(name: str) -> type[Strategy]:
    """The class of a strategy, or an error that lists the names."""
    if name not in STRATEGIES:
        raise UsageError(f"there is no strategy called {name!r}: use {either(STRATEGIES)}")
    return STRATEGIES[name]


def _made_of(techniques: Any) -> type[Strategy]:
    listed = techniques if isinstance(techniques, Sequence) else [techniques]
    axes = [each.axis for each in listed if isinstance(each, Technique)]
    if not 0 < len(set(axes)) == len(listed):
        raise UsageError(
            f"the strategy is {techniques!r:.80}: give a name such as ddp, or a list of "
            "techniques, each on an axis of its own"
        )

    def mesh(strategy: Strategy, devices: list[Device]) -> Any:
        alone = {axes[0]: len(devices)} if len(axes) == 1 else {}
        return checked_mesh(devices, strategy.options.mesh or alone, axes, axes[-1])

    return _row(
        "+".join(axes),
        _ANY_MODEL | {"mesh"},
        make_mesh=mesh,
        _techniques=lambda *_: listed,
        _is_custom=True,
    )
