"""The chat page: its files, and the route that parses Markdown for it."""

import secrets
from collections.abc import Awaitable, Callable, Mapping
from importlib import resources
from pathlib import PurePath
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from ct2stream.server.page import markdown

Handler = Callable[[Mapping[str, Any]], Response]
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}
_HEADERS = {"Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
# The page may run its own scripts and style, reach its own server, and do nothing else. A nonce is
# stricter than 'self', which would trust whatever else the host application serves.
_POLICY = (
    "default-src 'none'; script-src 'nonce-NONCE'; style-src 'nonce-NONCE'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
)


def _parse(fields: Mapping[str, Any]) -> Response:
    texts = fields.get("texts")
    if isinstance(texts, list) and len(texts) > markdown.MAX_TEXTS:
        raise HTTPException(400, f"Send at most {markdown.MAX_TEXTS} texts in one request")
    if not isinstance(texts, list) or not all(isinstance(text, str) for text in texts):
        raise HTTPException(400, "texts must be a list of strings")
    return Response(markdown.to_json(texts), media_type="application/json")


def routes(take: Callable[[Request, Handler], Awaitable[Response]]) -> list[Route]:
    """`/` and `/page/...`. `take` checks a request, and runs a handler off the event loop."""
    folder = resources.files(__name__)
    html = folder.joinpath("index.html").read_text("utf-8")
    files = {file.name: file.read_bytes() for file in folder.joinpath("static").iterdir()}

    async def index(request: Request) -> Response:
        nonce = secrets.token_urlsafe(18)
        headers = {**_HEADERS, "Content-Security-Policy": _POLICY.replace("NONCE", nonce)}
        return HTMLResponse(html.replace("NONCE", nonce), headers=headers)

    async def static(request: Request) -> Response:
        name = request.path_params["name"]
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], 200, _HEADERS, _MEDIA_TYPES.get(PurePath(name).suffix))

    async def parse(request: Request) -> Response:
        return await take(request, _parse)

    return [
        Route("/", index, include_in_schema=False),
        Route("/page/markdown", parse, methods=["POST"], include_in_schema=False),
        Route("/page/{name}", static, include_in_schema=False),
    ]
