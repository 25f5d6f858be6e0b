"""The routes."""

import time
from collections.abc import Sequence
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

import ct2stream
from ct2stream.server import guards, page, protocol
from ct2stream.server.errors import ApiError, json_response
from ct2stream.server.exchange import Exchange
from ct2stream.server.metrics import Metrics


def create_app(
    model: ct2stream.Model,
    *,
    name: str = "ct2stream",
    api_key: str | None = None,
    cors_origins: Sequence[str] = (),
) -> Starlette:
    """Serve `model` as `name`. The caller still owns the model, and closes it."""
    if not isinstance(model, ct2stream.Model):
        raise TypeError("model must come from `await ct2stream.load(...)` or `ct2stream.wrap`.")
    if api_key is not None and (not api_key or api_key != api_key.strip()):
        raise ValueError("The API key is empty or has spaces around it. For no key, give none.")
    metrics = Metrics(model, name)
    card = {
        "id": name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "ct2stream",
        "max_model_len": model.context_length,
    }

    async def read(request: Request) -> dict[str, Any]:
        guards.check_key(request, api_key)
        return await guards.read_object(request)

    async def health(request: Request) -> Response:
        if model.closed:
            raise ct2stream.ClosedError
        return json_response({"status": "ok"})

    async def report(request: Request) -> Response:
        guards.check_key(request, api_key)
        return Response(metrics.render(), media_type="text/plain; version=0.0.4")

    async def models(request: Request) -> Response:
        guards.check_key(request, api_key)
        if request.path_params.get("id", name) != name:
            raise ApiError(f"This server has only {name}.", status=404, code="model_not_found")
        return json_response(card if request.path_params else {"object": "list", "data": [card]})

    def completions(path: str, chat: bool) -> Route:
        async def complete(request: Request) -> Response:
            ask = protocol.parse(await read(request), chat)
            return Exchange(model, name, ask, metrics)

        return Route(path, complete, methods=["POST"])

    routes = [
        *page.routes(read),
        Route("/health", health),
        Route("/metrics", report),
        Route("/v1/models", models),
        Route("/v1/models/{id:path}", models),
        completions("/v1/chat/completions", chat=True),
        completions("/v1/completions", chat=False),
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=[cors_origins] if isinstance(cors_origins, str) else list(cors_origins),
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After"],
    )
    known = (ApiError, ct2stream.Error, HTTPException, ClientDisconnect, Exception)
    return Starlette(
        routes=routes,
        middleware=[cors] if cors_origins else [],
        exception_handlers=dict.fromkeys(known, _refuse),
    )


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case ct2stream.Error():
            return ApiError.of(error, "prompt").response()
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.url.path}. The API is under /v1."
            response = ApiError(message, status=error.status_code).response()
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return Response(status_code=400)
    return ApiError("The server failed. Its log has the cause.", status=500).response()
