"""The formats of `--output`. A row has three parts: its input, its result and a fingerprint."""

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Any

from ct2stream.cli import records
from ct2stream.cli.entries import FileEntry
from ct2stream.cli.records import Record

_FORMULA = re.compile(r"[\t\r]|[\s\0]*[-+=@\uff0d\uff0b\uff1d\uff20]")
_NUMBER = re.compile(r" *[-+][0-9]+([.,][0-9]+)*([eE][-+]?[0-9]+)?%? *")
_COLUMNS = ("finish_reason", "error", "prompt_tokens", "completion_tokens", "details")
_DETAILS = (
    "reasoning tool_calls logprobs top_logprobs stop_string dropped_messages dropped_tokens "
    "probabilities"
).split()


class JsonLines:
    header = b""
    quote = None

    def __init__(self, labels: bool) -> None:
        self._labels = labels

    def opening(self, entry: FileEntry) -> bytes:
        record = records.of_entry(entry, self._labels, "fingerprint")
        return f"{json.dumps(record)[:-1]}, ".encode()

    def middle(self, outcome: Record) -> bytes:
        return json.dumps(outcome)[1:-1].encode()

    def ending(self, fingerprint: str) -> bytes:
        return f', "fingerprint": "{fingerprint}"}}\n'.encode()

    def failed(self, row: bytes) -> bool:
        return "error" in json.loads(row)


class Sheet:
    """CSV or TSV. Its byte order mark makes Excel read it as UTF-8."""

    quote = b'"'  # A line break between quotes does not end the row.

    def __init__(
        self, entries: Iterable[FileEntry], delimiter: str, adds_prompt: bool, labels: bool
    ) -> None:
        self._delimiter, self._adds_prompt = delimiter, adds_prompt
        self._columns = ["text", "probability", *_COLUMNS] if labels else ["text", *_COLUMNS]
        places: dict[str, Any] = {}
        self._keys: dict[str, None] = {}
        for entry in entries:
            places |= entry.place
            self._keys |= dict.fromkeys(entry.extra)
        ours = [*["prompt"] * adds_prompt, *self._columns, "fingerprint"]
        names = [*places, *records.renamed(self._keys, frozenset([*places, *ours])), *ours]
        self.header = "\ufeff".encode() + self._cells(names) + b"\r\n"

    def opening(self, entry: FileEntry) -> bytes:
        cells = [*entry.place.values(), *map(entry.extra.get, self._keys)]
        return self._cells(cells + [entry.prompt] * self._adds_prompt) + self._delimiter.encode()

    def middle(self, outcome: Record) -> bytes:
        details = {name: outcome[name] for name in _DETAILS if outcome.get(name)}
        values = outcome | outcome.get("usage", {}) | {"details": details or None}
        # Spreadsheets use semicolons in the locales where the decimal mark is a comma.
        if self._delimiter == ";" and "probability" in values:
            values["probability"] = f"{values['probability']:.6f}".replace(".", ",")
        return self._cells(map(values.get, self._columns))

    def ending(self, fingerprint: str) -> bytes:
        return f'{self._delimiter}"{fingerprint}"\r\n'.encode()

    def failed(self, row: bytes) -> bool:
        csv.field_size_limit(max(len(row), csv.field_size_limit()))
        (cells,) = csv.reader(io.StringIO(row.decode(), newline=""), delimiter=self._delimiter)
        return bool(cells[_COLUMNS.index("error") - len(_COLUMNS) - 1])

    def _cells(self, values: Iterable[Any]) -> bytes:
        # Some spreadsheets split at commas and semicolons alike, unless they are in quotes.
        line = io.StringIO()
        writer = csv.writer(line, delimiter=self._delimiter, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_escaped, values))
        return line.getvalue().removesuffix("\r\n").encode(errors="replace")


def _escaped(value: Any) -> Any:
    """Escape a cell, so that no spreadsheet runs it as a formula."""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value):
        return f"'{value}"
    return value
