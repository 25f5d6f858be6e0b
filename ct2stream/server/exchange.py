"""One request for a reply, from its acceptance to its last byte or its client's leaving."""

from contextlib import suppress
from typing import Generic, TypeVar

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

import ct2stream
from ct2stream.server.access import Record
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.generation import Generation
from ct2stream.server.site import Site, blaming
from ct2stream.sse import StreamsResponse, json_response

B = TypeVar("B", bound=Generation)


class Exchange(StreamsResponse, Generic[B]):
    """It starts the streams. A protocol gives `reply`, `send_events` and `error_events`."""

    def __init__(self, site: Site, body: B) -> None:
        self.site, self.asked, self.call = site, body, body.call(site)
        self.options = site.with_defaults(body.options())
        super().__init__(self.start())

    def start(self) -> list[ct2stream.Stream]:
        is_chat, prompts, arguments, n = self.call
        method = self.site.model.chat if is_chat else self.site.model.generate
        seed = self.options.get("seed")
        each = [{**self.options, "seed": None if seed is None else seed + i} for i in range(n)]
        with blaming(self.asked):
            return [method(prompt, **(one | arguments)) for prompt in prompts for one in each]

    async def reply(self, results: list[ct2stream.Result]) -> Json:
        """The whole reply, once every stream has ended."""
        raise NotImplementedError

    def error_events(self, error: ApiError) -> bytes:
        raise NotImplementedError

    async def results(self) -> list[ct2stream.Result]:
        return [await stream.result() for stream in self.streams]

    async def whole(self) -> Response | None:
        return None if self.asked.stream else json_response(await self.reply(await self.results()))

    def refusal(self, error: ct2stream.Error) -> Response:
        return ApiError.of(error, self.asked.blame(error)).response(self._request)

    def failure(self, error: ct2stream.Error) -> bytes:
        described = ApiError.of(error, self.asked.blame(error))
        Record.of(self._request).error_event = described.status
        return self.error_events(described)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request = scope
        try:
            await super().__call__(scope, receive, send)
        finally:
            record = Record.of(scope)
            record.cut_off = self.cut_off
            with anyio.CancelScope(shield=True):  # they have all ended, so nothing waits
                for stream in self.streams:
                    with suppress(ct2stream.Error):
                        record.results.append(await stream.result())
