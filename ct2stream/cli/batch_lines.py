"""A line of OpenAI's batch format, which is read as the server would read its request."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ct2stream
from ct2stream.server.errors import ApiError
from ct2stream.server.generation import Generation
from ct2stream.server.protocols.choice_requests import ChatRequest, CompletionRequest
from ct2stream.server.protocols.response_request import ResponseRequest
from ct2stream.server.site import Site, Skipped

_ROUTES: dict[str, type[Generation]] = {
    "/chat/completions": ChatRequest,
    "/completions": CompletionRequest,
    "/responses": ResponseRequest,
}


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        raise ValueError(str(error)) from None


def library_options(options: dict[str, Any]) -> dict[str, Any]:
    """Convert the few options that an ordinary entry may write in OpenAI's way."""
    names = ["max_completion_tokens", "response_format", "prediction"]
    if type(options.get("logprobs")) is int:
        names.append("logprobs")
    theirs = {name: value for name, value in options.items() if name in names}
    with _as_value_error():
        read = CompletionRequest.parse({"prompt": "", **theirs}).options() if theirs else {}
    return {name: value for name, value in options.items() if name not in names} | read


def _kind_of(url: Any, fields: dict[str, Any]) -> type[Generation]:
    for path, kind in _ROUTES.items():
        if str(url).strip().rstrip("/").endswith(path) if url else kind.prompt_field in fields:
            return kind
    raise ValueError("Its url must be /v1/chat/completions, /v1/completions or /v1/responses.")


class BodyReader:
    def __init__(self, model: ct2stream.Model) -> None:
        self._site = Site(model, "", {}, {}, None, False, Skipped())

    def read(self, url: Any, fields: dict[str, Any]) -> tuple[bool, Any, dict[str, Any]]:
        """Return (is_chat, prompt, options), or raise ValueError for a bad request."""
        with _as_value_error():
            body = _kind_of(url, fields).parse(fields)
            is_chat, prompts, arguments, n = body.call(self._site)
            arguments |= body.options()
        if isinstance(body, CompletionRequest) and (field := body.about_prompt):
            raise ValueError(f"{field} is not supported in a file. Use `ct2stream serve` for it.")
        if n * len(prompts) != 1:
            raise ValueError("It must have one prompt, and n must be 1. Repeat the line for more.")
        for name in body.unknown():
            self._site.skip("the field", name)
        # The command's flags take the place of the protocol's defaults.
        unset = {"tool_choice", "parallel_tool_calls"} - body.model_fields_set
        if not arguments.get("template_args"):
            unset.add("template_args")
        given = {k: v for k, v in arguments.items() if v is not None and k not in unset}
        return is_chat, prompts[0], given
