"""Seeded sampling in the batched runner.

Each token of a seeded reply has its own seed, so a restart does not reuse earlier random numbers.
CTranslate2 has one seed for the whole process, so a seeded call takes turns with the other calls
that sample, a step at a time.
"""

import random
import threading
import time
from collections.abc import Callable

_ENTROPY = 2**32 - 1  # this seed tells CTranslate2 to seed itself at random
_POLL_SECONDS = 0.05
# A seeded step waits at most this many seconds for an unseeded one, which may be a long prefill.
# Any step waits for a seeded one without limit, since calls that shared a seed would sample alike.
PATIENCE = 1.0
_changed = threading.Condition()
_line: list["Turn"] = []  # the calls that are in a step or waiting for one, in order of arrival


def token_seed(seed: int, position: int) -> int:
    return random.Random(f"{seed} {position}").randrange(_ENTROPY)


class Turn:
    """One call's permission to take a step. The call stops waiting for it once it is `unwanted`."""

    def __init__(self, unwanted: Callable[[], bool]) -> None:
        self._unwanted, self._seeded, self._has_seed, self._asked = unwanted, False, False, 0.0

    def take(self, seed: int | None) -> None:
        import ctranslate2

        with _changed:
            self.release()
            self._seeded, self._asked = seed is not None, time.monotonic()
            _line.append(self)
            while any(map(self._waits_for, _line[: _line.index(self)])):
                if self._unwanted():
                    return
                _changed.wait(_POLL_SECONDS)
            if seed is not None:
                ctranslate2.set_random_seed(seed)
                self._has_seed = True

    def _waits_for(self, other: "Turn") -> bool:
        return other._seeded or (self._seeded and time.monotonic() < other._asked + PATIENCE)

    def release(self) -> None:
        import ctranslate2

        with _changed:
            if self._has_seed:
                ctranslate2.set_random_seed(_ENTROPY)
                self._has_seed = False
            if self in _line:
                _line.remove(self)
                _changed.notify_all()
