"""One entry in a file of prompts, and how it is read from a JSON value."""

import difflib
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ct2stream.cli.arguments import REQUEST_OPTIONS, SAMPLING, conversation
from ct2stream.cli.template import Template
from ct2stream.server.names import letters

_OPTIONS = {*REQUEST_OPTIONS, "system", "max_completion_tokens", "response_format", "n"}
_OPTIONS -= {"request_id"}  # In a file, this key is the user's data, and is copied to the result.
_KEYS = {*_OPTIONS, "prompt", "messages", "id", "custom_id", "method", "url", "body"}
# Other libraries' options are errors. Treating one as the user's data would silently ignore it.
_FOREIGN = {
    "chat_template_kwargs": "template_args",
    "do_sample": "temperature",
    "functions": "tools",
    "max_length": "max_tokens",
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "temp": "temperature",
}
_NEAR = 0.81  # At this similarity "max_token" is a typo, but "tokens" and "topic" are data.
_NUMBERS = {name: kind for name, (kind, _) in SAMPLING.items() if kind is int or kind is float}
# Fields of OpenAI's requests that change nothing in a reply.
_IGNORED = {"model", "user", "metadata", "store", "stream", "stream_options", "service_tier"}


@dataclass(slots=True)
class FileEntry:
    place: dict[str, int]  # its line in the file, or its index in the array
    prompt: Any = None
    is_chat: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # the user's own keys, for the output
    problem: str | None = None
    # The url and body of a line in OpenAI's batch format. Its reply depends only on these.
    request: tuple[Any, dict[str, Any]] | None = None

    @property
    def where(self) -> str:
        return " ".join(f"{unit} {number}" for unit, number in self.place.items())

    def fill_from_template(self, template: Template, value: Any) -> None:
        """The keys that the template names are data, whatever they are called."""
        self.extra = fields = value if isinstance(value, dict) else {"prompt": value}
        prompt, used = template.fill(fields), template.find(fields).values()
        rest = {key: fields[key] for key in fields if key not in used}
        if not _respell(rest).keys().isdisjoint(["prompt", "messages"]):
            raise ValueError("It has a prompt of its own, which --template does not name.")
        try:
            self.fill(rest | {"prompt": prompt})
        finally:
            self.extra |= {key: fields[key] for key in used}

    def fill(self, value: Any) -> None:
        """A bad value raises ValueError after `extra` is set, so that its record keeps its id."""
        if isinstance(value, list) and value and isinstance(value[0], dict):
            value = {"messages": value}
        fields = _respell(value) if isinstance(value, dict) else {"prompt": value}
        if isinstance(fields.get("body"), dict) and fields.keys().isdisjoint(
            ["prompt", "messages"]
        ):
            self.extra = {k: v for k, v in fields.items() if k not in ("method", "url", "body")}
            body = _respell(fields["body"])
            body = {name: _coerce(name, v) for name, v in body.items() if name not in _IGNORED}
            self.request = fields.get("url"), body
            fields = dict(body)  # The rest serves only the fingerprint and the prompt's column.
            if "input" in fields:
                fields["prompt"] = fields.pop("input")
        else:
            asked = {"prompt", "messages", *_OPTIONS}
            self.extra = {k: v for k, v in fields.items() if k not in asked}
            fields = {k: v for k, v in fields.items() if k in asked}
        for key in self.extra:
            _refuse_near_miss(key)

        fields = {k: v for k, v in fields.items() if v is not None}
        self.is_chat = "messages" in fields
        if self.is_chat == ("prompt" in fields) or not isinstance(value, str | dict):
            raise ValueError(
                'It must be a string, or an object with either "prompt" or "messages".'
            )
        self.prompt = fields.pop("messages" if self.is_chat else "prompt")
        if "system" in fields:
            self.prompt, self.is_chat = conversation(fields.pop("system"), self.prompt), True
        options = {name: _coerce(name, value) for name, value in fields.items()}
        if options.pop("n", 1) != 1:
            raise ValueError("n must be 1. For several replies, repeat the prompt.")
        self.options = options


_SPELLINGS = {letters(key): key for key in _KEYS}
_MEANINGS = {letters(key): _FOREIGN.get(key, key) for key in [*_OPTIONS, *_FOREIGN]}


def is_option(key: str) -> bool:
    return letters(key) in _MEANINGS


def _respell(fields: dict[str, Any]) -> dict[str, Any]:
    """Rename keys such as "Prompt" and "maxTokens", unless the exact spelling is there too."""
    respelled = {}
    for key, value in fields.items():
        ours = _SPELLINGS.get(letters(key), key) if key[:1] != "_" else key
        respelled[key if ours in fields or ours in respelled else ours] = value
    return respelled


def _refuse_near_miss(key: str) -> None:
    if close := difflib.get_close_matches(letters(key), _MEANINGS, 1, _NEAR):
        raise ValueError(
            f"Unknown option {key!r}: did you mean {_MEANINGS[close[0]]}? If it is your own data, "
            'put it under "metadata".'
        )


def _coerce(name: str, value: Any) -> Any:
    if isinstance(value, str) and name in _NUMBERS:  # JSON that came from CSV quotes its numbers.
        with suppress(ValueError):
            value = _NUMBERS[name](value)
    # A data frame writes 20 as 20.0 when its column has gaps.
    return int(value) if isinstance(value, float) and value.is_integer() else value
