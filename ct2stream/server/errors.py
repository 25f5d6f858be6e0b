"""Failures, in the shape that OpenAI's clients read."""

import json
from typing import Any

from starlette.responses import Response

import ct2stream


def to_json(value: Any) -> bytes:
    """ASCII only: some clients split lines at U+2028, or decode each packet by itself."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode("ascii")


def json_response(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    @classmethod
    def of(cls, error: ct2stream.Error, prompt_field: str) -> "ApiError":
        match error:
            case ct2stream.ContextLengthError():
                return cls(str(error), prompt_field, code="context_length_exceeded")
            case ct2stream.PromptError():
                return cls(str(error), prompt_field)
            case ct2stream.OverloadedError():
                return cls(str(error), status=429, code="overloaded")
            case ct2stream.ClosedError():
                message = "The server is shutting down. Try again shortly."
                return cls(message, status=503, code="shutting_down")
        return cls(str(error), status=500)

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {
                "message": str(self)[:2000],
                "type": "rate_limit_error" if self.status == 429 else kind,
                "param": self.param,
                "code": self.code,
            }
        }

    def response(self) -> Response:
        response = json_response(self.body(), self.status)
        if self.status in (429, 503):
            response.headers["Retry-After"] = "1"
        elif self.status == 401:
            response.headers["WWW-Authenticate"] = "Bearer"
        return response
