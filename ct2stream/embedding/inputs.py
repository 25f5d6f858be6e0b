"""Tokenizing, checking and truncating an encoder's texts, pairs and token ids."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf
from numbers import Integral
from typing import Any, NamedTuple

from tokenizers import normalizers

from ct2stream.convert.encoder_folder import EncoderFolder
from ct2stream.errors import ContextLengthError, PromptError

_CHARACTERS_PER_TOKEN = 100  # a request tokenizes at most this many per token of the context
_CHARACTERS_AT_ONCE = 2**17


@dataclass(frozen=True, slots=True)
class Texts:
    """The input of one request. If there is a query, each item is paired with it."""

    items: Sequence[str | Sequence[int]]
    prompt: str
    query: str | None
    truncate: bool
    max_length: int  # the most tokens in a text or a pair
    max_document_length: int | None = None
    unlimited: bool = False  # the texts are only being counted, so none is too long


class EncoderInput(NamedTuple):
    place: int  # its index among the request's items
    ids: list[int]
    types: list[int] | None = None


class EncoderInputs:
    """It is not changed after it is made, so any number of threads may use it."""

    def __init__(self, folder: EncoderFolder, context_length: int) -> None:
        self.settings, self.context_length = folder.settings, context_length
        self._size, self._longest = folder.vocabulary_size, context_length * _CHARACTERS_PER_TOKEN
        tokenizer = self._tokenizer = folder.tokenizer
        tokenizer.no_padding()
        tokenizer.no_truncation()
        if self.settings.lowercase:
            own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
        # The tokens that the tokenizer puts around every text.
        sample = tokenizer.encode("a")
        places = [i for i, side in enumerate(sample.sequence_ids) if side is not None] or [0]
        self._start, self._end = sample.ids[: places[0]], sample.ids[places[-1] + 1 :]

    def shortest(self, is_pair: bool) -> int:
        """Return the fewest tokens that a text or a pair can be truncated to."""
        return int(self._tokenizer.num_special_tokens_to_add(is_pair)) + 1 + is_pair

    def prompt(self, name: str | None) -> str:
        prompts = self.settings.prompts
        if name is not None and name not in list(prompts):
            cure = f"It has: {', '.join(prompts)}." if prompts else "Put any prefix in the text."
            raise PromptError(f"This model has no prompt named {name!r}. {cure}")
        return self.settings.default_prompt if name is None else prompts[name]

    def unpooled(self, prompt: str) -> int:
        """Count the tokens at the start of each text that pooling skips."""
        if self.settings.include_prompt or not prompt:
            return 0
        special = self._tokenizer.encode(prompt).special_tokens_mask
        return len(special) - sum(special[-1:])

    def rows(self, texts: Texts, start: int, most: int = 256) -> list[EncoderInput]:
        """Tokenize the next few items, from `start`. An invalid item raises PromptError."""
        rows, places, inputs, characters = [], [], [], 0
        for place, item in enumerate(texts.items[start : start + most], start):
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
            if characters >= _CHARACTERS_AT_ONCE:
                break
        # Unlike `encode`, this releases the GIL.
        encodings = self._tokenizer.encode_batch(inputs)
        return rows + [self._row(*pair, texts) for pair in zip(encodings, places, strict=True)]

    def count(self, texts: Texts) -> int:
        texts, done, tokens = replace(texts, unlimited=not texts.truncate), 0, 0
        while rows := self.rows(texts, done):
            done, tokens = done + len(rows), tokens + sum(len(row.ids) for row in rows)
        return tokens

    def _text(self, text: str, place: int, texts: Texts) -> str:
        if len(text) > self._longest and not texts.unlimited:
            if not texts.truncate:
                raise self._too_long(len(text) // 4, place, texts, estimated=True)
            # Some tokenizers drop whitespace, so a start that is nearly all blank might not fill
            # the context. Others give it tokens, so any other text must keep its whitespace.
            if sum(map(len, text[: self._longest].split())) < self._longest // 10:
                text = " ".join(text.split())
            text = text[: self._longest]
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(
                f"Text {place} has a lone surrogate at {error.start}, which is not valid Unicode. "
                "Remove or replace it."
            ) from None
        return text

    def _row(self, encoding: Any, place: int, texts: Texts) -> EncoderInput:
        ids, types = encoding.ids, encoding.type_ids
        if len(ids) > texts.max_length and not (texts.truncate or texts.unlimited):
            raise self._too_long(len(ids), place, texts)
        if texts.truncate and len(ids) > min(texts.max_length, texts.max_document_length or inf):
            kept = _kept(encoding.special_tokens_mask, encoding.sequence_ids, texts)
            ids, types = [ids[i] for i in kept], [types[i] for i in kept]
        return EncoderInput(
            place, self._checked(ids, place), types if self.settings.token_types else None
        )

    def _given(self, ids: Sequence[int], place: int, texts: Texts) -> EncoderInput:
        for i in ids:
            if type(i) is not int and (isinstance(i, bool) or not isinstance(i, Integral)):
                raise PromptError(f"Text {place} holds a {type(i).__name__}, not a token id.")
        ids, start, end = self._checked(list(map(int, ids)), place), self._start, self._end
        if ids[: len(start)] != start or ids[len(ids) - len(end) :] != end:
            raise PromptError(
                f"The token ids of text {place} are not this model's: they lack its start and end "
                f"tokens, {start} and {end}. Give text, or ids from this model's own tokenizer."
            )
        if len(ids) > texts.max_length and not texts.unlimited:
            if not texts.truncate:
                raise self._too_long(len(ids), place, texts)
            ids = ids[: texts.max_length - len(end)] + end
        return EncoderInput(place, ids)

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
            f"takes {'about ' if estimated else ''}{tokens}. Split it, or pass truncate='end'.",
        )
        return error


def _kept(special: list[int], sides: list[int | None], texts: Texts) -> list[int]:
    """Return the indexes of the tokens that truncation keeps. A pair's longer text is cut first."""
    first, second = (
        [i for i, side in enumerate(sides) if side == wanted and not special[i]]
        for wanted in (0, 1)
    )
    room = texts.max_length - (len(sides) - len(first) - len(second))
    document = second[: texts.max_document_length]
    shorter, longer = sorted([first, document], key=len)
    few = min(len(shorter), room // 2)
    dropped = {*shorter[few:], *longer[room - few :], *second[len(document) :]}
    return [i for i in range(len(sides)) if i not in dropped]
