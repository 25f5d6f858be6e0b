"""Checking a Lark grammar before any model sees it, and wording what llguidance finds."""

import functools
import re
import subprocess
import sys
from typing import TYPE_CHECKING

from ct2stream.errors import ConstraintError

if TYPE_CHECKING:
    from llguidance import LLParserLimits

_LONGEST = 200_000
_LONGEST_UNTRIED = 5_000
_SECONDS = 2
_TOO_SLOW = 3
# llguidance's own limits leave gaps: a long chain of rules overflows its stack, which kills the
# process, and a few regexes can take it hours. So another process meets them first, on a stack
# that is smaller than ours. It counts processor time, which a busy machine does not stretch.
_TRIAL = f"""
import os, sys, threading, time
sys.path[:] = sys.argv[1:]
from llguidance import LLMatcher, LLTokenizer

def build(lark):
    LLMatcher.validate_grammar(lark)
    LLMatcher(LLTokenizer("byte"), lark, log_level=0).compute_bitmask()

threading.stack_size(2**21)
thread = threading.Thread(target=build, args=[sys.stdin.buffer.read().decode()])
deadline = time.process_time() + {_SECONDS}
thread.start()
while thread.is_alive() and time.process_time() < deadline:
    thread.join(0.05)
os._exit({_TOO_SLOW} * thread.is_alive())
"""
_POSITION = re.compile(r"^(at )?\d+\(\d+\): (failed to compile JSON schema: )?")


def limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(verbose_errors=False)


def summary(message: str) -> str:
    """An error of llguidance's on one line, without the source that it quotes."""
    lines = [line.strip() for line in re.split(r"\n *\d+ \| ", message)[0].splitlines()]
    text = " ".join(line for line in lines if line.strip("^"))
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def check_lark(lark: str, name: str, *, has_regex: bool, as_written: bool = False) -> None:
    """Raise ConstraintError unless `lark` compiles. Positions help only if it is `as_written`."""
    if len(lark) > _LONGEST:
        raise ConstraintError(
            f"{name} is too large: it takes {len(lark):,} characters, and the limit is "
            f"{_LONGEST:,}."
        )
    if fault := _fault(lark, has_regex):
        raise ConstraintError(f"{name}: {fault if as_written else _POSITION.sub('', fault)}")


@functools.lru_cache(128)
def _fault(lark: str, has_regex: bool) -> str:
    from llguidance import LLMatcher

    try:
        data = lark.encode()
    except UnicodeEncodeError:
        return "it has a lone surrogate, which is half of a character. Remove it."
    if has_regex or len(lark) > _LONGEST_UNTRIED:
        command = [sys.executable, "-I", "-S", "-c", _TRIAL, *map(str, sys.path)]
        # In a session of its own, or a Ctrl-C would be remembered as the grammar's fault.
        trial = subprocess.run(command, input=data, capture_output=True, start_new_session=True)
        if trial.returncode == _TOO_SLOW:
            return f"it is too complex to compile within the limit of {_SECONDS} s. Simplify it."
        if trial.returncode == 1:  # Python's own failure, which says nothing of the grammar
            trial.check_returncode()
        if trial.returncode:
            return "its parts nest beyond the compiler's limit of depth. Use fewer of them."
    return summary(LLMatcher.validate_grammar(lark, limits=limits()))
