"""Refusing the sources that CTranslate2's Translator treats as empty.

It skips them, and then numbers the other rows of their call as if they had not been there. So one
of them in a call would hand its neighbours each other's replies.
"""

from collections.abc import Collection, Sequence
from typing import Any

from ct2stream.errors import PromptError

# CTranslate2 does not expose a model's start and end tokens. These are what converters choose.
_STARTS, _ENDS = ("<s>", "<bos>", "<pad>"), ("</s>", "<eos>")


class Sources:
    def __init__(self, tokenizer: Any, tokens: Sequence[str], end_ids: Collection[int]) -> None:
        def named(usual: Sequence[str], *roles: str) -> set[int]:
            names = {*usual, *(str(getattr(tokenizer, role, None) or usual[0]) for role in roles)}
            return {tokens.index(name) for name in names if name in tokens}

        self._ends = named(_ENDS, "eos_token") | set(end_ids)
        self._starts = named(_STARTS, "bos_token", "pad_token") | self._ends

    def check(self, ids: Sequence[int]) -> None:
        """CTranslate2 assumes that a single token after the end token is a language code."""
        first, rest = ids[0], ids[1:]
        if len(rest) > 2 or first not in self._starts:
            return
        if not rest or rest[0] in self._ends or (first in self._ends and len(rest) == 1):
            raise PromptError("The prompt has no text before its end token. Give it some.")
