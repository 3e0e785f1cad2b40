"""LoRA: each weight matrix `W` of the blocks is frozen, and a low-rank adapter `A @ B` is trained.

A layer then computes `x @ W + (x @ A) @ B`. `B` starts at zero, so the model starts unchanged.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from jax import Array

from ddpkit.layers.layered import LayeredModel, Split
from ddpkit.sharding import Batch, PyTree
from ddpkit.utils.streamed import normals

ROW_AXIS = 1  # A stacked matrix has the shape (layers, rows, columns).


def is_adapter(name: str) -> bool:
    """Whether a parameter belongs to an adapter. Pass this function as `trainable=`."""
    return name.endswith(("lora_a", "lora_b"))


def with_adapters(params: PyTree, rank: int, seed: int = 0) -> PyTree:
    """The parameters with a fresh "lora_a" and "lora_b" beside each "kernel" of the blocks."""
    normal, blocks = normals([seed, 1]), dict(params["blocks"])
    for name in sorted(blocks) if rank else ():
        if "kernel" in blocks[name]:
            layers, inputs, outputs = blocks[name]["kernel"].shape
            blocks[name] = blocks[name] | {
                "lora_a": normal((layers, inputs, rank), inputs**-0.5),
                "lora_b": np.broadcast_to(np.float32(0), (layers, rank, outputs)),
            }
    return {**params, "blocks": blocks}


def merged(params: PyTree) -> PyTree:
    """The parameters with each adapter merged into its matrix, as `W + A @ B` in float32."""

    def plain(module: dict[str, Any]) -> dict[str, Any]:
        kept = {name: x for name, x in module.items() if not is_adapter(name)}
        if "lora_a" in module:
            update = module["lora_a"] @ module["lora_b"]
            kept["kernel"] = update + np.asarray(module["kernel"], np.float32)
        return kept

    return {**params, "blocks": {name: plain(module) for name, module in params["blocks"].items()}}


def with_sharded_adapters(model: LayeredModel) -> LayeredModel:
    """The model, with its adapters sharded like their matrices under tensor parallelism.

    A row-parallel matrix shards `A`, and a column-parallel matrix shards `B`. The other factor is
    replicated, and passes through `split.enter`, which all-reduces its gradient.
    """
    split_axes, replicated = dict(model.split_axes), {}
    for name, axis in model.split_axes.items():
        if name.endswith("/kernel"):
            module = name.split("/")[1]
            factors = ("lora_a", "lora_b") if axis == ROW_AXIS else ("lora_b", "lora_a")
            sharded, replicated[module] = factors
            split_axes[f"blocks/{module}/{sharded}"] = axis

    def block(weights: PyTree, h: Array, batch: Batch, layer: Array, split: Split) -> Array:
        entered = {
            module: weights[module] | {name: split.enter(weights[module][name])}
            for module, name in replicated.items()
        }
        return model.block(weights | entered, h, batch, layer, split)

    return replace(model, block=block, split_axes=split_axes)
