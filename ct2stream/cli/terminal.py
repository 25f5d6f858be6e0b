"""Writing text that a model or a file supplied, so that it stays text."""

import re
import sys

# Control characters except tab and line feed, bidirectional overrides, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def harmless(text: str) -> str:
    """Escape the characters that a terminal would act on."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def write(text: str) -> None:
    print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)


def describe(error: object) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


def error_line(error: object) -> str:
    return f"ct2stream: {harmless(' '.join(describe(error).split()))}"


def complain(error: object) -> None:
    print(error_line(error), file=sys.stderr)
