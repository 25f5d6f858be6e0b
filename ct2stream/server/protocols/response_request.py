"""The request of OpenAI's Responses API. It must hold the whole conversation."""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field

from ct2stream.server.body import BodyPart, TextPart
from ct2stream.server.conversation import Conversation, TemplateFields, tool_call
from ct2stream.server.errors import Json
from ct2stream.server.generation import ELSEWHERE, Generation, ModelCall
from ct2stream.server.protocols.choice_requests import NamedSchema
from ct2stream.server.protocols.response_tools import INPUT, Tool, Toolbox, ToolChoice, qualified
from ct2stream.server.site import Site

_STATELESS = "This server stores nothing, so send the whole conversation as input."


class Text(TextPart):
    type: Literal["input_text", "output_text", "text"]


class Refusal(BodyPart):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


Content = str | list[Annotated[Text | Refusal, Discriminator("type")]]


def _joined(content: str | list[Any]) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


class InputMessage(BodyPart):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class FunctionCall(BodyPart):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCall(BodyPart):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str

    @property
    def arguments(self) -> Json:
        return {INPUT: self.input}


class AdditionalTools(BodyPart):
    type: Literal["additional_tools"]
    tools: list[Tool]


class CallOutput(BodyPart):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class ReasoningItem(BodyPart):
    type: Literal["reasoning"]
    content: list[TextPart] | None = None
    summary: list[TextPart] | None = None


def _typed_item(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    if item.get("type") == "item_reference" or item.keys() == {"id"}:
        raise ValueError(
            "This server stores nothing, so it cannot resolve an item_reference. Send store: "
            "false, so that the client sends whole items. In Vercel's AI SDK, that is "
            "providerOptions: { openai: { store: false } }"
        )
    return {**item, "type": item.get("type") or "message"}


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(BodyPart):
    format: TextFormat = TextFormat(type="text")


Item = Annotated[
    InputMessage | FunctionCall | CustomCall | CallOutput | ReasoningItem | AdditionalTools,
    Discriminator("type"),
    BeforeValidator(_typed_item),
]


class ResponseRequest(TemplateFields, Generation):
    """Reply to a conversation that is sent whole."""

    prompt_field = "input"
    refused = {  # noqa: RUF012  (a ClassVar of Body)
        **ELSEWHERE,
        "prompt": ((), _STATELESS),
        "background": ((False,), "This server stores nothing, so wait for the reply."),
    }

    input: str | list[Item]
    instructions: str | None = None
    tools: list[Tool] = []  # noqa: RUF012
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: list[str] = []  # noqa: RUF012  (pydantic copies it)
    top_logprobs: int = Field(0, ge=0)
    store: bool = False  # true is accepted, and the reply says "store": false

    def given(self) -> Iterator[tuple[str, str, Any]]:
        yield from super().given()
        if self.text.format.type != "text":
            yield "text", "json_schema", self.text.format.wanted()
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            yield "include", "logprobs", True
            yield "top_logprobs", "top_logprobs", self.top_logprobs or None

    @functools.cached_property
    def toolbox(self) -> Toolbox:
        given = [] if isinstance(self.input, str) else self.input
        items = [item for item in given if isinstance(item, AdditionalTools)]
        return Toolbox([*self.tools, *(tool for item in items for tool in item.tools)])

    def call(self, site: Site) -> ModelCall:
        conversation = Conversation(
            site.with_system(self._messages()),
            self.template_args(site),
            parallel_tool_calls=self.parallel_tool_calls,
        )
        self.toolbox.offer(conversation, self.tool_choice, site)
        truncate = "oldest" if self.truncation == "auto" else None
        return conversation.call(truncate=truncate, separate_reasoning=True)

    def _messages(self) -> list[Json]:
        """The input as chat messages. The items of one assistant turn become one message."""
        messages: list[Json] = []

        def add(role: str, text: str = "", key: str = "content") -> Json:
            if role == "user" or not messages or messages[-1]["role"] != role:
                messages.append({"role": role, "content": ""})
            last = messages[-1]
            last[key] = "\n\n".join(filter(None, [last.get(key), text]))
            return last

        if self.instructions:
            add("system", self.instructions)
        if isinstance(self.input, str):
            add("user", self.input)
        for item in () if isinstance(self.input, str) else self.input:
            match item:
                case InputMessage():
                    add("system" if item.role == "developer" else item.role, _joined(item.content))
                case ReasoningItem():
                    if text := _joined(item.content or item.summary or ""):
                        add("assistant", text, "reasoning_content")
                case FunctionCall() | CustomCall():
                    name = qualified(item.name, item.namespace)
                    call = tool_call(item.call_id, name, item.arguments)
                    add("assistant").setdefault("tool_calls", []).append(call)
                case CallOutput():
                    text = _joined(item.output)
                    messages.append({"role": "tool", "tool_call_id": item.call_id, "content": text})
        return messages
