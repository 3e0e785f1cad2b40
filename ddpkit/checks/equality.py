"""Compare a strategy with one device, and name the cause if it differs."""

from dataclasses import replace
from typing import Any

import jax
import numpy as np

from ddpkit.checks.one_device import OneDevice
from ddpkit.checks.report import (
    FLOAT32_TOLERANCE,
    HALF_TOLERANCE,
    Leaf,
    Report,
    compare,
    compared,
    largest,
    not_finite,
    rounding_ceiling,
    wrong_scale,
)
from ddpkit.sharding import PyTree, batch_size, named_leaves, to_host
from ddpkit.strategies import State, Strategy
from ddpkit.strategies.engine.params import combine

__all__ = ["FLOAT32_TOLERANCE", "HALF_TOLERANCE", "Leaf", "Report", "check", "compare"]

_FLOAT32_EPSILON = 2.0**-23


def check(
    strategy: Strategy,
    params: PyTree,
    batch: Any,
    model_state: PyTree = None,
    tolerance: float | None = None,
) -> Report:
    """Run one step under `strategy` and one on a single device, and compare them leaf by leaf.

    That covers the loss, the metrics, `eval_fn`, the gradient, the new parameters and the model's
    state. `tolerance` is relative to a leaf's largest value: 1e-4, or 0.05 with 16 bits.
    """
    with jax.default_matmul_precision("highest"):
        state, placed = strategy.place(params, model_state), strategy.place_batch(batch)
        rounded = bool(
            strategy.half_dtype is not None or strategy.options.compress or state.roles.half_dtypes
        )
        if tolerance is None:
            tolerance = HALF_TOLERANCE if rounded else FLOAT32_TOLERANCE
        start = strategy.gather_state(state)
        one = OneDevice(strategy, start.params, start.model_state, batch)
        weights = start.roles.trainable(start.params)

        grads = _gradients(strategy, state, placed)
        right, (means, new_state) = one.step(weights)
        allowed = _allowed_errors(one, weights, right, tolerance)
        gradient = compared("gradient", grads, right, allowed)
        evaluation = _evaluation(one, weights, state, placed, tolerance)
        state, metrics = strategy.step(state, placed, probe=False)
        after = strategy.gather_state(state)
        new_weights, leeway = one.new_weights(weights, means["loss"], right, allowed, tolerance)

        # Weights of zero hide the gradient of all that comes before them. So try others too.
        if _agree(gradient) and (others := _without_zeros(weights)) is not None:
            whole = replace(start, params=combine(others, start.params))
            grads, right = (
                _gradients(strategy, strategy.place_state(whole), placed),
                one.step(others)[0],
            )
            if not not_finite(right, right):
                second = compared(
                    "gradient", grads, right, _allowed_errors(one, others, right, tolerance)
                )
                gradient = gradient if _agree(second) else second

        leaves = (
            *_metrics("", metrics, means, tolerance),
            *evaluation,
            *gradient,
            *compared("new parameter", start.roles.trainable(after.params), new_weights, leeway),
            *_close("model state", after.model_state, new_state, tolerance),
        )
        if not any(map(largest, jax.tree.leaves(right))) and _agree(leaves):
            cause = "the gradient is zero on one device, which proves nothing: try another batch."
            return Report((*leaves, Leaf("gradient", "(all zero)", False, 0.0)), tolerance, cause)
        if _agree(leaves):
            return Report(leaves, tolerance)
        cause = (
            (_rounding_cause(one, start, batch, metrics) if rounded else None)
            or not_finite(grads, right)
            or (
                wrong_scale(grads, right, len(strategy.devices), tolerance)
                if leaves[0].agrees
                else None
            )
            or _probe_cause(strategy, start, placed)
            or _likely_cause(one, leaves, grads, right, tolerance)
        )
        return Report(leaves, tolerance, cause)


def _gradients(strategy: Strategy, state: State, placed: Any) -> PyTree:
    """As `strategy.gradients`, but a wrong gradient is for us to report, and no error."""
    grads = strategy.compiled_gradients(state, placed, probe=False)
    return state.layouts.unpad(jax.tree.map(to_host, grads))


def _agree(leaves: tuple[Leaf, ...]) -> bool:
    return all(leaf.agrees for leaf in leaves)


