"""A uvicorn server that keeps answering while it drains, and exits on time."""

import asyncio
import os
import socket
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from types import FrameType
from typing import Any

import uvicorn

import ct2stream
from ct2stream.sse import STALL_SECONDS

Models = Mapping[str, ct2stream.Model | ct2stream.Encoder]
_FLUSH_SECONDS = 0.5  # The end of the drain is kept for sending errors to unfinished requests.


class DrainingServer(uvicorn.Server):
    """Loads models, and serves the app that `prepare` makes of them until a signal comes."""

    def __init__(
        self,
        loading: AbstractAsyncContextManager[Models],
        prepare: Callable[[Models], Awaitable[Any]],
        drain: float,
    ) -> None:
        quiet: dict[str, Any] = {"log_config": None, "log_level": "warning", "access_log": False}
        super().__init__(uvicorn.Config("", lifespan="off", ws="none", **quiet))
        self._loading, self._prepare, self._drain = loading, prepare, drain
        self._signalled: float | None = None

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        async with self._loading as self._models:
            self.config.app = await self._prepare(self._models)
            await super().serve(sockets)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        (listener,) = sockets or []
        # The app cannot time out a client that stalls after its reply is finished, so TCP does.
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            limit = int(1000 * STALL_SECONDS)
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limit)
        host, port = listener.getsockname()[:2]
        await super().startup(sockets)
        place = f"[{host}]" if ":" in host else host
        print(f"Serving on http://{place}:{port}", file=sys.stderr, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The drain counts from the signal, since uvicorn acts on it only at its next tick."""
        self._signalled = self._signalled or time.monotonic()
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open, so that /health can say 503 and /metrics can be read."""
        now = time.monotonic()
        seconds = max((self._signalled or now) + self._drain - now, _FLUSH_SECONDS)
        deadline = now + seconds
        drain = seconds - _FLUSH_SECONDS
        closing = asyncio.gather(*(model.aclose(drain) for model in self._models.values()))
        while self._busy() and time.monotonic() < deadline and not self.force_exit:
            await asyncio.sleep(0.02)
        closing.cancel()
        # A normal exit would wait for CTranslate2, which cannot be interrupted during a prefill.
        sys.stdout.flush()
        os._exit(0)

    def _busy(self) -> bool:
        state = self.server_state
        return bool(state.tasks) or any(
            connection.transport.get_write_buffer_size() for connection in state.connections
        )
