"""One request's queue and decoder: the engine's thread writes, and any one reader reads."""

import threading
import time
from typing import Any, Protocol

from ct2stream.errors import Error
from ct2stream.options import Settings
from ct2stream.results import FinishReason, Result, Timings, Usage
from ct2stream.text.decoder import TextDecoder
from ct2stream.waiting import Signal


class Owner(Protocol):
    """Hears of a channel's progress, on any thread. No method may block."""

    def dequeued(self, channel: "Channel") -> None:
        """The request waits no longer: it has started, or it ended first. Said once."""

    def produced(self, channel: "Channel") -> None:
        """There is a new piece."""

    def ended(self, channel: "Channel") -> None:
        """`outcome` is set. Said once."""


class Channel:
    """The lists only grow, and `outcome` is set last, so a reader needs no lock.

    `pieces[i]` is the text that became ready with `token_ids[i]`, which is often none.
    """

    def __init__(self, settings: Settings, owner: Owner | None = None, index: int = 0) -> None:
        self.settings = settings
        self.index = index
        self.signal = Signal()
        self.token_ids: list[int] = []
        self.logprobs: list[float] = []
        self.pieces: list[str] = []
        self.steps: list[Any] = []  # shorter than token_ids once one is missing
        self.outcome: Result | Error | None = None
        self.accepted = False
        self.cancelled = False
        self.keeps_steps = True
        self.wants_steps = False
        self.max_tokens = settings.max_tokens
        self.end_ids: frozenset[int] = frozenset()
        self.cached_tokens = self.drafts_accepted = self.drafts_rejected = 0
        self._owner = owner
        self._lock = threading.RLock()
        self._decoder: TextDecoder | None = None
        self._has_news = False
        self._prompt_tokens = 0
        self._created = time.perf_counter()
        self._started: float | None = None
        self._first_token: float | None = None

    @property
    def done(self) -> bool:
        return self.outcome is not None or self.cancelled

    @property
    def tokens_left(self) -> int:
        return self.max_tokens - len(self.token_ids)

    def accept(
        self, decoder: TextDecoder, prompt_tokens: int, max_tokens: int, end_ids: frozenset[int]
    ) -> None:
        self._decoder, self._prompt_tokens = decoder, prompt_tokens
        self.max_tokens, self.end_ids = max_tokens, end_ids
        self.accepted = True
        self.signal.notify()

    def start(self, cached_tokens: int) -> None:
        with self._lock:
            if self._started is not None or self.outcome is not None:
                return
            self._started = time.perf_counter() - self._created
            self.cached_tokens = cached_tokens
        if self._owner:
            self._owner.dequeued(self)

    def push(self, token_id: int, logprob: float | None, step: Any = None) -> bool:
        """Take a token, and say whether the request is over. If not, `announce` must follow."""
        with self._lock:
            decoder = self._decoder
            if self.done or decoder is None:
                return True
            if self._first_token is None:
                self._first_token = time.perf_counter() - self._created
            piece = decoder.push(token_id)
            if step is not None and self.keeps_steps and len(self.steps) == len(self.token_ids):
                self.steps.append(step)
            if self.settings.logprobs and logprob is not None:
                self.logprobs.append(logprob)
            self.token_ids.append(token_id)
            stopped = decoder.stopped or token_id in self.end_ids
            if stopped or not self.tokens_left:
                self.finish("stop" if stopped else "length", piece)
                return True
            self.pieces.append(piece)
            self._has_news |= bool(piece)
        return False

    def announce(self) -> None:
        """Wake the reader for what has been pushed."""
        news, self._has_news, owner = self._has_news, False, self._owner
        if news or self.wants_steps:
            self.signal.notify()
        if news and owner:
            owner.produced(self)

    def finish(self, reason: FinishReason, piece: str = "") -> None:
        with self._lock:
            if self.outcome is not None:
                return
            stop_string = None
            if self._decoder is not None:
                self.pieces.append(piece + self._decoder.flush())
                stop_string = self._decoder.stop_string
            usage = Usage(
                self._prompt_tokens,
                len(self.token_ids),
                self.cached_tokens,
                self.drafts_accepted,
                self.drafts_rejected,
            )
            result = Result(
                "".join(self.pieces),
                list(self.token_ids),
                list(self.logprobs) if self.settings.logprobs else None,
                "stop" if stop_string and reason == "length" else reason,
                stop_string,
                usage,
                Timings(self._started, self._first_token, time.perf_counter() - self._created),
            )
            self._end(result)

    def cancel(self) -> None:
        self.cancelled = True
        self.finish("cancelled")
        self.signal.notify()

    def fail(self, error: Error) -> None:
        with self._lock:
            if self.outcome is None:
                self._end(error)

    def _end(self, outcome: Result | Error) -> None:
        owner, self._owner, self._decoder = self._owner, None, None
        # Give up the place in the queue first: a reader may send its next request at once.
        if owner and self._started is None:
            owner.dequeued(self)
        self.outcome = outcome
        if owner:
            owner.ended(self)
        self.signal.notify()
