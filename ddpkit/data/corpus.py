"""A text's tokens, split for training and validation, and cut into batches."""

import hashlib
from collections.abc import Iterable, Iterator

import numpy as np

from ddpkit.data.tokenizers import Tokenizer
from ddpkit.errors import UsageError


class Corpus:
    """The first nine tenths of a text train; the last tenth validates."""

    def __init__(
        self, text: str | Iterable[str], tokenizer: Tokenizer, context: int, name: str = "the text"
    ) -> None:
        smallest = np.min_scalar_type(tokenizer.vocab_size - 1)
        pieces = [text] if isinstance(text, str) else text
        self.tokens = np.concatenate([tokenizer.encode(piece).astype(smallest) for piece in pieces])
        needed = 10 * (context + 1)  # so that the last tenth fills a window
        if len(self.tokens) < needed:
            raise UsageError(
                f"{name} is too short: it has {len(self.tokens):,} tokens, and a context of "
                f"{context} needs {needed:,}; use more text or a smaller --context"
            )
        self.train, self.validation = np.split(self.tokens, [len(self.tokens) * 9 // 10])
        self.context = context
        # A resumed run checks this, to be sure that it goes on with the same text.
        self.sha256 = hashlib.sha256(self.tokens.data).hexdigest()

    def batch(self, step: int, size: int, seed: int, keys: bool = False) -> dict[str, np.ndarray]:
        """Random windows of the training text, and with `keys` a dropout key for each.

        A pure function of the seed and the step, so a resumed run needs no iterator's state.
        """
        # Raw bits, because NumPy promises that those stay the same in its later versions.
        bits = np.random.PCG64([seed, step]).random_raw((size, 3))
        starts = (bits[:, :1] % (len(self.train) - self.context)).astype(np.int64)
        windows = self.train[starts + np.arange(self.context + 1)].astype(np.int32)
        batch = {"inputs": windows[:, :-1], "targets": windows[:, 1:]}
        return {**batch, "key": bits[:, 1:].astype(np.uint32)} if keys else batch

    def validation_batches(
        self, size: int, at_most: int | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """Batches that predict each validation token after the first exactly once.

        The last is padded with weight 0, so all have one shape and compile once. With `at_most`,
        that many batches of evenly spaced windows give a cheap estimate.
        """
        last = len(self.validation) - 1
        starts = np.arange(0, last, self.context)
        if at_most and len(starts) > at_most * size:
            starts = starts[np.arange(at_most * size) * len(starts) // (at_most * size)]
        starts = np.pad(starts, (0, -len(starts) % size), constant_values=last)
        for rows in starts.reshape(-1, size, 1):
            at = rows + np.arange(self.context + 1)
            windows = self.validation.take(at, mode="clip").astype(np.int32)
            weight = (at[:, 1:] <= last).astype(np.float32)
            yield {"inputs": windows[:, :-1], "targets": windows[:, 1:], "weight": weight}
