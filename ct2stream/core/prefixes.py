"""The keys of the prefix cache, and the positions at which a cached prefix may end. Pure.

If a prefix could end at any token, a client could guess another's prompt one token at a time, by
watching `cached_tokens` or the latency. So a prefix ends only where a page, a message or a request
ends, and a client has to guess all of that at once.
"""

import hashlib
from array import array
from collections.abc import Container

from ct2stream.config import PAGE

_SHORTEST = 16  # tokens; a prefix that ends with an earlier message would save too little


class PrefixKeys:
    """The keys for one sequence. It shares the sequence's list of tokens, which may grow."""

    def __init__(self, tokens: list[int], salt: str | None, special: Container[int]) -> None:
        self._tokens = tokens
        self._digests = [hashlib.sha256(ascii(salt).encode()).digest()]
        # A template ends each message with a special token, which a message's text cannot contain.
        self._ends = {end for end, i in enumerate(tokens, 1) if i in special and end >= _SHORTEST}
        self._ends.add(len(tokens))

    def add_end(self, end: int) -> None:
        """Let a prefix end here too. A scored sequence has more tokens than its prompt."""
        self._ends.add(end)

    def before(self, page: int) -> bytes:
        """Return a digest of the salt and of all the tokens before this page."""
        while len(self._digests) <= page:
            end = len(self._digests) * PAGE
            self._digests.append(hashlib.sha256(self.key(end)).digest())
        return self._digests[page]

    def key(self, end: int) -> bytes:
        page = (end - 1) // PAGE
        return self.before(page) + array("i", self._tokens[page * PAGE : end]).tobytes()

    def ends(self, start: int, stop: int) -> list[int]:
        """Return the positions after `start`, up to `stop`, at which a prefix may end."""
        return [end for end in range(start + 1, stop + 1) if end % PAGE == 0 or end in self._ends]
