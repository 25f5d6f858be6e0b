"""`create_app`, and the routes of the app that it makes."""

import functools
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

import ct2stream
from ct2stream.server import guards, hosts, openapi, page
from ct2stream.server.access import CLIENT_LEFT, AccessLog, Record
from ct2stream.server.body import Body
from ct2stream.server.catalog import Catalog, Served, can
from ct2stream.server.errors import ApiError, Json, route_path
from ct2stream.server.generation import CONSTRAINTS, LOGPROBS, Generation
from ct2stream.server.metrics import Metrics
from ct2stream.server.offloading import SMALL_BODY_BYTES, Offloader
from ct2stream.server.protocols import (
    chat,
    completions,
    encoders,
    messages,
    responses,
    tokens,
    translate,
)
from ct2stream.server.protocols.choice_requests import ChatRequest, CompletionRequest
from ct2stream.server.protocols.response_request import ResponseRequest
from ct2stream.server.site import LANGUAGES, EncoderSite, Site, Skipped
from ct2stream.sse import json_response

Handler = Callable[[Any, Any], Response]  # it takes a site and a parsed body
_POSTS: dict[str, tuple[type[Body], Handler]] = {
    "/v1/chat/completions": (ChatRequest, chat.ChatCompletion),
    "/v1/completions": (CompletionRequest, completions.create),
    "/v1/responses": (ResponseRequest, responses.Response),
    "/v1/messages": (messages.MessageRequest, messages.create),
    "/v1/messages/count_tokens": (messages.CountRequest, messages.count_tokens),
    "/v1/embeddings": (encoders.EmbeddingRequest, encoders.embed),
    **dict.fromkeys(
        ["/v1/rerank", "/v2/rerank", "/rerank"], (encoders.RerankRequest, encoders.rerank)
    ),
    "/translate": (translate.TranslateRequest, translate.Translate),
    "/tokenize": (tokens.TokenizeRequest, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeRequest, tokens.detokenize),
}


def create_app(
    model: Served | Mapping[str, Served],
    *,
    name: str = "ct2stream",
    api_key: str | Sequence[str] | None = None,
    cors_origins: Sequence[str] = (),
    defaults: ct2stream.Options | None = None,
    system: str | None = None,
    separate_reasoning: bool = False,
    allowed_hosts: Sequence[str] | None = None,
    truncate: bool = False,
) -> Starlette:
    """Serve a model or an encoder as `name`, or a dict of them. The caller still closes them.

    Each API key has its own prefix cache. `defaults` are options for requests that leave them out,
    and `system` is a system prompt for conversations that have none. `separate_reasoning` and
    `truncate` are the defaults of those fields, in chat and encoder requests respectively. With
    `allowed_hosts`, the Host header must be one of those names or a loopback name.
    """
    origins = [cors_origins] if isinstance(cors_origins, str) else list(cors_origins)
    names = [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts or ())
    keys: list[Any] = list(api_key) if isinstance(api_key, list | tuple) else [api_key]
    if api_key is None:
        keys = []
    for option, value, kind, wanted in [
        ("name", name, str, "a string"),
        *(("api_key", key, str, "a string or a list of strings") for key in keys),
        ("defaults", defaults, dict | None, "a dict of options"),
        ("system", system, str | None, "a string"),
        ("separate_reasoning", separate_reasoning, bool, "True or False"),
        ("truncate", truncate, bool, "True or False"),
        *(("allowed_hosts", host, str, "strings") for host in names),
        *(("cors_origins", origin, str, "strings") for origin in origins),
    ]:
        if not isinstance(value, kind):
            raise TypeError(f"{option} must be {wanted}, not {type(value).__name__}.")
    if api_key is not None and (not keys or any(not key or key != key.strip() for key in keys)):
        raise ValueError("An API key is empty or has spaces around it. To need no key, omit it.")
    if isinstance(model, Mapping) and name != "ct2stream":
        raise ValueError("name is for a single model. In a dict, the keys are the names.")
    catalog = Catalog(model if isinstance(model, Mapping) else {name: model})
    metrics, skip = Metrics(catalog.models), Skipped()
    given = {key: value for key, value in (defaults or {}).items() if value is not None}
    translates = any(can(one, "translate") for one in catalog.models.values())
    languages = {key: given.pop(key) for key in given.keys() & LANGUAGES if translates}
    sites: dict[str, Site | EncoderSite] = {}
    for key, one in catalog.models.items():
        if isinstance(one, ct2stream.Model):
            usual = _checked(one, given, languages)
            sites[key] = Site(one, key, usual, languages, system, separate_reasoning, skip)
        else:
            observe = functools.partial(metrics.observe_encoding, key)
            sites[key] = EncoderSite(one, key, observe, truncate)
    generators = [site for site in sites.values() if isinstance(site, Site)]
    if not generators and (defaults or system is not None or separate_reasoning):
        raise ValueError(
            "No model here generates text, so none can take defaults or a system prompt."
        )
    if truncate and len(generators) == len(sites):
        raise ValueError("truncate is for embeddings and reranking, and no model here does those.")
    host_check = Middleware(hosts.HostCheck, names=hosts.check_names(names))
    cors = Middleware(
        CORSMiddleware,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        expose_headers=["Retry-After", "X-Request-Id"],
    )

    class App(Starlette):
        def build_middleware_stack(self) -> ASGIApp:
            # The log wraps Starlette's own middleware, so that it also sees the 500 after a crash.
            return AccessLog(super().build_middleware_stack(), metrics.count_http_error)

    known = (ApiError, HTTPException, ClientDisconnect, Exception)
    app = App(
        routes=_routes(catalog, sites, skip, metrics, keys),
        middleware=([] if allowed_hosts is None else [host_check]) + ([cors] if origins else []),
        exception_handlers=dict.fromkeys(known, _refuse),
    )
    for site in generators:
        weakref.finalize(app, site.model.on_result(functools.partial(metrics.observe, site.name)))
    return app


