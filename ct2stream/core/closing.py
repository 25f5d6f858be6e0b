"""Closing a model or an encoder, explicitly or at the end of a `with` block."""

from typing import TYPE_CHECKING, Any, Self

import anyio

from ct2stream.options import check_number
from ct2stream.waiting import Outcome

# The seconds that a cancelled block waits for CTranslate2, which may be in a long prefill.
_INTERRUPTED_WAIT = 0.5


class _Closing:
    _engine: Any  # a Lifetime

    def _close(self, drain: float) -> Outcome:
        closed: Outcome = self._engine.close(check_number("drain", drain, 0, float("inf")))
        return closed


class AsyncClosing(_Closing):
    async def aclose(self, drain: float = 0) -> None:
        """Give requests `drain` seconds to finish, end the rest with ClosedError, and unload."""
        await self._close(drain).wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        closed = self._close(0)
        if kind is None or issubclass(kind, Exception):
            await closed.wait()
        else:
            with anyio.move_on_after(_INTERRUPTED_WAIT, shield=True):
                await closed.wait()

    if not TYPE_CHECKING:  # hidden, so that a type checker still rejects this mistake

        def __enter__(self):
            loader = "load_encoder_sync" if hasattr(self, "embed") else "load_sync"
            raise TypeError(f"This model is async. Write `async with model`, or use `{loader}`.")

        __exit__ = __aexit__


class SyncClosing(_Closing):
    def close(self, drain: float = 0) -> None:
        """Give requests `drain` seconds to finish, end the rest with ClosedError, and unload."""
        self._close(drain).block()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        closed = self._close(0)
        if kind is None or issubclass(kind, Exception):
            closed.block()
