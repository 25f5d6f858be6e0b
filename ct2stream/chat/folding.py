"""Rewrites of a conversation's roles, for templates that would refuse or drop some messages.

Each rewrite keeps all of the text, and includes the changes of the one above it.
"""

import hashlib
import json
from itertools import pairwise

from ct2stream.chat.messages import Message, function_of

_ID_LENGTH = 9


def _fold(first: Message, second: Message) -> Message:
    """`first`, with the text of `second` after its own."""
    folded = dict(first)
    for key in ("content", "reasoning_content"):
        if texts := [str(m[key]) for m in (first, second) if m.get(key)]:
            folded[key] = "\n\n".join(texts)
    return folded


def joined(messages: list[Message]) -> list[Message]:
    """For templates like SmolLM3's: a system message only comes first, and no role repeats."""
    folded: list[Message] = []
    for place, message in enumerate(messages, 1):
        role = message["role"]
        silent = not (message["content"].strip() or "tool_calls" in message)
        if role == "assistant" and silent and place < len(messages):
            continue
        if role == "system" and folded and folded[-1]["role"] != "system":
            role = "user"
        message = {**message, "role": role}
        repeats = folded and folded[-1]["role"] == role and role in ("system", "user", "assistant")
        if repeats and "tool_calls" not in {*folded[-1], *message}:
            message = _fold(folded.pop(), message)
        folded.append(message)
    return folded


def _short_id(call_id: object) -> str:
    text = str(call_id)
    if len(text) == _ID_LENGTH and text.isalnum():
        return text
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:_ID_LENGTH]


def _calls_as_text(message: Message) -> Message:
    functions = map(function_of, message["tool_calls"])
    calls = [{"name": f["name"], "arguments": f["arguments"]} for f in functions]
    text = {"role": "assistant", "content": json.dumps(calls, ensure_ascii=False)}
    return _fold({key: value for key, value in message.items() if key != "tool_calls"}, text)


def alternating(messages: list[Message]) -> list[Message]:
    """For templates like Mistral's, in which the user and the assistant must alternate.

    Calls and their results do not count as turns. A call that got no result becomes text.
    """
    folded: list[Message] = []
    answered = [
        _calls_as_text(message) if "tool_calls" in message and after["role"] != "tool" else message
        for message, after in pairwise([*messages, {"role": "tool"}])
    ]
    for message in joined(answered):
        role, before = message["role"], folded[-1]["role"] if folded else "system"
        if role == "assistant" and before in ("system", "assistant"):
            folded.append({"role": "user", "content": ""})
        elif role == "user" and before == "tool":
            message = _fold(folded.pop(), message)
        elif role == "tool":
            message = {**message, "tool_call_id": _short_id(message.get("tool_call_id"))}
        if "tool_calls" in message:
            calls = [{**call, "id": _short_id(call.get("id"))} for call in message["tool_calls"]]
            message = {**message, "tool_calls": calls}
        folded.append(message)
    return folded


def without_system(messages: list[Message]) -> list[Message]:
    """For templates that take no system message, like Gemma 2's."""
    return alternating([{**m, "role": "user"} if m["role"] == "system" else m for m in messages])
