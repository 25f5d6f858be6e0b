"""What the bodies of all protocols share: how they are checked, and the library's options."""

import functools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, get_type_hints

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

import ct2stream
from ct2stream.server.catalog import Task
from ct2stream.server.errors import ApiError, Json

# Fields that we know and cannot honour: the values that ask for nothing, and what to do instead.
# A protocol that can honour one declares it.
Refusals = Mapping[str, tuple[tuple[Any, ...], str]]
_OMIT = "Leave it out."
_ONLY_TEXT = "This server reads only text."
_NO_BEAMS = "Replies are streamed, which beam search cannot do. Send n for several."
REFUSED: Refusals = {
    "tools": (([],), "Tools need a conversation: use /v1/chat/completions."),
    "tool_choice": (("none", "auto"), _OMIT),
    "functions": (([],), "Send tools."),
    "function_call": (("none", "auto"), "Send tool_choice."),
    "modalities": ((["text"],), "This server makes only text."),
    "audio": ((), "This server makes only text."),
    "moderation": ((), "This server moderates nothing."),
    "store": ((False,), "This server stores nothing."),
    "echo": ((False,), _OMIT),
    "suffix": (("",), "Filling in the middle needs /v1/completions."),
    # From other servers' extensions.
    "chat_template": ((), "Only the server can set it, with --chat-template."),
    "continue_final_message": ((False,), _OMIT),
    "add_generation_prompt": ((True,), _OMIT),
    "bad_words": (([],), "Send logit_bias."),
    "allowed_token_ids": ((), "Send choices or a regex."),
    "truncate_prompt_tokens": ((), "Send truncate, which fits the prompt to the context."),
    "mirostat": ((0,), "Sample with top_p, top_k or min_p."),
    "typical_p": ((1,), "Sample with top_p, top_k or min_p."),
    "length_penalty": ((1,), _OMIT),
    "use_beam_search": ((False,), _NO_BEAMS),
    **dict.fromkeys(["num_beams", "beam_size", "beam_width"], ((1,), _NO_BEAMS)),
    **dict.fromkeys(["num_return_sequences", "num_hypotheses"], ((1,), "Send n.")),
    **dict.fromkeys(["max_new_tokens", "max_length", "num_predict"], ((), "Send max_tokens.")),
    **dict.fromkeys(["min_new_tokens", "min_length"], ((0,), "Send min_tokens.")),
    **dict.fromkeys(["input_prefix", "input_suffix"], (("",), "Send prompt and suffix.")),
    **dict.fromkeys(["images", "image_data", "prompt_embeds"], (([],), _ONLY_TEXT)),
    **dict.fromkeys(["lora", "logits_processors"], (([],), _OMIT)),
    "do_sample": ((True,), "Send temperature: 0."),
    "stop_sequences": (([],), "Send stop."),
    "format": (("",), "Send response_format."),
    "include_stop_str_in_output": ((False,), _OMIT),
    "prompt_logprobs": ((), _OMIT),
}


@dataclass(frozen=True)
class Means:
    """Marks a field as another name of one of the library's options."""

    option: str


def _fail_fast(schema: Any) -> None:
    """Stop at a list's first bad item: to describe thousands would hold the GIL for a second."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for key, part in schema.items() if key not in ("default", "metadata")]
    for part in schema if isinstance(schema, list | tuple) else ():
        _fail_fast(part)


class Part(pydantic.BaseModel):
    """An object in a request. Nothing is coerced, and a null is a field left out."""

    model_config = pydantic.ConfigDict(strict=True, extra="allow")

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        _fail_fast(schema := handler(source))
        return schema

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("Input should be an object")
        return {name: value for name, value in data.items() if value is not None}

    def unknown(self) -> Iterator[str]:
        """The fields that were sent and mean nothing here."""
        yield from self.model_extra or ()
        for name in self.model_fields_set:
            if isinstance(part := self.__dict__.get(name), Part):
                yield from (f"{name}.{inner}" for inner in part.unknown())


class Body(Part):
    """A whole request."""

    refused: ClassVar[Refusals] = REFUSED
    prompt_field: ClassVar[str]
    task: ClassVar[Task] = "generate"

    model: Any = None
    # Labels and hints, which change no reply.
    user: Any = None
    metadata: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @classmethod
    def parse(cls, data: Json) -> Self:
        try:
            body = cls.model_validate(data)
        except pydantic.ValidationError as error:
            raise _explained(error, data) from None
        for name, value in (body.model_extra or {}).items():
            if name in cls.refused and value not in cls.refused[name][0]:
                raise ApiError.unsupported(name, cls.refused[name][1])
        return body

    def unknown(self) -> Iterator[str]:
        return (name for name in super().unknown() if name not in self.refused)

    def blame(self, error: Exception) -> str | None:
        """The field that one of the library's errors is about."""
        return self.prompt_field if isinstance(error, ct2stream.Error) else None


