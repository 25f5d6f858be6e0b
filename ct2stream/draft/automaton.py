"""A suffix automaton over token ids. It finds the longest suffix of a reply that is in a text."""

from array import array
from collections.abc import Iterable

SEPARATOR = -1  # ends a document; no reply contains it, so no match spans two documents
_NO_TOKEN = -2


class Automaton:
    """Most states have one edge, which is stored in flat arrays. Any more go in a dict."""

    def __init__(self) -> None:
        self.text = array("i")
        self._length = array("i", [0])  # of the longest string that leads to the state
        self._link = array("i", [-1])  # the state of its longest suffix that occurs elsewhere too
        self._end = array("i", [0])  # where its strings first end in the text
        self._token = array("i", [_NO_TOKEN])
        self._target = array("i", [0])
        self._more: dict[int, dict[int, int]] = {}
        self._last = 0

    def _edge(self, state: int, token: int) -> int:
        """Return the state that `token` leads to, or 0 for none, as no edge leads to the root."""
        if self._token[state] == token:
            return self._target[state]
        more = self._more.get(state)
        return more.get(token, 0) if more else 0

    def _set_edge(self, state: int, token: int, target: int) -> None:
        if self._token[state] in (token, _NO_TOKEN):
            self._token[state], self._target[state] = token, target
        else:
            self._more.setdefault(state, {})[token] = target

    def _new_state(self, length: int, link: int, end: int, token: int, target: int) -> int:
        self._length.append(length)
        self._link.append(link)
        self._end.append(end)
        self._token.append(token)
        self._target.append(target)
        return len(self._length) - 1

    def add(self, document: Iterable[int]) -> None:
        for token in document:
            self._extend(token)
        self._extend(SEPARATOR)

    def _extend(self, token: int) -> None:
        length, link = self._length, self._link
        self.text.append(token)
        state = self._last
        new = self._last = self._new_state(len(self.text), 0, len(self.text), _NO_TOKEN, 0)
        while not (old := self._edge(state, token)):
            self._set_edge(state, token, new)
            state = link[state]
            if state < 0:
                return
        if length[old] == length[state] + 1:
            link[new] = old
            return
        clone = self._new_state(
            length[state] + 1, link[old], self._end[old], self._token[old], self._target[old]
        )
        if old in self._more:
            self._more[clone] = self._more[old].copy()
        link[old] = link[new] = clone
        while state >= 0 and self._edge(state, token) == old:
            self._set_edge(state, token, clone)
            state = link[state]

    def advance(self, state: int, matched: int, token: int) -> tuple[int, int]:
        """Return the state and the length of the match after one more token."""
        # If the text has grown since the last token, the match may belong to a clone now.
        while state and matched <= self._length[self._link[state]]:
            state = self._link[state]
        while not (target := self._edge(state, token)):
            if not state:
                return 0, 0
            state = self._link[state]
            matched = self._length[state]
        return target, matched + 1

    def continuation(self, state: int, limit: int) -> list[int]:
        """Return the tokens after the first occurrence of a match, up to its document's end."""
        start = self._end[state]
        tokens = self.text[start : start + limit].tolist()
        return tokens[: tokens.index(SEPARATOR)] if SEPARATOR in tokens else tokens
