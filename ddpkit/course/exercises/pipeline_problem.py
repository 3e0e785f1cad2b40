"""A small layered model for lesson 13's blank cells, and the diagnosis of a wrong pipeline."""

from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from ddpkit.costs.messages import PERMUTE, Traffic
from ddpkit.costs.traffic import read_traffic
from ddpkit.course.grading import Answer, Wrong, agrees
from ddpkit.devices import find_devices
from ddpkit.sharding import STAGE_AXIS, PyTree, make_mesh

# A layer's matrices are far larger than any h, so the traffic shows if a matrix is sent.
_VOCAB, _WIDTH, _HIDDEN, _EXAMPLES, _TOKENS = 7, 24, 512, 3, 2


def _embed(params: PyTree, inputs: Array) -> Array:
    return params["table"][inputs] + params["offset"]


def _block(w: PyTree, h: Array) -> Array:
    return h + jnp.tanh(h @ w["up"] + w["bias"]) @ w["down"]


def _head(params: PyTree, h: Array, targets: Array) -> Array:
    scores = jax.nn.log_softmax((h * params["scale"]) @ params["table"].T)
    return -(scores * jax.nn.one_hot(targets, _VOCAB)).sum(axis=-1).mean()


def _loss(at_embed: PyTree, params: PyTree, batch: PyTree) -> Array:
    """The reference loss. `at_embed` separates the tied table's two gradient contributions."""
    h = _embed(at_embed, batch["inputs"])
    for layer in range(len(params["blocks"]["up"])):
        h = _block({name: w[layer] for name, w in params["blocks"].items()}, h)
    return _head(params, h, batch["targets"])


_one_device = jax.jit(jax.value_and_grad(_loss, (0, 1)))


