"""Rewrites of a conversation's tools and calls, for templates that would refuse or drop them."""

import json
from collections.abc import Iterable
from typing import Any

from ct2stream.chat.formats.base import Format
from ct2stream.chat.messages import Message, function_of, with_function


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _written(call: Message) -> str:
    """A call's arguments, spaced and escaped as the model wrote them if that is known."""
    arguments = function_of(call)["arguments"]
    return getattr(arguments, "text", "") or _json(arguments)


def has_own_spelling(messages: Iterable[Message]) -> bool:
    """Whether a template's tojson would change the spacing or escapes of any call's arguments."""
    calls = (call for message in messages for call in message.get("tool_calls", ()))
    return any(_written(call) != _json(function_of(call)["arguments"]) for call in calls)


def arguments_as_text(messages: list[Message]) -> list[Message]:
    """For templates that print a call's arguments as they are, as DeepSeek's do."""

    def as_text(call: Message) -> Message:
        return with_function(call, arguments=_written(call))

    return [
        {**m, "tool_calls": list(map(as_text, m["tool_calls"]))} if "tool_calls" in m else m
        for m in messages
    ]


def calls_as_content(format: Format, messages: list[Message]) -> list[Message]:
    """For templates that ask for calls but drop past ones: SmolLM3's, Granite 3's and Phi's."""
    adapted: list[Message] = []
    for message in map(dict, messages):
        calls = [
            f'{{"name": {_json(function_of(call)["name"])}, "arguments": {_written(call)}}}'
            for call in message.pop("tool_calls", ())
        ]
        if calls:
            message["content"] = "\n".join(filter(None, [message["content"], format.write(calls)]))
        adapted.append(message)
    return adapted


def tools_in_system(messages: list[Message], tools: Iterable[Message]) -> list[Message]:
    """For templates that look for tools in a system message, as Phi-4-mini's does.

    The shape of the tools and the default system message come from its model card.
    """
    first, *rest = messages
    if first["role"] != "system" or "tools" in first:
        first = {"role": "system", "content": "You are a helpful assistant with some tools."}
        rest = messages
    return [{**first, "tools": _json(list(map(function_of, tools)))}, *rest]


def one_call_each(messages: list[Message]) -> list[Message]:
    """For templates that allow one call per message, like Llama 3's. Its result follows it."""
    adapted: list[Message] = []
    pending: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and pending:
            ids = [waiting["tool_calls"][0].get("id") for waiting in pending]
            answered = message.get("tool_call_id")
            adapted += [pending.pop(ids.index(answered) if answered in ids else 0), message]
            continue
        adapted += pending
        pending = [
            {**({"role": message["role"], "content": ""} if n else message), "tool_calls": [call]}
            for n, call in enumerate(message.get("tool_calls", ()))
        ]
        if not pending:
            adapted.append(message)
    return adapted + pending


def last_question(messages: list[Message]) -> int:
    return max((i for i, m in enumerate(messages) if m["role"] == "user"), default=0)


def system_in_question(messages: list[Message]) -> list[Message]:
    """For templates that drop the system message unless the last message is the user's."""
    place = last_question(messages)
    content = f"{messages[0]['content']}\n\n{messages[place]['content']}"
    return [*messages[1:place], {**messages[place], "content": content}, *messages[place + 1 :]]
