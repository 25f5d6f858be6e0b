"""The engine side of a model: it admits requests, keeps count of them, and shuts down."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ct2stream.draft.corpus import NgramCorpus
from ct2stream.engine.backend import Backend
from ct2stream.engine.channel import Channel
from ct2stream.engine.feed import Feed
from ct2stream.engine.intake import Intake, Lane
from ct2stream.engine.planner import Limits
from ct2stream.engine.prefixes import PrefixCache
from ct2stream.engine.request import Request
from ct2stream.engine.scheduler import Scheduler
from ct2stream.errors import ClosedError, OverloadedError
from ct2stream.host import free_memory
from ct2stream.options import Sampling, Settings, check_integer, check_number
from ct2stream.results import Result, Stats
from ct2stream.text.decoder import TextDecoder
from ct2stream.text.prompts import size_of
from ct2stream.waiting import Outcome

_MB = 2**20
_GPU_BATCH_MB = 4096  # the engine cannot say what is free
_LONG_PROMPT = 32_768  # characters; longer ones are tokenized where they delay no short one


@dataclass(frozen=True, slots=True)
class Bounds:
    """The limits that a caller can set."""

    max_batch_size: int = 32
    max_queue: int = 1024
    prefix_cache_mb: float = 1024
    batch_memory_mb: float | None = None

    def __post_init__(self) -> None:
        check_integer("max_batch_size", self.max_batch_size, 1)
        check_integer("max_queue", self.max_queue, 1)
        check_number("prefix_cache_mb", self.prefix_cache_mb)
        if self.batch_memory_mb is not None:
            check_number("batch_memory_mb", self.batch_memory_mb)


class Service:
    def __init__(
        self, backend: Backend, tokenizer: Any, bounds: Bounds, corpus: NgramCorpus | None
    ) -> None:
        facts = self.facts = backend.facts
        self.intake = Intake(tokenizer, facts, corpus)
        self._backend, self._bounds = backend, bounds
        if bounds.batch_memory_mb is not None:
            memory = bounds.batch_memory_mb * _MB
        else:
            memory = free_memory() / 2 if backend.on_cpu else _GPU_BATCH_MB * _MB
        limits = Limits(
            backend.replicas, backend.cores, bounds.max_batch_size, memory, facts.encoder_decoder
        )
        capacity = int(bounds.prefix_cache_mb * _MB / facts.bytes_per_token) * facts.caches_prefixes
        prefixes = PrefixCache(
            0 if facts.encoder_decoder else capacity, self.intake.vocabulary.special
        )
        self._live: set[Channel | Feed] = set()
        self._queued: set[Channel] = set()
        self._errands: set[Outcome] = set()
        self._lock = threading.RLock()
        self._deadline: float | None = None  # set once closing has begun
        self._closing = threading.Lock()
        self._closed = Outcome()
        self._process = os.getpid()
        self._quick, self._slow = Lane("ct2stream-prompts"), Lane("ct2stream-batches")
        self._scheduler = Scheduler(backend, limits, prefixes, lambda: self._quick.busy)
        # For finalizers, which may run at any point of any thread and so can take no lock.
        self.later = self._quick.post
        _open.add(self)

    @property
    def closed(self) -> bool:
        return self._deadline is not None

    def check_open(self) -> None:
        if self.closed:
            raise ClosedError("The model is closed. Load it again to make more requests.")
        if self._process != os.getpid():
            raise ClosedError("A model cannot be used across a fork. Load it in each process.")

    def submit(self, prompt: Any, settings: Settings) -> Channel:
        channel = Channel(settings, self)
        with self._lock:
            self.check_open()
            full = len(self._queued) >= self._bounds.max_queue
            if not full:
                self._queued.add(channel)
                self._live.add(channel)
        if full:
            channel.fail(
                OverloadedError(
                    f"{self._bounds.max_queue} requests are waiting already. Try again shortly, "
                    "or raise max_queue."
                )
            )
        else:
            size = size_of(prompt) + len(settings.prediction or "")
            lane = self._slow if size > _LONG_PROMPT else self._quick
            lane.post(lambda: self._enqueue([(channel, prompt)]))
        return channel

    def submit_batch(self, prompts: list[Any], settings: Settings) -> Feed:
        window = 4 * self._bounds.max_batch_size
        feed = Feed(prompts, settings, window, self._refill, self._learn, self._forget)
        with self._lock:
            self.check_open()
            if prompts:
                self._live.add(feed)
        self._refill(feed)
        return feed

    def _refill(self, feed: Feed) -> None:
        self._slow.post(lambda: self._enqueue(feed.take(), feed.bulk))

    def _enqueue(self, rows: list[tuple[Channel, Any]], bulk: bool = False) -> None:
        requests = [self.intake.prepare(channel, prompt, bulk) for channel, prompt in rows]
        self._scheduler.add([request for request in requests if request is not None])

    def _forget(self, feed: Feed) -> None:
        self._live.discard(feed)
        self._scheduler.sweep()

    def dequeued(self, channel: Channel) -> None:
        self._queued.discard(channel)

    def produced(self, channel: Channel) -> None:
        """Only a batch needs to know: a stream waits on its channel."""

    def ended(self, channel: Channel) -> None:
        self._live.discard(channel)
        if channel.cancelled:
            self._scheduler.sweep()
        self._learn(channel)

    def _learn(self, channel: Channel) -> None:
        result, corpus = channel.outcome, self.intake.corpus
        if isinstance(result, Result) and not channel.cancelled and corpus and corpus.learn_tokens:
            self._quick.post(lambda: corpus.learn(result.token_ids))

    def _errand(self) -> Outcome:
        """An outcome that fails if the model closes before it is set."""
        outcome = Outcome()
        with self._lock:
            self.check_open()
            self._errands = {other for other in self._errands if not other.done} | {outcome}
        return outcome

    def run_apart(self, function: Callable[[], object]) -> Outcome:
        """Run something slow on a thread of its own."""
        outcome = self._errand()
        threading.Thread(target=outcome.capture, args=(function,), name="ct2stream-errand").start()
        return outcome

    def prefill(self, prompt: Any) -> Outcome:
        """Cache a prefix. Setting the outcome before it starts withdraws the wish."""
        fitted = self._errand()

        def prepare() -> None:
            try:
                ids = self.intake.prompts.prefix(prompt)
            except Exception as error:
                fitted.set(error)
                return
            if not 0 < len(ids) <= self._scheduler.prefixes.capacity:
                fitted.set(False)
                return
            channel = Channel(Settings(Sampling()))
            channel.accept(TextDecoder(self.intake.vocabulary), len(ids), 1, frozenset())
            self._scheduler.prefill(Request(channel, [*ids, ids[-1]], background=True), fitted)

        if len(self._errands) > self._bounds.max_queue:
            fitted.set(False)
        else:
            self._slow.post(prepare)
        return fitted

    def stats(self) -> Stats:
        scheduler = self._scheduler
        totals, cached = scheduler.totals.counts, scheduler.prefixes.tokens
        feeds = [item for item in self._live.copy() if isinstance(item, Feed)]
        rows = [request for call in scheduler.calls.copy() for request in call.requests]
        return Stats(
            waiting=len(self._queued) + sum(feed.waiting for feed in feeds),
            running=sum(not (row.channel.done or row.background) for row in rows),
            prompt_tokens=totals["prompt_tokens"],
            generated_tokens=totals["generated_tokens"],
            engine_calls=totals["engine_calls"],
            cached_tokens=totals["cached_tokens"],
            prefix_cache_hits=totals["prefix_cache_hits"],
            prefix_cache_entries=len(scheduler.prefixes.entries),
            prefix_cache_mb=cached * self.facts.bytes_per_token / _MB,
        )

    def close(self, drain: float = 0) -> Outcome:
        """Refuse new requests at once, and shut down in the background."""
        if self._set_deadline(drain) and self._process == os.getpid():
            with suppress(RuntimeError):  # the interpreter is exiting, and will see to it
                threading.Thread(
                    target=self._shut_down, name="ct2stream-close", daemon=True
                ).start()
        return self._closed

    def _set_deadline(self, drain: float) -> bool:
        with self._lock:
            earlier, deadline = self._deadline, time.monotonic() + drain
            self._deadline = deadline if earlier is None else min(earlier, deadline)
        return earlier is None

    def _shut_down(self) -> None:
        with self._closing:
            if self._closed.done:
                return
            while self._live and time.monotonic() < (self._deadline or 0):
                time.sleep(0.01)
            error = ClosedError("The model was closed before this request ended.")
            for item in self._live.copy():
                item.fail(error)
            for errand in self._errands:
                errand.set(error)
            self._quick.stop()
            self._slow.stop()
            self._scheduler.stop()
            self._closed.capture(self._backend.close)
            _open.discard(self)

    def close_now(self) -> None:
        if self._process == os.getpid():
            self._set_deadline(0)
            self._shut_down()


class Handle:
    """Held by a model and its streams. Once none of them is left, the service closes."""

    def __init__(self, service: Service) -> None:
        self.service = service

    def __del__(self) -> None:
        self.service.later(self.service.close)


_open: set[Service] = set()


@atexit.register
def _close_all() -> None:
    # An interpreter that exits while the engine holds a Python callback aborts.
    try:
        for service in _open.copy():
            service.close_now()
    except KeyboardInterrupt:  # the user will not wait for a long prefill
        os._exit(130)
