"""The books of the engine's `static_prompt` cache, and the finding of shared prefixes.

The engine cannot extend an entry or evict one; it can only drop them all. So an entry is admitted
only when it will pay, and never past the budget.
"""

import enum
from array import array
from collections import OrderedDict, deque
from collections.abc import Collection, Sequence

from ct2stream.engine.planner import Prefix
from ct2stream.text.prompts import common_length

MIN_SHARED = 32  # tokens; a shorter prefix saves too little to split batches for
_WIDTH = array("i").itemsize
_REMEMBERED_OPENINGS = 256
_REMEMBERED_EACH = 4
_SNAP = 8


class State(enum.Enum):
    PROMISED = enum.auto()  # has room, and the next call that uses it will build it
    BUILDING = enum.auto()
    BUILT = enum.auto()


def pack(ids: Sequence[int]) -> bytes:
    """Ids as bytes, which compare and hash quickly."""
    return array("i", ids).tobytes()


class PrefixCache:
    def __init__(self, capacity: int, turn_marks: Collection[int] = ()) -> None:
        self.capacity = capacity  # in tokens
        self.entries: dict[bytes, State] = {}
        self.refused = False  # something did not fit that would fit after a flush
        self._turn_marks = turn_marks
        self._recent: OrderedDict[bytes, deque[bytes]] = OrderedDict()

    @property
    def tokens(self) -> int:
        return sum(map(len, list(self.entries))) // _WIDTH

    def matches(self, prompt: bytes) -> list[Prefix]:
        """Usable entries, longest first. Two tokens must be left for the engine to start from."""
        end = len(prompt) - 2 * _WIDTH
        found = [key for key in self.entries if len(key) <= end and prompt.startswith(key)]
        return [Prefix(key, len(key) // _WIDTH) for key in sorted(found, key=len, reverse=True)]

    def admit(self, key: bytes) -> bool:
        if key not in self.entries:
            if self.tokens + len(key) // _WIDTH > self.capacity:
                self.refused |= len(key) // _WIDTH <= self.capacity
                return False
            self.entries[key] = State.PROMISED
        return True

    def observe(self, ids: Sequence[int], prompt: bytes) -> None:
        """Note a new prompt, and admit the prefix that it shares with a recent one."""
        if not self.capacity or len(ids) < MIN_SHARED + 2:
            return
        opening = prompt[: MIN_SHARED * _WIDTH]
        similar = self._recent.pop(opening, deque(maxlen=_REMEMBERED_EACH))
        shared = max((common_length(prompt, other) for other in similar), default=0) // _WIDTH
        similar.append(prompt)
        self._recent[opening] = similar
        if len(self._recent) > _REMEMBERED_OPENINGS:
            self._recent.popitem(last=False)

        shared = min(shared, len(ids) - 2)
        # Two questions may start with the same word by chance: end at the turn's start instead.
        ends = range(shared, max(shared - _SNAP, MIN_SHARED - 1), -1)
        shared = next((end for end in ends if ids[end - 1] in self._turn_marks), shared)
        # A longer entry is built from nothing, so it must at least double what is cached.
        cached = next((prefix.length for prefix in self.matches(prompt)), 0)
        if shared >= max(MIN_SHARED, 2 * cached):
            key = prompt[: shared * _WIDTH]
            self.withdraw(key)
            self.admit(key)

    def withdraw(self, start: bytes = b"") -> None:
        """Take back the room promised to entries that begin with `start`."""
        self.entries = {
            key: state
            for key, state in self.entries.items()
            if state is not State.PROMISED or not key.startswith(start)
        }

    def clear(self) -> None:
        self.entries = {}
        self.refused = False
