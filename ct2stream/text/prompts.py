"""Checking and tokenizing whatever a caller gives as a prompt."""

import bisect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from ct2stream.errors import ContextLengthError, PromptError
from ct2stream.text.chat import ChatTemplate, check_messages
from ct2stream.text.encoder import Encoder
from ct2stream.text.vocabulary import Vocabulary

# As NLLB, mBART, M2M100 and Marian spell them.
_LANGUAGE = re.compile(r"([a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2})|__([a-z]{2,3})__|>>(\w+)<<")
_PART = 100_000  # characters


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation, as the caller gave it."""

    messages: Any
    template_args: Mapping[str, Any] = field(default_factory=dict)
    truncate: bool = False


def snapshot(prompt: Any) -> Any:
    """Copy a prompt: the caller may change its list before another thread has read it."""
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    if isinstance(prompt, list | tuple):
        if prompt and isinstance(prompt[0], Mapping):
            return [dict(item) if isinstance(item, Mapping) else item for item in prompt]
        return list(prompt)
    return prompt


def size_of(prompt: Any) -> int:
    """Roughly how many characters there are to tokenize."""
    if isinstance(prompt, Chat):
        return size_of(prompt.messages)
    if isinstance(prompt, Mapping):
        return sum(map(size_of, prompt.values()))
    if isinstance(prompt, list):
        return len(prompt) if prompt and type(prompt[0]) is int else sum(map(size_of, prompt))
    return len(prompt) if isinstance(prompt, str) else 1


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix of two sequences of one type."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda n: first[:n] != second[:n])


class Prompts:
    """Turns prompts into ids that the engine can take, or raises PromptError."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: Vocabulary,
        tokens: Sequence[str],
        context_length: int,
        encoder_decoder: bool,
    ) -> None:
        self.encoder = Encoder(tokenizer)
        self._template = ChatTemplate(tokenizer, vocabulary, self.encoder)
        self._size = len(tokens)
        self._context_length = context_length
        # A decoder-only model needs one place for the reply.
        self._room = context_length if encoder_decoder else context_length - 1
        self._encoder_decoder = encoder_decoder
        # No text longer than the first bound can fit; the second keeps a refusal quick.
        self._max_characters = min(
            context_length * max(16, max(map(len, tokens))), max(2**20, 16 * context_length)
        )
        matches = map(_LANGUAGE.fullmatch, tokens if encoder_decoder else ())
        self._languages = {m[1] or m[2] or m[3]: i for i, m in enumerate(matches) if m}
        self.language_ids = frozenset(self._languages.values())
        # Marian names the target language in the source text.
        self._target_in_source = any(tokens[i].startswith(">>") for i in self.language_ids)

    def check_language(self, option: str, name: str) -> None:
        if not self._languages or (option == "source_lang" and self._target_in_source):
            raise ValueError(f"This model has no language tokens for {option}. Leave it out.")
        if name not in self._languages:
            known = ", ".join(sorted(self._languages))
            raise ValueError(f"{option} {name!r} is not one of this model's languages: {known}")

    def target_language(self, name: str | None) -> list[int]:
        """The token that a reply in this language starts with, if there is one."""
        return [] if name is None or self._target_in_source else [self._languages[name]]

    def count(self, prompt: Any) -> int:
        if isinstance(prompt, Chat):
            messages = check_messages(prompt.messages)
            return len(self._template.encode(messages, prompt.template_args))
        if isinstance(prompt, list):
            return len(self._checked(prompt))
        if not isinstance(prompt, str):
            raise PromptError(f"Only text or messages can be counted, not {type(prompt).__name__}.")
        return len(self._framed(self.encoder.encode(prompt)))

    def document(self, text: str) -> list[int]:
        """The ids of a text of any length, in parts that bound the tokenizer's memory."""
        ids, start = [], 0
        while start < len(text):
            space = text.find(" ", start + _PART, start + 2 * _PART)
            end = space if space > 0 else start + 2 * _PART
            ids += self.encoder.encode(text[start:end])
            start = end
        return ids

    def fragment(self, text: str) -> list[int]:
        """The ids of a text that is not a whole prompt."""
        self._check_size(len(text))
        return self._checked(self.encoder.encode(text))

    def encode(
        self,
        prompt: Any,
        max_tokens: int = 1,
        source_lang: str | None = None,
        target_lang: str | None = None,
    ) -> list[int]:
        if isinstance(prompt, Chat):
            ids = self._chat(prompt, max_tokens)
        elif isinstance(prompt, str):
            self._check_size(len(prompt))
            ids = self.encoder.encode(prompt)
            ids = ids and self._framed(ids)
        elif isinstance(prompt, list):
            ids = prompt
        else:
            raise PromptError(
                f"A prompt must be a string or a list of token ids, not {type(prompt).__name__}."
            )
        if not ids:
            raise PromptError("The prompt is empty. Give at least one token.")
        if target_lang is not None and self._target_in_source:
            ids = [self._languages[target_lang], *ids]
        if len(ids) > self._room:
            raise ContextLengthError(len(ids), self._context_length)
        ids = self._checked(ids)
        if source_lang is not None:
            ids = self._in_language(ids, self._languages[source_lang])
        return ids

    def prefix(self, prompt: Any) -> list[int]:
        """The ids that any later prompt which starts with `prompt` will start with."""
        if not isinstance(prompt, Chat):
            ids = self.encode(prompt)
            if not isinstance(prompt, str):
                return ids
            others = [self._framed(self.encoder.encode(prompt + end)) for end in ("a", " a")]
        else:
            messages = check_messages(prompt.messages)
            if messages[-1]["role"] == "user":
                # The reply follows; two tokens must be left for the engine to start from.
                return self.encode(prompt)[:-2]
            # Templates render the last turn differently, so render it with a turn after it.
            ids, *others = (
                self.encode(Chat([*messages, {"role": "user", "content": c}], prompt.template_args))
                for c in "a?"
            )
        return ids[: min(common_length(ids, other) for other in others)]

    def _framed(self, ids: list[int]) -> list[int]:
        before, after = self.encoder.before, self.encoder.after
        doubled = ids[: len(before)] == before
        return ([] if doubled else before) + ids + after

    def _in_language(self, ids: list[int], language: int) -> list[int]:
        for place in (0, -1):
            if ids[place] in self.language_ids:
                ids[place] = language
                return ids
        if len(ids) == self._room:
            raise ContextLengthError(len(ids) + 1, self._context_length)
        return [language, *ids]

    def _check_size(self, characters: int) -> None:
        if characters > self._max_characters:
            raise ContextLengthError(characters // 4, self._context_length, estimated=True)

    def _checked(self, ids: list[Any]) -> list[int]:
        for place, i in enumerate(ids):
            if type(i) is not int and (isinstance(i, bool) or not isinstance(i, Integral)):
                raise PromptError(
                    f"Item {place} of the prompt is a {type(i).__name__}, not a token id. Use "
                    "chat for messages, and generate_batch for several prompts."
                )
            if not 0 <= int(i) < self._size:
                raise PromptError(
                    f"Token id {i} is out of range: this model's ids are 0 to {self._size - 1}."
                )
        return [int(i) for i in ids]

    def _chat(self, chat: Chat, max_tokens: int) -> list[int]:
        messages = check_messages(chat.messages)

        def encode(kept: list[dict[str, Any]]) -> list[int]:
            self._check_size(size_of(kept))
            return self._template.encode(kept, chat.template_args)

        if not chat.truncate:
            return encode(messages)

        head = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
        # Whole turns go, so that what is left starts with the user as templates require.
        starts = [head] + [i for i, m in enumerate(messages) if i > head and m["role"] == "user"]
        room = self._room if self._encoder_decoder else self._context_length - max_tokens

        def fits(start: int) -> bool:
            kept = messages[:head] + messages[start:]
            return size_of(kept) <= self._max_characters and len(encode(kept)) <= room

        first = 0 if fits(head) else bisect.bisect_left(starts[:-1], True, key=fits)
        return encode(messages[:head] + messages[starts[first] :])
