"""The base class of requests for a reply. It takes the library's options and their aliases."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, get_type_hints

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

import ct2stream
from ct2stream.server.body import REFUSED, Body, BodyPart, Refusals, TextPart
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.site import Site

_IN_CHAT = "It works in /v1/chat/completions."
_STATELESS = "This server stores nothing, so send the whole conversation."
_SYSTEM = "In a conversation, send a message with the role system."
_SCHEMA = (
    "Send response_format in chat completions, text.format in Responses, and output_config.format "
    "in Messages."
)
# Fields of another protocol or another server. A protocol refuses those that it does not declare.
ELSEWHERE: Refusals = {
    **REFUSED,
    **dict.fromkeys(["system", "system_prompt", "instructions"], (("",), _SYSTEM)),
    **dict.fromkeys(["messages", "input", "prompt"], ((), "It belongs to another route.")),
    **dict.fromkeys(["previous_response_id", "conversation"], ((), _STATELESS)),
    **dict.fromkeys(
        ["response_format", "text", "output_config", "output_format", "schema", "response_schema"],
        (({},), _SCHEMA),
    ),
    **dict.fromkeys(["n", "best_of"], ((1,), _IN_CHAT)),
    **dict.fromkeys(["logprobs", "top_logprobs"], ((False,), _IN_CHAT)),
    **dict.fromkeys(["enable_thinking", "thinking"], ((False,), _IN_CHAT)),
    **dict.fromkeys(["reasoning", "chat_template_kwargs"], (({},), _IN_CHAT)),
    "template_args": (({},), "In a conversation, send it or chat_template_kwargs, not both."),
    "reasoning_effort": (("none",), _IN_CHAT),
    "think": ((), "In a conversation, send reasoning_effort."),
    "structured_outputs": (({},), _IN_CHAT),
    "parallel_tool_calls": ((True,), "In Messages, send tool_choice.disable_parallel_tool_use."),
    "truncate": ((), 'Send truncation: "auto".'),
    "truncation": (("disabled",), "Send truncate."),
    "random_seed": ((), "Send seed."),
    "streaming": ((False,), "Send stream."),
    "temp": ((), "Send temperature."),
    **dict.fromkeys(
        ["options", "parameters", "extra_body", "generation_config", "generationConfig"],
        (({},), "Put its fields at the top of the body."),
    ),
}


class ModelCall(NamedTuple):
    """The call of `chat` or `generate` that a request stands for, without its options."""

    is_chat: bool
    prompts: list[Any]
    arguments: Json
    n: int = 1  # replies to each prompt


def _from_json_text(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("It is nested too deeply") from None


def _seed(seed: int) -> int | None:
    return None if seed == -1 else seed % 2**64


def _unlimited(count: int) -> int:
    """As in llama.cpp, -1 means no limit. The library still stops at the end of the context."""
    return 2**31 - 1 if count == -1 else count


def _not_ahead(priority: int) -> int:
    if priority < 0:
        raise ValueError("It cannot be negative: a client may not jump the queue")
    return priority


class Prediction(BodyPart):
    type: Any = None
    content: str | list[TextPart]


def _predicted(value: str | Prediction) -> str:
    content = value if isinstance(value, str) else value.content
    return content if isinstance(content, str) else "".join(part.text for part in content)


Schema = Annotated[Json, BeforeValidator(_from_json_text)]
# Options whose type in a request differs from the library's, because of JSON or of other servers.
_ON_THE_WIRE: dict[str, Any] = {
    "seed": Annotated[int, AfterValidator(_seed)],
    "top_k": Annotated[int, AfterValidator(lambda k: 0 if k == -1 else k)],
    "max_tokens": Annotated[int, AfterValidator(_unlimited)],
    "priority": Annotated[int, AfterValidator(_not_ahead)],
    "prediction": Annotated[str | Prediction, AfterValidator(_predicted)],
    "logit_bias": dict[Annotated[int, Field(strict=False)], float],
    "json_schema": Schema,
    "choices": list[Any],
    "grammar": Annotated[str, AfterValidator(lambda text: text or None)],
}
# Each protocol has its own fields for log-probs.
LOGPROBS = ("logprobs", "top_logprobs")
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
_TYPES = get_type_hints(ct2stream.Options) | _ON_THE_WIRE
# The option that each field sets. If two fields set the same option, the later one here wins.
_OPTION_OF = {name: name for name in _TYPES if name not in LOGPROBS} | {
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "choices",
    "guided_grammar": "grammar",
    "repeat_penalty": "repetition_penalty",
    "n_predict": "max_tokens",
    "max_output_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
}

if TYPE_CHECKING:

    class _Options(Body):
        cache_salt: str | None
        request_id: str | None

else:
    _fields = {name: (_TYPES[option] | None, None) for name, option in _OPTION_OF.items()}
    _Options = pydantic.create_model("Options", __base__=Body, **_fields)


class Generation(_Options):
    """A request for a reply. It has a field for each name in `_OPTION_OF`."""

    refused = ELSEWHERE

    stream: bool = False

    def call(self, site: Site) -> ModelCall:
        raise NotImplementedError

    def given(self) -> Iterator[tuple[str, str, Any]]:
        """(field, option, value or None) for each field that sets an option. Protocols add more."""
        for name, option in _OPTION_OF.items():
            yield name, option, getattr(self, name)

    def options(self) -> Json:
        options: Json = {}
        constraint: str | None = None
        for name, option, value in self.given():
            if value is None:
                continue
            if option in CONSTRAINTS:
                if constraint is not None:
                    raise ApiError(
                        f"{name} and {constraint} both constrain the reply. Send one.", name
                    )
                constraint = name
            options[option] = value
        if options.get("top_p") == 0:  # the library refuses 0, which means greedy decoding
            options.update(top_p=None, top_k=1)
        return options

    def constraint_field(self) -> str | None:
        return self._field_of(*CONSTRAINTS)

    def _field_of(self, *options: str) -> str | None:
        sent = [n for n, option, value in self.given() if option in options and value is not None]
        return sent[-1] if sent else None

    def blame(self, error: Exception) -> str | None:
        if isinstance(error, ct2stream.ConstraintError):
            return self.constraint_field() or "tools"
        return super().blame(error)

    def field_for(self, argument: str) -> str | None:
        return self._field_of(argument) or super().field_for(argument)
