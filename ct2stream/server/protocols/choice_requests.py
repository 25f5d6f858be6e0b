"""The requests of OpenAI's chat completions and completions."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ct2stream.server.body import BodyPart
from ct2stream.server.conversation import Conversation, Definition, TemplateFields
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.generation import Generation, ModelCall, Schema
from ct2stream.server.site import Site

MAX_N = 16
MAX_CHOICES = 128  # n times the number of prompts
ANY_OBJECT = {"type": "object"}


class StreamOptions(BodyPart):
    include_usage: bool = False


class NamedSchema(BodyPart):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a schema is always enforced
    definition: Json | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _check_place(self) -> Self:
        """A misplaced schema must be refused, or the reply could silently be any JSON object."""
        if self.model_extra and not self._has_schema():
            name = next(iter(self.model_extra))[:80]
            raise ValueError(f"It has {name!r} and no 'schema'. Send the JSON Schema as 'schema'")
        return self

    def _has_schema(self) -> bool:
        return self.definition is not None

    def wanted(self) -> Json | None:
        return ANY_OBJECT if self.definition is None else self.definition


class ResponseFormat(NamedSchema):
    """As in llama.cpp, the schema may also be in this object itself."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def _has_schema(self) -> bool:
        return self.json_schema is not None or super()._has_schema()

    def wanted(self) -> Json | None:
        if self.type == "text":
            return None
        if self.json_schema is not None:
            return self.json_schema.wanted()
        if self.type == "json_schema" and self.definition is None:
            raise ApiError("response_format needs json_schema.schema.", "response_format")
        return super().wanted()


class StructuredOutputs(BodyPart):
    """vLLM's way to ask for a constraint."""

    definition: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class ChoicesBody(Generation):
    n: int = Field(1, ge=1, le=MAX_N)
    best_of: int | None = None
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None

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


class Message(BodyPart):
    """Its other fields, such as tool_calls and reasoning_content, go to the template too."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[Json] | None = None


def _not_custom(kind: Any) -> Any:
    if kind == "custom":
        raise ValueError("A custom tool needs /v1/responses. Here, send a function")
    return kind


class Tool(BodyPart):
    type: Annotated[Literal["function"], BeforeValidator(_not_custom)]
    function: Definition


class AllowedTools(BodyPart):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedToolsChoice(BodyPart):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatFields(TemplateFields):
    """The fields that shape a chat's prompt. /tokenize takes them too."""

    tools: list[Tool] = []  # noqa: RUF012  (pydantic copies it)
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    system: str = ""

    def conversation(self, site: Site, messages: list[Message]) -> Conversation:
        system = [{"role": "system", "content": self.system}] if self.system else []
        conversation = Conversation(
            site.with_system(system + [message.model_dump() for message in messages]),
            self.template_args(site),
            [tool.model_dump() for tool in self.tools],
            parallel_tool_calls=self.parallel_tool_calls,
        )
        match self.tool_choice:
            case AllowedToolsChoice(allowed_tools=allowed):
                conversation.allow_only({t.function.name for t in allowed.tools}, allowed.mode)
            case Tool():
                conversation.tool_choice = self.tool_choice.model_dump()
            case _:
                conversation.tool_choice = self.tool_choice
        return conversation


class ChatRequest(ChatFields, ChoicesBody):
    """Reply to a conversation."""

    prompt_field = "messages"

    messages: list[Message]
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    truncate: Literal["oldest"] | None = None
    separate_reasoning: bool | None = None

    def call(self, site: Site) -> ModelCall:
        # A client that asks for none of these may not read reasoning_content, and would lose text.
        separate = self.separate_reasoning
        if separate is None:
            separate = site.separate_reasoning or self.effort() is not None
        separate = separate or bool(self.tools) or self.constraint_field() is not None
        conversation = self.conversation(site, self.messages)
        return conversation.call(self.n, truncate=self.truncate, separate_reasoning=separate)

    def given(self) -> Iterator[tuple[str, str, Any]]:
        yield from super().given()
        if self.logprobs or self.top_logprobs:
            yield "logprobs", "logprobs", True
            yield "top_logprobs", "top_logprobs", self.top_logprobs or None


class CompletionRequest(ChoicesBody):
    """Continue a text, token ids, or each of a list of them."""

    prompt_field = "prompt"

    prompt: str | list[int] | list[str | list[int]]
    logprobs: bool | Annotated[int, Field(ge=0)] = False
    truncate: Literal["oldest", "end"] | None = None
    suffix: str = ""
    echo: bool = False
    prompt_logprobs: Annotated[int, Field(ge=0)] | None = None

    @property
    def top_count(self) -> int:
        """How many of the likeliest tokens `logprobs` asks for at each position."""
        return 0 if isinstance(self.logprobs, bool) else self.logprobs

    @property
    def about_prompt(self) -> str | None:
        """The field that asks to echo, score or only count the prompt, if there is one."""
        if self.echo:
            return "echo"
        if self.prompt_logprobs is not None:
            return "prompt_logprobs"
        return self.field_for("max_tokens") if self.options().get("max_tokens") == 0 else None

    def call(self, site: Site) -> ModelCall:
        prompts: Any = self.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        if len(prompts) * self.n > MAX_CHOICES:
            message = f"prompt and n may ask for at most {MAX_CHOICES} choices in all."
            raise ApiError(message, "prompt")
        if (field := self.about_prompt) and (self.suffix or self.truncate):
            other = "suffix" if self.suffix else "truncate"
            raise ApiError.unsupported(field, f"It needs the exact prompt, so leave out {other}.")
        if self.prompt_logprobs is not None and self.stream:
            raise ApiError.unsupported("prompt_logprobs", "In a stream, send echo and logprobs.")
        return ModelCall(
            False, prompts, {"truncate": self.truncate, "suffix": self.suffix or None}, self.n
        )

    def given(self) -> Iterator[tuple[str, str, Any]]:
        yield from super().given()
        if self.logprobs is not False:
            yield "logprobs", "logprobs", True
            yield "logprobs", "top_logprobs", self.top_count or None

    def field_for(self, argument: str) -> str | None:
        if argument == "top_logprobs" and (self.prompt_logprobs or 0) > self.top_count:
            return "prompt_logprobs"
        return super().field_for(argument)
