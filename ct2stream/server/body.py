"""The base classes of request bodies, which validate fields and refuse unsupported ones."""

import difflib
import functools
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, ClassVar, Self

import pydantic

import ct2stream
from ct2stream.server.catalog import Task
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.names import letters

# Fields that are known but unsupported. Each has the values that are accepted because they have no
# effect, and advice for any other value. A protocol that supports such a field declares it.
Refusals = Mapping[str, tuple[tuple[Any, ...], str]]
_OMIT = "Leave it out."
_IN_COMPLETIONS = "It works only in /v1/completions."
_ONLY_TEXT = "This server reads only text."
_NO_BEAMS = "Replies are streamed, which beam search cannot do. For several, send n."
REFUSED: Refusals = {
    "tools": (([],), "Tools need a conversation: use /v1/chat/completions."),
    "tool_choice": (("none", "auto"), _OMIT),
    "functions": (([],), "Send tools."),
    "function_call": (("none", "auto"), "Send tool_choice."),
    "modalities": ((["text"],), "This server generates only text."),
    "audio": ((), "This server generates only text."),
    "moderation": ((), "This server has no moderation."),
    "store": ((False,), "This server stores nothing."),
    "echo": ((False,), _IN_COMPLETIONS),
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
    "prompt_logprobs": ((), _IN_COMPLETIONS),
}
# These do not affect a reply, so a misspelling of one is not refused.
_LABELS = ("model", "user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key")
_NEAR = 0.88  # "max_token" is a typo, but "reasoning_format" is not one for "reasoning_effort"
_MOST_COMPARED = 64  # unknown fields of one object that are checked for typos, which is slow


def _fail_fast(schema: Any) -> None:
    """Stop at a list's first bad item. Describing thousands would hold the GIL for a second."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for key, part in schema.items() if key not in ("default", "metadata")]
    for part in schema if isinstance(schema, list | tuple) else ():
        _fail_fast(part)


class BodyPart(pydantic.BaseModel):
    """An object in a request. Nothing is coerced, and a null counts as a missing field."""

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
        """The names of the fields that were sent but are not declared."""
        for path, part in self._parts():
            yield from (path + name for name in part.model_extra or ())

    def _parts(self, path: str = "") -> Iterator[tuple[str, "BodyPart"]]:
        """This object and those nested in it, with their paths. Objects in lists are left out."""
        yield path, self
        for name in self.model_fields_set:
            if isinstance(part := self.__dict__.get(name), BodyPart):
                yield from part._parts(f"{path}{name}.")

    @classmethod
    @functools.lru_cache(1024)
    def _meant(cls, name: str) -> str | None:
        """The known field of which `name` is a misspelling, if there is one."""
        known = (field.alias or own for own, field in cls.model_fields.items())
        by_letters = {letters(own): own for own in known if own not in _LABELS}
        close = difflib.get_close_matches(letters(name), by_letters, 1, _NEAR)
        return by_letters[close[0]] if close else None


class Body(BodyPart):
    """A whole request."""

    refused: ClassVar[Refusals] = REFUSED
    prompt_field: ClassVar[str]  # the field to blame for a bad prompt
    task: ClassVar[Task] = "generate"

    model: Any = None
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
        for path, part in body._parts():
            for name in islice(part.model_extra or (), _MOST_COMPARED):
                if path + name not in cls.refused and (meant := part._meant(name[:80])):
                    raise ApiError.unsupported(path + name[:80], f"Did you mean {path}{meant}?")
        return body

    def unknown(self) -> Iterator[str]:
        return (name for name in super().unknown() if name not in self.refused)

    def blame(self, error: Exception) -> str | None:
        """The field that one of the library's errors is about."""
        if argument := getattr(error, "argument", None):
            return self.field_for(argument)
        return self.prompt_field if isinstance(error, ct2stream.Error) else None

    def field_for(self, argument: str) -> str | None:
        """The field in which one of the library's arguments was sent."""
        return argument if argument in type(self).model_fields else None


def _explained(error: pydantic.ValidationError, data: Json) -> ApiError:
    """Report the deepest error. In a union, that one is about the member that the client meant."""
    complaints: dict[tuple[str, ...], list[str]] = {}
    for complaint in error.errors(include_url=False):
        path: list[str] = []
        value: Any = data
        for step in complaint["loc"]:  # skip the steps that only name a member of a union
            is_index = isinstance(value, list) and isinstance(step, int) and step < len(value)
            if is_index or (isinstance(value, dict) and step in value):
                value = value[step]
                path.append(str(step))
        if complaint["type"] == "missing" and path[-1:] != [str(complaint["loc"][-1])]:
            path.append(str(complaint["loc"][-1]))
        message = complaint["msg"].removeprefix("Value error, ")
        if complaint["type"] == "union_tag_invalid":
            tag, known = complaint["ctx"]["tag"][:80], complaint["ctx"]["expected_tags"]
            known = known.removesuffix(", 'hosted'")  # that tag is internal to this server
            message = f"The type {tag!r} is not supported here. Leave it out, or use one of {known}"
        elif complaint["type"] == "union_tag_not_found":
            message = "It needs a type"
        complaints.setdefault(tuple(path), []).append(message)
    where = max(complaints, key=len)
    reasons = ", or ".join(dict.fromkeys(complaints[where])).replace("or Input should be", "or")
    reasons = reasons.replace("an instance of Sequence", "a valid list")
    return ApiError(f"{'.'.join(where) or 'The body'}: {reasons}.", where[0] if where else None)


class TextPart(BodyPart):
    text: str
