"""The keys under which prefixes are cached, and the places where one may end. Pure.

If a cached prefix could end at any token, a client could read another's prompt from
`cached_tokens`, or from the time, by guessing a token at a time. So one ends only with a page, a
message or a request, and the whole of that must be guessed.
"""

import hashlib
from array import array
from collections.abc import Container

from ct2stream.config import PAGE

_SHORTEST = 16  # tokens; a message that ends sooner saves too little


class PrefixKeys:
    """Of one sequence's tokens, which may be added to."""

    def __init__(self, tokens: list[int], salt: str | None, special: Container[int]) -> None:
        self._tokens = tokens
        self._digests = [hashlib.sha256(ascii(salt).encode()).digest()]
        # A template ends each message with a special token, which no message's text can spell.
        self._ends = {end for end, i in enumerate(tokens, 1) if i in special and end >= _SHORTEST}
        self._ends.add(len(tokens))

    def add_end(self, end: int) -> None:
        """Where a prompt ends, if more tokens than its own were given."""
        self._ends.add(end)

    def before(self, page: int) -> bytes:
        """A digest of the salt and of the tokens before this page."""
        while len(self._digests) <= page:
            end = len(self._digests) * PAGE
            self._digests.append(hashlib.sha256(self.key(end)).digest())
        return self._digests[page]

    def key(self, end: int) -> bytes:
        page = (end - 1) // PAGE
        return self.before(page) + array("i", self._tokens[page * PAGE : end]).tobytes()

    def ends(self, start: int, stop: int) -> list[int]:
        """Where pages, messages and the prompt end: after `start`, and up to `stop`."""
        return [end for end in range(start + 1, stop + 1) if end % PAGE == 0 or end in self._ends]
