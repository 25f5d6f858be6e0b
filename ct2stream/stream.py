"""One reply, as its reader sees it."""

import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from ct2stream.core.engine import Handle
from ct2stream.core.request import Request
from ct2stream.errors import Error
from ct2stream.events import Event, TextDelta
from ct2stream.results import Chunk, Parsed, Result
from ct2stream.waiting import PENDING, Pending, Poll

T = TypeVar("T")


@contextmanager
def only_reader(lock: threading.Lock) -> Iterator[None]:
    if not lock.acquire(blocking=False):
        raise RuntimeError("Something else is reading this already; it takes one reader at a time.")
    try:
        yield
    finally:
        lock.release()


class Cursor:
    """A position in a request's output. Its methods never wait, and return None at the end.

    A stream calls `claim` before each read. It raises an error if the stream's batch is being read
    too.
    """

    __slots__ = ("_events", "_seen", "_tokens", "claim", "lock", "output", "place", "request")

    def __init__(self, request: Request, claim: Callable[[], None] = lambda: None) -> None:
        self.request, self.output, self.claim = request, request.output, claim
        self.lock = threading.Lock()
        self.place = 0
        self._seen = 0  # the pieces between `place` and here are empty
        self._events: deque[Event] = deque()  # the last piece's undelivered events
        self._tokens = 0  # where the tokens of the next TextDelta start

    def take(self) -> Chunk | None:
        """Return the next non-empty piece, if one is ready."""
        output, start = self.output, self.place
        for index in range(max(start, self._seen), 0 if output.cancelled else len(output.pieces)):
            if text := output.pieces[index]:
                self.place = self._tokens = index + 1
                return output.chunk(text, start, index + 1)
            self._seen = index + 1
        return None

    def take_event(self) -> Event | None:
        output = self.output
        while not self._events and self.place < output.released:
            text, end = output.pieces[self.place], self.place + 1
            for event in output.events.get(self.place, [TextDelta(text)] if text else []):
                if isinstance(event, TextDelta):
                    chunk, self._tokens = output.chunk(event.text, self._tokens, end), end
                    event = TextDelta(
                        chunk.text,
                        token_ids=chunk.token_ids,
                        logprobs=chunk.logprobs,
                        top_logprobs=chunk.top_logprobs,
                    )
                else:
                    self._tokens = max(self._tokens, self.place)
                self._events.append(event)
            self.place = end
        return self._events.popleft() if self._events and not output.cancelled else None

    def event(self) -> Event | Pending | None:
        outcome = self.output.outcome
        return self.take_event() or self._nothing(outcome)

    def chunk(self) -> Chunk | Pending | None:
        outcome = self.output.outcome  # read first: once it is set, every piece is there
        return self.take() or self._nothing(outcome)

    def piece(self) -> str | Pending | None:
        chunk = self.chunk()
        return chunk.text if isinstance(chunk, Chunk) else chunk

    def step(self) -> Any:
        output = self.output
        outcome = output.outcome
        if output.cancelled or self.place >= min(len(output.pieces), len(output.token_ids)):
            return self._nothing(outcome)
        if self.place >= len(output.steps):
            raise RuntimeError(
                "CTranslate2 has no step for this token. With a sampling rule or a large batch, "
                "call steps() before the request starts. Where a constraint forces tokens, or a "
                "rule replaces CTranslate2's, read chunks() instead."
            )
        self.place += 1
        return output.steps[self.place - 1]

    def _nothing(self, outcome: Result | Error | None) -> Pending | None:
        if self.output.cancelled or isinstance(outcome, Result):
            return None
        if outcome is None:
            return PENDING
        raise outcome.with_traceback(None)

    def accepted(self) -> Pending | None:
        outcome = self.output.outcome
        return None if self.output.accepted else self._nothing(outcome)

    def result(self) -> Result | Pending:
        outcome = self.output.outcome
        if isinstance(outcome, Error):
            raise outcome.with_traceback(None)
        return outcome or PENDING


class BaseStream:
    """What `Stream` and `SyncStream` share: everything that does not wait."""

    def __init__(self, cursor: Cursor, handle: Handle) -> None:
        self._cursor, self._output, self._handle = cursor, cursor.output, handle

    def __repr__(self) -> str:
        """Leave out the text, which may be private and could end up in a log."""
        state = self._cursor.request.state
        return f"<{type(self).__name__} {state}, tokens={len(self._output.token_ids)}>"

    @property
    def text(self) -> str:
        """What has been delivered so far."""
        return "".join(self._output.pieces[: self._cursor.place])

    @property
    def dropped_messages(self) -> int:
        """How many messages `truncate` left out. It is 0 until the request is in the queue."""
        return self._cursor.request.dropped_messages

    def cancel(self) -> None:
        """End the request and its iteration. Any thread may call this, any number of times."""
        self._cursor.request.cancel()

    def _want_steps(self) -> Poll[Any]:
        self._output.wants_steps = self._output.keeps_steps = True
        return self._cursor.step

    def __del__(self) -> None:
        if self._output.outcome is None:
            self._output.cancelled = True
            self._handle.engine.later(self._cursor.request.cancel)


class AsyncView(Generic[T]):
    """An async iterator that survives a timeout around a read, which would end a generator."""

    def __init__(self, read: Callable[[], Awaitable[T | None]]) -> None:
        self._read = read

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        item = await self._read()
        if item is None:
            raise StopAsyncIteration
        return item


class Stream(BaseStream, Generic[Parsed]):
    """A reply in progress. `async for` gives its text in non-empty pieces.

    Leaving `async with`, or dropping the last reference, cancels it.
    """

    async def _read(self, poll: Poll[T]) -> T:
        self._cursor.claim()
        with only_reader(self._cursor.lock):
            return await self._output.signal.wait(poll)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        piece = await self._read(self._cursor.piece)
        if piece is None:
            raise StopAsyncIteration
        return piece

    def chunks(self) -> AsyncIterator[Chunk]:
        """The same pieces, with their token ids and log-probs."""
        return AsyncView(lambda: self._read(self._cursor.chunk))

    def events(self) -> AsyncIterator[Event]:
        """The reply's answer, reasoning and tool calls, as separate events."""
        return AsyncView(lambda: self._read(self._cursor.event))

    def steps(self) -> AsyncIterator[Any]:
        """CTranslate2's own `GenerationStepResult`s, unaltered."""
        poll = self._want_steps()
        return AsyncView(lambda: self._read(poll))

    async def result(self) -> Result[Parsed]:
        """Wait for the end, whether or not the pieces are read."""
        return await self._output.signal.wait(self._cursor.result)

    async def __aenter__(self) -> Self:
        """Wait until the request is in the queue, or raise the reason why it is not."""
        try:
            await self._output.signal.wait(self._cursor.accepted)
        except BaseException:
            if self._output.outcome is None:
                self.cancel()
            raise
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.cancel()

    if not TYPE_CHECKING:  # hidden, so that a type checker still rejects these mistakes

        def __await__(self):
            raise TypeError(
                "A stream is not awaited. Write `async for text in model.chat(...)`, or "
                "`result = await model.chat(...).result()`."
            )

        # `for` falls back on this. Defining __iter__ would make libraries treat it as an iterable.
        def __getitem__(self, _):
            raise TypeError(
                "This stream is async. Write `async for text in stream`, or use `load_sync` for "
                "streams that take a plain `for`."
            )

        def __enter__(self):
            raise TypeError("This stream is async. Write `async with`, or use `load_sync`.")

        __exit__ = __aexit__
