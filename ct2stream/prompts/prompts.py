"""Checking and tokenizing whatever a caller gives as a prompt."""

import bisect
import contextlib
import functools
import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal, NamedTuple

from ct2stream.chat.messages import Message, as_data, check_messages
from ct2stream.chat.messages import is_conversation as is_conversation
from ct2stream.chat.template import ChatTemplate
from ct2stream.errors import ContextLengthError, PromptError
from ct2stream.prompts.infill import Infill
from ct2stream.prompts.truncation import cut_ids, keep_newest
from ct2stream.text.encoder import TextEncoder
from ct2stream.text.vocabulary import Vocabulary

# The language tokens of NLLB, mBART, M2M100 and Marian.
_LANGUAGE = re.compile(r"([a-z]{3}_[A-Z][a-z]{3}|[a-z]{2}_[A-Z]{2})|__([a-z]{2,3})__|>>(\w+)<<")
_PREFIX = re.compile(r"<2([a-z]{2,3}(?:[_-]\w+)?)>")  # MADLAD's go in the source text
_PART = 100_000  # how many characters of a long text are tokenized at a time
_COUNTED = 1_000_000  # in a truncated text, tokens beyond this many characters are estimated


@dataclass(frozen=True, slots=True)
class Chat:
    """A conversation, as the caller gave it."""

    messages: Any
    template_args: Mapping[str, Any] = field(default_factory=dict)
    truncate: bool = False
    tools: tuple[dict[str, Any], ...] = ()
    separate_reasoning: bool = False

    @property
    def variables(self) -> Mapping[str, Any]:
        """Everything that the template gets besides the messages."""
        if not self.tools:
            return self.template_args
        if self.template_args.get("tools"):
            raise PromptError("Tools were given both as tools and in template_args. Keep one.")
        return {**self.template_args, "tools": as_data(self.tools)}


@dataclass(frozen=True, slots=True)
class Plain:
    """A text or token ids, and the end at which to cut them if they are too long."""

    prompt: Any
    truncate: Literal["oldest", "end"] | None = None
    suffix: str | None = None  # the reply is what lies between the prompt and this


class Prepared(NamedTuple):
    ids: list[int]
    dropped_messages: int = 0
    dropped_tokens: int = 0


def snapshot(prompt: Any) -> Any:
    """Copy a prompt: the caller may change its list before another thread has read it."""
    if hasattr(prompt, "tolist"):
        return prompt.tolist()
    if is_conversation(prompt):
        with contextlib.suppress(RecursionError):  # check_messages will refuse it
            return as_data(prompt)
    return list(prompt) if isinstance(prompt, list | tuple) else prompt


def continues(prompt: Any) -> bool:
    """Whether a decoder-only model's reply goes on from the prompt's last words."""
    return not isinstance(prompt, Chat) or bool(prompt.template_args.get("continue_final_message"))