def _allowed_errors(
    one: OneDevice, weights: PyTree, right: PyTree, tolerance: float
) -> dict[str, float]:
    """The error allowed in each leaf of the gradient: `tolerance`, or its own rounding if larger.

    A leaf can be small and exact, or zero in theory and all rounding. To tell which, see how much
    it moves when the weights move by their last bit.
    """
    rng, exact = np.random.default_rng(0), named_leaves(right)

    def perturbed(x: Any) -> Any:
        return (x * (1 + 2 * _FLOAT32_EPSILON * rng.choice([-1, 1], x.shape))).astype(x.dtype)

    tries = [named_leaves(one.step(jax.tree.map(perturbed, weights))[0]) for _ in range(3)]
    ceiling, allowed = rounding_ceiling(right, tolerance), {}
    for name, x in exact.items():
        moved = max(largest(np.asarray(each[name]) - np.asarray(x)) for each in tries)
        # A well-behaved leaf moves by a few last bits, and then this is below its tolerance.
        rounding = moved * tolerance / (20 * _FLOAT32_EPSILON) if largest(x) else ceiling
        allowed[name] = max(tolerance * largest(x), min(rounding, ceiling))
    return allowed


def _without_zeros(weights: PyTree) -> PyTree | None:
    """The weights with small random numbers in place of zeros. None if there are no zeros."""
    if all(np.all(x) for x in jax.tree.leaves(weights)):
        return None
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda x: np.where(x == 0, rng.normal(0, 0.05, x.shape), x).astype(x.dtype), weights
    )


def _close(kind: str, got: PyTree, want: PyTree, tolerance: float) -> tuple[Leaf, ...]:
    ceiling = rounding_ceiling(want, min(tolerance, FLOAT32_TOLERANCE))
    allowed = {n: max(tolerance * largest(x), ceiling) for n, x in named_leaves(want).items()}
    return compared(kind, got, want, allowed)


def _metrics(prefix: str, got: Any, want: Any, tolerance: float) -> tuple[Leaf, ...]:
    # Examples of both signs may cancel, so a metric's own size does not bound its rounding.
    floor = rounding_ceiling(want["loss"], tolerance)
    extra = {name: x for name, x in want.items() if name != "loss"}
    allowed = {name: max(tolerance * largest(x), floor) for name, x in extra.items()}
    return (
        *_close(f"{prefix}loss", got["loss"], want["loss"], tolerance),
        *compared(f"{prefix}metric", {name: got[name] for name in extra}, extra, allowed),
    )


def _evaluation(
    one: OneDevice, weights: PyTree, state: State, placed: Any, tolerance: float
) -> tuple[Leaf, ...]:
    if (eval_fn := one.strategy.options.eval_fn) is None:
        return ()
    want = jax.jit(lambda weights: one.metrics(eval_fn, weights)[0])(weights)
    return _metrics(
        "evaluation ", one.strategy.compiled_metrics(state, placed, probe=False), want, tolerance
    )


def _rounding_cause(one: OneDevice, start: State, batch: Any, metrics: Any) -> str | None:
    """Sixteen bits are the cause if the same strategy is right without them."""
    if metrics.get("skipped", False):
        return "float16 overflowed, so the step was skipped; the loss scale adapts in training."
    strategy = one.strategy
    options = replace(strategy.options, precision="float32", compress=None)
    exact = type(strategy)(
        strategy.recipe, strategy.loss_fn, strategy.optimizer, strategy.devices, options
    )
    if check(exact, start.params, batch, start.model_state):
        return (
            "rounding to 16 bits, since the same step agrees in float32. The model is sensitive "
            "to precision or compress: keep its delicate parts in float32, or leave those out."
        )
    return None


def _probe_cause(strategy: Strategy, start: State, placed: Any) -> str | None:
    """What the strategy's own probe finds."""
    calls = [strategy.step, *([strategy.compiled_metrics] if strategy.options.eval_fn else [])]
    for call in calls:
        if cause := call.mismatch(strategy.place_state(start), placed):
            return f"{'in eval_fn, ' * (call is not strategy.step)}{cause}."
    return None


def _likely_cause(
    one: OneDevice, leaves: tuple[Leaf, ...], grads: PyTree, right: PyTree, tolerance: float
) -> str:
    strategy, wrong = one.strategy, [leaf for leaf in leaves if not leaf.agrees]
    if not any(leaf.kind == "gradient" for leaf in wrong):
        if wrong[0].kind != "new parameter":
            what = f"{wrong[0].kind} {wrong[0].name}".strip()
            return f"the gradients agree, but the {what} is not a finite mean over the examples."
        return (
            "the gradients agree, so look at what follows them: an optimizer that sees a shard of "
            "an array, as in clipping or a mask."
        )
    if scale := wrong_scale(grads, right, len(strategy.devices), tolerance):
        return scale
    if len(strategy.devices) == 1:
        return (
            f"nothing is split, so it is rounding: the tolerance {tolerance:g} is too tight here."
        )
    if not leaves[0].agrees and batch_size(one.batch) % len(strategy.devices):
        return (
            "the devices hold unequal weights. Divide the sum of all losses by the sum of all "
            "weights, and give padding none."
        )
    return "each device may be using its own gradient: is the all-reduce missing or incomplete?"
