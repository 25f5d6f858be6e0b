"""Tracks what is in CTranslate2's own cache of `static_prompt`s. Pure.

CTranslate2 computes each entry from scratch, and can neither extend nor evict one. So an entry is
made only for `prefill` or for a prefix that a second prompt repeats, until the budget is spent.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

from ct2stream.core.sequence import Sequence

_SHORTEST = 32  # tokens; a shorter prefix saves too little
_REMEMBERED = 8192  # how many recent prefixes are remembered, to notice a repeat
_TAIL = 2  # tokens that must follow an entry, or CTranslate2 streams the other rows' prompts


@dataclass(eq=False, slots=True)
class Entry:
    tokens: tuple[int, ...]
    devices: set[int] = field(default_factory=set)  # the devices that have computed it


class StaticPrompts:
    """Sizes are in tokens. Each entry takes `overhead` more than its length."""

    def __init__(self, overhead: int) -> None:
        self._overhead = overhead
        self.capacity: float = 0
        self.entries = self.size = 0  # of the entries that are computed
        self._promised = 0  # the size of all entries, computed or not
        self._by_key: dict[bytes, Entry] = {}
        self._lengths: set[int] = set()
        self._seen: OrderedDict[bytes, None] = OrderedDict()
        self._stored: set[tuple[tuple[int, ...], int]] = set()  # (tokens, device), under any salt

    def observe(self, sequence: Sequence) -> None:
        """Reserve an entry if this prompt calls for one. The next matching call computes it."""
        if sequence.prefill:
            self._promise(sequence, len(sequence.tokens), self.capacity)
            return
        repeated = 0
        for end in sequence.keys.ends(_SHORTEST - 1, len(sequence.tokens) - _TAIL):
            key = sequence.keys.key(end)
            repeated = end if key in self._seen else repeated
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > _REMEMBERED:
            self._seen.popitem(last=False)
        # Wait for the prefix to double, or a conversation would take an entry for every turn.
        entry = self.match(sequence)
        if repeated and (entry is None or repeated >= 2 * len(entry.tokens)):
            self._promise(sequence, repeated, self.capacity / 2)

    def match(self, sequence: Sequence) -> Entry | None:
        length = len(sequence.tokens)
        ends = [length] if sequence.prefill else [n for n in self._lengths if n <= length - _TAIL]
        found = (self._by_key.get(sequence.keys.key(end)) for end in sorted(ends, reverse=True))
        return next(filter(None, found), None)

    def may_use_engine_cache(self, entry: Entry, device: int) -> bool:
        """False if CTranslate2, which knows no salts, has these tokens only under another salt.

        They are then computed again, or the latency would reveal that someone else had sent them.
        """
        return device in entry.devices or (entry.tokens, device) not in self._stored

    def built(self, entry: Entry, device: int) -> None:
        if not entry.devices:
            self.entries += 1
            self.size += self._overhead + len(entry.tokens)
        entry.devices.add(device)
        self._stored.add((entry.tokens, device))

    def _promise(self, sequence: Sequence, length: int, room: float) -> None:
        key, size = sequence.keys.key(length), self._overhead + length
        if key not in self._by_key and self._promised + size <= room:
            self._by_key[key] = Entry(tuple(sequence.tokens[:length]))
            self._lengths.add(length)
            self._promised += size
