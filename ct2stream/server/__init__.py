"""OpenAI's and Anthropic's APIs as an ASGI app over a `Model`. It uses the public API alone."""

try:
    from ct2stream.server.app import create_app
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"The server needs {error.name}. In ct2stream's checkout, run: pip install '.[server]'",
        name=error.name,
    ) from error

__all__ = ["create_app"]
