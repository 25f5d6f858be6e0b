"""A text or JSON Lines file of prompts, read a line at a time."""

import asyncio
import codecs
import io
import json
import re
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

MAX_LINE = 4 * 2**20  # characters
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_LIKE_JSON = re.compile(r'\s*\{\s*"')

# Marks bytes that do not decode, in any encoding, so that only their own line is lost.
codecs.register_error("ct2stream-mark", lambda error: ("\udcff", getattr(error, "end", 0)))


@dataclass(slots=True)
class Entry:
    line: int
    prompt: Any = None
    is_chat: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    label: dict[str, Any] = field(default_factory=dict)  # the line's id, if it has one
    problem: str | None = None


class PromptFile:
    """Blank lines are skipped. A bad line becomes an entry with a `problem`."""

    def __init__(self, name: str, kind: str | None) -> None:
        # Not sys.stdin: a thread that waits on its buffer would abort the interpreter's exit.
        source = sys.stdin.fileno() if name == "-" else name
        raw = open(source, "rb", closefd=name != "-")  # noqa: SIM115
        start = raw.peek(4)
        if start.startswith(_ARCHIVES):
            raw.close()
            raise ValueError(f"{name} is compressed. Unpack it, or pipe it in with --input -.")
        encoding = next((e for mark, e in _MARKS.items() if start.startswith(mark)), "utf-8")
        self._file = io.TextIOWrapper(raw, encoding, "ct2stream-mark")
        self._kind = kind or ("jsonl" if name.lower().endswith((".jsonl", ".ndjson")) else None)
        self._entries = (self._parse(*line) for line in self._lines())
        self._reading = threading.Lock()

    def close(self) -> None:
        if not self._reading.locked():  # to close under a read would wait for it
            self._file.close()

    def count(self) -> int | None:
        """How many entries there are, if the file can be read twice."""
        if not self._file.seekable():
            return None
        start = self._file.tell()
        total = sum(1 for _ in self._lines())
        self._file.seek(start)
        return total

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Entry:
        # A pipe may keep us waiting, and results must still go out. Ctrl-C must not wait for it.
        future: Future[Entry | None] = Future()
        future.set_running_or_notify_cancel()

        def read() -> None:
            try:
                with self._reading:
                    entry = next(self._entries, None)
                future.set_result(entry)
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=read, daemon=True).start()
        if (entry := await asyncio.wrap_future(future)) is None:
            raise StopAsyncIteration
        return entry

    def _lines(self) -> Iterator[tuple[int, str]]:
        for number, line in enumerate(iter(lambda: self._file.readline(MAX_LINE + 1), ""), 1):
            rest = line
            while rest and not rest.endswith("\n"):
                rest = self._file.readline(MAX_LINE)
            # Files that were joined have a byte order mark in the middle too.
            text = line.removesuffix("\n")
            if len(text) > MAX_LINE or (text := text.lstrip("\ufeff")).strip():
                yield number, text

    def _parse(self, number: int, text: str) -> Entry:
        self._kind = self._kind or ("jsonl" if _LIKE_JSON.match(text) else "text")
        entry = Entry(number, text)
        if len(text) > MAX_LINE:
            entry.prompt, entry.problem = None, f"It has over {MAX_LINE} characters. Shorten it."
        elif _NOT_TEXT.search(text):
            entry.problem = "It holds bytes that are not UTF-8 text. Save the file as UTF-8."
        elif self._kind == "jsonl":
            try:
                _fill(entry, json.loads(text, parse_constant=_refuse_constant))
            except (ValueError, RecursionError) as error:
                why = getattr(error, "msg", error)
                entry.problem = f"It is not valid JSON ({why}). Put one whole value on each line."
        return entry


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _fill(entry: Entry, value: Any) -> None:
    fields = {"prompt": value} if isinstance(value, str) else value
    fields = {k: v for k, v in fields.items() if v is not None} if isinstance(fields, dict) else {}
    if "id" in fields:
        entry.label = {"id": fields.pop("id")}
    # A data frame writes 20 as 20.0 when its column has gaps.
    fields |= {k: int(v) for k, v in fields.items() if isinstance(v, float) and v.is_integer()}
    entry.is_chat = "messages" in fields
    if entry.is_chat == ("prompt" in fields):
        entry.problem = 'It must be a string, or an object with either "prompt" or "messages".'
    else:
        entry.prompt, entry.options = fields.pop("messages" if entry.is_chat else "prompt"), fields
