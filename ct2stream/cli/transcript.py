"""Displaying a chat: replies as they stream, and conversations that were loaded."""

import json
import sys
from collections.abc import Iterable
from typing import Any

from rich.console import Console

import ct2stream
from ct2stream.cli.terminal import harmless, write


def faint(text: str) -> None:
    """Write dim text. It goes to standard error if standard output is a pipe."""
    console = Console(stderr=not sys.stdout.isatty(), highlight=False)
    console.out(harmless(text), style="dim", end="")


def note(text: str) -> None:
    faint(text + "\n")


class ReplyView:
    """Writes a reply's events, and remembers what was seen in case the reply is cut off."""

    def __init__(self) -> None:
        self._seen = {"role": "assistant", "content": ""}
        self._thinking = False
        self._in_line = False

    @property
    def message(self) -> dict[str, Any] | None:
        return self._seen if self._seen["content"] or len(self._seen) > 2 else None

    def show(self, event: object) -> None:
        match event:
            case ct2stream.ReasoningDelta(text=text):
                self._seen["reasoning_content"] = self._seen.get("reasoning_content", "") + text
                if not self._thinking:
                    self._break_line()
                    note("[thinking]")
                    self._thinking = True
                faint(text)
                self._in_line = not text.endswith("\n")
            case ct2stream.TextDelta(text=text) if text:
                self._seen["content"] += text
                self._end_thinking()
                write(text)
                self._in_line = not text.endswith("\n")
            case ct2stream.ToolCall(name=name, arguments=arguments):
                self.show_call(name, arguments)

    def show_call(self, name: str, arguments: Any) -> None:
        self._end_thinking()
        self._break_line()
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        write(f"{name}({arguments})")
        self._in_line = True

    def _end_thinking(self) -> None:
        if self._thinking:
            note("\n" * self._in_line + "[done thinking]\n")
            self._thinking = self._in_line = False

    def _break_line(self) -> None:
        if self._in_line:
            write("\n")
            self._in_line = False


def show_messages(messages: Iterable[dict[str, Any]]) -> None:
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        if isinstance(content, list):
            content = "\n".join(part.get("text") or part.get("refusal", "") for part in content)
        if role != "assistant":
            write(f"\n{'' if role == 'user' else role}> {content}\n")
            continue
        view = ReplyView()
        if reasoning := message.get("reasoning_content"):
            view.show(ct2stream.ReasoningDelta(str(reasoning)))
        view.show(ct2stream.TextDelta(content))
        for call in message.get("tool_calls") or []:
            view.show_call(call["function"]["name"], call["function"].get("arguments", ""))
        write("\n")