class PipelineProblem:
    """A model with `layers` layers on each of `stages` stages, and `count` microbatches for it."""

    h_bytes = _EXAMPLES * _TOKENS * _WIDTH * 4

    def __init__(self, stages: int, layers: int, count: int) -> None:
        self.stages, self.layers, self.count = stages, layers, count
        self.mesh = make_mesh(find_devices()[:stages], stage=stages)
        rng = np.random.default_rng(13)

        def normal(*shape: int) -> np.ndarray:
            return rng.standard_normal(shape, np.float32)

        depth = stages * layers
        blocks = {
            "up": normal(depth, _WIDTH, _HIDDEN) / 5,
            "bias": normal(depth, _HIDDEN),
            "down": normal(depth, _HIDDEN, _WIDTH) / 50,
        }
        outer_params = {
            "table": normal(_VOCAB, _WIDTH),
            "offset": normal(_WIDTH),
            "scale": normal(_WIDTH),
        }
        self.weights: PyTree = {name: x / 2 for name, x in outer_params.items()} | {
            "blocks": blocks
        }
        tokens = rng.integers(_VOCAB, size=(2, count * _EXAMPLES, _TOKENS), dtype=np.int32)
        self.batch = {"inputs": tokens[0], "targets": tokens[1]}
        self.params = self._placed(self.weights)

    def program(self, answer: Answer, setting: Any) -> Any:
        """The answer, as a jitted function of the parameters and the batch."""
        model = SimpleNamespace(embed=_embed, block=_block, head=_head)
        return jax.jit(lambda params, batch: answer(model, self.mesh, params, batch, setting))

    def check(self, answer: Answer, setting: Any) -> int:
        """Raise `Wrong` unless the answer is a right pipeline. Returns its temporaries' bytes."""
        compiled = self._compile(answer, setting)
        result = compiled(self.params, self.batch)
        if not isinstance(result, tuple | list) or len(result) != 2 or np.ndim(result[0]):
            raise Wrong("Return a pair: the loss, which is one number, and then the gradient.")
        loss, grads = jax.device_get(result)
        if jax.tree.map(np.shape, grads) != jax.tree.map(np.shape, self.weights):
            raise Wrong(
                "The gradient must have the structure and shapes of params, so give it the same "
                f"specs. Its shapes are {jax.tree.map(np.shape, grads)}."
            )
        right, (at_embed, at_rest) = jax.device_get(
            _one_device(self.weights, self.weights, self.batch)
        )
        if not agrees(loss, right):
            fault: str | None = self._diagnose_loss(compiled, loss / right)
        else:
            fault = (
                self._diagnose_layer_gradients(grads["blocks"], at_rest["blocks"])
                or self._diagnose_embedding_and_head(grads, at_embed, at_rest)
                or _diagnose_replicas(result)
                or self._diagnose_traffic(read_traffic(compiled.as_text()))
            )
        if fault:
            raise Wrong(f"With {self.stages} stages and {self.count} microbatch(es): {fault}")
        return compiled.memory_analysis().temp_size_in_bytes

    def _placed(self, weights: PyTree) -> PyTree:
        specs = {name: P(STAGE_AXIS) if name == "blocks" else P() for name in weights}
        return jax.device_put(weights, {k: NamedSharding(self.mesh, v) for k, v in specs.items()})

    def _compile(self, answer: Answer, setting: Any) -> Any:
        try:
            return self.program(answer, setting).lower(self.params, self.batch).compile()
        except jax.errors.TracerBoolConversionError as error:
            raise Wrong(
                "Python's `if`, `and` and `a <= b < c` cannot test a stage's index or a tick, "
                "which are traced. Use lax.cond or jnp.where, and join tests with &."
            ) from error
        except (TypeError, ValueError) as error:
            if not any(sign in str(error) for sign in ("varying", "{V:", "{stage}", "replicat")):
                raise
            raise Wrong(
                "shard_map's check is on, and an array that is the same on every stage, such as a "
                "scan's carry of zeros, meets one that varies. Pass check_vma=False, or mark it "
                "as varying with lax.pcast."
            ) from error

    def _diagnose_loss(self, compiled: Any, ratio: float) -> str:
        # With a table of zeros every loss is ln V, so the result tells how many were added up.
        flat = self._placed(self.weights | {"table": 0 * self.weights["table"]})
        counted = float(compiled(flat, self.batch)[0]) / np.log(_VOCAB) * self.count
        if not np.isfinite(ratio):
            return "the loss is NaN or infinite. Is something divided by zero in an idle tick?"
        if ratio == 0:
            return (
                "the loss is 0. Only the last stage has it, and P() returns the first stage's "
                "copy: psum the shares. If you do, check that there are enough ticks."
            )
        if agrees(ratio, self.count):
            return "the microbatches' losses were summed: divide by their number."
        if agrees(ratio, 1 / self.stages):
            return "the stages' shares of the loss were averaged: they need a psum, not a pmean."
        if agrees(ratio, self.stages):
            return "the loss was summed over the stages when each already had all of it."
        if agrees(counted, self.count):
            return (
                "the right number of losses is added up, but they are wrong. Does h go to the "
                "right, and wait in a slot of its own until it is used? Do the targets belong to "
                "the microbatch that this stage is working on, and not to the tick?"
            )
        if counted > self.count:
            why = "Count only the last stage's, and none from idle ticks, which compute garbage."
        else:
            why = "Are there too few ticks (it takes count + stages - 1), or too large a divisor?"
        return f"the loss counts {counted:.3g} microbatches' losses. {why}"

    def _diagnose_layer_gradients(self, got: PyTree, want: PyTree) -> str | None:
        if agrees(got, want):
            return None

        def of_last_stage(blocks: PyTree) -> PyTree:
            return {name: g[-self.layers :] for name, g in blocks.items()}

        def summed(g: np.ndarray) -> np.ndarray:
            return np.concatenate([sum(np.split(g, self.stages))] * self.stages)

        if agrees(got, {name: self.stages * g for name, g in want.items()}):
            why = (
                f"is {self.stages} times too large. A loss that ends in psum was differentiated: "
                "differentiate this stage's share, and psum afterwards."
            )
        elif agrees(got, {name: self.count * g for name, g in want.items()}):
            why = f"is {self.count} times too large: divide it by the number of microbatches too."
        elif agrees(got, jax.tree.map(summed, want)):
            why = "was summed over the stages, which have different layers. Sum only the ends'."
        elif not all(np.isfinite(g).all() for g in got.values()):
            why = "holds NaN or infinity. Skip the idle ticks: a mask does not stop a NaN."
        elif agrees(of_last_stage(got), of_last_stage(want)):
            why = (
                "is right only from the last stage's own loss: the other stages do not get their "
                "cotangents. Send them to the left, and file them under the sender's microbatch."
            )
        else:
            why = (
                "is wrong even on the last stage. Is each pullback taken at the input of its own "
                "microbatch, not yet overwritten? Is the cotangent of the last stage's h zero? Do "
                "idle ticks add nothing, and is nothing averaged over the stages?"
            )
        return f"the loss is right, but the layers' gradient {why}"

    def _diagnose_embedding_and_head(
        self, got: PyTree, at_embed: PyTree, at_head: PyTree
    ) -> str | None:
        for name in ("table", "offset", "scale"):
            total = at_embed[name] + at_head[name]
            if agrees(got[name], total):
                continue
            if agrees(got[name], at_embed[name]) or agrees(got[name], at_head[name]):
                why = "has only one stage's part. Every end's gradient needs a psum."
            elif agrees(got[name], total / self.stages):
                why = "was averaged over the stages, but the chain rule adds their parts."
            elif agrees(got[name], total * self.stages):
                why = "was summed twice. With the check on, JAX has summed it already."
            else:
                why = "is wrong. Only the first stage may embed, and only the last may score."
            return f'the layers are right, but the gradient of "{name}" {why}'
        return None

    def _diagnose_traffic(self, traffic: Traffic) -> str | None:
        if any(op.bytes >= 4 * _WIDTH * _HIDDEN for op in traffic.ops):
            return "the result is right, but whole layers travel. Each must stay on its stage."
        sends = [op for op in traffic.ops if op.kind == PERMUTE and op.bytes >= self.h_bytes]
        if not sends:
            return "the result is right, but no microbatch's h is sent with ppermute."
        if max(op.bytes for op in sends) > 3 * self.h_bytes:
            return "the result is right, but h is sent whole. Send one microbatch at a time."
        rounds, enough = sum(op.count for op in sends), 4 * (self.count + self.stages - 1)
        if rounds > enough:
            return (
                f"the result is right, but it takes {rounds} rounds of sends, where {enough} are "
                "plenty. Start each microbatch before the one ahead has left the pipeline."
            )
        return None


def _diagnose_replicas(result: PyTree) -> str | None:
    """With check_vma=False, JAX trusts the spec `P()`, so check that the replicas are equal."""
    for x in jax.tree.leaves(result):
        replicas = [shard.data for shard in x.addressable_shards]
        if x.is_fully_replicated and not all(agrees(replica, replicas[0]) for replica in replicas):
            return "the first stage has the right result, but the others' copies differ: psum it."
    return None
