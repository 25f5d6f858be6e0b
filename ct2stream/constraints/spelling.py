"""A model's vocabulary, in the shape of the tokenizer that llguidance asks for."""

import re
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np

from ct2stream.chat.tools import MOST_FORMATS
from ct2stream.errors import ConstraintError
from ct2stream.text.vocabulary import Vocabulary

_SPECIAL = b"\xff"  # llguidance's mark on a token that no text matches
# Tokens that no model writes. In a grammar, each stands for an inset.
CHOICES = "<|ct2stream_choices|>"
TOOL_INPUTS = [f"<|ct2stream_input_{number}|>" for number in range(MOST_FORMATS)]


class Spelling:
    """The bytes are those that the reader is shown, so the grammar and the text cannot differ."""

    bos_token_id = None

    def __init__(
        self, vocabulary: Vocabulary, encode: Callable[[str], list[int]], size: int
    ) -> None:
        if vocabulary.spell is None:
            raise ConstraintError(
                "This model's tokenizer spells a token differently by its neighbours, so its "
                "replies cannot be constrained. Use a byte-level or SentencePiece model."
            )
        self._encode, self.size = encode, size
        self.tokens = [
            _SPECIAL * (i in vocabulary.special) + vocabulary.bytes(i) for i in range(size)
        ]
        self.spaced = np.array([token.startswith(b" ") for token in self.tokens])
        self.lone_spaces = np.array([token == b" " for token in self.tokens])
        # The tokens of a few spaces, unless single ones are the only way to indent.
        gaps = [i for i, token in enumerate(self.tokens) if token and token in b" " * 7]
        self.gaps = gaps if b"  " in self.tokens else []
        # Each request has its own end tokens, so llguidance's is one that no model can write.
        self.eos_token_id = size
        self.tokens.append(_SPECIAL + b"[end]")
        self.placeholders = {name: i for i, name in enumerate([CHOICES, *TOOL_INPUTS], size + 1)}
        self.tokens += [_SPECIAL + name.encode() for name in self.placeholders]
        self.completing = cache(self._completing)

    def _completing(self, before: bytes, tags: tuple[bytes, ...]) -> list[int]:
        """The tokens that would put one of some tags into a text that ends with `before`."""
        search = re.compile(b"|".join(map(re.escape, tags))).search
        return [i for i, token in enumerate(self.tokens[: self.size]) if search(before + token)]

    def __call__(self, text: bytes) -> list[int]:
        """The tokens that the model would know `text` by, in the middle of a reply."""
        # An encoder may add a dummy space, which a line break keeps away from the text.
        for lead in ("", "\n"):
            ids = self._encode(lead + text.decode())
            start, spelled = len(ids), b""
            while start and len(spelled) < len(text):
                start -= 1
                spelled = self.tokens[min(ids[start], self.eos_token_id)] + spelled
            if spelled == text:
                return ids[start:]
        return self.longest_first(text)  # it normalizes the text, or reads a special token in it

    def longest_first(self, text: bytes) -> list[int]:
        """A byte that has no token becomes the end token, which stops the grammar there."""
        ids: list[int] = []
        start = 0
        while start < len(text):
            pieces = (
                text[start : start + length]
                for length in range(min(self._longest, len(text) - start), 0, -1)
            )
            piece = next((piece for piece in pieces if piece in self._ids), None)
            if piece is None:
                return [*ids, self.eos_token_id]
            ids.append(self._ids[piece])
            start += len(piece)
        return ids

    @cached_property
    def _longest(self) -> int:
        return max(map(len, self._ids))

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        return {spelled: i for i, spelled in enumerate(self.tokens)}
