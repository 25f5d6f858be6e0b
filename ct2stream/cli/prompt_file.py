"""A file of prompts: text, JSON Lines, a JSON array or a table."""

import asyncio
import itertools
import json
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


class PromptFile:
    """Blank lines are skipped. A bad line becomes an entry with a `problem`."""

    def __init__(self, name: str, kind: str | None, template: Template | None = None) -> None:
        self._name, self._kind, self.template = name, kind, template
        self.table: Table | None = None  # known once an entry has been read
        self._file = files.open_bytes(name)
        self._text: str | None = None
        self._entries = self.entries()
        if self._file.seekable():
            self.spool()

    def close(self) -> None:
        self._file.close()

    def spool(self) -> None:
        """Read to the end, so that the entries can be read again."""
        if self._text is None:
            with self._file:
                self._text = files.decode(self._file.read(), self._name)

    def count(self) -> int | None:
        """The number of entries, or None for a pipe that is still open."""
        return None if self._text is None else sum(1 for _ in self._items())

    def skip(self, count: int) -> None:
        self._entries = itertools.islice(self._entries, count, None)

    async def __aiter__(self) -> AsyncIterator[FileEntry]:
        def read(future: Future[FileEntry | None]) -> None:
            try:
                future.set_result(next(self._entries, None))
            except Exception as error:
                future.set_exception(error)

        while True:
            # A pipe may keep us waiting. Results must still go out, and Ctrl-C must not wait.
            future: Future[FileEntry | None] = Future()
            future.set_running_or_notify_cancel()
            threading.Thread(target=read, args=[future], daemon=True).start()
            if (entry := await asyncio.wrap_future(future)) is None:
                return
            yield entry

    def entries(self) -> Iterator[FileEntry]:
        for item in self._items():
            yield item if isinstance(item, FileEntry) else self._entry(*item)

    def _entry(self, kind: str, number: int, value: Any) -> FileEntry:
        entry = FileEntry({"index" if kind == "json" else "line": number})
        try:
            if kind == "jsonl":
                value = files.parse_json(value, "The line, which must be one whole value,")
            if self.template:
                entry.fill_from_template(self.template, value)
            else:
                entry.fill(value)
        except ValueError as error:
            entry.problem = str(error)
        return entry

    def _parts(self) -> Iterator[str]:
        """Yield a pipe's text in parts of whole lines, each as soon as it has arrived."""
        part: list[bytes] = []
        line = 1
        while data := self._file.read(2**16):
            part.append(data)
            if data.endswith(b"\n"):
                yield (text := files.decode(b"".join(part), self._name, first_line=line))
                line += text.count("\n")
                part.clear()
        yield files.decode(b"".join(part), self._name, first_line=line)

    def _items(self) -> Iterator[FileEntry | tuple[str, int, Any]]:
        """A table's entries, or else the format, number and value of each line or item."""
        texts, start = self._parts() if self._text is None else iter([self._text]), ""
        while not (head := list(itertools.islice(filter(str.strip, _lines([start])), 20))):
            if (text := next(texts, None)) is None:
                return iter(())
            start += text
        lines = _lines(itertools.chain([start], texts))
        kind = self._kind or self._guess_format(head)
        if kind in ("csv", "tsv"):
            self.table = Table(self._name, lines, self.template, tabs=kind == "tsv")
            return iter(self.table)
        if kind == "json" or (not self._kind and _LIKE_JSON.match(head[0])):
            whole = "".join(lines)
            if (items := self._parse_array(head[0].strip(), whole)) is not None:
                return (("json", *item) for item in enumerate(items))
            kind, lines = "jsonl" if kind == "json" else kind, _lines([whole])
        return ((kind, n, line.rstrip("\n")) for n, line in enumerate(lines, 1) if line.strip())

    def _guess_format(self, head: list[str]) -> str:
        """Guess from the name, and from the first lines that are not blank."""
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


def _lines(texts: Iterable[str]) -> Iterator[str]:
    for text in texts:
        for line in re.finditer(".*\n|.+", text):
            yield line[0].lstrip("\ufeff")  # Joined files have byte order marks in the middle.
