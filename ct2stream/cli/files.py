"""Reading the files that a user names, as text and as JSON."""

import io
import json
import sys
from collections.abc import Iterator
from typing import Any

import filetype

_HINTS = dict.fromkeys(["xlsx", "xls", "ods"], "Save its sheet as CSV UTF-8.")
_HINTS |= dict.fromkeys(["gz", "bz2", "xz", "zst", "zip", "7z", "tar"], "Unpack it.")


def open_bytes(name: str) -> io.BufferedReader:
    """Open a file, or standard input for "-"."""
    # A thread that is waiting on sys.stdin's own buffer would abort the interpreter at its exit.
    file = io.FileIO(sys.stdin.fileno() if name == "-" else name, closefd=name != "-")
    return io.BufferedReader(file, 2**16)


def read_text(name: str, keep_line_ends: bool = False) -> str:
    return "".join(read_lines(open_bytes(name), name, keep_line_ends))


def read_lines(file: io.BufferedReader, name: str, keep_line_ends: bool = False) -> Iterator[str]:
    """Yield each line as soon as it arrives, and then close the file."""
    start, number = file.peek(), 0
    kind, newline = filetype.guess_extension(start), "" if keep_line_ends else None
    with io.TextIOWrapper(file, json.detect_encoding(start), newline=newline) as lines:
        try:
            for line in lines:
                # `kind` alone proves little, as a prompt may start with a signature such as "MZ".
                if "\0" in line or kind in ("rtf", "pdf"):
                    raise _not_text(name, kind or "binary data, with zero bytes")
                number += 1
                yield line.lstrip("\ufeff")  # Joined files have byte order marks in the middle.
        except UnicodeDecodeError as error:
            if kind:
                raise _not_text(name, kind) from None
            number += error.object[: error.start].count(b"\n") + 1
            raise ValueError(
                f"Line {number} of {name} is not UTF-8 text. Save the file as UTF-8, which for a "
                'spreadsheet is "CSV UTF-8".'
            ) from None


def _not_text(name: str, kind: str) -> ValueError:
    hint = _HINTS.get(kind, "Save it as plain text in UTF-8.")
    return ValueError(f"{name} is not plain text: it looks like {kind}. {hint}")


def parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        why = str(error)
        if isinstance(error, json.JSONDecodeError):
            line = f"line {error.lineno}, " if "\n" in text else ""
            why = f"{error.msg.removesuffix(' at')} at {line}column {error.colno}"
        raise ValueError(f"{name} is not valid JSON ({why}).") from error


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")
