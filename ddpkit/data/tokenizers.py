"""Text to token ids and back."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from ddpkit.data.byte_pairs import BytePairTokenizer, PublishedSettings
from ddpkit.errors import UsageError


class Tokenizer(Protocol):
    """What a run needs of a tokenizer. It stores `to_json()` and reloads it by `kind`."""

    kind: str
    start: tuple[int, ...]  # the ids that begin every document and every prompt (BOS)
    end: int | None  # the id that stands between documents (EOS)
    stop: tuple[int, ...]  # the ids at which generation stops

    @property
    def vocab_size(self) -> int: ...
    def encode(self, text: str) -> np.ndarray: ...
    def decode(self, ids: Any) -> str: ...
    def to_json(self) -> str: ...


class CharTokenizer:
    """One token for each character of the training text, numbered in Unicode order."""

    kind = "characters"
    start: tuple[int, ...] = ()
    end: int | None = None
    stop: tuple[int, ...] = ()

    def __init__(self, characters: Iterable[str]) -> None:
        self.characters = "".join(sorted(set(characters)))
        codes = code_points(self.characters)
        # By code point. The last entry stands for every character past the end of the table.
        self._ids = np.full(codes.max() + 2, -1, np.int32)
        self._ids[codes] = np.arange(len(codes))

    @classmethod
    def from_json(cls, stored: str) -> Self:
        return cls(json.loads(stored)["characters"])

    def to_json(self) -> str:
        return json.dumps({"characters": self.characters})

    @property
    def vocab_size(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> np.ndarray:
        ids = self._ids.take(code_points(text), mode="clip")
        if (ids < 0).any():
            unknown = "".join(sorted(set(text) - set(self.characters)))
            raise UsageError(
                f"the characters {unknown[:20]!r} are not in the model's vocabulary: "
                "use only characters that its training text has"
            )
        return ids

    def decode(self, ids: Any) -> str:
        return "".join(self.characters[i] for i in np.asarray(ids).tolist())


def with_start(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """The ids of a document or a prompt, after the start token unless they already begin with it.

    Training and sampling both call this, so a prompt begins as the training documents did.
    """
    if tuple(ids[: len(tokenizer.start)]) == tokenizer.start:
        return ids
    return np.concatenate([np.array(tokenizer.start, ids.dtype), ids])


def load_tokenizer(kind: str, path: Path, settings: PublishedSettings | None = None) -> Tokenizer:
    """The tokenizer in a file that holds its `to_json()`."""
    if kind not in (CharTokenizer.kind, BytePairTokenizer.kind):
        raise UsageError(f"{path} holds a tokenizer of the unknown kind {kind!r}: upgrade ddpkit")
    try:
        stored = path.read_text(encoding="utf-8-sig")
        if kind == CharTokenizer.kind:
            return CharTokenizer.from_json(stored)
        return BytePairTokenizer(stored, settings)
    except UsageError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged: put back a copy of it") from error


def code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
