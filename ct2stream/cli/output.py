"""`--output`: a file of results in the input's order, which a later run can resume."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ct2stream.cli.entries import FileEntry
from ct2stream.cli.layouts import JsonLines, Sheet
from ct2stream.cli.prompt_file import PromptFile
from ct2stream.cli.records import Record


def _layout(name: str, source: PromptFile, labels: bool) -> JsonLines | Sheet:
    suffix = Path(name).suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return JsonLines(labels)
    if suffix not in (".csv", ".tsv"):
        raise ValueError(
            f"--output {name} must end in .jsonl, .csv or .tsv, which sets its format."
        )
    # A spreadsheet that saved the input with semicolons expects them in the output too.
    delimiter = ";" if source.table and source.table.delimiter == ";" else ","
    adds_prompt = not (source.table or source.template)
    return Sheet(source.entries(), "\t" if suffix == ".tsv" else delimiter, adds_prompt, labels)


def _as_stored(options: dict[str, Any]) -> dict[str, Any]:
    """The options as a fingerprint hashes them. Any change here breaks --resume for old files."""
    stored: dict[str, Any] = {}
    for name, value in options.items():
        match name, value:
            case "max_completion_tokens", _:
                stored["max_tokens"] = value
            case "logprobs", int() if not isinstance(value, bool):
                stored |= {"logprobs": True, "top_logprobs": value or None}
            case "prediction", {"content": content}:
                stored[name] = content
            case "response_format", {"type": "json_object"}:
                stored["json_schema"] = {"type": "object"}
            case "response_format", {"type": "json_schema", "json_schema": {"schema": schema}}:
                stored["json_schema"] = schema
            case "response_format", {"type": "text"}:
                pass
            case "response_format", _:
                return {}
            case _:
                stored[name] = value
    return stored


class Output:
    """It only appends, except that it removes a partial last row left by an interrupted run."""

    def __init__(
        self, name: str, source: PromptFile, settings: Any, resume: bool, labels: bool
    ) -> None:
        """`settings` holds the model and the flags, which go into each row's fingerprint.

        With `labels`, the rows have probabilities, unless the file was started without them.
        """
        self._name, self._layout, self.labels = name, _layout(name, source, labels), labels
        self._settings = hashlib.sha256(json.dumps(settings, sort_keys=True).encode())
        self.rows = self.failures = 0  # These count only what earlier runs wrote.
        self._file = open(name, "a+b")  # noqa: SIM115
        try:
            self._lock()
            if self._file.seek(0, os.SEEK_END) and not resume:
                raise ValueError(
                    f"{name} exists. Give --resume to continue it. Otherwise, remove it or name "
                    "another file."
                )
            self._end = self._resume(source)
        except BaseException:
            self._file.close()
            raise
        self._has_partial_row = self._file.seek(0, os.SEEK_END) > self._end

    def close(self) -> None:
        with suppress(OSError):  # `write` has already reported any such error.
            self._file.close()

    def write(self, entry: FileEntry, outcome: Record) -> None:
        layout = self._layout
        row = layout.opening(entry) + layout.middle(outcome) + self._ending(entry)
        try:
            if self._has_partial_row:
                self._file.truncate(self._end)
                self._has_partial_row = False
            self._end += self._file.write(row if self._end else layout.header + row)
            self._file.flush()
        except OSError as error:
            why = f"{error.strerror}. Fix that, and then add --resume."
            raise OSError(error.errno, why, self._name) from error

    def _lock(self) -> None:
        if sys.platform == "win32":
            return
        import fcntl

        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"Another run is writing {self._name}. Wait for it to end.") from None
        except OSError:  # Some network file systems have no locks.
            pass

    def _ending(self, entry: FileEntry) -> bytes:
        digest = self._settings.copy()
        digest.update(b"labels" if self.labels else b"")
        asked = [entry.place, entry.prompt, entry.is_chat, _as_stored(entry.options), entry.extra]
        digest.update(json.dumps(asked).encode())
        # With a letter first, a spreadsheet cannot take it for a number.
        return self._layout.ending(f"f{digest.hexdigest()[:11]}")

    def _resume(self, source: PromptFile) -> int:
        try:
            return self._check(source)
        except ValueError as refusal:
            if self.rows or not self.labels:
                raise
            # Release 0.2.0 generated each choice, so its files are continued without labels.
            self._layout, self.labels = _layout(self._name, source, labels=False), False
            try:
                return self._check(source)
            except ValueError as later:
                raise (later if self.rows else refusal) from None

    def _check(self, source: PromptFile) -> int:
        """Check and count the complete rows against the input, and return their end offset."""
        layout, file = self._layout, self._file
        file.seek(0)
        if not layout.header.startswith(file.read(len(layout.header))):
            raise self._mismatch("its columns do not match the input")
        end, entries = 0, source.entries()
        while row := self._read_row():
            if (entry := next(entries, None)) is None:
                raise self._mismatch("it has more rows than the input")
            # Release 0.2.0 refused batch lines for /v1/responses, and hashed none of their body.
            if entry.request and row.endswith(
                self._ending(unread := FileEntry(entry.place, extra=entry.extra))
            ):
                entry = unread
            opening, ending = layout.opening(entry), self._ending(entry)
            # Only the end of the file can cut a row short.
            partial = not self._is_whole(row) and ending not in row
            if not opening.startswith(row[: len(opening)]) or not (partial or row.endswith(ending)):
                raise self._mismatch(f"its row {self.rows + 1} does not answer {entry.where}")
            if not partial:
                end, self.rows = file.tell(), self.rows + 1
                self.failures += layout.failed(row)
        return end

    def _read_row(self) -> bytes:
        quote, lines, quotes = self._layout.quote, [], 0
        for line in self._file:
            lines.append(line)
            quotes += line.count(quote) if quote else 0
            if quotes % 2 == 0:
                break
        return b"".join(lines)

    def _is_whole(self, row: bytes) -> bool:
        quote = self._layout.quote
        return row.endswith(b"\n") and not (quote and row.count(quote) % 2)

    def _mismatch(self, why: str) -> ValueError:
        return ValueError(
            f"Cannot resume {self._name}: {why}. It was edited, or written for another input, "
            "template, model or options. Give the same ones as before, or name another --output."
        )
