"""Corpora of token ids, from which drafts are taken."""

import threading
from array import array
from collections.abc import Iterable, Sequence

from ct2stream.draft.automaton import Automaton
from ct2stream.options import check_integer


def _checked(document: Iterable[int]) -> "array[int]":
    try:
        ids = array("i", iter(document))
    except (TypeError, OverflowError):
        raise TypeError("A document must be a list of token ids") from None
    if ids and min(ids) < 0:
        raise ValueError(f"Token ids cannot be negative, and one is {min(ids)}")
    return ids


class NgramCorpus:
    """Named corpora of token ids that share one limit on their size. It is thread-safe.

    With `learn_tokens`, it also keeps up to that many tokens of the latest replies. Leave that off
    if users must not learn about each other, because a reply that repeats another arrives sooner.
    """

    def __init__(self, max_tokens: int = 1_000_000, *, learn_tokens: int = 0) -> None:
        self.max_tokens = check_integer("max_tokens", max_tokens)
        self.learn_tokens = check_integer("learn_tokens", learn_tokens)
        self._named: dict[str, tuple[Automaton, int]] = {}
        # An automaton cannot forget, so replies fill two in turn and the older one is dropped.
        self._learned: list[Automaton] = []
        self._lock = threading.Lock()

    def add(self, name: str, documents: Iterable[Sequence[int]]) -> int:
        """Add or replace a corpus, and return its size. If this fails, nothing changes."""
        if not isinstance(name, str) or not name:
            raise TypeError("A corpus needs a non-empty string as its name")
        checked, size = [], 0
        for document in documents:
            checked.append(_checked(document))
            size += len(checked[-1])
            self._check_room(name, size)
        automaton = Automaton()
        for ids in filter(None, checked):
            automaton.add(ids)
        with self._lock:
            self._check_room(name, size)
            self._named = {**self._named, name: (automaton, size)}
        return size

    def _check_room(self, name: str, size: int) -> None:
        room = self.max_tokens - sum(n for other, n in self.sizes().items() if other != name)
        if size > room:
            raise ValueError(
                f"Corpus {name!r} has more than the {room} tokens that are left of the budget of "
                f"{self.max_tokens}. Remove a corpus, or use an NgramCorpus with larger max_tokens."
            )

    def remove(self, name: str) -> None:
        with self._lock:
            if name not in self._named:
                raise KeyError(f"No corpus is named {name!r}; there are {list(self._named)}")
            self._named = {key: value for key, value in self._named.items() if key != name}

    def sizes(self) -> dict[str, int]:
        """The number of tokens in each named corpus."""
        return {name: size for name, (_, size) in self._named.items()}

    def learn(self, reply: Sequence[int]) -> None:
        """Remember a finished reply, if learning is on, forgetting the oldest to make room."""
        half = self.learn_tokens // 2
        ids = _checked(reply)[: max(0, half - 1)]
        if ids:
            with self._lock:
                if not self._learned or len(self._learned[-1].text) + len(ids) >= half:
                    self._learned = [*self._learned[-1:], Automaton()]
                self._learned[-1].add(ids)

    def matcher(self) -> "Matcher":
        """Return a `Matcher` that follows one reply through the current corpora."""
        named = [automaton for automaton, _ in self._named.values()]
        return Matcher(named + self._learned, self._lock)


class Matcher:
    """One reply's position in each corpus. A token takes constant amortized time per corpus."""

    def __init__(self, automata: list[Automaton], lock: threading.Lock) -> None:
        self._places = [(automaton, 0, 0) for automaton in automata]
        self._lock = lock

    def push(self, token_id: int) -> None:
        with self._lock:
            self._places = [
                (automaton, *automaton.advance(state, matched, token_id))
                for automaton, state, matched in self._places
            ]

    @property
    def length(self) -> int:
        """The length of the longest match that ends with the latest token."""
        return max((matched for _, _, matched in self._places), default=0)

    def propose(self, limit: int) -> list[int]:
        """Up to `limit` tokens that followed the longest match."""
        for automaton, state, matched in sorted(self._places, key=lambda place: -place[2]):
            if matched and (tokens := automaton.continuation(state, limit)):
                return tokens
        return []
