"""One completion request, from its acceptance to its last byte or its client's leaving."""

from contextlib import suppress
from typing import Any

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import ct2stream
from ct2stream.server import shapes
from ct2stream.server.errors import ApiError, json_response, to_json
from ct2stream.server.metrics import Metrics
from ct2stream.server.protocol import Ask

STALL_SECONDS = 60  # a client that takes nothing for this long is dropped
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the pieces back
]


class Exchange(Response):
    """It watches for a disconnect all along, and however it ends, its rows are freed."""

    def __init__(self, model: ct2stream.Model, name: str, ask: Ask, metrics: Metrics) -> None:
        super().__init__()
        self._ask, self._metrics = ask, metrics
        self._streams = ask.start(model)
        self._choices = [shapes.Choice(model, ask, i) for i in range(len(self._streams))]
        self._envelope = shapes.envelope(ask, name)
        self._sending = anyio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            async with anyio.create_task_group() as tasks:
                self._scope = tasks.cancel_scope
                tasks.start_soon(self._watch, receive)
                if (response := await self._answer()) is not None:
                    await response(scope, receive, send)
                self._scope.cancel()
        finally:
            for stream in self._streams:
                stream.cancel()
            with anyio.CancelScope(shield=True):  # they have all ended, so nothing waits
                for stream in self._streams:
                    with suppress(ct2stream.Error):
                        self._metrics.observe(await stream.result())

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._scope.cancel()

    async def _answer(self) -> Response | None:
        try:
            for stream in self._streams:
                await stream.__aenter__()  # so that a refusal comes before the headers
            if self._ask.stream:
                await self._send_events()
                return None
            results = await self._results()
        except ct2stream.Error as error:
            return ApiError.of(error, self._ask.prompt_field).response()
        choices = [c.whole(result) for c, result in zip(self._choices, results, strict=True)]
        usage = shapes.usage(self._ask, results)
        return json_response({**self._envelope, "choices": choices, "usage": usage})

    async def _results(self) -> list[ct2stream.Result]:
        return [await stream.result() for stream in self._streams]

    async def _send_events(self) -> None:
        await self._write({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        last = b"[DONE]"
        try:
            async with anyio.create_task_group() as tasks:
                for stream, choice in zip(self._streams, self._choices, strict=True):
                    tasks.start_soon(self._send_choice, stream, choice)
            if self._ask.include_usage:
                await self._send_chunk([], shapes.usage(self._ask, await self._results()))
        except* ct2stream.Error as failures:
            first: Any = failures.exceptions[0]
            last = to_json(ApiError.of(first, self._ask.prompt_field).body())
        await self._send_event(last, more=False)

    async def _send_choice(self, stream: ct2stream.Stream, choice: shapes.Choice) -> None:
        if self._ask.chat:
            await self._send_chunk([choice.opening()])
        async for chunk in stream.chunks():
            await self._send_chunk([choice.piece(chunk)])
        await self._send_chunk([choice.closing(await stream.result())])

    async def _send_chunk(self, choices: list[Any], usage: Any = None) -> None:
        extra = {"usage": usage} if self._ask.include_usage else {}
        await self._send_event(to_json({**self._envelope, "choices": choices, **extra}))

    async def _send_event(self, data: bytes, more: bool = True) -> None:
        body = b"data: " + data + b"\n\n"
        await self._write({"type": "http.response.body", "body": body, "more_body": more})

    async def _write(self, message: dict[str, Any]) -> None:
        try:
            async with self._sending:
                with anyio.fail_after(STALL_SECONDS):
                    await self._send(message)
        except OSError:  # the client has gone, or has stalled
            self._scope.cancel()
