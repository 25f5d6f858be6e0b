"""A request, from its creation to its outcome. Any thread may end it."""

import itertools
import json
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

from ct2stream.chat.reply import Output, Reply
from ct2stream.constraints.validation import Postcondition, Validation
from ct2stream.core.output_queue import OutputQueue
from ct2stream.core.totals import Totals
from ct2stream.errors import Error, of_request
from ct2stream.events import Event, TextDelta, ToolCall
from ct2stream.results import FinishReason, Result, Timings, Usage
from ct2stream.sampling.settings import Settings
from ct2stream.scoring.scorer import Scorer

_ids = itertools.count()


class Owner(Protocol):
    """An engine, a batch or a translation. Any thread may call it, and it must not block."""

    def dequeued(self, request: "Request") -> None:
        """Called once, when the request starts, or ends without having started."""

    def produced(self, request: "Request") -> None:
        """Called when the request has new text or events."""

    def ended(self, request: "Request") -> None:
        """Called once, after the outcome is set."""


class Reporter(Protocol):
    """The model's engine, which hears of every request, whoever its owner is."""

    totals: Totals

    def report(self, request: "Request", outcome: Result | Error) -> None:
        """Called once, before any reader can see the outcome."""

    def aside(self, function: Callable[[], object]) -> None:
        """Run a function soon, on a thread where it delays no running request."""


