"""The same app as a Ray Serve application, with a model in each replica."""

import os
from collections.abc import Mapping
from typing import Any

import ct2stream
from ct2stream.server.app import create_app

try:
    from ray import serve
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "This needs Ray Serve. In ct2stream's checkout, run: pip install '.[ray]'", name="ray"
    ) from error

__all__ = ["build_app"]

_APP_ARGS = {"name", "api_key", "cors_origins"}
_RAY_ARGS = {"model", "replicas", "autoscaling", "num_cpus", "num_gpus"}
# Ray's default of 5 would starve the batches. Past this, the model's own queue refuses.
_MAX_ONGOING_REQUESTS = 2048
_TARGET_ONGOING_REQUESTS = 16  # Ray's default of 2 would add a replica before any batch formed


class _Replica:
    _model: ct2stream.Model | None = None

    async def __init__(  # type: ignore[misc]  # Ray awaits it
        self, source: str, load_options: Any, app_options: dict[str, Any]
    ) -> None:
        self._model = await ct2stream.load(source, **load_options)
        options = {"name": source, "api_key": os.environ.get("CT2STREAM_API_KEY"), **app_options}
        self._ct2stream_app = create_app(self._model, **options)

    def __serve_build_asgi_app__(self) -> Any:
        return self._ct2stream_app

    async def __del__(self) -> None:
        if self._model is not None:
            await self._model.aclose()


def build_app(args: Mapping[str, Any]) -> Any:
    """Build the application from `args`, as `serve run` passes them from its config.

    They are `model`; `replicas`, or Ray's `autoscaling` settings; `num_cpus` and `num_gpus` for
    each replica; and any option of `ct2stream.load` or `create_app`.
    """
    load_args = ct2stream.LoadOptions.__annotations__.keys()
    if unknown := args.keys() - _APP_ARGS - _RAY_ARGS - load_args:
        known = ", ".join(sorted(_APP_ARGS | _RAY_ARGS))
        raise TypeError(f"Unknown argument {min(unknown)!r}. Use {known}, or an option of load.")
    if not isinstance(args.get("model"), str):
        raise TypeError("model must be given: a Hub id, or a folder that every node has.")
    if "replicas" in args and "autoscaling" in args:
        raise ValueError("Give replicas or autoscaling, not both.")
    scale: dict[str, Any]
    if "autoscaling" in args:
        usual = {"target_ongoing_requests": _TARGET_ONGOING_REQUESTS}
        scale = {"autoscaling_config": {**usual, **args["autoscaling"]}}
    else:
        scale = {"num_replicas": args.get("replicas", 1)}
    # Ray sets OMP_NUM_THREADS to num_cpus, and the model uses that many cores.
    resources = {
        "num_cpus": args.get("num_cpus", args.get("threads") or 2),
        "num_gpus": args.get("num_gpus", 0),
    }
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="ct2stream",
        max_ongoing_requests=_MAX_ONGOING_REQUESTS,
        ray_actor_options=resources,
        **scale,
    )
    return deployment.bind(
        args["model"],
        {"progress": False} | {name: args[name] for name in args.keys() & load_args},
        {name: args[name] for name in args.keys() & _APP_ARGS},
    )
