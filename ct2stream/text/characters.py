"""Turning token ids into complete characters, one token at a time."""

import codecs
from collections.abc import Sequence

from ct2stream.text.vocabulary import Vocabulary

# How much of a prompt's end is looked at, and how many tokens one character may span.
_LOOK_BACK = 8


class ByteReader:
    """For tokenizers in which each token has fixed bytes. It decodes them as UTF-8."""

    __slots__ = ("_bytes", "_drop_space", "_pending")

    def __init__(self, vocabulary: Vocabulary, follows_text: bool) -> None:
        self._bytes = vocabulary.bytes
        self._drop_space = vocabulary.dummy_space and not follows_text
        self._pending = b""

    def push(self, token_id: int) -> str:
        data = self._bytes(token_id)
        if self._drop_space and data:
            data, self._drop_space = data.removeprefix(b" "), False
        data = self._pending + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        return text

    def flush(self) -> str:
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")


class WindowReader:
    """For any other tokenizer. A token's text is what it adds to the few tokens before it."""

    __slots__ = ("_context", "_pending", "_shown", "_vocabulary")

    def __init__(self, vocabulary: Vocabulary, context: list[int]) -> None:
        self._vocabulary = vocabulary
        self._context = context
        self._pending: list[int] = []
        self._shown = len(vocabulary.decode(context))

    def push(self, token_id: int) -> str:
        if not 0 <= token_id < self._vocabulary.size:
            return ""
        self._pending.append(token_id)
        text = self._vocabulary.decode(self._context + self._pending)
        unfinished = text.endswith("\ufffd")
        if unfinished and len(self._pending) < _LOOK_BACK:
            return ""
        new = text[self._shown : len(text) - unfinished]
        # This group of tokens starts on a character boundary, so it is the next context. If it has
        # no text, keep the old context too, or the decoder would think that it is at the start.
        alone = self._vocabulary.decode(self._pending)
        if not alone:
            self._pending[:0] = self._context[-_LOOK_BACK:]
            alone = self._vocabulary.decode(self._pending)
        self._context, self._pending = self._pending, []
        self._shown = len(alone) - unfinished
        return new

    def flush(self) -> str:
        text = self._vocabulary.decode(self._context + self._pending)
        new = text[self._shown :]
        self._context, self._pending, self._shown = self._context + self._pending, [], len(text)
        return new


def open_reader(vocabulary: Vocabulary, prompt_ids: Sequence[int]) -> ByteReader | WindowReader:
    tail = [int(i) for i in prompt_ids[-_LOOK_BACK:]]
    text = [i for i in tail if 0 <= i < vocabulary.size and i not in vocabulary.hidden]
    if vocabulary.spell is not None:
        return ByteReader(vocabulary, bool(text) or len(prompt_ids) > _LOOK_BACK)
    # Start on a character boundary, since some decoders let one stray byte spoil a whole run.
    while len(text) > 1 and vocabulary.decode(text).startswith("\ufffd"):
        del text[0]
    return WindowReader(vocabulary, text)
