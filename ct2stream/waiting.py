"""Waiting for another thread, from asyncio, trio or a plain thread.

Readers poll shared state and sleep on a `Signal`. Nothing is handed over during a wake-up, so a
wait that is cancelled or times out loses nothing.
"""

import asyncio
import enum
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any, Final, TypeVar, cast

import anyio
import anyio.lowlevel

from ct2stream.errors import forked_error

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


class Pending(enum.Enum):
    PENDING = enum.auto()


PENDING: Final = Pending.PENDING
Poll = Callable[[], T | Pending]


class Signal:
    """Wakes whoever waits. It takes no lock, so notifying never blocks."""

    __slots__ = ("_wakers", "process")

    def __init__(self) -> None:
        self._wakers: list[Callable[[], object]] = []
        self.process = os.getpid()  # the process whose threads notify it

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, which has none of those threads."""
        return self.process != os.getpid()

    def notify(self) -> None:
        for wake in tuple(self._wakers):
            wake()

    async def wait(self, poll: Poll[T]) -> T:
        """Return the first value of `poll` that is not PENDING."""
        await anyio.lowlevel.checkpoint()
        while (value := poll()) is PENDING:
            if self.inherited:
                raise forked_error()
            event = anyio.Event()
            wake = partial(_Mailbox.here().post, event.set)
            self._wakers.append(wake)
            try:
                if (value := poll()) is not PENDING:
                    break
                await event.wait()
            finally:
                self._wakers.remove(wake)
        return value

    def block(self, poll: Poll[T]) -> T:
        """Like `wait`, but it blocks the calling thread."""
        # With an Event, Ctrl-C could leave its inner lock held, and `notify` would then hang.
        asleep = threading.Lock()

        def wake() -> None:
            with suppress(RuntimeError):  # released already
                asleep.release()

        self._wakers.append(wake)
        try:
            while (value := poll()) is PENDING:
                if self.inherited:
                    raise forked_error()
                asleep.acquire()
            return value
        finally:
            self._wakers.remove(wake)


def cancels_on_interrupt(method: Method) -> Method:
    """Cancel on Ctrl-C. The traceback keeps the object alive, so `__del__` would not do it."""

    @wraps(method)
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        except KeyboardInterrupt:
            self.cancel()
            raise

    return cast(Method, guarded)


class _Mailbox:
    """Runs functions on an event loop, from any thread, with one wake-up for many.

    anyio.from_thread waits for the loop to answer, which would let a busy loop stall a step.
    """

    _local = threading.local()

    def __init__(self, loop: Any) -> None:
        self._loop = loop
        native = isinstance(loop, asyncio.AbstractEventLoop)
        self._schedule = loop.call_soon_threadsafe if native else loop.run_sync_soon
        # A dict holds each function once, so it cannot grow while the loop is stopped or closed.
        self._posted: dict[Callable[[], None], None] = {}
        self._scheduled = False

    @classmethod
    def here(cls) -> "_Mailbox":
        loop = anyio.lowlevel.current_token().native_token
        mailbox: _Mailbox | None = getattr(cls._local, "mailbox", None)
        if mailbox is None or mailbox._loop is not loop:
            mailbox = cls._local.mailbox = cls(loop)
        return mailbox

    def post(self, function: Callable[[], None]) -> None:
        self._posted[function] = None
        if not self._scheduled:
            self._scheduled = True
            with suppress(RuntimeError):  # the loop has closed
                self._schedule(self._run_posted)

    def _run_posted(self) -> None:
        self._scheduled = False
        for function in self._posted.copy():
            del self._posted[function]
            function()


class Outcome:
    """A value or an exception that one thread produces and others wait for."""

    def __init__(self) -> None:
        self._signal = Signal()
        self.value: Any = PENDING

    def set(self, value: object) -> None:
        """Keep the first value that is set. If it is an exception, waiting raises it."""
        if self.value is PENDING:
            self.value = value
        self._signal.notify()

    def capture(self, function: Callable[[], object]) -> None:
        try:
            self.set(function())
        except BaseException as error:
            self.set(error)

    @property
    def done(self) -> bool:
        return self.value is not PENDING

    def _poll(self) -> Any:
        if isinstance(self.value, BaseException):
            raise self.value
        return self.value

    async def wait(self) -> Any:
        return await self._signal.wait(self._poll)

    def block(self) -> Any:
        return self._signal.block(self._poll)
