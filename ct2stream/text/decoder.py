"""The incremental decoder: characters, then stop strings, then boundaries."""

from collections.abc import Sequence
from typing import Any

from ct2stream.text.boundaries import RULES, Boundary, check_boundary
from ct2stream.text.characters import open_reader
from ct2stream.text.stops import StopFilter, check_stops
from ct2stream.text.vocabulary import Vocabulary


class Cutter:
    """Passes text through, and holds back what follows its last boundary."""

    __slots__ = ("_cut", "_held")

    def __init__(self, boundary: Boundary) -> None:
        self._cut = RULES[check_boundary(boundary)]
        self._held = ""

    def push(self, text: str, last: bool = False) -> str:
        text = self._held + text
        cut = len(text) if last or not text else self._cut(text)
        self._held = text[cut:]
        return text[:cut]


class UncutDecoder:
    """Turns token ids into characters, up to the first stop string, ignoring boundaries."""

    __slots__ = ("_reader", "hidden", "stops", "vocabulary")

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt_ids: Sequence[int],
        stop: str | Sequence[str],
        skip_special_tokens: bool,
    ) -> None:
        self.vocabulary = vocabulary
        self._reader = open_reader(vocabulary, prompt_ids)
        self.hidden = vocabulary.hidden if skip_special_tokens else frozenset()
        self.stops = StopFilter(check_stops(stop))

    def push(self, token_id: int) -> str:
        if self.stops.found is not None:
            return ""
        if token_id not in self.hidden:
            return self.stops.push(self._reader.push(token_id))
        spelling = self.vocabulary.text([token_id])
        if not (stop := self.stops.ending_with(spelling)):
            return ""
        text = self.flush()
        self.stops.found = stop
        return text.removesuffix(stop.removesuffix(spelling))

    def flush(self) -> str:
        if self.stops.found is not None:
            return ""
        return self.stops.push(self._reader.flush()) + self.stops.flush()


class TextDecoder:
    """Turns token ids into exact text as they come, in constant time per token.

    `tokenizer` is a transformers tokenizer, a `tokenizers.Tokenizer` or a
    `SentencePieceProcessor`. `prompt_ids` are the tokens that the text continues.
    """

    __slots__ = ("_cutter", "_stops", "_uncut")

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
        self._uncut = UncutDecoder(vocabulary, prompt_ids, stop, skip_special_tokens)
        self._stops = self._uncut.stops
        self._cutter = Cutter(boundary)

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
        return self._cutter.push(self._uncut.push(token_id), self._stops.found is not None)

    def flush(self) -> str:
        """Return all the text that is held back. Call it when no more tokens will come."""
        return self._cutter.push(self._uncut.flush(), last=True)