def size_of(prompt: Any, container: int = 0) -> int:
    """Roughly how many characters there are to tokenize. Each list or dict adds `container`."""
    size, seen, pending = 0, set(), [prompt]
    while pending:
        match item := pending.pop():
            case str():
                size += len(item)
            case Chat():
                pending += [item.messages, item.template_args, item.tools]
            case Plain():
                pending += [item.prompt, item.suffix]
            case [int(), *_]:
                size += len(item)
            case Mapping() | list() | tuple() if id(item) not in seen:
                seen.add(id(item))
                size += container
                pending += item.values() if isinstance(item, Mapping) else item
            case _:
                size += 1
    return size


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """The length of the longest common prefix of two sequences of one type."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda n: first[:n] != second[:n])


class Prompts:
    """Turns prompts into ids that CTranslate2 can take, or raises PromptError."""

    def __init__(
        self,
        tokenizer: Any,
        vocabulary: Vocabulary,
        tokens: Sequence[str],
        context_length: int,
        encoder_decoder: bool,
        reply_format: str | None = None,
    ) -> None:
        self.encoder = TextEncoder(tokenizer)
        self._template = ChatTemplate(tokenizer, vocabulary, self.encoder, reply_format)
        self._infill = Infill(self.encoder, vocabulary)
        self._vocabulary = vocabulary
        self._size = len(tokens)
        self._context_length = context_length
        # A decoder-only model needs at least one position for the reply.
        self._room = context_length if encoder_decoder else context_length - 1
        self._encoder_decoder = encoder_decoder
        # A longer text is refused without being tokenized. The first bound is the longest text that
        # could fit, and the second limits the time that is spent on a text that does not.
        self._max_characters = min(
            context_length * max(16, max(map(len, tokens))), max(2**20, 16 * context_length)
        )
        matches = map(_LANGUAGE.fullmatch, tokens if encoder_decoder else ())
        self._languages = {m[1] or m[2] or m[3]: i for i, m in enumerate(matches) if m}
        self.language_ids = frozenset(self._languages.values())
        # Marian names the target language in the source text.
        self.target_in_source = any(tokens[i].startswith(">>") for i in self.language_ids)
        matches = map(_PREFIX.fullmatch, tokens if encoder_decoder else ())
        self.target_prefixes = [found[1] for found in matches if found]

    def language_codes(self, option: str) -> Collection[str]:
        """What `source_lang` or `target_lang` may be."""
        return () if option == "source_lang" and self.target_in_source else self._languages

    def check_language(self, option: str, name: str) -> None:
        if not self.language_codes(option):
            raise ValueError(f"This model has no language tokens for {option}. Leave it out.")
        if name not in self._languages:
            known = ", ".join(sorted(self._languages))
            raise ValueError(f"{option} {name!r} is not one of this model's languages: {known}")

    def target_language(self, name: str | None) -> list[int]:
        """The token that a reply in this language starts with, if there is one."""
        return [] if name is None or self.target_in_source else [self._languages[name]]

    def lacks_target(self, source: Sequence[int], reply: Sequence[int]) -> bool:
        """Whether a multilingual model is given no target language, in its source or reply."""
        told = source if self.target_in_source else reply
        return len(self.language_ids) > 1 and self.language_ids.isdisjoint(told)

    def render(self, chat: Chat) -> str:
        """The text that the template makes of a whole conversation."""
        return self._template.render(dict(enumerate(check_messages(chat.messages))), chat.variables)

    def ids(self, prompt: Any) -> list[int]:
        """The ids of a whole prompt, of any length."""
        if isinstance(prompt, Chat):
            messages = dict(enumerate(check_messages(prompt.messages)))
            return self._template.encode(messages, prompt.variables)
        if isinstance(prompt, Plain):
            return self.ids(prompt.prompt)
        if isinstance(prompt, list):
            return self._checked(prompt)
        if not isinstance(prompt, str):
            raise PromptError(f"Only text or messages can be counted, not {type(prompt).__name__}.")
        return self._framed(self.encoder.encode(prompt))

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
        """The ids of a part of a reply."""
        self._check_size(len(text))
        return self._checked(self.encoder.encode_reply(text))

    def prepare(
        self,
        prompt: Any,
        max_tokens: int = 1,
        source_lang: str | None = None,
        target_lang: str | None = None,
        whole: bool = False,
    ) -> Prepared:
        """The ids to give CTranslate2, truncated if the prompt allows it.

        With `whole`, truncation leaves room for all of `max_tokens`, even beyond half the context.
        """
        target = [self._languages[target_lang]] if target_lang and self.target_in_source else []
        room = max(1, self._context_length - max_tokens) if whole else self._room_beside(max_tokens)
        room -= len(target)
        if isinstance(prompt, Plain) and prompt.suffix is not None:
            self._check_size(size_of(prompt))
            ids = self._fitting(self._infill.ids(prompt.prompt, prompt.suffix))
            return Prepared(self._checked(ids))
        if isinstance(prompt, Chat):
            prepared = self._chat(prompt, check_messages(prompt.messages), room)
        else:
            plain = prompt if isinstance(prompt, Plain) else Plain(prompt)
            prepared = self._plain(plain, room, source_lang is not None)
        if not prepared.ids:
            raise PromptError("The prompt is empty. Give at least one token.")
        ids = self._checked(self._fitting([*target, *prepared.ids]))
        if source_lang is not None:
            ids = self._fitting(self._in_language(ids, self._languages[source_lang]))
        return prepared._replace(ids=ids)

    def end_ids(self, prompt: Any) -> frozenset[int]:
        """What ends the reply to this prompt, besides the model's own end tokens."""
        fills = isinstance(prompt, Plain) and prompt.suffix is not None
        return self._infill.end_ids if fills else frozenset()

    def prefix(self, prompt: Any, max_tokens: int = 1) -> list[int]:
        """The ids that the next prompt, which goes on from `prompt`, will start with."""
        if isinstance(prompt, Chat):
            messages = check_messages(prompt.messages)
            if messages[-1]["role"] in ("user", "tool") or continues(prompt):
                # The reply comes next, and CTranslate2 needs two uncached tokens to start from.
                return self.prepare(prompt, max_tokens).ids[:-2]
            # Templates rewrite a turn once another follows it, so render what may come next.
            room = self._room_beside(max_tokens)
            ids, other = (
                self._chat(prompt, [*messages, *following], room).ids
                for following in _likely_next(messages, prompt.truncate)
            )
            return self._checked(self._fitting(ids[: common_length(ids, other)]))
        plain = prompt if isinstance(prompt, Plain) else Plain(prompt)
        ids = self.prepare(plain, max_tokens).ids
        if not isinstance(plain.prompt, str):
            return ids
        room = self._room_beside(max_tokens)
        longer = (Plain(plain.prompt + end, plain.truncate) for end in ("a", " a"))
        return ids[: min(common_length(ids, self._plain(other, room).ids) for other in longer)]

    def _room_beside(self, max_tokens: int) -> int:
        """How many tokens a truncated prompt may keep. A reply reserves half at most."""
        if self._encoder_decoder:
            return self._room
        return self._context_length - min(max_tokens, self._context_length // 2)

    def _fitting(self, ids: list[int]) -> list[int]:
        if len(ids) > self._room:
            raise ContextLengthError(len(ids), self._context_length)
        return ids

    def _framed(self, ids: list[int]) -> list[int]:
        before, after = self.encoder.before, self.encoder.after
        doubled = ids[: len(before)] == before
        return ([] if doubled else before) + ids + after

    def _in_language(self, ids: list[int], language: int) -> list[int]:
        for place in (0, -1):
            if ids[place] in self.language_ids:
                ids[place] = language
                return ids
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

    def _plain(self, plain: Plain, room: int, needs_language: bool = False) -> Prepared:
        prompt, keep_end = plain.prompt, plain.truncate == "oldest"
        if isinstance(prompt, str):
            if plain.truncate:
                most = self._max_characters
                prompt = prompt[-most:] if keep_end else prompt[:most]
            self._check_size(len(prompt))
            ids = self.encoder.encode(prompt)
            ids = ids and self._framed(ids)
        elif isinstance(prompt, list):
            ids = prompt
        else:
            raise PromptError(
                f"A prompt must be a string or a list of token ids, not {type(prompt).__name__}."
            )
        if not plain.truncate or not ids:
            return Prepared(ids)
        ids = self._checked(ids)
        whole = len(ids) if prompt == plain.prompt else self._length(plain.prompt)
        if needs_language and self.language_ids.isdisjoint((ids[0], ids[-1])):
            room -= 1
        # The start, end and language tokens are kept, because models rely on them.
        before, after = self.encoder.before, self.encoder.after
        start = len(before) if ids[: len(before)] == before else int(ids[0] in self.language_ids)
        end = len(ids) - len(after) if ids[len(ids) - len(after) :] == after else len(ids)
        if len(ids) > room and end > start:
            count = max(1, room - start - len(ids[end:]))
            ids[start:end] = cut_ids(ids[start:end], count, keep_end, self._vocabulary.bytes)
        return Prepared(ids, dropped_tokens=max(0, whole - len(ids)))

    def _length(self, text: str) -> int:
        sample = text[:_COUNTED]
        return len(self._framed(self.document(sample))) * len(text) // len(sample)

    def _chat(self, chat: Chat, messages: list[Message], room: int) -> Prepared:
        variables, sizes = chat.variables, list(map(size_of, messages))
        fixed = size_of(variables)

        @functools.cache
        def encode(*places: int) -> list[int]:
            self._check_size(fixed + sum(sizes[place] for place in places))
            return self._template.encode({place: messages[place] for place in places}, variables)

        def length(places: list[int]) -> float:
            try:
                return len(encode(*places))
            except ContextLengthError:
                return math.inf

        kept: Sequence[int] = range(len(messages))
        if chat.truncate:
            kept = keep_newest(messages, sizes, length, room, self._room)
        return Prepared(encode(*kept), len(messages) - len(kept))


def _likely_next(messages: list[Message], sized: bool) -> list[list[Message]]:
    """Two ways for a conversation to go on, which differ from their first character.

    A message's length affects truncation. So if `sized`, one is a quarter shorter than the last
    message with that role, and the other a quarter longer.
    """
    shapes: list[Message] = [
        {"role": "tool", "tool_call_id": call.get("id")}
        for call in messages[-1].get("tool_calls", ())
    ] or [{"role": "user"}]
    like = next((m["content"] for m in reversed(messages) if m["role"] == shapes[0]["role"]), "")
    like = like if sized else ""
    part = like[: len(like) // 4]
    contents = ("a" + like[len(part) :], "?" + like + part)
    return [[{**shape, "content": content} for shape in shapes] for content in contents]
