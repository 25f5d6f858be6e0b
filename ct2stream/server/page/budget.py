"""A limit on the time that parsing takes, since it competes with generation for the GIL.

The parser looks ahead and backtracks in many places, so a limit on a text's length does not bound
its time. Instead it is given one more rule, which matches nothing and looks at the clock.
"""

from time import thread_time

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

# Both are processor time, so a busy machine does not use them up.
SECONDS_PER_TEXT = 0.75
SECONDS_PER_REQUEST = 1.5
MAX_DEPTH = 50  # below the depth at which the parser drops the rest of a block


class OverBudget(Exception):
    """The text costs too much, or nests too deep."""


class TimeBudget:
    """One request's time limit. It makes `parser` raise OverBudget when a text takes too long."""

    def __init__(self, parser: MarkdownIt) -> None:
        self._end = self._deadline = thread_time() + SECONDS_PER_REQUEST
        # These blocks ask, at each of their lines, whether another block starts there.
        within = ["paragraph", "reference", "blockquote", "list"]
        parser.block.ruler.before("table", "budget", self._rule, {"alt": within})
        parser.inline.ruler.before("text", "budget", self._rule)

    def begin_text(self) -> None:
        self._deadline = min(thread_time() + SECONDS_PER_TEXT, self._end)

    def _rule(self, state: StateBlock | StateInline, *_: object) -> bool:
        if state.level > MAX_DEPTH or thread_time() > self._deadline:
            raise OverBudget
        return False
