"""Streams as server-sent events, for Starlette and FastAPI. It uses only the public API."""

import json
import re
import time
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, fields
from typing import Any

import anyio
from anyio.abc import TaskGroup
from pydantic_core import to_jsonable_python
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

import ct2stream

__all__ = ["EventStreamResponse"]

STALL_SECONDS = 60.0  # a client that reads nothing for this long is disconnected
KEEP_ALIVE_SECONDS = 10.0  # proxies and clients may give up on a stream after 30 silent seconds
# ASCII only: some clients split lines at U+2028, or decode each packet by itself.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
_Item = ct2stream.Stream | tuple[str, Any]
_STATUSES = {ct2stream.PromptError: 400, ct2stream.OverloadedError: 429, ct2stream.ClosedError: 503}


def to_json(value: Any) -> bytes:
    return _encode(value).encode("ascii")


def json_response(value: Any, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status in (429, 503) else None
    return Response(to_json(value), status, headers, "application/json")


def event(data: Any, name: str | None = None) -> bytes:
    """One server-sent event. The data is JSON, so a line break in it cannot split the event."""
    heading = f"event: {name}\n" if name else ""
    return f"{heading}data: {_encode(data)}\n\n".encode("ascii")


def status_of(error: ct2stream.Error) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


@asynccontextmanager
async def task_group() -> AsyncIterator[TaskGroup]:
    """Raises a task's exception unwrapped, because an app's handlers do not look inside groups."""
    try:
        async with anyio.create_task_group() as tasks:
            yield tasks
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__


class StreamsResponse(Response):
    """A response made from streams or translations, which are cancelled however it ends."""

    media_type = "text/event-stream"

    def __init__(self, streams: Sequence[Any], headers: Mapping[str, str] | None = None) -> None:
        self.streams, self.status_code, self.background = streams, 200, None
        # Without x-accel-buffering, nginx would buffer the events.
        self.init_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self.headers.update(headers or {})
        self.cut_off: str | None = None  # why the client did not get the whole response
        self._sending_since: float | None = None
        self._sent_at = 0.0

    async def begin(self) -> None:
        """Wait until the request is accepted, so that a refusal can still be an HTTP status."""
        for stream in self.streams:
            await stream.__aenter__()

    def keep_alive(self) -> bytes:
        return b": keep-alive\n\n"

    async def whole(self) -> Response | None:
        """An ordinary response to send instead, or None to stream events."""
        return None

    async def send_events(self) -> None:
        """Send the reply with `write`."""
        raise NotImplementedError

    def refusal(self, error: ct2stream.Error) -> Response:
        """The response for an error that came before the headers."""
        raise NotImplementedError

    def failure(self, error: ct2stream.Error) -> bytes:
        """The last events, for an error that came after the headers."""
        raise NotImplementedError

    async def write(self, data: bytes) -> None:
        await self._send_in_turn({"type": "http.response.body", "body": data, "more_body": True})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send, self._ending, self._turn = send, False, anyio.Lock(fast_acquire=True)
        try:
            async with task_group() as tasks:
                self._scope = tasks.cancel_scope
                tasks.start_soon(self._watch_for_leaving, receive)
                tasks.start_soon(self._watch_for_stalling, receive)
                await self._answer(scope, receive, tasks)
                self._scope.cancel()
        finally:
            for stream in self.streams:
                stream.cancel()
        if self.background is not None:
            await self.background()

    async def _answer(self, scope: Scope, receive: Receive, tasks: TaskGroup) -> None:
        try:
            await self.begin()
            response = await self.whole()
        except ct2stream.Error as error:
            response = self.refusal(error)
        if response is not None:
            self._ending = True
            return await response(scope, receive, self._send_in_turn)
        start = {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
        await self._send_in_turn(start)
        tasks.start_soon(self._send_keep_alives)
        last = b""
        try:
            await self.send_events()
        except ct2stream.Error as error:
            last = self.failure(error)
        self._ending = True
        await self._send_in_turn({"type": "http.response.body", "body": last})

    async def _send_in_turn(self, message: Message) -> None:
        async with self._turn:
            self._sending_since = time.monotonic()
            try:
                await self._send(message)
            except OSError:
                self._leave("disconnected")
            self._sending_since, self._sent_at = None, time.monotonic()

    async def _send_keep_alives(self) -> None:
        """A stream is silent while it is queued, during prefill, and while a call is buffered."""
        while not self._ending:
            silent = time.monotonic() - self._sent_at
            if silent < KEEP_ALIVE_SECONDS:
                await anyio.sleep(KEEP_ALIVE_SECONDS - silent)
            elif self._sending_since is None:
                await self.write(self.keep_alive())
            else:
                await anyio.sleep(KEEP_ALIVE_SECONDS)

    def _leave(self, reason: str) -> None:
        if not self._ending:  # servers report the end of a whole response as a disconnect too
            self.cut_off = self.cut_off or reason
        self._scope.cancel()

    async def _watch_for_leaving(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._leave("disconnected")

    async def _watch_for_stalling(self, receive: Receive) -> None:
        """One timer serves the whole response. A timer per write would cost more than the write."""
        waited = 0.0
        while waited < STALL_SECONDS:
            await anyio.sleep(STALL_SECONDS - waited)
            waited = 0 if self._sending_since is None else time.monotonic() - self._sending_since
        self.cut_off = "stalled"
        # ASGI has no way to drop a client. If the app just returns, uvicorn logs an error and keeps
        # the socket until its buffer has been read. So abort the connection, if we can reach it.
        transport = getattr(getattr(receive, "__self__", None), "transport", None)
        if transport is not None:
            transport.abort()
        else:
            self._scope.cancel()


class EventStreamResponse(StreamsResponse):
    """Replies as server-sent events. Return it from an endpoint.

    `stream` is one reply, or an async iterable of replies and of your own `(name, data)` events.
    Each piece of an answer is an unnamed event that holds a JSON string. The named events are
    `reasoning`, `tool_call`, and last either `end` or `error`. A request that is refused gets a
    400, 429 or 503 instead. A client that leaves, or reads nothing for a minute, cancels it.
    """

    def __init__(
        self,
        stream: ct2stream.Stream | AsyncIterable[_Item],
        *,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(stream, ct2stream.Batch) or not isinstance(stream, AsyncIterable):
            raise TypeError(
                "stream must come from the chat or generate of a model from `ct2stream.load` or "
                "`ct2stream.wrap`, or be an async generator of those, and this is a "
                f"{type(stream).__name__}."
            )
        is_one = isinstance(stream, ct2stream.Stream)
        super().__init__([stream] if is_one else [], headers)
        self._items: AsyncIterator[Any] = _only(stream) if is_one else aiter(stream)
        self._next: ct2stream.Stream | bytes | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            if isinstance(self._items, AsyncGenerator):
                with anyio.CancelScope(shield=True):
                    await self._items.aclose()

    async def begin(self) -> None:
        await self._advance()

    async def _advance(self) -> None:
        self._next = None
        try:
            item = await anext(self._items)
        except StopAsyncIteration:
            return
        except ExceptionGroup as errors:  # from a task group in the app's generator
            if all(isinstance(error, ct2stream.Error) for error in errors.exceptions):
                raise errors.exceptions[0] from None
            raise RuntimeError("The generator of events failed") from errors
        if isinstance(item, ct2stream.Stream):
            self.streams = [item]
            self._next = await item.__aenter__()
        else:
            self._next = _own_event(item)

    async def send_events(self) -> None:
        reason, usage = "stop", dict.fromkeys((f.name for f in fields(ct2stream.Usage)), 0)
        try:
            while (item := self._next) is not None:
                if isinstance(item, bytes):
                    await self.write(item)
                else:
                    result = await self._send_reply(item)
                    reason = result.finish_reason
                    usage = {name: n + getattr(result.usage, name) for name, n in usage.items()}
                await self._advance()
        except ct2stream.Error:
            raise
        except Exception:  # the app's own error, whose message must not reach the client
            failed = {"type": "Error", "message": "The server failed. Its log has the cause."}
            await self.write(event(failed, "error"))
            raise
        await self.write(event({"finish_reason": reason, "usage": usage}, "end"))

    async def _send_reply(self, stream: ct2stream.Stream) -> ct2stream.Result:
        async for item in stream.events():
            match item:
                case ct2stream.TextDelta():
                    await self.write(event(item.text))
                case ct2stream.ReasoningDelta():
                    await self.write(event(item.text, "reasoning"))
                case ct2stream.ToolCall():
                    await self.write(event(asdict(item), "tool_call"))
        return await stream.result()

    def refusal(self, error: ct2stream.Error) -> Response:
        return json_response({"error": _described(error)}, status_of(error))

    def failure(self, error: ct2stream.Error) -> bytes:
        return event(_described(error), "error")


async def _only(item: Any) -> AsyncIterator[Any]:
    yield item


def _own_event(item: Any) -> bytes:
    match item:
        case (str(name), data):
            if not re.fullmatch(r"[\w.:-]+", name, re.ASCII) or name in ("end", "error"):
                raise ValueError(
                    f"An event cannot be named {name!r}. Use letters, digits and _.:-, and "
                    "neither 'end' nor 'error'."
                )
            return event(to_jsonable_python(data, fallback=_from_numpy), name)
    raise TypeError(f"Yield a stream or a (name, data) pair, not a {type(item).__name__}.")


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"An event's data must be JSON, and cannot hold a {type(value).__name__}.")
    return value.tolist()


def _described(error: ct2stream.Error) -> dict[str, str]:
    return {"type": type(error).__name__, "message": str(error)}