class Request:
    def __init__(
        self, settings: Settings, reporter: Reporter, owner: Owner, index: int = 0
    ) -> None:
        self.id, self.settings, self.index = next(_ids), settings, index
        self.output = OutputQueue(settings.logprobs, settings.top_logprobs is not None)
        # These are known once the prompt is tokenized.
        self.prompt_tokens = self.dropped_messages = self.dropped_tokens = 0
        self.min_tokens = self.max_tokens = 0
        self.end_ids: frozenset[int] = frozenset()
        self.hides_ends = False  # an end token's text would break a constraint or an infill
        self.postconditions: Mapping[str | None, Postcondition] = {}
        self.validation: Validation | None = None
        self.scorer: Scorer | None = None
        self.cached_tokens = self.drafts_accepted = self.drafts_rejected = 0
        self.complete = False  # the reply ended by itself, and was not cancelled or failed
        self._reporter = reporter
        self._owner: Owner | None = owner
        self._lock = threading.RLock()
        self._reply: Reply | None = None
        self._has_news = False
        self._created = time.perf_counter()
        self._started: float | None = None
        self._first_token: float | None = None

    @property
    def done(self) -> bool:
        """Whether it takes no more tokens. Its outcome may still be waiting for validation."""
        return self.complete or self.output.outcome is not None or self.output.cancelled

    @property
    def state(self) -> str:
        match self.output.outcome:
            case Result(finish_reason=reason):
                return f"finished ({reason})"
            case Error() as error:
                return f"failed ({type(error).__name__})"
        return "waiting" if self._started is None else "running"

    @property
    def remaining(self) -> int:
        return self.max_tokens - len(self.output.token_ids)

    def accept(self, reply: Reply) -> None:
        with self._lock:
            if self.output.outcome is None:
                self._reply = reply
                self.output.accepted = True
        self.output.signal.notify()

    def start(self) -> None:
        with self._lock:
            owner = self._owner
            if self._started is not None or owner is None:
                return
            self._started = time.perf_counter() - self._created
        owner.dequeued(self)

    def commit(
        self,
        token_id: int,
        logprob: float | None = None,
        top: dict[int, float] | None = None,
        step: Any = None,
        last: bool = False,
    ) -> bool:
        """Add a token, and return whether the request has ended. If not, call `announce` next."""
        with self._lock:
            reply = self._reply
            if self.done or reply is None:
                return True
            # Tokens that a grammar forces before the request starts do not count as its first.
            if self._first_token is None and self._started is not None:
                self._first_token = time.perf_counter() - self._created
            ends = token_id in self.end_ids
            unseen = ends and self.hides_ends
            text, events = piece = ("", None) if unseen else reply.push(token_id)
            self.output.add_token(token_id, logprob, top, step)
            self._reporter.totals.add(generated_tokens=1)
            stopped = last or ends or reply.stopped
            if stopped or not self.remaining:
                self.finish("stop" if stopped else "length", piece)
                return True
            self._add_piece(text, events)
            self._has_news |= bool(text or events)
        return False

    def announce(self) -> None:
        """Wake the reader, if the tokens committed since the last call gave it anything."""
        news, self._has_news, owner = self._has_news, False, self._owner
        if news or self.output.wants_steps:
            self.output.signal.notify()
        if news and owner:
            owner.produced(self)

    def finish(self, reason: FinishReason, last: Output = ("", None)) -> None:
        # Check before locking. Two requests' `on_result` callbacks may be cancelling each other.
        if self._owner is None:
            return
        with self._lock:
            if self.complete or self.output.outcome is not None:
                return
            self.complete = reason != "cancelled"
            reply = self._flush(last, cut=reason != "stop")
            result = self._result(reason, reply)
            constraint = self.settings.constraint
            # Validation can be slow, since it runs the caller's own code or regular expressions.
            slow = constraint and isinstance(constraint.value, type)
            if self.complete and (slow or self.postconditions):
                self._reporter.aside(lambda: self._end(self._checked(result)))
            else:
                self._end(self._checked(result) if self.complete else result)

    def _checked(self, result: Result) -> Result | Error:
        """Validate what the grammar could not enforce. Return the parsed result, or the error."""
        constraint = self.settings.constraint if result.finish_reason == "stop" else None
        texts: list[tuple[str | None, str]] = [(None, result.text)] if constraint else []
        try:
            for call in result.tool_calls:
                if call.name in self.postconditions:
                    texts.append((call.name, json.dumps(call.arguments)))
            for tool, text in texts:
                if self.validation and tool in self.postconditions:
                    self.validation.validate(self.postconditions[tool], text)
            return replace(result, parsed=constraint.parse(result.text)) if constraint else result
        except Error as error:
            return error

    def cancel(self) -> None:
        self.output.cancelled = True
        if not self.output.signal.inherited:  # in a forked child, the lock may be held for ever
            self.finish("cancelled")
            self.output.signal.notify()

    def fail(self, error: Error) -> None:
        with self._lock:
            if self.output.outcome is None:
                try:
                    self._flush(("", None), cut=True)
                finally:
                    self._end(error)

    def _add_piece(self, text: str, events: Sequence[Event] | None) -> None:
        """Add a piece. A tool call that needs validation holds back all events from here on."""
        calls = (event for event in events or () if isinstance(event, ToolCall))
        if self.output.held is None and any(call.name in self.postconditions for call in calls):
            self.output.held = len(self.output.pieces)
        self.output.add_piece(text, events)

    def _flush(self, last: Output, cut: bool) -> Reply | None:
        """Release the text that was held back for a boundary or a possible stop string."""
        reply, self._reply = self._reply, None
        if reply is not None:
            rest = reply.flush(cut)
            plain = last[1] is None and rest[1] is None
            events = None if plain else [*_events(last), *_events(rest)]
            self._add_piece(last[0] + rest[0], events)
        return reply

    def _result(self, reason: FinishReason, reply: Reply | None) -> Result:
        whole = self.output.chunk("".join(self.output.pieces))
        stop_string, reasoning, calls, message = (
            (reply.stop_string, reply.reasoning, reply.tool_calls, reply.message(whole.text))
            if reply
            else (None, None, [], {"role": "assistant", "content": ""})
        )
        if reason == "cancelled" and self.output.held is not None:  # never validated
            calls, message = [], {k: v for k, v in message.items() if k != "tool_calls"}
        if stop_string and reason == "length":
            reason = "stop"
        started, first_token = self._started, self._first_token
        finished = time.perf_counter() - self._created
        if started is None and self.complete:  # a grammar has forced all of it
            started = first_token = finished
        return Result(
            whole.text,
            whole.token_ids,
            whole.logprobs,
            "tool_calls" if calls and reason == "stop" else reason,
            stop_string,
            self._usage(),
            Timings(started, first_token, finished),
            top_logprobs=whole.top_logprobs,
            reasoning=reasoning,
            tool_calls=list(calls),
            parsed=None,
            message=message,
            dropped_messages=self.dropped_messages,
            dropped_tokens=self.dropped_tokens,
            request_id=self.settings.request_id,
        )

    def _usage(self) -> Usage:
        drafts = self.drafts_accepted, self.drafts_rejected
        return Usage(self.prompt_tokens, len(self.output.token_ids), self.cached_tokens, *drafts)

    def _end(self, outcome: Result | Error) -> None:
        with self._lock:
            owner, self._owner = self._owner, None
            if owner is None:
                return
            if isinstance(outcome, Error):
                outcome = of_request(outcome, self.settings.request_id, self._usage())
                self.output.withdraw_calls()
            # Give up the place in the queue first: a reader may send its next request at once.
            if self._started is None:
                owner.dequeued(self)
            try:
                self._reporter.report(self, outcome)
            finally:
                self.output.outcome = outcome
                owner.ended(self)
                self.output.signal.notify()


def _events(output: Output) -> Sequence[Event]:
    text, events = output
    if events is not None:
        return events
    return [TextDelta(text)] if text else []
