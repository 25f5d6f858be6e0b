"""The incremental decoder: characters, then stop strings, then boundaries."""

from collections.abc import Sequence
from typing import Any

from ct2stream.text.boundaries import RULES, Boundary, check_boundary
from ct2stream.text.characters import open_reader
from ct2stream.text.stops import StopFilter, check_stops
from ct2stream.text.vocabulary import Vocabulary


class TextDecoder:
    """Turns token ids into exact text as they come, in constant time a token.

    `tokenizer` is a transformers tokenizer, a `tokenizers.Tokenizer` or a
    `SentencePieceProcessor`. `prompt_ids` are the tokens that the text continues.
    """

    __slots__ = ("_cut", "_held", "_hidden", "_reader", "_stops", "_vocabulary")

    def __init__(
        self,
        tokenizer: Any,
        *,
        prompt_ids: Sequence[int] = (),
        stop: str | Sequence[str] = (),
        boundary: Boundary = "word",
        skip_special_tokens: bool = True,
    ) -> None:
        vocabulary = tokenizer if isinstance(tokenizer, Vocabulary) else Vocabulary(tokenizer)
        self._vocabulary = vocabulary
        self._hidden = vocabulary.special if skip_special_tokens else frozenset()
        self._reader = open_reader(vocabulary, prompt_ids)
        self._stops = StopFilter(check_stops(stop))
        self._cut = RULES[check_boundary(boundary)]
        self._held = ""

    @property
    def stopped(self) -> bool:
        """Whether a stop string has completed. All text before it has then been returned."""
        return self._stops.found is not None

    @property
    def stop_string(self) -> str | None:
        """The stop string that completed, if one has."""
        return self._stops.found

    def push(self, token_id: int) -> str:
        """Take one token, and return the text that is now ready, which may be none."""
        if self._stops.found is not None:
            return ""
        if token_id in self._hidden:
            return self._push_hidden(self._vocabulary.bytes(token_id).decode(errors="replace"))
        text = self._held + self._stops.push(self._reader.push(token_id))
        if not text:
            return ""
        cut = len(text) if self._stops.found is not None else self._cut(text)
        self._held = text[cut:]
        return text[:cut]

    def _push_hidden(self, spelling: str) -> str:
        stop = self._stops.ending_with(spelling) if spelling else None
        if stop is None:
            return ""
        text = self.flush()
        self._stops.found = stop
        return text.removesuffix(stop.removesuffix(spelling))

    def flush(self) -> str:
        """Return all that is held. Call it when no more tokens will come."""
        if self._stops.found is not None:
            return ""
        held, self._held = self._held, ""
        return held + self._stops.push(self._reader.flush()) + self._stops.flush()
