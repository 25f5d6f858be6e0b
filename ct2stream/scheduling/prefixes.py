"""The books of the engine's `static_prompt` cache.

The engine cannot extend an entry or evict one; it can only drop them all. So the books also keep
what a flush would gain, and what it would lose.
"""

from dataclasses import dataclass, field

from ct2stream.scheduling.states import ENTRY_CHANGES, EntryEvent, EntryState
from ct2stream.scheduling.tokens import count

_USABLE = (EntryState.PROMISED, EntryState.BUILDING, EntryState.BUILT)


@dataclass(eq=False, slots=True)
class Entry:
    tokens: bytes
    used: int | None  # the number of the last request to use it; None once a longer one replaces it
    state: EntryState = EntryState.PROMISED
    devices: set[int] = field(default_factory=set)  # each has a cache of its own

    @property
    def length(self) -> int:
        return count(self.tokens)

    def change(self, event: EntryEvent) -> None:
        self.state = ENTRY_CHANGES[self.state][event]


class PrefixCache:
    """Sizes are in tokens."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: dict[bytes, Entry] = {}
        self.size = 0
        self.refused = 0  # the last entry that did not fit, but would after a flush
        self.regret = 0  # tokens fed again since then, which entries could have saved
        self._requests = 0

    def matches(self, prompt: bytes) -> list[Entry]:
        """Usable entries, longest first. Two tokens must be left for the engine to start from."""
        most = count(prompt) - 2
        found = [
            entry
            for tokens, entry in self.entries.items()
            if prompt.startswith(tokens) and entry.length <= most and entry.state in _USABLE
        ]
        return sorted(found, key=lambda entry: -entry.length)

    def use(self, prompt: bytes) -> int:
        """Note a request, and return how many of its tokens have an entry."""
        self._requests += 1
        for entry in self.matches(prompt)[:1]:
            entry.used = self._requests
            return entry.length
        return 0

    def admit(self, tokens: bytes) -> Entry | None:
        if tokens not in self.entries:
            length = count(tokens)
            if self.size + length > self.capacity:
                self.refused = length if length <= self.capacity else self.refused
                return None
            self.entries[tokens] = Entry(tokens, self._requests)
            self.size += length
        return self.entries[tokens]

    def built(self, entry: Entry, device: int) -> None:
        entry.change("built")
        entry.devices.add(device)
        entry.used = self._requests
        # If others share one of these, its next use revives it.
        for shorter in self.matches(entry.tokens):
            shorter.used = None

    def withdraw(self, start: bytes = b"") -> None:
        """Take back the room promised to entries that begin with `start`."""
        for tokens, entry in list(self.entries.items()):
            if entry.state is EntryState.PROMISED and tokens.startswith(start):
                del self.entries[tokens]
                self.size -= entry.length

    def live(self) -> list[Entry]:
        """The entries that a flush would have to build again, the latest used first."""
        oldest = self._requests - len(self.entries)
        found = [
            entry
            for entry in self.entries.values()
            if entry.state is EntryState.BUILT and entry.used is not None and entry.used >= oldest
        ]
        return sorted(found, key=lambda entry: -(entry.used or 0))

    def held(self) -> list[Entry]:
        """The entries that are known to be in the engine. Any thread may ask."""
        return [entry for entry in list(self.entries.values()) if entry.devices]

    def clear(self) -> None:
        self.entries = {}
        self.size = self.refused = self.regret = 0
