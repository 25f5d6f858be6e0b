"""The engine has one seed for the whole process, so a seeded call must sample alone."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_ENTROPY = 2**32 - 1
_turn = threading.Lock()
_changed = threading.Condition()
_unseeded_calls = 0


@contextmanager
def randomness(seed: int | None) -> Iterator[None]:
    """Hold the right to sample. A planner keeps its own calls apart; this covers other models."""
    import ctranslate2

    global _unseeded_calls
    if seed is not None:
        with _turn:
            with _changed:
                _changed.wait_for(lambda: not _unseeded_calls)
            ctranslate2.set_random_seed(seed % _ENTROPY)
            try:
                yield
            finally:
                ctranslate2.set_random_seed(_ENTROPY)
        return
    with _turn, _changed:
        _unseeded_calls += 1
    try:
        yield
    finally:
        with _changed:
            _unseeded_calls -= 1
            _changed.notify_all()
