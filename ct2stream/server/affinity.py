"""Keeping a conversation on one Ray replica, where its prefix is cached.

Ray can route by session id, but its proxy reads that id only from a header that LLM clients do not
send. So a relay in front of the replicas derives a session id from the request's body.
"""

import asyncio
import hashlib
import json
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ct2stream.server.guards import MAX_BODY_BYTES

_SCOPE = "type http_version method scheme path root_path query_string headers".split()


def session_of(body: bytes) -> str | None:
    """A hash of `prompt_cache_key` or of the first user message, which every turn repeats."""
    try:
        fields = json.loads(body)
        opening = fields.get("prompt_cache_key") or fields.get("messages") or fields["input"]
        if not isinstance(opening, str):
            opening = next(item["content"] for item in opening if item.get("role") == "user")
        if not isinstance(opening, str):
            opening = "".join(part.get("text", "") for part in opening)
    except (ValueError, TypeError, KeyError, AttributeError, StopIteration, RecursionError):
        return None  # it is not a conversation, or it is invalid and the replica will say why
    return hashlib.sha256(opening.encode(errors="replace")).hexdigest()


class Relay:
    """An ASGI app that forwards each request to `answer` on a replica."""

    def __init__(self, replicas: Any) -> None:
        self._replicas = replicas.options(method_name="answer", stream=True)
        self._busy: set[str] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        request, body = Request(scope, receive), bytearray()
        try:
            async for part in request.stream():
                body += part
                if len(body) > MAX_BODY_BYTES:
                    break  # the replica needs no more than this to refuse it
        except ClientDisconnect:
            return
        session = request.headers.get("x-session-id") or session_of(bytes(body))
        # A conversation runs one turn at a time. So if this session is busy, the request only
        # starts with the same message, as few-shot prompts do, and it is routed by load instead.
        held = {session} - self._busy if session else set()
        self._busy |= held
        replicas = self._replicas.options(session_id=session) if held else self._replicas
        response = replicas.remote({key: scope[key] for key in _SCOPE if key in scope}, bytes(body))
        try:
            async for messages in response:
                if _is_last(messages[-1]):  # the next turn may follow at once
                    self._busy -= held
                    held = set()
                for message in messages:
                    await send(message)
        except BaseException:  # Ray cancels this when the client leaves
            response.cancel()
            raise
        finally:
            self._busy -= held


async def answer(app: ASGIApp, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
    """Run `app` and yield its messages. They go in batches, since each yield is a remote call."""
    inbox: asyncio.Queue[Message] = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": body})
    outbox: list[Message] = []
    changed = asyncio.Event()

    async def send(message: Message) -> None:
        outbox.append(message)
        changed.set()

    running = asyncio.ensure_future(app(scope, inbox.get, send))
    running.add_done_callback(lambda _: changed.set())
    try:
        while outbox or not running.done():
            await changed.wait()
            changed.clear()
            if messages := outbox.copy():
                outbox.clear()
                yield messages
        running.result()
    finally:
        inbox.put_nowait({"type": "http.disconnect"})


def _is_last(message: Message) -> bool:
    return bool(message["type"] == "http.response.body" and not message.get("more_body"))
