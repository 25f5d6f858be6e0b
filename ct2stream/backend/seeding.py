"""The engine has one seed for the whole process, so a seeded call must sample alone."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ENTROPY = 2**32 - 1
_POLL_SECONDS = 0.05
_changed = threading.Condition()
_line: list["_Turn"] = []  # the calls that sample or wait to, in order of arrival


class _Turn:
    def __init__(self, seeded: bool) -> None:
        self.seeded = seeded

    def has_come(self) -> bool:
        ahead = _line[: _line.index(self)]
        return not ahead or not (self.seeded or any(turn.seeded for turn in ahead))


@contextmanager
def randomness(seed: int | None, unwanted: Callable[[], bool]) -> Iterator[None]:
    """Hold the right to sample, unless the call is `unwanted` before its turn comes.

    A planner keeps its own calls apart; this covers other models.
    """
    import ctranslate2

    turn, seeded = _Turn(seed is not None), False
    with _changed:
        _line.append(turn)
        while not turn.has_come() and not unwanted():
            _changed.wait(_POLL_SECONDS)
        if seed is not None and turn.has_come():
            ctranslate2.set_random_seed(seed % _ENTROPY)
            seeded = True
    try:
        yield
    finally:
        with _changed:
            if seeded:
                ctranslate2.set_random_seed(_ENTROPY)
            _line.remove(turn)
            _changed.notify_all()
