"""The object behind a `Model`. It admits requests, tracks them, and ends them at shutdown."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

from ct2stream.chat.tools import Toolset
from ct2stream.constraints.checking import NotCached
from ct2stream.core.bounds import MB
from ct2stream.core.executor import Executor
from ct2stream.core.feed import Feed
from ct2stream.core.input_processor import InputProcessor
from ct2stream.core.lifetime import Lifetime, overloaded
from ct2stream.core.request import Request
from ct2stream.core.runner import Runner
from ct2stream.core.sequence import Sequence
from ct2stream.core.window import Window
from ct2stream.errors import ClosedError, Error
from ct2stream.host import free_memory
from ct2stream.options import Options, Sampling
from ct2stream.prompts.prompts import size_of
from ct2stream.results import Result, Stats
from ct2stream.sampling.settings import Settings, resolve

_LONG_PROMPT = 32_768  # characters; longer prompts go to the slow thread, not to delay others
_CONTAINER = 16  # a list or a dict costs about as much as this many characters
_PREFILL_PRIORITY = 0.1  # so `prefill` lets other requests go first for up to a second

Listener = Callable[[Result | Error], object]


class Work(Protocol):
    """A request, a batch or a translation."""

    def fail(self, error: Error) -> None: ...


class Engine(Lifetime):
    def __init__(self, runner: Runner, inputs: InputProcessor, description: str) -> None:
        self.runner, self.inputs, self.description = runner, inputs, description
        self.config, self.totals, self._bounds = runner.config, runner.totals, runner.bounds
        self.listeners: dict[object, Listener] = {}
        self._live: set[Work] = set()  # admitted, and not yet ended
        self._queued: set[Work] = set()  # not yet started; these count against max_queue
        self._prefills: set[Request] = set()
        self._windows: WeakValueDictionary[object, Window] = WeakValueDictionary()
        self._quick, self._slow = Executor("ct2stream-prompts"), Executor("ct2stream-batches")
        self._grammars = Executor("ct2stream-grammars")
        self._compiler = Executor("ct2stream-compiler")
        self._validator = Executor("ct2stream-validator")
        self.aside, self.in_bulk = self._validator.post, self._slow.post
        runner.start()
        super().__init__()

    def settings(self, options: Options, toolset: Toolset | None = None) -> Settings:
        self.check_open()
        settings = resolve(options, self.config, toolset, self.runner.engines.on_cpu)
        self.inputs.check(settings)
        return settings

    def submit(self, prompt: Any, settings: Settings) -> Request:
        constraint = settings.constraint and settings.constraint.value
        long = size_of([settings.prediction, constraint, prompt], _CONTAINER) > _LONG_PROMPT
        executor = self._slow if long else self._grammars if settings.needs_grammar else self._quick
        request = Request(settings, self, self)
        if self.admit(request):
            executor.post(lambda: self.enqueue([(request, prompt)]))
        return request

    def admit(self, work: Work) -> bool:
        """Give the work a place in the queue and return True, or fail it if the queue is full."""
        with self._lock:
            self.check_open()
            full = len(self._queued) >= self._bounds.max_queue
            if not full:
                self._queued.add(work)
                self._live.add(work)
        if full:
            work.fail(overloaded(self._bounds.max_queue))
        return not full

    def submit_batch(self, prompts: list[Any], settings: Settings) -> Feed:
        def make(feed: Feed, index: int) -> Request:
            return Request(settings, self, feed, index)

        feed = Feed(prompts, make, self.window(settings), self.enqueue, self._live.discard)
        with self._lock:
            self.check_open()
            if prompts:
                self._live.add(feed)
        feed.start()
        return feed

    def window(self, settings: Settings) -> Window:
        """Return a window for a batch or a document. Work with one `request_id` shares a window."""
        window = Window(self._bounds, self.in_bulk)
        if not settings.request_id:
            return window
        key = settings.cache_salt, settings.request_id, settings.priority
        with self._lock:
            return self._windows.setdefault(key, window)

    def enqueue(
        self,
        requests: list[tuple[Request, Any]],
        window: Window | None = None,
        compiles: bool = False,
    ) -> None:
        """Tokenize requests and hand them to the runner. A batch or document gives its window."""
        bulk = bool(window and window.bulk)
        if window:
            window.enter([request for request, _ in requests])
        sequences: list[Sequence] = []
        for index, (request, prompt) in enumerate(requests):
            try:
                sequence = self.inputs.prepare(request, prompt, compiles)
            except NotCached:
                self._compiler.post(partial(self.enqueue, requests[index:], window, True))
                break
            if window and request.done:  # it may have ended, and left, before it entered
                window.leave(request)
            if sequence is not None:
                settings = request.settings
                named = settings.request_id and (settings.cache_salt, settings.request_id)
                sequence.owner = named or window or request
                sequence.priority, sequence.bulk = settings.priority + bulk, bulk
                sequences.append(sequence)
        self.runner.add(sequences)

    def dequeued(self, request: Work) -> None:
        self._queued.discard(request)

    def produced(self, request: Request) -> None:
        """Do nothing, since a stream waits on its output queue directly."""

    def ended(self, request: Work) -> None:
        self._live.discard(request)

    def report(self, request: Request, outcome: Result | Error) -> None:
        self.runner.abort(request)
        if request in self._prefills:
            self._prefills.discard(request)
            return
        corpus = self.inputs.corpus
        whole = isinstance(outcome, Result) and outcome.finish_reason != "cancelled"
        if whole and corpus and corpus.learn_tokens and request.settings.cache_salt is None:
            self._quick.post(lambda: corpus.learn(request.output.token_ids))
        for listener in list(self.listeners.values()):
            try:
                listener(outcome)
            except BaseException as error:
                on_main = threading.current_thread() is threading.main_thread()
                if on_main and isinstance(error, KeyboardInterrupt):
                    raise
                logging.getLogger("ct2stream").exception("A callback of on_result failed")

    def prefill(self, prompt: Any, max_tokens: int | None, cache_salt: str | None) -> Request:
        """Start to cache a prefix. If it fits, all of the result's prompt tokens are cached."""

        def enqueue() -> None:
            sequence = self.inputs.prepare_prefill(request, prompt)
            if sequence and sequence.tokens:
                sequence.prefill, sequence.owner = True, request
                sequence.priority = _PREFILL_PRIORITY
                self.runner.add([sequence])
            else:
                request.cancel()

        request = Request(Settings(Sampling(), max_tokens, cache_salt=cache_salt), self, self)
        self.check_open()  # before taking the lock, which may be held for ever in a forked child
        with self._lock:
            self.check_open()
            self._prefills.add(request)
        if len(self._prefills) > self._bounds.max_queue:
            request.cancel()
        else:
            self._slow.post(enqueue)
        return request

    def stats(self) -> Stats:
        entries, size = self.runner.cached()
        feeds = [item for item in self._live.copy() if isinstance(item, Feed)]
        return self.totals.stats(
            waiting=len(self._queued) + sum(feed.waiting for feed in feeds),
            # A cancelled request counts as running until CTranslate2 has let go of its row.
            running=sum(not request.complete for request in self.runner.started.copy()),
            prefix_cache_entries=entries,
            prefix_cache_mb=size / MB,
        )

    @property
    def _takes_memory(self) -> bool:
        return self.runner.engines.on_cpu

    def share_memory(self, models: Callable[[], list[Lifetime]]) -> None:
        def share() -> tuple[float, float]:
            peers = [m for m in models() if isinstance(m, Engine) and m._takes_memory]
            cached = sum(peer.runner.cached()[1] for peer in peers)
            return self._bounds.memory(True, free_memory() + cached, max(1, len(peers)))

        if self._takes_memory and not self.closed:
            self.runner.resize(share)

    def _is_busy(self) -> bool:
        return bool(self._live)

    def _stop(self, error: ClosedError) -> None:
        for item in self._live | self._prefills:
            item.fail(error)
        for each in (self._quick, self._slow, self._grammars, self._compiler, self._validator):
            each.stop()
        self.inputs.close()
        self.runner.stop()
        self.runner.engines.close()


class Handle:
    """A model and its streams hold this. The engine closes when the last of them is dropped."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def __del__(self) -> None:
        self.engine.later(self.engine.close)
