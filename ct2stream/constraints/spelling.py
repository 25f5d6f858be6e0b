"""A model's vocabulary, with the interface that llguidance expects of a tokenizer."""

import re
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from ct2stream.chat.tools import MOST_FORMATS
from ct2stream.errors import ConstraintError
from ct2stream.text.vocabulary import Vocabulary

_SPECIAL = b"\xff"  # llguidance's prefix for a special token, which no text matches
# Placeholder tokens, which no model can write. In a grammar, each stands for an inset.
CHOICES = "<|ct2stream_choices|>"
TOOL_INPUTS = [f"<|ct2stream_input_{number}|>" for number in range(MOST_FORMATS)]


class Spelling:
    """Each token has the bytes that the decoder gives it, so the grammar sees the reply's text."""

    bos_token_id = None

    def __init__(
        self, vocabulary: Vocabulary, encode: Callable[[str], list[int]], size: int
    ) -> None:
        if vocabulary.spell is None:
            raise ConstraintError(
                "This model's replies cannot be constrained, because the text of a token depends "
                "on its neighbours. Use a model with a byte-level or SentencePiece tokenizer."
            )
        self._encode, self.size = encode, size
        self.tokens = [
            _SPECIAL * (i in vocabulary.special) + vocabulary.bytes(i) for i in range(size)
        ]
        self.spaced = np.array([token.startswith(b" ") for token in self.tokens])
        self.lone_spaces = np.array([token == b" " for token in self.tokens])
        # Each request has its own end tokens, so llguidance's is one that no model can write.
        self.eos_token_id = size
        self.tokens.append(_SPECIAL + b"[end]")
        self.placeholders = {name: i for i, name in enumerate([CHOICES, *TOOL_INPUTS], size + 1)}
        self.tokens += [_SPECIAL + name.encode() for name in self.placeholders]
        self.completing = cache(self._completing)

    def _completing(self, before: bytes, tags: tuple[bytes, ...]) -> list[int]:
        """The tokens that would complete one of `tags` after a text that ends with `before`."""
        search = re.compile(b"|".join(map(re.escape, tags))).search
        return [i for i, token in enumerate(self.tokens[: self.size]) if search(before + token)]

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize `text` as it would usually be tokenized in the middle of a reply."""
        # The tokenizer may add a space at the start. A line break keeps that away from the text.
        for lead in ("", "\n"):
            ids = self._encode(lead + text.decode())
            start, spelled = len(ids), b""
            while start and len(spelled) < len(text):
                start -= 1
                spelled = self.tokens[min(ids[start], self.eos_token_id)] + spelled
            if spelled == text:
                return ids[start:]
        # The tokenizer has normalized the text, or found a special token in it.
        return self.longest_first(text)

    def longest_first(self, text: bytes) -> list[int]:
        """Tokenize greedily. A byte with no token becomes the end token, which stops a grammar."""
        ids: list[int] = []
        start = 0
        while start < len(text):
            ends = range(min(start + self._longest, len(text)), start, -1)
            end = next((end for end in ends if text[start:end] in self._ids), None)
            if end is None:
                return [*ids, self.eos_token_id]
            ids.append(self._ids[text[start:end]])
            start = end
        return ids

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._ids))

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {spelled: i for i, spelled in enumerate(self.tokens)}
