"""Text to token ids, behind one face for every kind of tokenizer."""

import copy
import threading
from functools import cached_property
from typing import Any

from ct2stream.errors import PromptError
from ct2stream.text.vocabulary import backend_of, is_sentencepiece


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise PromptError(
            f"The text has a lone surrogate, U+{ord(text[error.start]):04X}, which is half of a "
            "character. Remove it, or decode the text from its source again."
        ) from None


class Encoder:
    """Safe to share between threads. It owns `tokenizer`, and turns off its cutting and padding."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._backend = backend_of(tokenizer)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        # The special tokens that the tokenizer puts around a text, such as BOS.
        bare, whole = self.encode("a"), self._encode("a", add_special=True)
        start = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        self.before, self.after = whole[:start], whole[start + len(bare) :]

    def encode(self, text: str) -> list[int]:
        """The ids of `text` alone. Special tokens spelled in it are read as such."""
        return self._encode(text)

    def encode_literal(self, text: str) -> list[int]:
        """The ids of `text`, reading no added token in it."""
        return self._encode(text, literal=True)

    @cached_property
    def _literal_backend(self) -> Any:
        backend = copy.deepcopy(self._backend)
        added = backend.get_added_tokens_decoder().values()
        backend.add_special_tokens([token.content for token in added if token.content.strip()])
        backend.encode_special_tokens = True
        return backend

    def _encode(self, text: str, *, add_special: bool = False, literal: bool = False) -> list[int]:
        check_text(text)
        if self._backend is not None:
            backend = self._literal_backend if literal else self._backend
            # Unlike encode, encode_batch lets go of the GIL.
            return list(backend.encode_batch([text], add_special_tokens=add_special)[0].ids)
        if is_sentencepiece(self._tokenizer):
            return list(self._tokenizer.encode(text, out_type=int))
        with self._lock:
            return list(
                self._tokenizer.encode(
                    text,
                    add_special_tokens=add_special,
                    split_special_tokens=literal,
                    verbose=False,
                )
            )
