"""Many replies that were submitted as one."""

import operator
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Generic, Literal, Self, TypeVar, overload

from ct2stream.core.engine import Handle
from ct2stream.core.feed import Feed
from ct2stream.errors import Error
from ct2stream.events import Event
from ct2stream.results import Parsed, Result
from ct2stream.stream import AsyncView, BaseStream, Cursor, Stream, only_reader
from ct2stream.waiting import PENDING, Pending, Poll

T = TypeVar("T")
S = TypeVar("S", bound=BaseStream)
Ended = tuple[int, Result[Parsed] | Error]


class _ReadingMode:
    """Whether a batch is read as a whole or row by row. Doing both would split its text."""

    def __init__(self) -> None:
        self._chosen: dict[None, bool] = {}  # a dict, because `setdefault` is atomic

    def choose(self, whole: bool) -> None:
        if self._chosen.setdefault(None, whole) != whole:
            raise RuntimeError(
                "A batch takes one reader: iterate either the batch or its rows, not both. "
                "result(), results() and text work with either."
            )


class BaseBatch(Generic[S]):
    """What `Batch` and `SyncBatch` share: everything that does not wait."""

    _stream_type: Callable[[Cursor, Handle], S]

    def __init__(self, feed: Feed, handle: Handle) -> None:
        self._feed, self._handle = feed, handle
        self._cursors: dict[int, Cursor] = {}
        self._streams: dict[int, S] = {}
        self._mode = _ReadingMode()
        self._reading = threading.Lock()
        self._handing_out = threading.Lock()

    def __repr__(self) -> str:
        state = "cancelled" if self._feed.cancelled else f"finished={len(self._feed.finished)}"
        return f"<{type(self).__name__} rows={len(self)}, {state}>"

    def __len__(self) -> int:
        return self._feed.size

    def __getitem__(self, index: int) -> S:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"This batch has {len(self)} rows, so no row {index}")
        index = operator.index(index) % len(self)
        with self._handing_out:
            if index not in self._streams:
                self._streams[index] = self._stream_type(self._cursor(index), self._handle)
            return self._streams[index]

    def cancel(self) -> None:
        """Cancel every row that has not ended, and end iteration."""
        self._feed.cancel()

    def _cursor(self, index: int) -> Cursor:
        return self._cursors.get(index) or self._cursors.setdefault(
            index, Cursor(self._feed.request(index), partial(self._mode.choose, whole=False))
        )

    def _next_piece(self) -> tuple[int, str] | Pending | None:
        item = self._next(Cursor.take)
        return (item[0], item[1].text) if isinstance(item, tuple) else item

    def _next_event(self) -> tuple[int, Event] | Pending | None:
        return self._next(Cursor.take_event)

    def _next(self, take: Callable[[Cursor], T | None]) -> tuple[int, T] | Pending | None:
        feed = self._feed
        self._mode.choose(whole=True)
        while not feed.cancelled:
            over = len(feed.finished) == feed.size
            if (index := feed.next_fresh()) is not None:
                if item := take(self._cursor(index)):
                    feed.mark_fresh(index)  # it may have more, but the other rows come first
                    return index, item
            elif over:
                self._raise_failures()
                break
            elif not feed.settle_one():
                return PENDING
        return None

    def _raise_failures(self) -> None:
        outcomes = self._outcomes(return_exceptions=True)
        failed = {i: outcome for i, outcome in enumerate(outcomes) if isinstance(outcome, Error)}
        if failed:
            rows = ", ".join(map(str, list(failed)[:10])) + ", ..." * (len(failed) > 10)
            raise ExceptionGroup(f"Rows of the batch failed: {rows}", list(failed.values()))

    def _poll_ended(self) -> Poll[Ended | None]:
        feed, place = self._feed, 0

        def poll() -> Ended | Pending | None:
            nonlocal place
            if place == len(self):
                return None
            if place == len(feed.finished):
                feed.settle_one()
            if place == len(feed.finished):
                return PENDING
            index, place = feed.finished[place], place + 1
            return index, self._outcome(index)

        return poll

    def _outcome(self, index: int) -> Result | Error:
        outcome = self._feed.request(index).output.outcome
        assert outcome is not None
        return outcome

    def _outcomes(self, return_exceptions: bool) -> list[Result | Error]:
        outcomes = [self._outcome(index) for index in range(len(self))]
        for outcome in [] if return_exceptions else outcomes:
            if isinstance(outcome, Error):
                raise outcome.with_traceback(None)
        return outcomes

    def __del__(self) -> None:
        # Rows whose streams were handed out keep running until those streams are dropped.
        if len(self._feed.finished) < self._feed.size:
            self._handle.engine.later(partial(self._feed.keep_only, set(self._streams)))


class Batch(BaseBatch[Stream[Parsed]]):
    """`async for` gives `(index, text)` as it comes, and `batch[i]` gives one row's stream.

    Iteration goes on past a failed row, and raises an ExceptionGroup at its end.
    """

    _stream_type = Stream

    def __iter__(self) -> Iterator[Stream[Parsed]]:
        return (self[index] for index in range(len(self)))

    def __aiter__(self) -> Self:
        return self

    async def _read(self, poll: Poll[T]) -> T:
        with only_reader(self._reading):
            return await self._feed.signal.wait(poll)

    async def __anext__(self) -> tuple[int, str]:
        item = await self._read(self._next_piece)
        if item is None:
            raise StopAsyncIteration
        return item

    def events(self) -> AsyncIterator[tuple[int, Event]]:
        """`(index, event)` as they come, with each row's events as `Stream.events` gives them."""
        return AsyncView(lambda: self._read(self._next_event))

    def completed(self) -> AsyncIterator[Ended[Parsed]]:
        """`(index, Result or Error)` for each row, in the order in which they end."""
        return AsyncView(partial(self._feed.signal.wait, self._poll_ended()))

    @overload
    async def results(self, return_exceptions: Literal[False] = False) -> list[Result[Parsed]]: ...
    @overload
    async def results(self, return_exceptions: bool) -> list[Result[Parsed] | Error]: ...
    async def results(self, return_exceptions: bool = False) -> list[Result] | list[Result | Error]:
        """Wait for every row, and give them in input order, or raise the first row's error."""
        async for _ in self.completed():
            pass
        return self._outcomes(return_exceptions)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.cancel()

    if not TYPE_CHECKING:  # hidden, so that a type checker still rejects these mistakes

        def __await__(self):
            raise TypeError(
                "A batch is not awaited. Write `async for index, text in batch`, or "
                "`results = await batch.results()`."
            )

        def __enter__(self):
            raise TypeError("This batch is async. Write `async with`, or use `load_sync`.")

        __exit__ = __aexit__
