"""Turning conversations into token ids, through the model's chat template."""

import re
import secrets
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from ct2stream.chat import adapters, folding
from ct2stream.chat.formats import format_of
from ct2stream.chat.masking import Masker
from ct2stream.chat.messages import Message, as_data, with_function
from ct2stream.errors import PromptError
from ct2stream.text.encoder import TextEncoder
from ct2stream.text.vocabulary import Vocabulary

Variables = Mapping[str, Any]
Adapter = Callable[[list[Message]], list[Message]]

_RESERVED_ARGS = frozenset(
    "conversation conversations messages tokenize padding truncation max_length return_tensors "
    "return_dict return_assistant_tokens_mask sanitize_control_tokens tokenizer_kwargs".split()
)
_TRACER = str(10**15 + secrets.randbelow(9 * 10**15))
_TRACERS = re.compile(rf"{_TRACER}\d{{8}}")
_TOOLS_OF_MESSAGE = re.compile(r"""message(\[['"]tools['"]\]|\.tools\b)""")


def template_source(tokenizer: Any) -> str:
    """The text of a tokenizer's chat template, or of all of them if it has several."""
    template = getattr(tokenizer, "chat_template", None) or ""
    return "\n".join(template.values()) if isinstance(template, Mapping) else str(template)


def check_template_args(template_args: Any) -> dict[str, Any]:
    if template_args is None:
        return {}
    if not isinstance(template_args, Mapping) or not all(isinstance(k, str) for k in template_args):
        raise TypeError("template_args must be a dict of the template's variables")
    if reserved := _RESERVED_ARGS & template_args.keys():
        raise ValueError(f"template_args cannot set {min(reserved)!r}: it is not a variable")
    try:
        return dict(as_data(template_args))
    except RecursionError:
        raise ValueError("template_args is nested too deeply, or holds itself") from None


class _Trace:
    """A conversation with a unique number, a tracer, in each part that the model has to see.

    A tracer that is missing from the rendering shows that the template dropped its part.
    """

    def __init__(self, messages: Mapping[int, Message], variables: Variables) -> None:
        self._losses: dict[str, str] = {}
        self.messages = [self._message(index, message) for index, message in messages.items()]
        self.variables = dict(variables)
        if tools := variables.get("tools"):
            tracer = self._tracer(
                "This model's chat template ignores tools, so the model would never see them. "
                "Leave them out, or use a model or a chat_template that is made for tools."
            )
            self.variables["tools"] = [
                with_function(tool, name=tracer, description=tracer) for tool in tools
            ]

    def _tracer(self, loss: str) -> str:
        tracer = f"{_TRACER}{len(self._losses):08}"
        self._losses[tracer] = loss
        return tracer

    def _message(self, index: int, message: Message) -> Message:
        if "tool_calls" in message:
            # Many templates drop the text beside a call, and models are trained that way.
            return {**message, "tool_calls": [self._call(index, c) for c in message["tool_calls"]]}
        if not message["content"].strip():
            return message
        tracer = self._tracer(
            f"This model's chat template would drop message {index}, whose role is "
            f"{message['role'][:40]!r}. Check the role's spelling, and that the model takes such "
            "a message at that place."
        )
        return {**message, "content": message["content"] + tracer}

    def _call(self, index: int, call: Message) -> Message:
        tracer = self._tracer(
            f"This model's chat template would drop a tool call of message {index}. Give the call "
            "as text, or use a model or a chat_template that is made for tools."
        )
        return with_function(call, name=tracer, arguments={tracer: tracer})

    def loss(self, rendering: str) -> str | None:
        """The error message for the first part that is missing from a rendering, if any."""
        seen = set(_TRACERS.findall(rendering))
        return next((loss for tracer, loss in self._losses.items() if tracer not in seen), None)