def _checked(model: ct2stream.Model, given: Json, languages: Json) -> Json:
    """Check a model's default options. They include the languages if it has language tokens."""
    if theirs := given.keys() & {*CONSTRAINTS, *LOGPROBS}:
        raise ValueError(f"defaults cannot set {min(theirs)}: each client must ask for it.")
    if given:
        model.generate_batch([], **given)  # an empty batch only checks the options
    if languages and model.can_translate:
        with suppress(ValueError):
            model.generate_batch([], **languages)
            return given | languages
        if "target_lang" in languages:
            model.translate("", **languages)
    return given


def _routes(
    catalog: Catalog,
    sites: Mapping[str, Site | EncoderSite],
    skip: Skipped,
    metrics: Metrics,
    keys: Sequence[str],
) -> list[Route]:
    # Each kind of work has its own threads, so a reply never waits for /tokenize or Markdown.
    replying, encoding, tokenizing, parsing = (Offloader() for _ in range(4))

    async def take(
        offloader: Offloader, request: Request, use: Callable[[Json], Response]
    ) -> Response:
        """Check a request's key and size, and pass its fields to `use`."""
        is_libre = route_path(request.scope) == "/translate"  # its key may be in the body
        record = Record.of(request.scope)
        if not is_libre:
            record.api_key = guards.check_key(request, keys)
        data = await guards.read_bytes(request)

        def work() -> Response:
            if not is_libre:
                return use(guards.parse_object(data))
            fields = translate.fields_of(request, data)
            record.api_key = guards.check_key(request, keys, fields.get("api_key"))
            return use(fields)

        # For these, handing a small body to a thread would take longer than the work itself.
        if offloader in (replying, encoding) and len(data) <= SMALL_BODY_BYTES:
            return work()
        return await offloader.run(request, len(data), work)

    async def post(kind: type[Body], handle: Handler, request: Request) -> Response:
        def answer(fields: Json) -> Response:
            record = Record.of(request.scope)
            is_chat = kind.task == "generate" and bool(fields.keys() & {"messages", "input"})
            name = record.model = catalog.pick(kind.task, fields.get("model"), is_chat)
            body = kind.parse(fields)
            for field in body.unknown():
                skip("the field", field)
            if isinstance(body, Generation | translate.TranslateRequest):
                body.request_id = body.request_id or record.request_id
            if isinstance(body, Generation) and len(keys) > 1:
                body.cache_salt = json.dumps([record.api_key, body.cache_salt])
            return handle(sites[name], body)

        if kind.task != "generate":
            return await take(encoding, request, answer)
        # The model tokenizes a reply's prompt on its own threads. The other routes do it here.
        return await take(replying if issubclass(kind, Generation) else tokenizing, request, answer)

    async def health(request: Request) -> Response:
        if any(model.closed for model in catalog.models.values()):
            raise ApiError.of(ct2stream.ClosedError())
        return json_response({"status": "ok"})

    async def report(request: Request) -> Response:
        guards.check_key(request, keys)
        return Response(metrics.render(), media_type="text/plain; version=0.0.4")

    async def models(request: Request) -> Response:
        guards.check_key(request, keys)
        if request.path_params:
            return json_response(catalog.card(request.path_params["id"]))
        return json_response({"object": "list", "data": list(map(catalog.card, catalog.models))})

    async def languages(request: Request) -> Response:
        site = sites[catalog.pick("translate", None)]
        assert isinstance(site, Site)
        return await tokenizing.run(request, 0, functools.partial(translate.languages, site))

    @functools.cache
    def described() -> Json:
        return openapi.document({path: kind for path, (kind, _) in _POSTS.items()}, bool(keys))

    async def describe(request: Request) -> Response:
        return json_response(await tokenizing.run(request, 0, described))

    return [
        *(
            Route(path, functools.partial(post, *served), methods=["POST"], name=path)
            for path, served in _POSTS.items()
        ),
        Route("/v1/models", models),
        Route("/v1/models/{id:path}", models),
        Route("/languages", languages),
        Route("/health", health),
        Route("/metrics", report),
        Route("/openapi.json", describe),
        *page.routes(functools.partial(take, parsing)),
    ]


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response(request.scope)
        case HTTPException():
            message = f"{error.detail}: {request.method} {request.url.path}. The API is under /v1."
            response = ApiError(message, status=error.status_code).response(request.scope)
            response.headers.update(error.headers or {})
            return response
        case ClientDisconnect():
            return Response(status_code=CLIENT_LEFT)
    failure = ApiError("The server failed. Its log has the cause.", status=500)
    return failure.response(request.scope)
