"""A translation, as its reader sees it."""

import threading
from typing import Self

from ct2stream.core.engine import Handle
from ct2stream.errors import Error
from ct2stream.results import TranslationResult
from ct2stream.stream import only_reader
from ct2stream.translation.job import TranslationJob
from ct2stream.waiting import PENDING, Pending, cancels_on_interrupt


class BaseTranslation:
    """What `Translation` and `SyncTranslation` share, which is everything except waiting."""

    def __init__(self, job: TranslationJob, handle: Handle) -> None:
        self._job, self._handle = job, handle
        self._place, self._reading = 0, threading.Lock()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.progress:.0%} delivered>"

    @property
    def progress(self) -> float:
        """The share of the source whose translation has been delivered, from 0 to 1."""
        job = self._job
        return job.pieces[self._place - 1][1] / job.size if self._place else float(not job.size)

    def cancel(self) -> None:
        """End the translation and its iteration. Any thread may call this."""
        self._job.cancel()

    def _piece(self) -> str | Pending | None:
        job = self._job
        is_over = job.outcome is not None  # Read this first: once it is set, no piece is missing.
        if job.cancelled:
            return None
        if self._place < len(job.pieces):
            self._place += 1
            return job.pieces[self._place - 1][0]
        return None if is_over and self._result() else PENDING

    def _result(self) -> TranslationResult | Pending:
        if isinstance(outcome := self._job.outcome, Error):
            raise outcome.with_traceback(None)
        return outcome or PENDING

    def _raise_refusal(self) -> None:
        if not self._job.pieces:
            self._result()

    def __del__(self) -> None:
        if self._job.outcome is None:
            self._handle.engine.later(self._job.cancel)


class Translation(BaseTranslation):
    """`async for` gives it a sentence at a time, in order.

    Leaving `async with`, or dropping the last reference, cancels it.
    """

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        with only_reader(self._reading):
            piece = await self._job.signal.wait(self._piece)
        if piece is None:
            raise StopAsyncIteration
        return piece

    async def result(self) -> TranslationResult:
        """Wait for the end, whether or not the sentences are read."""
        return await self._job.signal.wait(self._result)

    async def __aenter__(self) -> Self:
        """Raise the reason why it was refused, if it was."""
        self._raise_refusal()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.cancel()


class SyncTranslation(BaseTranslation):
    """`Translation`, with `with` and `for`."""

    def __iter__(self) -> Self:
        return self

    @cancels_on_interrupt
    def __next__(self) -> str:
        with only_reader(self._reading):
            piece = self._job.signal.block(self._piece)
        if piece is None:
            raise StopIteration
        return piece

    @cancels_on_interrupt
    def result(self) -> TranslationResult:
        """Wait for the end, whether or not the sentences are read."""
        return self._job.signal.block(self._result)

    def __enter__(self) -> Self:
        """Raise the reason why it was refused, if it was."""
        self._raise_refusal()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.cancel()
