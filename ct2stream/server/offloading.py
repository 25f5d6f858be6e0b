"""Running slow work off the event loop, and skipping it if its client has disconnected."""

from collections.abc import Callable
from typing import TypeVar

import anyio
from starlette.requests import ClientDisconnect, Request

from ct2stream.sse import task_group

T = TypeVar("T")
SMALL_BODY_BYTES = 16 * 2**10


class Offloader:
    """One thread for small bodies and one for large ones, so large ones delay only each other.

    More threads would not help: this work holds the GIL, which generation needs for every token.
    """

    def __init__(self) -> None:
        self._small, self._large = anyio.CapacityLimiter(1), anyio.CapacityLimiter(1)

    async def run(self, request: Request, size: int, function: Callable[[], T]) -> T:
        """Run `function` on a thread. The request's body, of `size` bytes, must have been read."""
        limiter = self._small if size <= SMALL_BODY_BYTES else self._large
        turn = anyio.CancelScope()

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            turn.cancel()

        results: list[T] = []
        async with task_group() as tasks:
            tasks.start_soon(watch)
            with turn:  # a thread cannot be stopped, so this cancels only the wait for one
                results.append(await anyio.to_thread.run_sync(function, limiter=limiter))
            tasks.cancel_scope.cancel()
        if turn.cancel_called:
            results.clear()  # dropping a response cancels any streams that it started
            raise ClientDisconnect
        return results[0]
