"""From an encoder's texts, pairs or token ids to the rows that the engine takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

from tokenizers import normalizers

from ct2stream.convert.encoder_folder import EncoderFolder
from ct2stream.errors import ContextLengthError, PromptError

_CHARACTERS_PER_TOKEN = 100  # a text with more than this for the whole context is not tokenized
_WINDOW, _WINDOW_CHARACTERS = 256, 2**17  # what is tokenized, and sorted by length, at once


@dataclass(frozen=True, slots=True)
class Texts:
    """What one request gives an encoder. With a query, each item is paired with it."""

    items: Sequence[str | Sequence[int]]
    prompt: str
    query: str | None
    truncate: bool
    unlimited: bool = False  # they are only to be counted


class Row(NamedTuple):
    place: int  # among the request's items
    ids: list[int]
    types: list[int] | None = None


class EncoderInputs:
    """It changes nothing once it is made, so any number of threads may use it."""

    def __init__(self, folder: EncoderFolder, context_length: int) -> None:
        self.settings, self.context_length = folder.settings, context_length
        self._size, self._longest = folder.vocabulary_size, context_length * _CHARACTERS_PER_TOKEN
        tokenizer = self._tokenizer = folder.tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if self.settings.lowercase:
            own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])

    def prompt(self, name: str | None) -> str:
        prompts = self.settings.prompts
        if name is not None and name not in list(prompts):
            cure = f"It has: {', '.join(prompts)}." if prompts else "Put any prefix in the text."
            raise PromptError(f"This model has no prompt named {name!r}. {cure}")
        return self.settings.default_prompt if name is None else prompts[name]

    def unpooled(self, prompt: str) -> int:
        """How many tokens at the start of each text the pooling leaves out."""
        if self.settings.include_prompt or not prompt:
            return 0
        special = self._tokenizer.encode(prompt).special_tokens_mask
        return len(special) - sum(special[-1:])

    def window(self, texts: Texts, start: int) -> list[Row]:
        """The rows of the next few items. An item that cannot be one raises PromptError."""
        rows, places, inputs, characters = [], [], [], 0
        for place, item in enumerate(texts.items[start : start + _WINDOW], start):
            if isinstance(item, str):
                parts = [item] if texts.query is None else [texts.query, item]
                parts = [self._text(part, place, texts) for part in parts]
                parts[0] = texts.prompt + parts[0]
                places.append(place)
                inputs.append(parts[0] if texts.query is None else tuple(parts))
                characters += sum(map(len, parts))
            else:
                rows.append(self._given(item, place, texts))
                characters += len(rows[-1].ids)
            if characters >= _WINDOW_CHARACTERS:
                break
        # Unlike `encode`, this lets go of the GIL.
        encodings = self._tokenizer.encode_batch(inputs)
        return rows + [self._row(*pair, texts) for pair in zip(encodings, places, strict=True)]

    def count(self, texts: Texts) -> int:
        texts, done, tokens = replace(texts, unlimited=not texts.truncate), 0, 0
        while rows := self.window(texts, done):
            done, tokens = done + len(rows), tokens + sum(len(row.ids) for row in rows)
        return tokens

    def _text(self, text: str, place: int, texts: Texts) -> str:
        if len(text) > self._longest and not texts.unlimited:
            if not texts.truncate:
                raise self._too_long(len(text) // 4, place, texts, estimated=True)
            text = " ".join(text.split())[: self._longest]  # or it might keep only spaces
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(
                f"Text {place} has a lone surrogate at {error.start}, so it is not Unicode. "
                "Remove or replace it."
            ) from None
        return text

    def _row(self, encoding: Any, place: int, texts: Texts) -> Row:
        ids, types = encoding.ids, encoding.type_ids
        if (excess := len(ids) - self.context_length) > 0 and not texts.unlimited:
            if not texts.truncate:
                raise self._too_long(len(ids), place, texts)
            kept = _kept(encoding.special_tokens_mask, encoding.sequence_ids, excess)
            ids, types = [ids[i] for i in kept], [types[i] for i in kept]
        return Row(place, self._checked(ids, place), types if self.settings.token_types else None)

    def _given(self, ids: Sequence[int], place: int, texts: Texts) -> Row:
        if len(ids) > self.context_length and not texts.unlimited:
            if not texts.truncate:
                raise self._too_long(len(ids), place, texts)
            ids = ids[: self.context_length]
        for i in ids:
            if type(i) is not int and (isinstance(i, bool) or not isinstance(i, Integral)):
                raise PromptError(f"Text {place} holds a {type(i).__name__}, not a token id.")
        return Row(place, self._checked(list(map(int, ids)), place))

    def _checked(self, ids: list[int], place: int) -> list[int]:
        if not ids:
            raise PromptError(f"Text {place} has no tokens. Give it at least one.")
        for i in (min(ids), max(ids)):
            if not 0 <= i < self._size:
                raise PromptError(
                    f"Token id {i} in text {place} is out of range: this model's ids are from 0 "
                    f"to {self._size - 1}. Give text, or ids from this model's own tokenizer."
                )
        return ids

    def _too_long(
        self, tokens: int, place: int, texts: Texts, estimated: bool = False
    ) -> ContextLengthError:
        error = ContextLengthError(tokens, self.context_length, estimated)
        what = f"text {place}" if texts.query is None else f"document {place} with the query"
        error.args = (
            f"This model's maximum context length is {self.context_length} tokens, and {what} "
            f"takes {'about ' * estimated}{tokens}. Split it, or pass truncate='end'.",
        )
        return error


def _kept(special: list[int], sides: list[int | None], excess: int) -> list[int]:
    """The places that stay when the longer text of a pair, or the only one, loses its end."""
    first, second = (
        [i for i, side in enumerate(sides) if side == wanted and not special[i]]
        for wanted in (0, 1)
    )
    shorter, longer = sorted([first, second], key=len)
    room = len(first) + len(second) - excess
    few = min(len(shorter), room // 2)
    dropped = {*shorter[few:], *longer[room - few :]}
    return [i for i in range(len(sides)) if i not in dropped]
