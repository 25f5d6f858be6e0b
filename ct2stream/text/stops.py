"""Finding stop strings in text that arrives in pieces."""

from collections.abc import Iterable
from typing import Any

# Stops are matched on CTranslate2's thread, so their cost also delays other requests.
MAX_STOPS = 64
MAX_STOP_LENGTH = 1024


def check_stops(stop: Any) -> tuple[str, ...]:
    """Return the distinct, non-empty stop strings."""
    stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
    if not all(isinstance(text, str) for text in stops):
        raise TypeError("stop must be a string or a list of strings")
    if len(stops) > MAX_STOPS or any(len(text) > MAX_STOP_LENGTH for text in stops):
        raise ValueError(
            f"stop takes at most {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters each"
        )
    return tuple(dict.fromkeys(text for text in stops if text))


class StopFilter:
    """Passes text through, and holds back only an ending that could grow into a stop."""

    __slots__ = ("_by_initial", "_stops", "found", "held")

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = sorted(stops, key=len, reverse=True)  # the longest wins a tie
        self._by_initial: dict[str, list[str]] = {}
        for stop in stops:
            self._by_initial.setdefault(stop[0], []).append(stop)
        self.held = ""
        self.found: str | None = None

    def push(self, text: str) -> str:
        text = self.held + text
        if self._by_initial.keys().isdisjoint(text):
            return text
        self.held = ""
        if matches := [stop for stop in self._stops if stop in text]:
            self.found = min(matches, key=lambda stop: text.find(stop) + len(stop))
            return text[: text.find(self.found)]
        for start, character in enumerate(text):
            for stop in self._by_initial.get(character, ()):
                if stop.startswith(text[start:]):
                    self.held = text[start:]
                    return text[:start]
        return text

    def ending_with(self, hidden: str) -> str | None:
        """The stop that a hidden special token completes, if the stop contains all of it."""
        text = self.held + hidden
        long_enough = (stop for stop in self._stops if 0 < len(hidden) <= len(stop))
        return next(filter(text.endswith, long_enough), None)

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held
