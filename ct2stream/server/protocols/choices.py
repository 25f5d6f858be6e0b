"""What OpenAI's completions and chat completions share: numbered choices, in one envelope."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Annotated, Any, Literal, TypeVar

import anyio
from pydantic import AfterValidator, Field

import ct2stream
from ct2stream.server.body import Generation, Means, Part, Schema, unlimited
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.exchange import Exchange
from ct2stream.sse import event, to_json

MAX_N = 16
ANY_OBJECT = {"type": "object"}


class StreamOptions(Part):
    include_usage: bool = False


class NamedSchema(Part):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    definition: Json = Field(default=ANY_OBJECT, alias="schema")


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: Json | None = Field(None, alias="schema")  # as llama.cpp takes it

    def wanted(self) -> Json | None:
        if self.type == "text":
            return None
        if self.json_schema is not None:
            return self.json_schema.definition
        if self.type == "json_schema" and self.definition is None:
            raise ApiError("response_format needs json_schema.schema.", "response_format")
        return ANY_OBJECT if self.definition is None else self.definition


class StructuredOutputs(Part):
    """vLLM's."""

    definition: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


def _at_least_one(count: int) -> int:
    if count < 1:
        raise ValueError("It must be 1 or more, or -1 for no limit")
    return count


Limit = Annotated[int, AfterValidator(unlimited), AfterValidator(_at_least_one)]


class ChoicesBody(Generation):
    n: int = Field(1, ge=1, le=MAX_N)
    best_of: int | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # Other servers' names for our options.
    guided_json: Annotated[Schema | None, Means("json_schema")] = None
    guided_regex: Annotated[str | None, Means("regex")] = None
    guided_choice: Annotated[list[str] | None, Means("choices")] = None
    guided_grammar: Annotated[str | None, Means("grammar")] = None
    repeat_penalty: Annotated[float | None, Means("repetition_penalty")] = None
    n_predict: Annotated[Limit | None, Means("max_tokens")] = None
    max_completion_tokens: Annotated[Limit | None, Means("max_tokens")] = None

    def given(self) -> Iterator[tuple[str, str, Any]]:
        if self.best_of not in (None, 1, self.n):
            raise ApiError.unsupported("best_of")
        yield from super().given()
        if self.response_format is not None:
            yield "response_format", "json_schema", self.response_format.wanted()
        if (outputs := self.structured_outputs) is not None:
            schema = ANY_OBJECT if outputs.json_object else outputs.definition
            yield "structured_outputs", "json_schema", schema
            yield "structured_outputs", "regex", outputs.regex
            yield "structured_outputs", "choices", outputs.choice
            yield "structured_outputs", "grammar", outputs.grammar


B = TypeVar("B", bound=ChoicesBody)


class Choices(Exchange[B]):
    """A protocol calls `open`, and gives `whole_choice` and `send_choice`."""

    def open(self, id_prefix: str, kind: str) -> None:
        self._envelope = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": kind,
            "created": int(time.time()),
            "model": self.site.name,
        }
        # Every chunk is the same but for its choice, so the rest is encoded once.
        no_usage = b',"usage":null' if self.asked.stream_options.include_usage else b""
        self._head = b'data: %s,"choices":[' % to_json(self._envelope)[:-1]
        self._tail = b"]%s}\n\n" % no_usage

    async def whole_choice(self, index: int, result: ct2stream.Result) -> Json:
        raise NotImplementedError

    async def send_choice(self, index: int) -> None:
        raise NotImplementedError

    async def send_chunk(self, choice: Json) -> None:
        await self.write(self._head + to_json(choice) + self._tail)

    async def reply(self, results: list[ct2stream.Result]) -> Json:
        choices = [await self.whole_choice(*numbered) for numbered in enumerate(results)]
        return {**self._envelope, "choices": choices, "usage": usage(results, self.asked.n)}

    async def send_events(self) -> None:
        async def send(index: int) -> None:
            with suppress(ct2stream.ConstraintError):  # it is raised below, so the others can end
                await self.send_choice(index)

        async with anyio.create_task_group() as tasks:
            for index in range(len(self.streams)):
                tasks.start_soon(send, index)
        results = await self.results()
        last = b"data: [DONE]\n\n"
        if self.asked.stream_options.include_usage:
            counts = usage(results, self.asked.n)
            last = event({**self._envelope, "choices": [], "usage": counts}) + last
        await self.write(last)

    def error_events(self, error: ApiError) -> bytes:
        return event(error.for_openai())


def choice(index: int, content: Json, logprobs: Any = None, finish: str | None = None) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish}


def usage(results: Sequence[ct2stream.Result], n: int = 1) -> Json:
    choices = [result.usage for result in results]
    prompts = choices[::n]  # a prompt counts once, however many choices it has
    prompt_tokens = sum(one.prompt_tokens for one in prompts)
    completion_tokens = sum(one.completion_tokens for one in choices)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in prompts)},
        "completion_tokens_details": {
            name: sum(getattr(one, name) for one in choices)
            for name in ("accepted_prediction_tokens", "rejected_prediction_tokens")
        },
    }
