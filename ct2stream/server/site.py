"""A site is one served model, together with the server's settings for it, such as defaults."""

import functools
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ct2stream
from ct2stream.server.body import Body
from ct2stream.server.errors import ApiError, Json

LANGUAGES = ("source_lang", "target_lang")
_MOST_SKIPPED = 256
# Claude Code starts its system prompt with this line. It changes, which defeats the prefix cache.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:(?:[ \t]*[\w.-]+=[^\s;]*;?)*\s*")
_EFFORTS = ("none", "auto", "minimal", "low", "medium", "high", "xhigh", "max")
_GREETING = [{"role": "user", "content": "Hi"}]
# The variables through which templates are told to reason, with a value for off and one for on.
_REASONING_VARIABLES = {
    "enable_thinking": (False, True),
    "thinking": (False, True),
    "reasoning_effort": ("low", "high"),
}


class Skipped:
    """Logs a warning the first time that a field or a tool in a request is ignored."""

    def __init__(self) -> None:
        self._names: set[str] = set()

    def __call__(self, kind: str, name: str, reason: str = "") -> None:
        if name[:80] not in self._names and len(self._names) < _MOST_SKIPPED:
            self._names.add(name[:80])
            line = "Ignoring %s %a, here and in later requests.%s"
            logging.getLogger("ct2stream.server").warning(
                line, kind, name[:80], reason and f" {reason}"
            )


@dataclass
class EncoderSite:
    model: ct2stream.Encoder
    name: str
    observe: Callable[[tuple[int, float] | ct2stream.Error], None]  # takes (tokens, seconds)
    truncate: bool  # the default for requests


@dataclass
class Site:
    model: ct2stream.Model
    name: str
    defaults: Mapping[str, Any]
    languages: Mapping[str, Any]  # the defaults for /translate
    system: str | None
    separate_reasoning: bool
    skip: Skipped

    def with_defaults(self, options: Json) -> Json:
        merged = {**self.defaults, **options}
        if "max_tokens" in self.defaults and "max_tokens" not in options:
            merged["max_tokens"] = max(merged["max_tokens"], merged.get("min_tokens", 0))
        return merged

    def with_system(self, messages: list[Json]) -> list[Json]:
        """Drop any billing header, and add the default system prompt if there is no other."""
        for place, message in enumerate(messages):
            if message["role"] not in ("system", "developer"):
                break
            content = _unbilled(message["content"])
            if content or content == message["content"]:
                return [{**message, "content": content}, *messages[place + 1 :]]
        else:
            return []
        messages = messages[place:]
        if self.system is None:
            return messages
        return [{"role": "system", "content": self.system}, *messages]

    def reasoning_args(self, effort: str | None, param: str) -> Json:
        """The template's arguments for a reasoning effort. `param` is the field that gave it."""
        if effort is None:
            return {}
        if effort not in _EFFORTS:
            self.skip("the field", param, "This server does not know that reasoning effort.")
            return {}
        variables = self._reasoning_variables
        if variables is None and effort != "none":
            self.skip("the field", param, "This model's template has no reasoning to turn on.")
        args: Json = dict.fromkeys(variables or (), effort != "none")
        if args.pop("reasoning_effort", None) is not None and effort != "auto":
            args["reasoning_effort"] = "low" if effort == "none" else effort
        return args

    @functools.cached_property
    def _reasoning_variables(self) -> list[str] | None:
        """The variables that the template uses. It is [] if it always reasons, None if never."""

        def render(**args: Any) -> str:
            with suppress(ct2stream.PromptError):
                return self.model.render_prompt(_GREETING, template_args=args)
            return ""

        variables = [
            name
            for name, (off, on) in _REASONING_VARIABLES.items()
            if render(**{name: off}) != render(**{name: on})
        ]
        return variables if variables or render().rstrip().endswith("<think>") else None

    def skip_tool(self, kind: str) -> None:
        self.skip("the tool", kind, "This server runs no tools.")


def _unbilled(content: Any) -> Any:
    match content:
        case str():
            return _BILLING_HEADER.sub("", content)
        case [{"text": str(text)} as part, *rest] if _BILLING_HEADER.match(text):
            text = _unbilled(text)
            return [{**part, "text": text}, *rest] if text else rest
    return content


@contextmanager
def blaming(body: Body) -> Iterator[None]:
    """Turn the errors of a library call into an ApiError that names the field at fault."""
    try:
        yield
    except ct2stream.Error as error:
        raise ApiError.of(error, body.blame(error)) from None
    except (TypeError, ValueError) as error:
        field, message = body.blame(error), str(error)
        # The library uses its own name for an option, which may not be the name that was sent.
        if field and field not in message:
            message = f"{field}: {message}"
        raise ApiError(message, field) from None
