"""Checking a request's grammar before any model sees it, and wording what llguidance finds."""

import functools
import logging
import math
import re
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, NamedTuple

from ct2stream.constraints.helper import Helper, HelperDied
from ct2stream.constraints.validation import Postcondition, Validation
from ct2stream.errors import ConstraintError

if TYPE_CHECKING:
    from llguidance import LLParserLimits

CACHED_GRAMMARS = 32
LONE_SURROGATE = "it has a lone surrogate, which is half of a character. Remove it."
_REMEMBERED_WARNINGS = 1_024
LONGEST = 200_000
_LONGEST_UNTRIED = 5_000
_SECONDS = 2
_CRASH_SECONDS = 0.2  # A crash is charged this much, so that a request can cause only a few.
_POSITION = re.compile(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?")
_NO_PYTHON = (
    "This program has no Python to try grammars in. Set sys.executable to one of this version "
    "before the model is loaded."
)


class Subgrammar(NamedTuple):
    """What one option or one tool brings to a grammar, as a grammar of its own."""

    lark: str
    name: str
    has_regex: bool
    as_written: bool = False  # so that positions in it mean something to the caller
    optional: bool = False  # if it is at fault, the grammar does without it
    warning: str = ""  # what was loosened
    postcondition: Postcondition | None = None


class Checked(NamedTuple):
    lark: str
    postconditions: dict[str | None, Postcondition]  # by tool; the answer's is under None


Check = Callable[[Subgrammar], None]  # it may raise ConstraintError
Writer = Callable[[Check], str | None]
_Written = tuple[str, list[Subgrammar]]


class NotCached(Exception):
    """The grammar has not been compiled yet, and the caller asked not to wait for that."""


class Uncompilable(ConstraintError):
    """llguidance has refused a part."""

    fault = ""


class _OutOfTime(ConstraintError):
    pass


def limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    # A row has four items for each optional property that may come next.
    return LLParserLimits(max_items_in_row=10_000, step_max_items=250_000, verbose_errors=False)


def summary(message: str) -> str:
    """An error of llguidance's on one line, without the source that it quotes."""
    lines = [line.strip() for line in re.split(r"\n *\d+ \| ", message)[0].splitlines()]
    text = " ".join(line for line in lines if line.strip("^"))
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def try_grammar(helper: Helper, lark: str, seconds: float) -> tuple[str, float]:
    """The grammar's error or "", and the time taken, which is infinite if it ran out."""
    try:
        fault, spent = helper.call(seconds, "try_grammar", lark)
    except HelperDied as death:
        if death.timed_out:
            return "", math.inf
        fault = "it passes the compiler's limit of depth or of memory. Use fewer parts."
        spent = _CRASH_SECONDS
    return fault, spent


class Checker:
    """Checks that grammars compile, and caches the results.

    Any thread may ask for a result, but only one at a time may `wait` for a new one.
    """

    def __init__(self, python: str | None) -> None:
        # Validation has a process of its own, so that no reply waits for another's grammar.
        self._helper = Helper(python, "checks grammars") if python else None
        self._verdicts: OrderedDict[Hashable, Checked | str] = OrderedDict()
        self._lock = threading.Lock()
        self._warn_once = functools.lru_cache(_REMEMBERED_WARNINGS)(
            logging.getLogger("ct2stream").warning
        )
        self.validation = Validation(python)

    def checked(self, write: Writer, name: str, wait: bool = True) -> Checked | None:
        """The grammar that `write` gives, once it is known to compile. Raises ConstraintError.

        An error that belongs to no single part is reported under `name`.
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
                verdict = self._announced(self._judge_leniently(write, name, lark, parts))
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
        if self._helper is not None:
            self._helper.close()
        self.validation.close()

    def _announced(self, written: _Written) -> Checked:
        lark, parts = written
        conditions = {p.postcondition.tool: p.postcondition for p in parts if p.postcondition}
        for condition in conditions.values():
            self.validation.check_patterns(condition)
        for part in parts:
            if part.warning:
                self._warn_once("%s", part.warning)
        return Checked(lark, conditions)

    def _judge_leniently(
        self, write: Writer, name: str, whole: str, parts: list[Subgrammar]
    ) -> _Written:
        """If time runs out, try again without the optional parts, since one may be the cause."""
        try:
            return self._judge(write, name, whole, parts)
        except _OutOfTime:
            if not any(part.optional for part in parts):
                raise

        def write_less(check: Check) -> str | None:
            def refuse_optional(part: Subgrammar) -> None:
                if part.optional:
                    raise ConstraintError(f"{part.name}: the schemas take too long to compile.")
                check(part)

            return write(refuse_optional)

        fewer: list[Subgrammar] = []
        return self._judge(write_less, name, write_less(fewer.append) or "", fewer)

    def _judge(self, write: Writer, name: str, whole: str, parts: list[Subgrammar]) -> _Written:
        """Try the whole, and only if that fails each part, all within one budget."""
        risky = len(whole) > _LONGEST_UNTRIED or any(part.has_regex for part in parts)
        longest = LONGEST if self._helper else _LONGEST_UNTRIED
        seconds: float = _SECONDS
        faults: dict[str, str] = {}
        passed: list[Subgrammar] = []

        def fault_of(lark: str) -> str:
            nonlocal seconds
            if lark not in faults and seconds > 0:
                faults[lark], spent = self._compile(lark, risky, seconds)
                seconds -= spent
            if seconds <= 0:
                raise _OutOfTime(
                    f"{name}: it is too complex to compile within the limit of {_SECONDS} s. "
                    "Simplify it."
                )
            return summary(faults[lark])

        def check(part: Subgrammar) -> None:
            if len(part.lark) > longest:
                raise ConstraintError(
                    f"{part.name} is too large: it takes {len(part.lark):,} characters, and the "
                    f"limit is {longest:,}.{'' if self._helper else f' {_NO_PYTHON}'}"
                )
            if fault := fault_of(part.lark):
                told = fault if part.as_written else _POSITION.sub("", fault)
                error = Uncompilable(f"{part.name}: {told}")
                error.fault = told
                raise error
            passed.append(part)

        if all(len(part.lark) <= longest for part in parts) and not fault_of(whole):
            return whole, parts
        lark = write(check) or ""  # which names the part at fault, or loosens it
        if fault := fault_of(lark):
            raise ConstraintError(f"{name}: {_POSITION.sub('', fault)}")
        return lark, passed

    def _compile(self, lark: str, risky: bool, seconds: float) -> tuple[str, float]:
        """The grammar's fault, if it has one, and the time that it took."""
        from llguidance import LLMatcher

        try:
            lark.encode()
        except UnicodeEncodeError:
            return LONE_SURROGATE, 0
        if risky and self._helper is not None:
            return try_grammar(self._helper, lark, seconds)
        if risky:
            self._warn_once("Nothing limits the time that a grammar takes. %s", _NO_PYTHON)
        return LLMatcher.validate_grammar(lark, limits=limits()), 0
