"""The program that a helper process runs. It compiles grammars and validates replies.

It reads one call from each line of its input, and writes the result as a line of JSON. It imports
nothing from ct2stream, so that it starts quickly.
"""

import faulthandler
import functools
import json
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from typing import Any

import psutil
import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from referencing import Registry

_BYTES = LLTokenizer("byte")
_MEMORY = 2**30
# This stack is smaller than the caller's, so a grammar that would crash there crashes here first.
_STACK = 2**21


def try_grammar(lark: str) -> tuple[str, float]:
    """Compile a grammar and take a first step. Returns its error or "", and the time taken."""
    began = time.process_time()
    fault = LLMatcher.validate_grammar(lark, limits=LLParserLimits(verbose_errors=False))
    # The model's token ids may be too large for the tokenizer of bytes.
    lark = re.sub(r"<\[\d+\]>", "<[0]>", lark)
    LLMatcher(_BYTES, lark, log_level=0).compute_bitmask()
    return fault, time.process_time() - began


def _pattern(_: Any, pattern: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Match with `regex`, because `re` has no Unicode properties and holds the GIL."""
    if isinstance(value, str) and not regex.search(pattern, value, concurrent=True):
        yield ValidationError("pattern")


def _multiple_of(_: Any, step: float, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Divide exactly, so that 0.07 is a multiple of 0.01."""
    if type(value) in (int, float) and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError("multipleOf")


@functools.cache
def _format_parser(name: str) -> LLMatcher:
    lark = f"start: %json {json.dumps({'type': 'string', 'format': name})}"
    return LLMatcher(_BYTES, lark, log_level=0)


def _format(_: Any, name: str, value: Any, schema: Any) -> Iterator[ValidationError]:
    """Check a format with llguidance, so that the validator and the grammar agree on it."""
    if isinstance(value, str):
        parser = _format_parser(name).deep_copy()
        if not (parser.consume_tokens([*json.dumps(value).encode()]) and parser.is_accepting()):
            yield ValidationError("format")


_Validator = validators.extend(
    Draft202012Validator, {"pattern": _pattern, "multipleOf": _multiple_of, "format": _format}
)


def bad_pattern(patterns: list[tuple[str, str]]) -> tuple[str, str] | None:
    """The place of the first pattern that does not compile, and the reason."""
    for place, pattern in patterns:
        try:
            (regex if place.endswith("/pattern") else re).compile(pattern)
        except Exception as error:
            return place, getattr(error, "msg", type(error).__name__)
    return None


def first_violation(schema: str, text: str) -> tuple[str, str] | None:
    """The place of a keyword that the JSON breaks, and the path of the value that breaks it.

    Returns None if the JSON is valid, and two empty strings if it could not be validated.
    """
    try:
        errors = _Validator(json.loads(schema), registry=Registry()).iter_errors(json.loads(text))
        error = next(errors, None)
    except Exception:  # such as RecursionError, from a reference to itself
        return "", ""
    if error is None:
        return None
    known = isinstance(error.schema, dict)  # the schema `false` has no $comment with its place
    steps = [error.schema["$comment"], error.validator] if known else ["#", *error.schema_path]
    return "/".join(map(str, steps)), "".join(f"/{step}" for step in error.absolute_path) or "/"


def _exit_after(seconds: float) -> None:
    """Have the system end this process, even while the GIL is held. Zero cancels that."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:
        # Windows can time only by the clock, so allow extra for a busy machine.
        faulthandler.dump_traceback_later(5 * seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def main() -> None:
    if sys.platform != "win32":
        import resource

        # The limit is added to what the libraries have already reserved, which only Linux reports.
        most = getattr(psutil.Process().memory_info(), "data", 0) + _MEMORY
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))
        # The parent process may have ignored or blocked the timer's signal.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    threading.stack_size(_STACK)
    thread = ThreadPoolExecutor(1)
    print("ready", flush=True)
    for line in sys.stdin:
        seconds, name, *arguments = json.loads(line)
        _exit_after(seconds)
        result = thread.submit(globals()[name], *arguments).result()
        _exit_after(0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
