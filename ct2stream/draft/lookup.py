"""Prompt lookup: finding the end of a reply in a text of its own request."""

from collections.abc import Iterable

_LONGEST_SEARCH = 16  # tokens; a match that is followed grows past that


class Lookup:
    """It follows a reply as a corpus's `Matcher` does, but needs no index to be built first.

    Each token is one character, so that a search is a string's.
    """

    def __init__(self, tokens: Iterable[int], *, grows: bool) -> None:
        """A text that `grows` is the prompt, and takes in the reply. Any other is a prediction."""
        self._text, self._grows = "".join(map(chr, tokens)), grows
        self._latest = self._text[-_LONGEST_SEARCH:] if grows else ""
        self._place = len(self._text) if grows else 0  # of what follows the match
        self.length = 0 if grows else 3  # a prediction is believed from its start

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
        """For the longest match. Of several, take the next after the last, as an edit goes on."""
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
