"""The paged KV cache and the prefix cache. Pure.

A page is held by the sequences that attend to it. When the last of them releases it, it becomes
idle if it has a key in the prefix cache, and is freed if not. `_evict` frees idle pages in the
order of `PagePool.idle`, and `_let_go` decides that order.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field

import numpy as np

from ct2stream.backend.stepper import Span
from ct2stream.config import PAGE, PageLayout
from ct2stream.core.prefixes import PrefixKeys
from ct2stream.core.sequence import Sequence


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Page:
    def __init__(self, group: int, size: int) -> None:
        self.group, self.size = group, size
        self.memory = np.zeros(size, np.uint8)
        self.address: int = self.memory.ctypes.data
        self.holders = 0
        self.reused = False  # by a sequence other than the one that wrote it
        self.filled = 0  # how many of its positions are computed
        self.keys: dict[bytes, bytes] = {}  # its cache keys, each with its leading digest


@dataclass(eq=False, slots=True)
class PageTable:
    """The pages that one sequence attends to, by group of layers and then by page number."""

    keys: PrefixKeys
    groups: list[dict[int, Page]] = field(default_factory=list)
    length: int = 0  # how many tokens are computed
    forks: dict[int, "PageTable"] = field(default_factory=dict)  # for scored continuations

    def addresses(self, end: int) -> list[int]:
        numbers = range(pages_for(end))
        return [pages[n].address if n in pages else 0 for pages in self.groups for n in numbers]

    def unshared_bytes(self) -> int:
        own = (page for pages in self.groups for page in pages.values() if page.holders == 1)
        return sum(page.size for page in own) + sum(f.unshared_bytes() for f in self.forks.values())


class PagePool:
    """Allocates, shares and evicts pages. All sizes are in bytes."""

    def __init__(self, layout: PageLayout) -> None:
        self._windows, self._sizes = layout.windows, layout.page_bytes
        self.token_bytes = layout.token_bytes
        self.capacity: float = 0  # the limit on idle pages
        self.held_bytes = self.idle_bytes = 0
        self.idle: OrderedDict[Page, None] = OrderedDict()  # the next to be evicted is first
        self._index: list[dict[bytes, Page]] = [{} for _ in self._windows]
        # Counts the keys that start with each digest, so that a search can skip whole pages.
        self._digests: Counter[bytes] = Counter()

    def new_table(self, keys: PrefixKeys) -> PageTable:
        return PageTable(keys, [{} for _ in self._windows])

    def fits(self, length: int) -> bool:
        """Whether the prefix cache could hold the pages needed to continue from `length` tokens."""
        sizes = enumerate(self._sizes)
        needed = sum(size * len(self._attended(group, length - 1, length)) for group, size in sizes)
        return needed <= self.capacity

    def lacking(self, table: PageTable, length: int) -> int:
        """Return the most bytes that the table will have to add on its way to `length` tokens."""
        total = 0
        table = max([table, *table.forks.values()], key=lambda one: one.length)
        for pages, window, size in zip(table.groups, self._windows, self._sizes, strict=True):
            most = min(pages_for(length), pages_for(window) + 1) if window else pages_for(length)
            total += max(0, most - len(pages)) * size
        return total

    def reuse(self, table: PageTable, length: int) -> None:
        """Take the longest cached prefix, except token `length`, which must run to give logits."""
        keys, end = table.keys, self._longest_prefix(table, length)
        if (cached := min(end, length - 1)) <= table.length:
            return
        found = self.new_table(keys)
        try:
            for group, pages in enumerate(found.groups):
                for number in self._attended(group, cached, cached):
                    page = self._index[group][keys.key(min(end, (number + 1) * PAGE))]
                    pages[number] = self._share(page, min(PAGE, cached - number * PAGE))
        except MemoryError:  # no memory to copy a page, so compute the tokens instead
            self.release(found)
        else:
            self.release(table)
            table.groups, table.length = found.groups, cached

    def fork(self, table: PageTable, name: int) -> PageTable:
        """Return the table's fork with this name, creating it if necessary."""
        if name not in table.forks:
            fork = self.new_table(table.keys)
            try:
                for own, pages in zip(fork.groups, table.groups, strict=True):
                    for number, page in pages.items():
                        own[number] = self._share(page, min(PAGE, table.length - number * PAGE))
            except MemoryError:
                self.release(fork)
                raise
            fork.length, table.forks[name] = table.length, fork
        return table.forks[name]

    def extend(self, table: PageTable, end: int) -> None:
        """Allocate the pages that the table lacks for the positions before `end`."""
        for group, pages in enumerate(table.groups):
            for number in range(table.length // PAGE, pages_for(end)):
                if number not in pages:
                    pages[number] = self._hold(Page(group, self._sizes[group]))

    def span(self, table: PageTable, start: int, ids: list[int], outputs: int) -> Span:
        """Allocate pages for `ids` at position `start`, and describe them for a step."""
        self.extend(table, start + len(ids))
        return Span(start, ids, outputs, table.addresses(start + len(ids)))

    def advance(self, table: PageTable, end: int, expendable: bool) -> None:
        """Record that the table is computed up to `end`, and add its new prefixes to the cache."""
        start = table.length
        for pages in table.groups:
            for number in range(start // PAGE, pages_for(end)):
                pages[number].filled = min(PAGE, end - number * PAGE)
        for prefix in table.keys.ends(start, end):
            self.publish(table, prefix)
        self.move(table, end, expendable)

    def move(self, table: PageTable, end: int, expendable: bool = False) -> None:
        """Set the table's length without caching, and release pages behind a sliding window."""
        start, table.length = table.length, end
        for group, pages in enumerate(table.groups):
            behind = range(self._first(group, start), self._first(group, end))
            self._let_go([pages.pop(number) for number in behind], expendable)
        self._evict()

    def publish(self, table: PageTable, end: int) -> None:
        """Cache the table's first `end` tokens, so that later sequences can start from them."""
        key, number = table.keys.key(end), (end - 1) // PAGE
        for index, pages in zip(self._index, table.groups, strict=True):
            if self.capacity and number in pages:
                if key in index:  # this page is in use, so it replaces the older copy
                    self._withdraw(index[key], key)
                index[key], pages[number].keys[key] = pages[number], table.keys.before(number)
                self._digests[table.keys.before(number)] += 1

    def retire(self, table: PageTable, sequence: Sequence) -> None:
        """Release the pages of an ended or pre-empted sequence, leaving them in the cache."""
        # A prefix must not end in the middle of an unfinished prompt. `core/prefixes.py` says why.
        if table.length > sequence.request.prompt_tokens:
            self.publish(table, table.length)
        self.release(table, expendable=sequence.bulk and sequence.done)

    def release(self, table: PageTable, expendable: bool = False) -> None:
        while table.forks:
            self.release(table.forks.popitem()[1])
        held = [item for pages in table.groups for item in pages.items()]
        self._let_go([page for _, page in sorted(held, key=lambda item: item[0])], expendable)
        table.groups, table.length = [{} for _ in self._windows], 0
        self._evict()

    def resize(self, capacity: float) -> None:
        self.capacity = capacity
        self._evict()

    def _first(self, group: int, position: int) -> int:
        """Return the number of the first page that the token at this position attends to."""
        window = self._windows[group]
        return max(0, position + 1 - window) // PAGE if window else 0

    def _attended(self, group: int, position: int, end: int) -> range:
        return range(self._first(group, position), pages_for(end))

    def _longest_prefix(self, table: PageTable, length: int) -> int:
        keys = table.keys
        for number in reversed(range(table.length // PAGE, pages_for(length))):
            if keys.before(number) in self._digests:
                for end in range(min(length, (number + 1) * PAGE), number * PAGE, -1):
                    if keys.key(end) in self._index[0] and self._has(keys, end, length):
                        return end
        return 0

    def _has(self, keys: PrefixKeys, end: int, length: int) -> bool:
        cached = min(end, length - 1)
        return all(
            keys.key(min(end, (number + 1) * PAGE)) in index
            for group, index in enumerate(self._index)
            for number in self._attended(group, cached, cached)
        )

    def _share(self, page: Page, count: int) -> Page:
        """Hold a page for its first `count` tokens, copying it if a write could disturb others."""
        page.reused = True
        if count == PAGE or (count == page.filled and not page.holders):
            return self._hold(page)
        copy = Page(page.group, page.size)
        copy.memory[:], copy.filled = page.memory, count
        if page in self.idle:
            self.idle.move_to_end(page)
        return self._hold(copy)

    def _hold(self, page: Page) -> Page:
        self._leave_idle(page)
        self.held_bytes += 0 if page.holders else page.size
        page.holders += 1
        return page

    def _let_go(self, pages: list[Page], expendable: bool) -> None:
        """Release pages. Later pages are evicted first, as they are useless without earlier ones.

        The pages of a bulk job are `expendable`: unless they were reused, they go before all
        others.
        """
        for page in reversed(pages):
            page.holders -= 1
            self.held_bytes -= 0 if page.holders else page.size
            if page.keys and not page.holders:
                self.idle[page] = None
                self.idle_bytes += page.size
        for page in pages:
            if expendable and page in self.idle and not page.reused:
                self.idle.move_to_end(page, last=False)

    def _leave_idle(self, page: Page) -> None:
        if page in self.idle:
            del self.idle[page]
            self.idle_bytes -= page.size

    def _withdraw(self, page: Page, key: bytes) -> None:
        del self._index[page.group][key]
        digest = page.keys.pop(key)
        self._digests[digest] -= 1
        if not self._digests[digest]:
            del self._digests[digest]
        if not page.keys:
            self._leave_idle(page)

    def _evict(self) -> None:
        while self.idle_bytes > self.capacity:
            page = next(iter(self.idle))
            for key in list(page.keys):
                self._withdraw(page, key)