def _explained(error: pydantic.ValidationError, data: Json) -> ApiError:
    """Of the complaints that a union makes, the one that got furthest is about what was meant."""
    complaints: dict[tuple[str, ...], list[str]] = {}
    for complaint in error.errors(include_url=False):
        path: list[str] = []
        value: Any = data
        for step in complaint["loc"]:  # the names of a union's members are among them
            is_index = isinstance(value, list) and isinstance(step, int) and step < len(value)
            if is_index or (isinstance(value, dict) and step in value):
                value = value[step]
                path.append(str(step))
        if complaint["type"] == "missing" and path[-1:] != [str(complaint["loc"][-1])]:
            path.append(str(complaint["loc"][-1]))
        message = complaint["msg"].removeprefix("Value error, ")
        if complaint["type"] == "union_tag_invalid":
            tag, known = complaint["ctx"]["tag"][:80], complaint["ctx"]["expected_tags"]
            known = known.removesuffix(", 'hosted'")  # our own name for the tools that are skipped
            message = f"The type {tag!r} is not supported here. Leave it out, or use one of {known}"
        elif complaint["type"] == "union_tag_not_found":
            message = "It needs a type"
        complaints.setdefault(tuple(path), []).append(message)
    where = max(complaints, key=len)
    reasons = ", or ".join(dict.fromkeys(complaints[where])).replace("or Input should be", "or")
    reasons = reasons.replace("an instance of Sequence", "a valid list")
    return ApiError(f"{'.'.join(where) or 'The body'}: {reasons}.", where[0] if where else None)


def _from_json_text(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("It nests too deep") from None


def _seed(seed: int) -> int | None:
    return None if seed == -1 else seed % 2**64


def unlimited(count: int) -> int:
    """llama.cpp's -1. The library ends a reply where the context does."""
    return 2**31 - 1 if count == -1 else count


def _not_ahead(priority: int) -> int:
    if priority < 0:
        raise ValueError("It cannot be negative: a client may not jump the queue")
    return priority


class TextPart(Part):
    text: str


class Prediction(Part):
    type: Any = None
    content: str | list[TextPart]


def _predicted(value: str | Prediction) -> str:
    content = value if isinstance(value, str) else value.content
    return content if isinstance(content, str) else "".join(part.text for part in content)


Schema = Annotated[Json, BeforeValidator(_from_json_text)]
# How JSON, or other servers' habits, make an option differ from the library's own.
_ON_THE_WIRE: dict[str, Any] = {
    "seed": Annotated[int, AfterValidator(_seed)],
    "top_k": Annotated[int, AfterValidator(lambda k: 0 if k == -1 else k)],
    "max_tokens": Annotated[int, AfterValidator(unlimited)],
    "priority": Annotated[int, AfterValidator(_not_ahead)],
    "prediction": Annotated[str | Prediction, AfterValidator(_predicted)],
    "logit_bias": dict[Annotated[int, Field(strict=False)], float],
    "json_schema": Schema,
    "grammar": Annotated[str, AfterValidator(lambda text: text or None)],
}
# Each protocol has its own way to ask for these, and to give them.
LOGPROBS = ("logprobs", "top_logprobs")
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
_TOOL_FIELDS = {"tool": "tools", "tools": "tools", "tool_choice": "tool_choice"}

if TYPE_CHECKING:

    class _Options(Body):
        cache_salt: str | None

else:
    _Options = pydantic.create_model(
        "Options",
        __base__=Body,
        **{
            name: (_ON_THE_WIRE.get(name, kind) | None, None)
            for name, kind in get_type_hints(ct2stream.Options).items()
            if name not in LOGPROBS
        },
    )


class Generation(_Options):
    """A request for a reply. It takes every option of the library under the library's name."""

    stream: bool = False

    @classmethod
    @functools.cache
    def _meanings(cls) -> dict[str, str]:
        """The option that each field sets. Of two fields for one option, the later wins."""
        names = ct2stream.Options.__annotations__.keys() - LOGPROBS
        own = {name: name for name in cls.model_fields if name in names}
        return own | {
            name: mark.option
            for name, field in cls.model_fields.items()
            for mark in field.metadata
            if isinstance(mark, Means)
        }

    def given(self) -> Iterator[tuple[str, str, Any]]:
        """(field, option, value) for what was sent. Protocols add what they spell otherwise."""
        for name, option in self._meanings().items():
            yield name, option, getattr(self, name)

    def options(self) -> Json:
        options: Json = {}
        constraint: str | None = None
        for name, option, value in self.given():
            if value is None:
                continue
            if option in CONSTRAINTS:
                if constraint is not None:
                    raise ApiError(f"{name} and {constraint} both shape the reply. Send one.", name)
                constraint = name
            options[option] = value
        if options.get("top_p") == 0:  # only the likeliest token is left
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
        if isinstance(error, ct2stream.Error):
            return self.prompt_field
        # The library's TypeErrors and ValueErrors name the argument before any other.
        for word in re.findall(r"\w+", str(error).lower()):
            if field := _TOOL_FIELDS.get(word) or self._field_of(word):
                return field
        return None
