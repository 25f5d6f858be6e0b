"""A test's replies, as the text that a model would write."""

import json
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ct2stream.errors import Error, GenerationError
from ct2stream.events import ToolCall

Part = str | ToolCall | Mapping[str, Any] | Error
Reply = Part | Sequence[Part]


class ScriptLine(NamedTuple):
    text: str
    error: Error | None = None  # raised after the text
    calls: bool = False


def call_text(name: str, arguments: Any) -> str:
    call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"


def _line(reply: Reply) -> ScriptLine:
    text, error, calls = "", None, False
    for part in reply if isinstance(reply, list | tuple) else [reply]:
        if error is not None:
            raise ValueError("An error ends its reply, so it must come last in it")
        match part:
            case str():
                text += part
            case Error():
                error = part
            case ToolCall(name=name, arguments=arguments) | {
                "name": str(name),
                "arguments": dict(arguments),
            }:
                text, calls = text + call_text(name, arguments), True
            case _:
                raise TypeError(
                    'A reply must be a string, a call like {"name": "add", "arguments": {}}, a '
                    f"ct2stream.Error or a list of these, not {part!r:.80}"
                )
    return ScriptLine(text, error, calls)


class Script:
    def __init__(self, replies: Iterable[Reply]) -> None:
        if isinstance(replies, str | bytes | Mapping) or not isinstance(replies, Iterable):
            raise TypeError(f"replies must be a list, not {type(replies).__name__}")
        self._lines = deque(map(_line, replies))
        self._count = len(self._lines)

    def texts(self) -> set[str]:
        return {line.text for line in self._lines}

    def next(self) -> ScriptLine:
        if self._lines:
            return self._lines.popleft()
        message = f"The script has no reply left for this request: it had {self._count}. Add one."
        return ScriptLine("", GenerationError(message))
