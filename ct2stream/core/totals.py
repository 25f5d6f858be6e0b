"""Counters that many threads add to, under the names that `Stats` gives them."""

import threading
from collections import Counter


class Totals:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self.counts[name] += amount
