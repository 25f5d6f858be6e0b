"""A document's translation: its sentences go in as requests, and come out in order."""

from collections import deque
from dataclasses import replace
from functools import partial
from typing import Literal

from ct2stream.core.engine import Engine
from ct2stream.core.request import Request
from ct2stream.errors import Error, GenerationError, of_request
from ct2stream.results import Flaw, FlawReason, Result, TranslationResult, Usage
from ct2stream.sampling.settings import Settings
from ct2stream.translation.document import Document, Sentence
from ct2stream.translation.passage import Passage
from ct2stream.waiting import Signal

_CHARACTERS_AT_ONCE = 2**15  # Parsing pauses after this many, as other work needs its thread.
_GROWTH, _SLACK = 3, 32  # A translation over 3 times its source's tokens, plus 32, is looping.


class TranslationJob:
    """It advances only on the thread that prepares batches, but any thread may end it.

    `pieces` only grows, and `outcome` is set last, so a reader needs no lock. If `sized` is true,
    each sentence's `max_tokens` is computed from its length.
    """

    def __init__(
        self, engine: Engine, document: Document, prefix: str, settings: Settings, sized: bool
    ) -> None:
        self.signal = Signal()
        self.pieces: list[tuple[str, int]] = []  # (translation, end offset in the source)
        self.outcome: TranslationResult | Error | None = None
        self.cancelled = False
        self.size = len(document.text)
        self._engine, self._document, self._sentences = engine, document, document.sentences()
        self._window = engine.window(settings)
        self._prefix, self._settings, self._sized = prefix, settings, sized
        self._under_way: deque[Sentence] = deque()
        self._running: dict[Request, tuple[Sentence, Passage]] = {}
        self._unsent: list[tuple[Request, str]] = []
        self._ended: deque[Request] = deque()
        self._flaws: list[Flaw] = []
        self._sent = self._prompt_tokens = self._completion_tokens = 0
        self._is_posted = self._is_asking = self._has_begun = self._is_read = False

    def wake(self) -> None:
        if not self._is_posted:
            self._is_posted = True
            self._engine.in_bulk(self._advance)

    def dequeued(self, request: Request) -> None:
        self._window.leave(request)
        self._engine.dequeued(self)

    def produced(self, request: Request) -> None:
        """Do nothing, because a sentence must be complete and checked before it is shown."""

    def ended(self, request: Request) -> None:
        self._ended.append(request)
        self.wake()

    def cancel(self) -> None:
        self.cancelled = True
        self._end(self.outcome or self._result("cancelled"))

    def fail(self, error: Error) -> None:
        self._end(error)

    def _end(self, outcome: TranslationResult | Error) -> None:
        self._engine.dequeued(self)
        if isinstance(outcome, Error):
            outcome = of_request(outcome, self._settings.request_id, self._usage())
        self.outcome = self.outcome or outcome
        if not self.signal.inherited:
            self._window.forget(self)
            for request in self._running.copy():
                request.cancel()
            self._engine.ended(self)
            self.signal.notify()

    def _usage(self) -> Usage:
        return Usage(self._prompt_tokens, self._completion_tokens, 0, 0, 0)

    def _result(self, reason: Literal["stop", "cancelled"]) -> TranslationResult:
        text = "".join(text for text, _ in self.pieces.copy())
        return TranslationResult(text, reason, self._flaws.copy(), self._usage())

    def _advance(self, has_room: bool = False) -> None:
        self._is_posted = False
        try:
            while self._ended and self.outcome is None:
                self._take(self._ended.popleft())
            if has_room and self.outcome is None:
                self._read_on()
            self._deliver()
            self._send()
            self._go_on()
        except Error as error:
            self._end(error)
        except Exception as error:
            failure = GenerationError(f"The document could not be translated: {error!r}")
            failure.__cause__ = error
            self._end(failure)

    def _take(self, request: Request) -> None:
        (sentence, passage), result = self._running.pop(request), request.output.outcome
        if not isinstance(result, Result):
            raise result or GenerationError("A sentence ended with no result.")
        self._prompt_tokens += result.usage.prompt_tokens
        self._completion_tokens += result.usage.completion_tokens
        reasons: list[FlawReason] = ["length"] if result.finish_reason == "length" else []
        if self._engine.inputs.vocabulary.unknown_id in result.token_ids:
            reasons.append("unknown")
        self._document.take(sentence, passage, result.text, reasons)
        sentence.awaited -= 1
        self._ask(sentence, passage.parts)

    def _ask(self, sentence: Sentence, parts: list[str | Passage]) -> None:
        for passage in (part for part in parts if isinstance(part, Passage)):
            source, settings = passage.source, self._settings
            if self._sized:
                most = _GROWTH * len(self._engine.inputs.prompts.encoder.encode(source)) + _SLACK
                settings = replace(settings, max_tokens=max(most, settings.min_tokens or 0))
            request = Request(settings, self._engine, self)
            self._running[request] = sentence, passage
            self._unsent.append((request, self._prefix + source))
            sentence.awaited += 1

    def _deliver(self) -> None:
        count = len(self.pieces)
        while self._under_way and not self._under_way[0].awaited and self.outcome is None:
            sentence = self._under_way.popleft()
            text, flaws = self._document.finish(sentence)
            self._flaws += flaws
            self._has_begun |= self._sent > 0
            if text:
                self.pieces.append((text, sentence.end))
        if len(self.pieces) > count:
            self.signal.notify()

    def _read_on(self) -> None:
        self._is_asking = False
        room, first = self._window.size if self._has_begun else 1, None
        for _ in range(room):
            if (sentence := next(self._sentences, None)) is None:
                self._is_read = True
                break
            self._under_way.append(sentence)
            self._ask(sentence, sentence.parts)
            first = first or sentence
            if sentence.end - first.end > _CHARACTERS_AT_ONCE:
                break

    def _send(self) -> None:
        requests, self._unsent = self._unsent, []
        self._sent += len(requests)
        self._window.count(self, self._sent)
        if self.outcome is not None:  # Another thread may have ended it before these were added.
            self._end(self.outcome)
        elif requests:
            self._engine.enqueue(requests, self._window)

    def _go_on(self) -> None:
        """Finish, or ask for room. The first sentence runs alone, the rest a window at a time."""
        if self.outcome is not None or self._is_asking:
            return
        if self._is_read and not self._under_way:
            self._end(self._result("stop"))
        elif not self._is_read and (self._has_begun or not self._under_way):
            self._is_asking = True
            self._window.ask(partial(self._advance, has_room=True))