class ChatTemplate:
    """Renders a conversation, so that no text forges a control token and nothing is dropped.

    Messages are keyed by their index in the caller's list, so that errors can name them.
    """

    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, encoder: TextEncoder, reply_format: str | None
    ) -> None:
        self._tokenizer = tokenizer
        self._encoder = encoder
        self._source = template_source(tokenizer)
        templates = getattr(tokenizer, "chat_template", None)
        self._names = list(templates) if isinstance(templates, Mapping) else []
        # The template's own markers are control tokens even if the caller names another format.
        formats = [format_of(self._source, reply_format), format_of(self._source)]
        self._formats = list(dict.fromkeys(filter(None, formats)))
        self._tools_in_system = bool(_TOOLS_OF_MESSAGE.search(self._source))
        self._masker = Masker(vocabulary, self._source, self._formats)
        unknown = getattr(tokenizer, "unk_token_id", None)
        self._control_ids = set(self._masker.control.values()) - {unknown}

    def render(self, messages: Mapping[int, Message], variables: Variables) -> str:
        return "".join(self._parts(messages, variables))

    def encode(self, messages: Mapping[int, Message], variables: Variables) -> list[int]:
        parts, control = self._parts(messages, variables), self._masker.control
        if not any(map(self._masker.spells_control, parts[::2])):
            ids = self._encoder.encode("".join(parts))
            # A normalizer can turn look-alike characters into a control token.
            written = sum(control[token] in self._control_ids for token in parts[1::2])
            if sum(i in self._control_ids for i in ids) <= written:
                return ids
        return self._encoder.encode_parts(parts, control)

    def _parts(self, numbered: Mapping[int, Message], variables: Variables) -> list[str]:
        """The rendering, as alternating texts and control tokens that the template wrote."""
        variables = self._checked(variables)
        adapt, masker = self._adapter(numbered, variables), self._masker
        messages = adapt(list(numbered.values()))
        parts = masker.split(self._apply(messages, variables))
        masked = adapt(list(map(masker.mask_message, numbered.values())))
        masked_variables = {name: masker.mask(value) for name, value in variables.items()}
        if masked == messages and masked_variables == variables:
            return parts
        safe = masker.split(self._apply(masked, masked_variables))
        # Masks can change what a template does, so they are used only if text forged a token.
        return parts if parts[1::2] == safe[1::2] else safe

    def _checked(self, variables: Variables) -> Variables:
        if not self._source:
            raise PromptError(
                "This model has no chat template. Use generate with a plain text, use a model "
                "that is made for chat, or load this one with chat_template."
            )
        if variables.get("chat_template") not in (None, *self._names):
            raise PromptError(
                "A request cannot bring its own chat_template. Load the model with it instead."
            )
        tools = variables.get("tools")
        if not tools:
            return {name: value for name, value in variables.items() if name != "tools"}
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise PromptError("Tools in template_args must be dicts. Pass functions as tools=.")
        return variables

    def _adapter(self, messages: Mapping[int, Message], variables: Variables) -> Adapter:
        """Find the smallest rewrite of this conversation of which the template drops nothing."""
        trace, losses = _Trace(messages, variables), []
        for fold, adapt in self._ways(trace):
            folded = fold(trace.messages)
            rendering = self._try(adapt(folded), trace.variables)
            if rendering is None or f"{{'{_TRACER}" in rendering:  # arguments printed as Python
                continue
            if loss := trace.loss(rendering):
                losses.append(loss)
                continue
            # If the template also takes arguments as text, that keeps the model's own tokens.
            if adapt is list and adapters.has_own_spelling(messages.values()):
                as_text = adapters.arguments_as_text
                if self._try(as_text(folded), trace.variables) == rendering:
                    adapt = as_text
            return lambda given: adapt(fold(given))
        if losses:
            raise PromptError(losses[-1])
        return list  # no rewrite, so that the caller gets the template's own error

    def _ways(self, trace: _Trace) -> Iterator[tuple[Adapter, Adapter]]:
        """Each rewrite of roles, with each rewrite of calls. The smallest change comes first."""
        last = None
        folds: list[Adapter] = [list, folding.joined, folding.alternating, folding.without_system]
        for fold in folds:
            if (folded := fold(trace.messages)) != last:
                yield from ((fold, adapt) for adapt in self._adapters(folded, trace.variables))
            last = folded

    def _adapters(self, messages: list[Message], variables: Variables) -> Iterator[Adapter]:
        yield list
        if any("tool_calls" in message for message in messages):
            yield adapters.arguments_as_text
            yield adapters.one_call_each
            for format in self._formats:
                if format.write(["{}"]):
                    yield partial(adapters.calls_as_content, format)
        place = adapters.last_question(messages)
        if messages[0]["role"] == "system" and 0 < place < len(messages) - 1:
            earlier = self._try(messages[: place + 1], variables)
            if earlier and messages[0]["content"].strip() in earlier:
                yield adapters.system_in_question

    def _try(self, messages: list[Message], variables: Variables) -> str | None:
        try:
            return self._apply(messages, variables)
        except PromptError:
            return None

    def _apply(self, messages: list[Message], variables: Variables) -> str:
        defaults = {"add_generation_prompt": not variables.get("continue_final_message")}
        if self._tools_in_system and "tools" in variables:
            messages = adapters.tools_in_system(messages, variables["tools"])
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, **{**defaults, **variables}
                )
            )
        except Exception as error:
            raise PromptError(f"The chat template refused these messages: {error}") from error
