"""Each request's id, and its line in the log. The line never contains a prompt or a reply."""

import logging
import re
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import ct2stream
from ct2stream.server.errors import is_anthropic, route_path

logger = logging.getLogger("ct2stream.server")
_PLAIN_ID = re.compile(r"[\w.:=-]{1,128}", re.ASCII)
_POLLED = ("/health", "/metrics", "/page/")
CLIENT_LEFT = 499  # the status that nginx logs for a disconnect


@dataclass(slots=True)
class Record:
    """The facts that are collected for one request's line in the log."""

    request_id: str
    api_key: int = 0  # the index of the key that was sent
    status: int = CLIENT_LEFT
    error_event: int | None = None  # the status that a failure after the headers would have had
    cut_off: str | None = None
    model: str | None = None  # set once the request has been matched to a model
    prompt_tokens: int | None = None  # used only if there are no results
    results: list[ct2stream.Result] = field(default_factory=list)

    @classmethod
    def of(cls, scope: Scope) -> "Record":
        record: Record = scope["ct2stream.record"]
        return record

    def facts(self) -> dict[str, object]:
        facts: dict[str, object] = {"error_event": self.error_event, "cut_off": self.cut_off}
        if results := self.results:
            facts["finish"] = ",".join(sorted({result.finish_reason for result in results}))
            for name in ("prompt_tokens", "cached_tokens", "completion_tokens"):
                facts[name] = sum(getattr(result.usage, name) for result in results)
            for name, timing in (("queued", "started"), ("first_token", "first_token")):
                times = [getattr(result.timings, timing) for result in results]
                if times := [seconds for seconds in times if seconds is not None]:
                    facts[name] = f"{min(times):.3f}s"
        else:
            facts["prompt_tokens"] = self.prompt_tokens
        return {name: value for name, value in facts.items() if value is not None}


class AccessLog:
    """ASGI middleware that gives each request an id, logs it, and counts errors."""

    def __init__(self, app: ASGIApp, count_error: Callable[[str | None, int], None]) -> None:
        self._app, self._count_error = app, count_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        began = time.monotonic()
        given = Headers(scope=scope).get("x-request-id", "")
        request_id = given if _PLAIN_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"
        record = scope["ct2stream.record"] = Record(request_id)
        names = [b"x-request-id", b"request-id"] if is_anthropic(scope) else [b"x-request-id"]

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                ids = [(name, request_id.encode()) for name in names]
                message["headers"] = [*message.get("headers", ()), *ids]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception:
            if record.status != 500:  # the headers had already been sent
                record.error_event = 500
            raise
        finally:
            self._note(scope, record, time.monotonic() - began)

    def _note(self, scope: Scope, record: Record, seconds: float) -> None:
        status = record.error_event or record.status
        if route_path(scope).startswith(_POLLED) and status in (200, 503):
            level = logging.DEBUG
        else:
            level = logging.WARNING if status >= 500 else logging.INFO
            if status >= 400 and status != CLIENT_LEFT:
                self._count_error(record.model, status)
        if logger.isEnabledFor(level):
            facts = "".join(f" {name}={value}" for name, value in record.facts().items())
            where = quote(scope["method"][:20]), quote(scope["path"][:200], errors="replace")
            line = "%s %s id=%s status=%d%s total=%.3fs"
            logger.log(level, line, *where, record.request_id, record.status, facts, seconds)
