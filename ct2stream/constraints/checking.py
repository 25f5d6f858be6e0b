"""Checking that a request's grammar compiles, within limits, before any model sees it."""

import functools
import logging
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from ct2stream.constraints.helper import Helper, HelperDied
from ct2stream.constraints.parsers import limits, summary
from ct2stream.constraints.validation import Postcondition, Validation
from ct2stream.errors import ConstraintError

CACHED_GRAMMARS = 32
LONGEST = 200_000  # characters in one subgrammar
_LONGEST_IN_PROCESS = 5_000  # A longer grammar is tried in the helper process first.
_REMEMBERED_WARNINGS = 1_024
_SECONDS = 2
_CRASH_SECONDS = 0.2  # A crash counts as this much time, so that a request can cause only a few.
_POSITION = re.compile(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?")
_NO_PYTHON = (
    "This program has no Python to try grammars in. Before the model is loaded, set sys.executable "
    "to a Python of the same version."
)


class Subgrammar(NamedTuple):
    """The part of a grammar that comes from one option or one tool. It compiles on its own."""

    lark: str
    name: str  # for error messages
    has_regex: bool
    optional: bool = False  # whether its writer has a fallback, should it be refused
    warning: str = ""  # which says what was loosened
    postcondition: Postcondition | None = None


class Checked(NamedTuple):
    lark: str
    postconditions: dict[str | None, Postcondition]  # by tool; the answer's is under None


# A writer returns a whole grammar, and passes each of its subgrammars to a check. If the check
# raises ConstraintError, the writer may loosen that subgrammar and pass it again.
Check = Callable[[Subgrammar], None]
Writer = Callable[[Check], str | None]


class NotCached(Exception):
    """The grammar has not been compiled yet, and the caller asked not to wait for that."""


class Uncompilable(ConstraintError):
    """llguidance refused a subgrammar."""


class _OutOfTime(ConstraintError):
    pass


def check_encodable(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConstraintError(
            f"{name}: it has a lone surrogate, which is half of a character. Remove it."
        ) from None
    return text


def try_grammar(helper: Helper, lark: str, seconds: float) -> tuple[str, float]:
    """Compile in the helper. Returns the error or "", and the time taken (infinite on timeout)."""
    try:
        fault, spent = helper.call(seconds, "try_grammar", lark)
    except HelperDied as death:
        if death.timed_out:
            return "", math.inf
        fault = "it exceeds the compiler's limit of depth or of memory. Use fewer parts."
        spent = _CRASH_SECONDS
    return fault, spent


def _write_without_optional(write: Writer, check: Check) -> str | None:
    def refuse_optional(part: Subgrammar) -> None:
        if part.optional:
            raise ConstraintError(f"{part.name}: the schemas take too long to compile.")
        check(part)

    return write(refuse_optional)


class Checker:
    """Checks that grammars compile, and caches the results.

    Any thread may ask for a result, but only one at a time may `wait` for a new one.
    """

    def __init__(self, python: str | None) -> None:
        self._has_python, self._helper = python is not None, Helper(python, "checks grammars")
        self._verdicts: OrderedDict[Hashable, Checked | str] = OrderedDict()
        self._lock = threading.Lock()
        self._warn_once = functools.lru_cache(_REMEMBERED_WARNINGS)(
            logging.getLogger("ct2stream").warning
        )
        # Validation has a process of its own, so that no reply waits while a grammar compiles.
        self.validation = Validation(python)

    def checked(self, write: Writer, name: str, wait: bool = True) -> Checked | None:
        """The grammar that `write` returns, once it is known to compile. Raises ConstraintError.

        An error that belongs to no single subgrammar is reported under `name`.
        """
        parts: list[Subgrammar] = []
        if (lark := write(parts.append)) is None:
            return None
        key = (name, lark, *(part._replace(lark="") for part in parts))
        with self._lock:
            if verdict := self._verdicts.get(key):
                self._verdicts.move_to_end(key)
        if verdict is None:
            if not wait:
                raise NotCached
            try:
                verdict = self._check_with_retry(write, name, lark, parts)
            except ConstraintError as error:
                verdict = str(error)
            with self._lock:
                self._verdicts[key] = verdict
                if len(self._verdicts) > CACHED_GRAMMARS:
                    self._verdicts.popitem(last=False)
        if isinstance(verdict, str):
            raise ConstraintError(verdict)
        return verdict

    def close(self) -> None:
        self._helper.close()
        self.validation.close()

    def _check_with_retry(
        self, write: Writer, name: str, whole: str, parts: list[Subgrammar]
    ) -> Checked:
        """If time runs out, try again without the optional parts, since one may be the cause."""
        try:
            return self._check(write, name, whole, parts)
        except _OutOfTime:
            if not any(part.optional for part in parts):
                raise
        write, parts = functools.partial(_write_without_optional, write), []
        return self._check(write, name, write(parts.append) or "", parts)

    def _check(self, write: Writer, name: str, whole: str, parts: list[Subgrammar]) -> Checked:
        """Compile the whole grammar and, only if that fails, each part, within one time limit."""
        risky = len(whole) > _LONGEST_IN_PROCESS or any(part.has_regex for part in parts)
        longest = LONGEST if self._has_python else _LONGEST_IN_PROCESS
        seconds: float = _SECONDS
        passed: list[Subgrammar] = []

        @functools.cache
        def fault_of(lark: str) -> str:
            nonlocal seconds
            if seconds > 0:
                fault, spent = self._compile(lark, risky, seconds)
                seconds -= spent
            if seconds <= 0:
                raise _OutOfTime(
                    f"{name}: it is too complex to compile within the limit of {_SECONDS} s. "
                    "Simplify it."
                )
            return summary(fault)

        def check(part: Subgrammar) -> None:
            if len(part.lark) > longest:
                raise ConstraintError(
                    f"{part.name} is too large: it has {len(part.lark):,} characters, and the "
                    f"limit is {longest:,}.{'' if self._has_python else f' {_NO_PYTHON}'}"
                )
            if fault := fault_of(part.lark):
                # A line and a column help only in a grammar that the caller wrote.
                fault = fault if part.name == "grammar" else _POSITION.sub("", fault)
                raise Uncompilable(f"{part.name}: {fault}")
            passed.append(part)

        if all(len(part.lark) <= longest for part in parts) and not fault_of(whole):
            return self._accept(whole, parts)
        lark = write(check) or ""  # This loosens the part at fault, or raises its error.
        if fault := fault_of(lark):
            raise ConstraintError(f"{name}: {_POSITION.sub('', fault)}")
        return self._accept(lark, passed)

    def _compile(self, lark: str, risky: bool, seconds: float) -> tuple[str, float]:
        """Returns the grammar's error or "", and the time to count against the limit."""
        from llguidance import LLMatcher

        if risky and self._has_python:
            return try_grammar(self._helper, lark, seconds)
        if risky:
            self._warn_once("Nothing limits the time that a grammar takes. %s", _NO_PYTHON)
        return LLMatcher.validate_grammar(lark, limits=limits()), 0

    def _accept(self, lark: str, parts: list[Subgrammar]) -> Checked:
        conditions = {p.postcondition.tool: p.postcondition for p in parts if p.postcondition}
        for condition in conditions.values():
            self.validation.check_patterns(condition)
        for part in parts:
            if part.warning:
                self._warn_once("%s", part.warning)
        return Checked(lark, conditions)
