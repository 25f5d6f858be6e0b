"""The base classes of responses, which last until the final byte or until the client leaves."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Generic, TypeVar

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import ct2stream
from ct2stream.server.access import Record
from ct2stream.server.body import Body
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.generation import Generation
from ct2stream.server.site import Site, blaming
from ct2stream.sse import StreamsResponse, event, json_response

B = TypeVar("B", bound=Body)
G = TypeVar("G", bound=Generation)


class ApiResponse(StreamsResponse, Generic[B]):
    """Sends errors in the route's format, and records for the log how the response ended."""

    def __init__(self, body: B, streams: Sequence[Any] = ()) -> None:
        super().__init__(streams)
        self.asked = body  # Starlette already uses the name `body`

    def error_events(self, error: ApiError) -> bytes:
        return event(error.for_route(self._request))

    def refusal(self, error: ct2stream.Error) -> Response:
        return ApiError.of(error, self.asked.blame(error)).response(self._request)

    def failure(self, error: ct2stream.Error) -> bytes:
        described = ApiError.of(error, self.asked.blame(error))
        self.record.error_event = described.status
        return self.error_events(described)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request, self.record = scope, Record.of(scope)
        try:
            await super().__call__(scope, receive, send)
        finally:
            self.record.cut_off = self.cut_off


class Exchange(ApiResponse[G]):
    """Starts a request's replies. A protocol implements `reply` and `send_events`."""

    streams: Sequence[ct2stream.Stream]

    def __init__(self, site: Site, body: G) -> None:
        super().__init__(body)
        self.site, self.call = site, body.call(site)
        self.options = site.with_defaults(body.options())
        self.streams = self.start()

    def start(self) -> list[ct2stream.Stream]:
        is_chat, prompts, arguments, n = self.call
        method = self.site.model.chat if is_chat else self.site.model.generate
        seed = self.options.get("seed")
        each = [{**self.options, "seed": None if seed is None else seed + i} for i in range(n)]
        with blaming(self.asked):
            return [method(prompt, **(one | arguments)) for prompt in prompts for one in each]

    async def reply(self) -> Json:
        """The body of a response that is not streamed."""
        raise NotImplementedError

    async def whole(self) -> Response | None:
        return None if self.asked.stream else json_response(await self.reply())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            with anyio.CancelScope(shield=True):  # the streams have ended, so this does not wait
                for stream in self.streams:
                    with suppress(ct2stream.Error):
                        self.record.results.append(await stream.result())
