"""Checkers for lesson 22: schedules with a smaller bubble."""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ddpkit.costs.messages import PERMUTE, Traffic
from ddpkit.course.exercises.jaxprs import all_equations
from ddpkit.course.exercises.pipeline_problem import PipelineProblem
from ddpkit.course.grading import Answer, Wrong, agrees
from ddpkit.devices import find_devices
from ddpkit.plots.timetable import WEIGHT
from ddpkit.sharding import PyTree
from ddpkit.strategies.schedules import BACKWARD, FORWARD, IDLE, Timetable

_MATRICES = ("up", "down")


def exercise_1(answer: Answer) -> None:
    for stages, chunks, layers in [(3, 2, 6), (3, 2, 18), (2, 4, 16), (5, 1, 10)]:
        size = layers // (stages * chunks)
        for stage in range(stages):
            want = [layer for layer in range(layers) if layer // size % stages == stage]
            got = [int(layer) for layer in answer(stage, stages, chunks, layers)]
            if got == want:
                continue
            if len(got) != len(want):
                why = f"a stage holds {len(want)} layers, {size} in each chunk"
            elif sorted(got) == want:
                why = "list them in the order in which they run"
            elif got == list(range(got[0], got[0] + len(got))):
                why = "that is one run of layers, with no interleaving"
            elif got == list(range(stage, layers, stages)):
                why = f"deal whole chunks, of {size} consecutive layers, and not single layers"
            else:
                why = f"chunk j goes to stage j % {stages}, so {want} is right"
            raise Wrong(f"layers_of({stage}, {stages}, {chunks}, {layers}) gives {got}: {why}.")


def exercise_2(answer: Answer) -> None:
    def peak(order: str, after_f: int, after_b: int) -> int:
        so_far = (order[:n] for n in range(len(order) + 1))
        counts = ([done.count(letter) for letter in "FBW"] for done in so_far)
        return max((f - b) * after_f + (b - w) * after_b for f, b, w in counts)

    for order, after_f, after_b in [
        ("FBFBFBWFBWWW", 10, 3),
        ("FFFBFBWBWBWW", 7, 5),
        ("FFBFBFBBWWWW", 1, 16),
    ]:
        got, want = answer(order, after_f, after_b), peak(order, after_f, after_b)
        if got == want:
            continue
        reasons = {
            peak(order, after_f, after_f): "A B changes what its microbatch holds to after_b.",
            peak(order, after_f, 0): "A B does not free everything: after_b stays until the W.",
            0: "That is what is left at the end. Keep the highest level on the way.",
        }
        why = reasons.get(got, "Follow the level letter by letter, and keep the highest.")
        raise Wrong(f"peak_memory({order!r}, {after_f}, {after_b}) gives {got}, not {want}. {why}")


def exercise_3(answer: Answer) -> None:
    rng = np.random.default_rng(22)
    for length, slices, stages in [(9, 3, 5), (11, 4, 3), (10, 5, 6), (6, 1, 2), (5, 5, 3)] * 3:
        start, end = np.ogrid[: length + 1, : length + 1]
        costs = (end - start) * (3 + end) + rng.integers(1, 40, (length + 1, length + 1))
        slicings = [
            [int(costs[span]) for span in itertools.pairwise([0, *inner, length])]
            for count in range(length)
            for inner in itertools.combinations(range(1, length), count)
        ]
        allowed = [times for times in slicings if len(times) == slices]

        def time(times: list[int], stages: int = stages) -> int:
            return sum(times) + (stages - 1) * max(times)

        got = answer(lambda a, b, costs=costs: int(costs[a, b]), length, slices, stages)
        want = min(map(time, allowed))
        if got == want:
            continue
        reasons = {
            time(min(allowed, key=sum)): "The least sum may have a slow slice: try every limit.",
            min(sum(t) + stages * max(t) for t in allowed): "The slowest counts stages - 1 more.",
            min(map(sum, allowed)): "That is the sum alone: add the wait for the slowest slice.",
            min(map(time, slicings)): f"That takes a cut which does not have {slices} slices.",
        }
        why = reasons.get(got, "No such cut is that quick." if got < want else "A cut is quicker.")
        raise Wrong(
            f"For {length} tokens, {slices} slice(s) and {stages} stages it gives {got}, where "
            f"{want} is right. {why}"
        )


def exercise_4(answer: Answer) -> None:
    n = len(find_devices())
    _ZeroBubble(min(n, 3), layers=2, count=7, depth=2, omit_ws=False).check_all(answer)
    _ZeroBubble(min(n, 5), layers=1, count=3, depth=1, omit_ws=True).check_all(answer)


def _zero_bubble(stages: int, count: int, depth: int) -> Timetable:
    """The schedule of ZB-H1 or ZB-H2, for a `depth` of 1 or 2."""
    queues = []
    for stage in range(stages):
        offsets = {BACKWARD: 0, WEIGHT: -depth * stage, FORWARD: depth * (stages - 1 - stage) + 1}
        turns = range(-2 * stages, count + 2 * stages)
        jobs = [(action, turn + offset) for turn in turns for action, offset in offsets.items()]
        queues.append([job for job in jobs if 0 <= job[1] < count])

    rows: list[list[tuple[int, int]]] = []

    def ready(stage: int, job: tuple[int, int]) -> bool:
        sender = {FORWARD: stage - 1, BACKWARD: stage + 1}.get(job[0], -1)
        return sender in (-1, stages) or any(row[sender] == job for row in rows)

    while any(queues):
        rows.append([q.pop(0) if q and ready(s, q[0]) else (IDLE, 0) for s, q in enumerate(queues)])
    return Timetable(*np.array(rows).transpose(2, 0, 1))


class _ZeroBubble(PipelineProblem):
    """Lesson 13's problem, with a layer that exposes its matmuls and counts its backward passes.

    With `omit_ws`, the schedule lacks the last stage's weight-gradient (W) jobs. An answer
    that follows the schedule then leaves that stage's matrices without a gradient.
    """

    def __init__(self, stages: int, layers: int, count: int, depth: int, omit_ws: bool) -> None:
        super().__init__(stages, layers, count)
        self.table, self.omit_ws = _zero_bubble(stages, count, depth), omit_ws
        self.pullbacks: list[None] = []
        if omit_ws:
            last = self.table.action[:, -1]
            last[last == WEIGHT] = IDLE

    def check_all(self, answer: Answer) -> None:
        self.check(answer, self.table)
        jax.effects_barrier()
        each = len(self.pullbacks) / (self.stages * self.layers * self.count)
        if each > 1:
            raise Wrong(
                f"The gradient is right, but a microbatch is pulled back through each layer "
                f"{each:.2g} times. Do that once, in B, and keep each product's input and "
                "cotangent, so that W only multiplies them. Skip the jobs that a tick lacks."
            )
        if self._stores_matrices():
            raise Wrong(
                "The gradient is right, but the loop keeps arrays the size of a matrix for several "
                "microbatches. If B finds the matrices' gradient and W only adds it, no work has "
                "moved. Keep each product's input and cotangent, and multiply them in W."
            )

    def program(self, answer: Answer, setting: Any) -> Any:
        @jax.custom_vjp
        def counted(h: Array) -> Array:
            return h

        def count(_: None, cotangent: Array) -> tuple[Array]:
            jax.debug.callback(lambda: self.pullbacks.append(None))
            return (cotangent,)

        counted.defvjp(lambda h: (h, None), count)

        def block(w: PyTree, h: Array, product: Callable[[str, Array], Array]) -> Array:
            return counted(h + product("down", jnp.tanh(product("up", h) + w["bias"])))

        def with_split_block(model: Any, *rest: Any) -> Any:
            parts = vars(model) | {"block": block, "matrices": _MATRICES}
            return answer(SimpleNamespace(**parts), *rest)

        self.jitted = super().program(with_split_block, setting)
        return self.jitted

    def _stores_matrices(self) -> bool:
        stacks = [self.weights["blocks"][name][: self.layers] for name in _MATRICES]
        return any(
            x.aval.shape[-2:] == stack.shape[-2:] and x.aval.size > stack.size
            for equation in all_equations(self.jitted.trace(self.params, self.batch).jaxpr)
            if equation.primitive.name in ("scan", "while")
            for x in equation.outvars
            for stack in stacks
        )

    def _diagnose_layer_gradients(self, got: PyTree, want: PyTree) -> str | None:
        if self.omit_ws:
            if agrees(got, want):
                return (
                    "the last stage's Ws were struck out of the table, yet its matrices have a "
                    "gradient. Find that gradient in the table's W jobs, and nowhere else."
                )
            kept = np.arange(len(want["bias"]))[:, None, None] < len(want["bias"]) - self.layers
            want = want | {name: want[name] * kept for name in _MATRICES}
        if agrees(got, want):
            return None
        mine, right = ([blocks[name] for name in _MATRICES] for blocks in (got, want))
        if agrees(got, {name: 2 * g for name, g in want.items()}) and self.stages != 2:
            why = "every gradient is doubled. Does W run the backward branch? It needs its own."
        elif agrees(mine, right):
            why = "the layers' other weights are wrong. Their gradient is B's to find and add."
        elif not agrees(got["bias"], want["bias"]):
            return super()._diagnose_layer_gradients(got, want)
        elif not any(g.any() for g in mine):
            why = f"the matrices have no gradient. W's action is {WEIGHT}: does it add anything?"
        elif agrees(mine, [2 * g for g in right]):
            why = "the matrices' gradient is added twice, by B and by W. Leave it out of B."
        else:
            why = (
                "the matrices' gradient is wrong, though B is right. Were the notes overwritten "
                "before their W? Is each product's input paired with the cotangent of its own "
                "result, and summed over all the examples and tokens?"
            )
        return f"the loss is right, but {why}"

    def _diagnose_traffic(self, traffic: Traffic) -> str | None:
        if any(op.bytes >= self.weights["blocks"]["up"][0].nbytes for op in traffic.ops):
            return "the result is right, but whole layers travel. Each must stay on its stage."
        if self.stages > 1 and not any(op.kind == PERMUTE for op in traffic.ops):
            return "the result is right, but no microbatch's h is sent with ppermute."
        return None
