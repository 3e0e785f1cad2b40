"""A text's tokens, split for training and validation, and sampled in batches."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Self

import numpy as np

from ddpkit.data.documents import Source
from ddpkit.data.token_files import Tokens, tokens_of
from ddpkit.data.tokenizers import Tokenizer, with_start
from ddpkit.errors import UsageError

MOST_HELD_OUT = 250_000  # tokens of many documents; a tenth of a large corpus would take hours


class Corpus:
    """The first nine tenths of a text train; the last tenth validates."""

    def __init__(
        self, text: str | Iterable[str], tokenizer: Tokenizer, context: int, name: str = "the text"
    ) -> None:
        dtype = np.min_scalar_type(tokenizer.vocab_size - 1)
        chunks = [text] if isinstance(text, str) else text
        ids = np.concatenate([tokenizer.encode(chunk).astype(dtype) for chunk in chunks])
        ids = with_start(ids, tokenizer)
        self._split(Tokens(ids, hashlib.sha256(ids.data).hexdigest()), context, name)

    @classmethod
    def read(
        cls, source: Source, tokenizer: Tokenizer, context: int, validation: Source | None = None
    ) -> Self:
        """A corpus that stays on the disk. With `validation`, all of `source` trains."""
        self = cls.read_training(source, tokenizer, context, hold_out=validation is None)
        if validation is not None:
            self.read_validation(validation, tokenizer)
        return self

    @classmethod
    def read_training(
        cls, source: Source, tokenizer: Tokenizer, context: int, hold_out: bool
    ) -> Self:
        """The first half of `read`. Without `hold_out`, `read_validation` must follow."""
        self, tokens = cls.__new__(cls), tokens_of(source, tokenizer)
        if hold_out:
            most = None if source.is_one_text else max(MOST_HELD_OUT, context + 1)
            self._split(tokens, context, source.name, most)
            return self
        _require_length(source.name, len(tokens.ids), context + 1, context)
        self.tokens, self.train, self.context = tokens.ids, tokens.ids, context
        self._files = [tokens]
        self.sha256 = hashlib.sha256(f"all of {tokens.sha256}".encode()).hexdigest()
        return self

    def read_validation(self, source: Source, tokenizer: Tokenizer) -> None:
        tokens = tokens_of(source, tokenizer)
        _require_length(source.name, len(tokens.ids), 2, self.context)
        self.validation = tokens.ids
        self._files.append(tokens)

    @property
    def report(self) -> str:
        """What was read, and what was left out: a line for each source."""
        return "\n".join(file.report for file in self._files)

    def _split(self, tokens: Tokens, context: int, name: str, most: int | None = None) -> None:
        count = len(tokens.ids)
        _require_length(name, count, 10 * (context + 1), context)  # a tenth must fill a sequence
        self.tokens, self.context, self._files = tokens.ids, context, [tokens]
        trained = max(count * 9 // 10, count - (most or count))
        self.train, self.validation = np.split(self.tokens, [trained])
        # A resumed run checks this, to be sure that it goes on with the same text.
        self.sha256 = tokens.sha256

    def batch(
        self, step: int, size: int, seed: int, keys: bool = False, only: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Random sequences of the training text, and with `keys` a dropout key for each.

        A pure function of the seed and the step, so a resumed run needs no iterator's state. With
        `only`, just those examples are read, and the others are zeros.
        """
        # Raw bits, because NumPy promises that those stay the same in its later versions.
        bits = np.random.PCG64([seed, step]).random_raw((size, 3))
        starts = (bits[:, :1] % (len(self.train) - self.context)).astype(np.int64)
        sequences = self._read(self.train, starts + np.arange(self.context + 1), only)
        batch = {"inputs": sequences[:, :-1], "targets": sequences[:, 1:]}
        return {**batch, "key": bits[:, 1:].astype(np.uint32)} if keys else batch

    def validation_batches(
        self, size: int, at_most: int | None = None, only: np.ndarray | None = None
    ) -> Iterator[dict[str, np.ndarray]]:
        """Batches that predict each validation token after the first exactly once.

        The last is padded with weight 0, so all have one shape and compile once. With `at_most`,
        that many batches of evenly spaced sequences give an estimate. `only` is as for `batch`.
        """
        last = len(self.validation) - 1
        sequences = -(-last // self.context)
        taken = min(sequences, at_most * size) if at_most else sequences
        for first in range(0, taken, size):
            starts = np.arange(first, first + size) * sequences // taken * self.context
            at = np.minimum(starts, last)[:, None] + np.arange(self.context + 1)
            ids = self._read(self.validation, np.minimum(at, last), only)
            weight = (at[:, 1:] <= last).astype(np.float32)
            yield {"inputs": ids[:, :-1], "targets": ids[:, 1:], "weight": weight}

    def _read(self, ids: np.ndarray, at: np.ndarray, only: np.ndarray | None) -> np.ndarray:
        found, rows = np.zeros(at.shape, np.int32), slice(None) if only is None else only
        found[rows] = ids[at[rows]]
        for file in self._files:
            file.release_pages()
        return found


def _require_length(name: str, count: int, needed: int, context: int) -> None:
    if count < needed:
        raise UsageError(
            f"{name} is too short: it has {count:,} tokens, and a context of {context} needs "
            f"{needed:,}; use more text or a smaller --context"
        )
