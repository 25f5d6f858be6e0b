"""OpenAI's and Anthropic's APIs as an ASGI app over a `Model`. It uses the public API alone.

The app is imported on first use: the command reads batch files' requests without Starlette.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ct2stream.server.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> Any:
    if name != "create_app":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from ct2stream.server.app import create_app
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"The server needs {error.name}. Install ct2stream again with its [server] extra.",
            name=error.name,
        ) from error
    return create_app
