"""GPT-2's tokenizer, which cuts any text into words and parts of words."""

import json
from typing import Any

import numpy as np

from ddpkit import compat
from ddpkit.errors import UsageError, import_extra

END_OF_TEXT = "<|endoftext|>"  # stood between the documents that GPT-2 was trained on


class BytePairTokenizer:
    """Made from the text of a published tokenizer.json, which a run stores as it is."""

    kind = "byte-pairs"

    def __init__(self, stored: str) -> None:
        tokenizers = import_extra("tokenizers", "gpt2")
        self._stored = stored
        # A file saved after training elsewhere may ask to cut every text to one length.
        whole_texts = {**json.loads(stored), "truncation": None, "padding": None}
        try:
            self._tokenizer = compat.usable(tokenizers.Tokenizer.from_str(json.dumps(whole_texts)))
        except Exception as error:  # before 1.0, tokenizers raises a bare Exception
            raise ValueError(str(error)) from error

    def to_json(self) -> str:
        return self._stored

    @property
    def vocab_size(self) -> int:
        return self._tokenizer.get_vocab_size()

    def encode(self, text: str) -> np.ndarray:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError("the text holds bytes that are not characters: use UTF-8") from None
        return np.array(self._tokenizer.encode(text, add_special_tokens=False).ids, np.int32)

    def decode(self, ids: Any) -> str:
        return self._tokenizer.decode([int(i) for i in ids], skip_special_tokens=False)
