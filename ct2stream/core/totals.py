"""Counters that many threads add to. Each is named after its field in `Stats`."""

import threading
from collections import Counter
from dataclasses import fields
from typing import Any

from ct2stream.results import Stats


class Totals:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self.counts[name] += amount

    def stats(self, **current: Any) -> Stats:
        """Return the totals, together with the `current` values of the other fields."""
        return Stats(**{field.name: self.counts[field.name] for field in fields(Stats)} | current)
