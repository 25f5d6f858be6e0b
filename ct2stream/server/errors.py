"""Errors, in the formats of OpenAI, Anthropic and LibreTranslate."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import ct2stream

# The command parses batch files without Starlette, so only the methods that respond import it.
if TYPE_CHECKING:
    from starlette.responses import Response

Json = dict[str, Any]
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:2000])
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: ct2stream.Error, param: str | None = None) -> "ApiError":
        """Convert a library error. `param` is the field to blame if the request is at fault."""
        from ct2stream.sse import status_of

        message, status, code = str(error), status_of(error), None
        match error:
            case ct2stream.ContextLengthError():
                code = "context_length_exceeded"
            case ct2stream.OverloadedError():
                code = "overloaded"
            case ct2stream.ClosedError():
                message, code = "The server is shutting down. Try again shortly.", "shutting_down"
        return cls(message, param if status == 400 else None, status=status, code=code)

    @classmethod
    def unsupported(cls, param: str, advice: str = "Leave it out.") -> "ApiError":
        message = f"{param} is not supported as given. {advice}"
        return cls(message, param, code="unsupported_parameter")

    def for_openai(self) -> Json:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {
                "message": str(self),
                "type": "rate_limit_error" if self.status == 429 else kind,
                "param": self.param,
                "code": self.code,
            }
        }

    def for_anthropic(self) -> Json:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def for_route(self, scope: Mapping[str, Any]) -> Json:
        if route_path(scope) in ("/translate", "/languages"):  # LibreTranslate's format
            return {"error": str(self)}
        return self.for_anthropic() if is_anthropic(scope) else self.for_openai()

    def response(self, scope: Mapping[str, Any]) -> "Response":
        from ct2stream.sse import json_response

        response = json_response(self.for_route(scope), self.status)
        if self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response


def route_path(scope: Mapping[str, Any]) -> str:
    """The path within this app, wherever it is mounted."""
    return str(scope["path"]).removeprefix(scope.get("root_path", ""))


def is_anthropic(scope: Mapping[str, Any]) -> bool:
    return route_path(scope).startswith("/v1/messages")
