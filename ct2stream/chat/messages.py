"""Checking the messages that clients send, and converting them to the shape templates expect."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pydantic_core

from ct2stream.errors import PromptError

Message = Mapping[str, Any]
Messages = str | Sequence[Any]
_DATA = ". Send other data, such as a tool's result, as JSON text"


class CallArguments(dict[str, Any]):
    """A call's arguments, and the JSON text that they came as."""

    text = ""


def _is_record(value: Any) -> bool:
    return not isinstance(value, type) and (
        isinstance(value, Mapping)
        or hasattr(value, "model_dump")
        or dataclasses.is_dataclass(value)
    )


def is_conversation(value: Any) -> bool:
    """Whether this is a list of messages: dicts, or objects such as an SDK's."""
    return isinstance(value, list | tuple) and bool(value) and _is_record(value[0])


def as_data(value: Any) -> Any:
    """A deep copy in which pydantic models and dataclasses have become dicts."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    if isinstance(value, Mapping):
        return {key: as_data(item) for key, item in value.items()}
    if not _is_record(value):
        return value
    if hasattr(value, "model_dump"):
        return as_data(value.model_dump())
    return {field.name: as_data(getattr(value, field.name)) for field in dataclasses.fields(value)}


def function_of(item: Message) -> Message:
    """The part of a tool or a call that holds its name. OpenAI nests it, and others do not."""
    return item["function"] if isinstance(item.get("function"), Mapping) else item


def with_function(item: Message, **changes: Any) -> dict[str, Any]:
    function = {**function_of(item), **changes}
    return function if function_of(item) is item else {**item, "function": function}


def check_messages(messages: Any) -> list[Message]:
    """Return the conversation as dicts: content is one string, and a call's arguments a dict."""
    if isinstance(messages, str):
        if not messages:
            raise PromptError("The message is empty. Give at least one character.")
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, Sequence) or not messages:
        raise PromptError("messages must be a string or a non-empty list of messages.")
    try:
        return [_message(index, message) for index, message in enumerate(as_data(list(messages)))]
    except RecursionError:
        raise PromptError("A message is nested too deeply, or holds itself.") from None


def _message(index: int, given: Any) -> Message:
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise PromptError(f'Message {index} must be like {{"role": "user", "content": "Hi"}}.')
    # Templates test whether a key is present, so keys whose value is None are removed.
    message = {key: value for key, value in given.items() if value is not None}
    if message["role"] == "developer":  # OpenAI's newer name, which few templates know
        message["role"] = "system"
    calls = message.pop("tool_calls", None)
    if not calls and message.get("function_call"):
        calls = [{"type": "function", "function": message.pop("function_call")}]
    if calls:
        if not isinstance(calls, list):
            raise PromptError(f"The tool_calls of message {index} must be a list.")
        message["tool_calls"] = [_call(index, call) for call in calls]
    content = message.get("content")
    if content in (None, "", []) and (calls or message["role"] == "assistant"):
        content = message.get("refusal", "")
    if isinstance(content, list):
        content = "\n".join(_text_of(index, part) for part in content)
    if not isinstance(content, str):
        raise PromptError(f"The content of message {index} must be a string or text parts{_DATA}.")
    return {**message, "content": content}


def _text_of(index: int, part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind not in ("text", "refusal"):
            found = f", and it has a part of type {kind[:40]!r}"
        case _:
            found = ' like {"type": "text", "text": "Hi"}' + _DATA
    raise PromptError(f"The content of message {index} must be a string or text parts{found}.")


def _call(index: int, call: Any) -> Message:
    if not isinstance(call, dict) or not isinstance(function_of(call).get("name"), str):
        raise PromptError(
            f"Each tool call of message {index} must be like "
            '{"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}.'
        )
    given = function_of(call).get("arguments") or {}
    if not isinstance(given, str | dict):
        raise PromptError(f"The arguments of a tool call in message {index} must be a JSON object.")
    text = given.strip() if isinstance(given, str) else ""
    arguments = CallArguments(_parsed(text) if isinstance(given, str) else given)
    arguments.text = text
    return with_function(call, arguments=arguments)


def _parsed(text: str) -> dict[str, Any]:
    """Invalid JSON is allowed, since a history may hold a broken call for the model to retry."""
    with suppress(ValueError, TypeError):
        if isinstance(value := pydantic_core.from_json(text or "{}", allow_inf_nan=False), dict):
            return value
    return {"invalid_json": text}
