"""All that training, planning, benchmarks and sampling need to know of a language model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from ddpkit._limits import require_within
from ddpkit.errors import UsageError, either
from ddpkit.models.dropout import SCHEMES
from ddpkit.models.layered import LayeredModel, ends
from ddpkit.models.lora import is_adapter
from ddpkit.sharding import PyTree


class TokenCosts(NamedTuple):
    """What one token costs in the forward pass. The backward pass has twice the operations."""

    block_flops: int
    head_flops: int
    whole_numbers: int  # that a block keeps for the backward pass, whatever the tensor axis
    split_numbers: int  # that it keeps too, and tensor parallelism divides
    kv_numbers: int  # its keys and values in a block


class Description(ABC):
    """A model's shape, which stands for the model: a frozen dataclass that holds no arrays."""

    vocab_size: int
    layers: int
    heads: int
    width: int
    context: int  # the tokens of an example
    max_context: int | None  # the most that it can read at once, if that is more
    dropout: float
    dropout_masks: str
    lora: int  # the rank of the adapters, which alone are trained; 0 for none
    tied: bool  # whether the output head uses the embedding table

    @property
    @abstractmethod
    def costs(self) -> TokenCosts: ...

    @abstractmethod
    def streamed(self, seed: int) -> PyTree:
        """Fresh parameters, not yet drawn. `strategy.place` keeps only each device's part."""

    @abstractmethod
    def loss(self, unroll: bool = False) -> LayeredModel:
        """The `loss_fn`: one loss a token, for a batch of "inputs" and "targets", `(B, T)` each."""

    @abstractmethod
    def scores(self, ends: PyTree, h: Array) -> Array:
        """From the last block's activations to a score for each token of the vocabulary."""

    def init(self, seed: int = 0) -> PyTree:
        """Fresh parameters, as nested dicts of NumPy arrays."""
        return jax.tree.map(lambda x: np.require(x, requirements=["C", "W"]), self.streamed(seed))

    def shapes(self) -> PyTree:
        """Their shapes and types, without the memory."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self.streamed(0))

    def logits(self, params: PyTree, inputs: Array, at: Array | None = None) -> Array:
        """Scores for the token after each input, `(B, T, vocab)`; or after position `at` alone."""
        h = self.loss().hidden(params, {"inputs": inputs}).reshape(*inputs.shape, -1)
        return self.scores(ends(params), h if at is None else h[:, at])

    @property
    def trainable(self) -> Callable[[str], bool] | None:
        """What to give `parallelize` as `trainable=`."""
        return is_adapter if self.lora else None

    @property
    def reach(self) -> int:
        """The most tokens that it reads at once."""
        return max(self.context, self.max_context or 0)

    def _check(self, *more: str) -> None:
        shared = ("vocab_size", "layers", "heads", "width", "context")
        for name in (*shared, *more):
            if getattr(self, name) < 1:
                raise UsageError(f"{name} is {getattr(self, name)}: use 1 or more")
            require_within(name, getattr(self, name))
        if not 0 <= self.lora <= self.width:
            raise UsageError(f"the rank of lora is {self.lora}: use 1 to the width, {self.width}")
        if not 0 <= self.dropout < 1:
            raise UsageError(f"dropout is {self.dropout}: use at least 0 and less than 1")
        if self.dropout_masks not in SCHEMES:
            raise UsageError(f"dropout_masks is {self.dropout_masks!r}: use {either(SCHEMES)}")


def step_flops(model: Description) -> int:
    """The operations of a training step's matrix products, for each token."""
    passes = 2 if model.lora else 3  # frozen weights need no gradient of their own
    return passes * (model.layers * model.costs.block_flops + model.costs.head_flops)
