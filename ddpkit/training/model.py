"""A GPT with its tokenizer, and the one place that decides which a new run starts from."""

from dataclasses import dataclass, replace

import jax

from ddpkit.data.tokenizers import CharTokenizer, Tokenizer
from ddpkit.models.gpt import GPTConfig, init_params, preset
from ddpkit.models.sampling import generate
from ddpkit.sharding import PyTree
from ddpkit.training.config import TrainConfig

SHAPE = ("layers", "heads", "width", "context")


@dataclass(frozen=True, repr=False)
class TextModel:
    """All that it takes to continue a text."""

    config: GPTConfig
    tokenizer: Tokenizer
    params: PyTree

    @property
    def size(self) -> int:
        """The number of parameters."""
        return sum(x.size for x in jax.tree.leaves(self.params))

    def sample(
        self, prompt: str = "", tokens: int = 300, temperature: float = 0.8, seed: int = 0
    ) -> str:
        """The prompt and its continuation. Temperature 0 always takes the likeliest token."""
        ids = self.tokenizer.encode(prompt) if prompt else self._line_start()
        new = generate(self.config, self.params, ids, tokens, temperature, seed)
        return prompt + self.tokenizer.decode(new)

    def _line_start(self) -> PyTree:
        try:
            return self.tokenizer.encode("\n")
        except ValueError:  # the training text was one long line
            return [0]


def starting_model(config: TrainConfig, text: list[str]) -> TextModel:
    """The model at step 0: its shape, its tokenizer and its first parameters."""
    tokenizer = CharTokenizer(set().union(*map(set, text)))
    shape = {name: getattr(config, name) for name in SHAPE if getattr(config, name)}
    gpt = replace(preset(config.model, tokenizer.vocab_size, config.dropout), **shape)
    return TextModel(gpt, tokenizer, init_params(gpt, config.seed))


def param_shapes(gpt: GPTConfig) -> PyTree:
    """The parameters' shapes, for a checkpoint to fill."""
    return jax.eval_shape(lambda: init_params(gpt, 0))
