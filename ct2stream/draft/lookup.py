"""Prompt lookup: finding a reply's latest tokens in its own prompt or prediction."""

from collections.abc import Iterable

_LONGEST_SEARCH = 16  # tokens; a match can then grow longer as the reply follows it


class Lookup:
    """Follows a reply as a corpus's `Matcher` does, but needs no index.

    Each token is stored as one character, so that `str.find` can do the searching.
    """

    def __init__(self, tokens: Iterable[int], *, grows: bool) -> None:
        """A prompt `grows`, as the reply is appended to it. A prediction does not."""
        self._text, self._grows = "".join(map(chr, tokens)), grows
        self._latest = self._text[-_LONGEST_SEARCH:] if grows else ""
        self._place = len(self._text) if grows else 0  # where the match ends
        self.length = 0 if grows else 3  # assume that a reply starts like its prediction

    def push(self, token_id: int) -> None:
        token = chr(token_id)
        self._latest = (self._latest + token)[-_LONGEST_SEARCH:]
        if self.length and self._text.startswith(token, self._place):
            self._place += 1
            self.length += 1
        else:
            self._search()
        if self._grows:
            self._text += token

    def _search(self) -> None:
        """Find the longest match. Prefer the next one after the last, since edits move forward."""
        after, self.length = self._place, 0
        for length in range(1, len(self._latest) + 1):
            wanted = self._latest[-length:]
            found = self._text.find(wanted, max(0, after - length))
            if found < 0 and (found := self._text.rfind(wanted)) < 0:
                break
            self._place, self.length = found + length, length

    def propose(self, limit: int) -> list[int]:
        """Up to `limit` tokens that followed the match."""
        following = self._text[self._place : self._place + limit] if self.length else ""
        return list(map(ord, following))
