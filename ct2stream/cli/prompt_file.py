"""Reading a file of prompts, which may be text, JSON Lines, a JSON array or a table."""

import asyncio
import itertools
import json
import math
import re
import threading
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ct2stream.cli import files
from ct2stream.cli.entries import FileEntry
from ct2stream.cli.table import TEXT_HINT, Table, looks_like_table
from ct2stream.cli.template import Template

_LIKE_JSON_LINES = re.compile(r'[\s\[]*\{\s*"')
_LIKE_JSON = re.compile(r'\s*(\[\s*(["\]]|\[*\{\s*("|$)|$)|\{\s*$)')  # It skips "[INST]".
_LIKE_MARKUP = re.compile(r"\s*<(\?xml|!doctype|html|table)\b", re.IGNORECASE)
_SAMPLE_LINES = 20  # The format is detected from at most this many lines that are not blank.


class PromptFile:
    """Blank lines are skipped. A bad line becomes an entry with a `problem`."""

    def __init__(self, name: str, kind: str | None, template: Template | None = None) -> None:
        self._name, self._kind, self.template = name, kind, template
        self.table: Table | None = None  # This is set when the first entry is read.
        self._file = files.open_bytes(name)
        self._lines: Iterable[str] = files.read_lines(self._file, name)
        if self._file.seekable():
            self.read_whole()

    def read_whole(self) -> None:
        """Keep the whole file in memory, so that its entries can be read more than once."""
        self._lines = list(self._lines)

    def count(self) -> int | None:
        """The number of entries, or None for a pipe that is still open."""
        return sum(1 for _ in self.entries()) if self._file.closed else None

    async def stream(self, skip: int = 0) -> AsyncIterator[FileEntry]:
        """Read on a daemon thread, so that a slow pipe delays neither results nor the exit."""
        entries = itertools.islice(self.entries(), skip, None)

        def read(future: Future[FileEntry | None]) -> None:
            try:
                future.set_result(next(entries, None))
            except Exception as error:
                future.set_exception(error)

        while True:
            future: Future[FileEntry | None] = Future()
            future.set_running_or_notify_cancel()
            threading.Thread(target=read, args=[future], daemon=True).start()
            if (entry := await asyncio.wrap_future(future)) is None:
                return
            yield entry

    def entries(self) -> Iterator[FileEntry]:
        head, lines = self._sample()
        if not head:
            return
        kind = self._kind or self._guess_format(head)
        if kind in ("csv", "tsv"):
            self.table = Table(self._name, lines, self.template, tabs=kind == "tsv")
            yield from self.table
            return
        if kind == "json" or (not self._kind and _LIKE_JSON.match(head[0])):
            whole = list(lines)
            if (items := self._parse_array(head[0].strip(), "".join(whole))) is not None:
                yield from (self._entry("json", index, item) for index, item in enumerate(items))
                return
            kind, lines = "jsonl" if kind == "json" else kind, iter(whole)
        for number, line in enumerate(lines, 1):
            if line.strip():
                yield self._entry(kind, number, line.rstrip("\n"))

    def _sample(self) -> tuple[list[str], Iterator[str]]:
        """The first lines that are not blank, and an iterator over all the lines."""
        # A pipe's writer may wait for a reply, so the sample is only what has arrived by now.
        arrived = math.inf if self._file.closed else len(self._file.peek().splitlines())
        lines, ahead = itertools.tee(self._lines)
        head = []
        for number, line in enumerate(ahead, 1):
            if line.strip():
                head.append(line)
            if len(head) == _SAMPLE_LINES or (head and number >= arrived):
                break
        return head, lines

    def _entry(self, kind: str, number: int, value: Any) -> FileEntry:
        entry = FileEntry({"index" if kind == "json" else "line": number})
        try:
            if kind == "jsonl":
                value = files.parse_json(value, "The line, which must hold one whole value,")
            if self.template:
                entry.fill_from_template(self.template, value)
            else:
                entry.fill(value)
        except ValueError as error:
            entry.problem = str(error)
        return entry

    def _guess_format(self, head: list[str]) -> str:
        name, first = self._name.lower(), head[0]
        if name.endswith((".jsonl", ".ndjson")) or _LIKE_JSON_LINES.match(first):
            return "jsonl"
        if name.endswith(".json"):
            return "json"
        if _LIKE_MARKUP.match(first):
            raise ValueError(f"{self._name} is HTML or XML. Save it as CSV UTF-8. {TEXT_HINT}")
        if _LIKE_JSON.match(first):
            return "text"  # The caller first tries to parse it as one array.
        is_table = name.endswith((".csv", ".tsv")) or self.template
        return "csv" if is_table or looks_like_table(head, self._name) else "text"

    def _parse_array(self, first: str, whole: str) -> list[Any] | None:
        """Return None if the first line holds a whole JSON value and more text follows it."""
        with suppress(ValueError, RecursionError):
            if not self._kind and json.JSONDecoder().raw_decode(first)[1] < len(whole.strip()):
                return None
        try:
            value = files.parse_json(whole, self._name)
        except ValueError as error:
            raise ValueError(f"{error} {TEXT_HINT}") from error
        return value if isinstance(value, list) else [value]
