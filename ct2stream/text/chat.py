"""Conversations to token ids, through the model's own template."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from ct2stream.errors import PromptError
from ct2stream.text.encoder import Encoder
from ct2stream.text.vocabulary import Vocabulary

Message = Mapping[str, Any]
Messages = str | Sequence[Message]

# Tags such as <think> are part of what an assistant writes, and templates look for them there.
_TAG = re.compile(r"</?\w+>")
_RESERVED_ARGS = frozenset(
    "conversation messages tokenize padding truncation max_length return_tensors return_dict "
    "return_assistant_tokens_mask tokenizer_kwargs".split()
)


def check_template_args(template_args: Any) -> dict[str, Any]:
    if template_args is None:
        return {}
    if not isinstance(template_args, Mapping) or not all(isinstance(k, str) for k in template_args):
        raise TypeError("template_args must be a dict of the template's variables")
    if reserved := _RESERVED_ARGS & template_args.keys():
        raise ValueError(f"template_args cannot set {min(reserved)!r}: it is not a variable")
    return dict(template_args)


def check_messages(messages: Any) -> list[dict[str, Any]]:
    """Return the conversation as dicts whose content is one string."""
    if isinstance(messages, str):
        if not messages:
            raise PromptError("The message is empty. Give at least one character.")
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise PromptError("messages must be a string or a non-empty list of messages.")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f'Message {index} must be like {{"role": "user", "content": "Hi"}}.')
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        elif isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "\n".join(part["text"] for part in content)
        if not isinstance(content, str):
            raise PromptError(f"The content of message {index} must be a string or text parts.")
        checked.append({**message, "content": content})
    return checked


def _is_text_part(part: Any) -> bool:
    return (
        isinstance(part, Mapping)
        and part.get("type") == "text"
        and isinstance(part.get("text"), str)
    )


def _any_of(texts: Sequence[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


class ChatTemplate:
    """Only the template can write a control token: in a message, its spelling is plain text.

    Spellings are masked before rendering, so each one left afterwards is the template's own.
    """

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, encoder: Encoder) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._template = getattr(tokenizer, "chat_template", None)
        source = str(self._template)
        unknown = getattr(tokenizer, "unk_token_id", None)
        self._control = {
            text: i
            for i, text in vocabulary.added.items()
            if text.strip() and (i in vocabulary.special or text in source)
        }
        self._control_ids = set(self._control.values()) - {unknown}
        self._split = re.compile(f"({_any_of(list(self._control))})")
        self._starts = re.compile(f"(?={self._split.pattern}).", re.DOTALL)
        turns = [
            text
            for text, i in self._control.items()
            if i in vocabulary.special or not _TAG.fullmatch(text)
        ]
        self._assistant_starts = re.compile(f"(?={_any_of(turns)}).", re.DOTALL)
        self._mark = secrets.token_hex(12)
        self._masked = re.compile(rf"{self._mark}(\d+){self._mark}")

    def encode(self, messages: Sequence[Message], template_args: Mapping[str, Any]) -> list[int]:
        text = self._render(
            [
                self._mask(m, self._assistant_starts if m["role"] == "assistant" else self._starts)
                for m in messages
            ],
            template_args,
        )
        parts = self._split.split(text)
        if self._mark not in text:
            ids = self._encoder.encode(text)
            # A normalizer can turn look-alike characters into a control token.
            written = sum(self._control[token] in self._control_ids for token in parts[1::2])
            if sum(i in self._control_ids for i in ids) <= written:
                return ids
        ids = []
        for index, part in enumerate(parts):
            if index % 2:
                ids.append(self._control[part])
            elif part:
                ids += self._literal(self._masked.sub(lambda m: chr(int(m[1])), part))
        return ids

    def _literal(self, text: str) -> list[int]:
        ids = self._encoder.encode_literal(text)
        if self._control_ids.isdisjoint(ids):
            return ids
        # Some models also hold control tokens as ordinary pieces. Break the spelling apart.
        if len(text) == 1:
            return []
        middle = len(text) // 2
        return self._literal(text[:middle]) + self._literal(text[middle:])

    def _mask(self, value: Any, starts: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            return starts.sub(lambda m: f"{self._mark}{ord(m[0])}{self._mark}", value)
        if isinstance(value, Mapping):
            return {self._mask(k, starts): self._mask(v, starts) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self._mask(item, starts) for item in value]
        return value

    def _render(self, messages: list[Any], template_args: Mapping[str, Any]) -> str:
        if not self._template:
            raise PromptError(
                "This model has no chat template. Give it a plain prompt with generate, or use "
                "an instruction-tuned model."
            )
        args = {"add_generation_prompt": not template_args.get("continue_final_message")}
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, **{**args, **template_args}
                )
            )
        except Exception as error:
            raise PromptError(f"The chat template refused these messages: {error}") from error
