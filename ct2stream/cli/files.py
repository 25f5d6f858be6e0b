"""The files that a user names, as text and as JSON."""

import io
import json
import re
import sys
from typing import Any

import charset_normalizer
import filetype

from ct2stream.cli.terminal import complain

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
# Nearly any bytes decode as Windows-1252, but these are another script, or UTF-8 with a bad byte.
_GARBLED = re.compile(
    rb"[\xb0-\xff]{5}|[^\x00-\x7f\x85\x95-\x97]{6}|[\xc2-\xc5][\x80-\xbf]|\xe2\x80|\xef\xbb|\xf0\x9f"
)
_HINTS = dict.fromkeys(["xlsx", "xls", "ods"], "Save its sheet as CSV UTF-8.")
_HINTS |= dict.fromkeys(["gz", "bz2", "xz", "zst", "zip", "7z", "tar"], "Unpack it.")


def open_bytes(name: str) -> io.FileIO:
    """Open a file, or standard input for "-"."""
    # It is unbuffered, since a thread that waits on a buffer would abort the interpreter at exit.
    return io.FileIO(sys.stdin.fileno() if name == "-" else name, closefd=name != "-")


def read_text(name: str, keep_line_ends: bool = False) -> str:
    with open_bytes(name) as file:
        return decode(file.read(), name, keep_line_ends)


def decode(data: bytes, name: str, keep_line_ends: bool = False, first_line: int = 1) -> str:
    # An empty sample makes the library go by the byte order mark, and then by whether the bytes
    # are valid UTF-8. Given a sample, it takes some short UTF-8 texts for Windows-1252.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    text, kind = str(match), filetype.guess_extension(data)
    # Some signatures are plain letters, and a prompt may start with those.
    if "\0" in text or kind in ("rtf", "pdf") or (kind and match is None):
        kind = kind or "binary data, with zero bytes"
        hint = _HINTS.get(kind, "Save it as plain text in UTF-8.")
        raise ValueError(f"{name} is not plain text: it looks like {kind}. {hint}")
    if match is None or (match.encoding == "cp1252" and _GARBLED.search(data)):
        line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + first_line
        raise ValueError(f"Line {line} of {name} is not UTF-8 text. Save the file as UTF-8.")
    if match.encoding == "cp1252":
        complain(f"{name} is read as Windows-1252. If it is in another encoding, save it as UTF-8.")
    text = text.lstrip("\ufeff")
    return text if keep_line_ends else text.replace("\r\n", "\n").replace("\r", "\n")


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
