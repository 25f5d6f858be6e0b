"""OpenAI's and Anthropic's APIs as an ASGI app. It uses only the library's public API.

The app is imported on first use, so that the command can parse batch files without Starlette.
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
