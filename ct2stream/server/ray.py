"""The same app as a Ray Serve application, with the models in each replica."""

import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, Literal, get_type_hints

import pydantic
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import ct2stream
from ct2stream.server import affinity, sources
from ct2stream.server.app import create_app
from ct2stream.server.catalog import Served

try:
    import yaml  # type: ignore[import-untyped]
    from ray import serve
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "This needs Ray Serve. Install ct2stream again with its [ray] extra.", name="ray"
    ) from error

__all__ = ["build_app"]

_LOAD_ARGS = get_type_hints(ct2stream.LoadOptions)
_APP_ARGS = {
    name: dict[str, Any] | None if name == "defaults" else kind
    for name, kind in get_type_hints(create_app).items()
    if name not in ("model", "return")
} | {"cors_origins": list[str] | tuple[str, ...] | str}
_RAY_ARGS = {
    "model": str | list[str],
    "replicas": int | Literal["auto"],
    "autoscaling": dict[str, Any],
    "num_cpus": int | float,
    "num_gpus": int | float,
    "routing": Literal["conversation", "load"],
}
# Ray's default of 5 would keep batches small. The model's own queue limit refuses requests first.
_MAX_ONGOING_REQUESTS = 2048
_TARGET_ONGOING_REQUESTS = 16  # Ray's default of 2 would add a replica before any batch formed
# A replica that is being removed exits once it is idle. By default, Ray would kill it after 20 s.
_DRAINING = {"graceful_shutdown_timeout_s": 3600}
_BY_SESSION = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"


class _Replica:
    _models: Mapping[str, Served] = {}

    async def __init__(  # type: ignore[misc]  # Ray awaits it
        self, named: dict[str, str], load_options: Any, app_options: dict[str, Any]
    ) -> None:
        self._stack = AsyncExitStack()
        self._models = await self._stack.enter_async_context(sources.opened(named, load_options))
        options = {"api_key": os.environ.get("CT2STREAM_API_KEY"), **app_options}
        self._ct2stream_app = _without_request_id(create_app(self._models, **options))

    def __serve_build_asgi_app__(self) -> Any:
        return self._ct2stream_app

    async def answer(self, scope: Scope, body: bytes) -> AsyncIterator[list[Message]]:
        async for messages in affinity.answer(self._ct2stream_app, scope, body):
            yield messages

    async def check_health(self) -> None:
        """Ray replaces a replica that keeps failing this."""
        if not all(model.healthy for model in self._models.values()):
            raise RuntimeError("A model is closed.")

    async def __del__(self) -> None:
        if self._models:
            await self._stack.aclose()


class _Router:
    def __init__(self, replicas: Any) -> None:
        self._ct2stream_app = affinity.Relay(replicas)

    def __serve_build_asgi_app__(self) -> Any:
        return self._ct2stream_app


def _without_request_id(app: ASGIApp) -> ASGIApp:
    """Drop our X-Request-Id header, because Ray's proxy adds one with the same id."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [h for h in message["headers"] if h[0] != b"x-request-id"]
            await send(message)

        await app(scope, receive, send_without)

    return wrapped


def _typed(name: str, value: Any) -> Any:
    """Check an argument's type. `serve run` passes command-line values as text, which is YAML."""
    kinds: dict[str, Any] = _LOAD_ARGS | _APP_ARGS | _RAY_ARGS
    if name not in kinds:
        known = ", ".join(sorted(_APP_ARGS | _RAY_ARGS))
        raise TypeError(f"Unknown argument {name!r}. Use {known}, or an option of load.")
    config = pydantic.ConfigDict(strict=True, arbitrary_types_allowed=True)
    check = pydantic.TypeAdapter(kinds[name], config=config).validate_python
    try:
        return check(value)
    except pydantic.ValidationError as error:
        complaint = error.errors()[0]["msg"]
    if isinstance(value, str):
        with suppress(pydantic.ValidationError, yaml.YAMLError):
            return check(yaml.safe_load(value))
    raise TypeError(f"{name} has the wrong type. {complaint}.")


def _named(args: Mapping[str, Any]) -> dict[str, str]:
    given = args["model"]
    if isinstance(given, str) and given.startswith("["):  # a list, on the command line
        given = pydantic.TypeAdapter(list[str]).validate_python(yaml.safe_load(given))
    if isinstance(given, str) and Path(given).is_dir():  # its name is its whole path
        return {args.get("name", given): given}
    return sources.named([given] if isinstance(given, str) else given, args)


def build_app(args: Mapping[str, Any]) -> Any:
    """Build the application from `args`, as `serve run` passes them from its config.

    They are `model`, one `[NAME=]MODEL` or a list; `replicas`, or Ray's `autoscaling` settings;
    `routing`; `num_cpus` and `num_gpus` for each replica; and any option of `load` or `create_app`.
    """
    args = {name: _typed(name, value) for name, value in args.items()}
    if "model" not in args:
        raise TypeError("model must be given: a Hub id, or a folder that every node has.")
    if "replicas" in args and "autoscaling" in args:
        raise ValueError("Give replicas or autoscaling, not both.")
    settings: dict[str, Any] = {"name": "ct2stream", "max_ongoing_requests": _MAX_ONGOING_REQUESTS}
    settings |= _DRAINING
    if "autoscaling" not in args:
        settings["num_replicas"] = args.get("replicas", 1)
    if "autoscaling" in args or args.get("replicas") == "auto":
        usual = {"target_ongoing_requests": _TARGET_ONGOING_REQUESTS}
        settings["autoscaling_config"] = usual | args.get("autoscaling", {})
    # Ray sets OMP_NUM_THREADS to num_cpus, and the model uses that many cores.
    settings["ray_actor_options"] = {
        "num_cpus": args.get("num_cpus", args.get("threads") or 2),
        "num_gpus": args.get("num_gpus", 0),
    }
    load_options = {"progress": False} | {name: args[name] for name in args.keys() & _LOAD_ARGS}
    # Ray does not hide the GPUs from a replica that was given none.
    if not args.get("num_gpus") and args.get("device") in (None, "auto"):
        load_options["device"] = "cpu"
    app_options = {name: args[name] for name in args.keys() & _APP_ARGS.keys() - {"name"}}
    arguments = _named(args), load_options, app_options

    alone = settings.get("num_replicas") == 1
    if args.get("routing", "load" if alone else "conversation") == "load":
        return serve.deployment(serve.ingress()(_Replica), **settings).bind(*arguments)
    by_session = {"request_router_class": _BY_SESSION}
    replicas = serve.deployment(_Replica, request_router_config=by_session, **settings)
    router = serve.deployment(
        serve.ingress()(_Router),
        name="ct2stream-router",
        max_ongoing_requests=2**20,  # it only forwards requests
        ray_actor_options={"num_cpus": 0},
        **_DRAINING,
    )
    return router.bind(replicas.bind(*arguments))
