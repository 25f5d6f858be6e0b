"""Anthropic's Messages API."""

import secrets
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field
from starlette.responses import Response

import ct2stream
from ct2stream.server.body import Body, BodyPart, TextPart
from ct2stream.server.conversation import (
    Conversation,
    TemplateFields,
    function,
    is_hosted,
    tool_call,
)
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.exchange import Exchange
from ct2stream.server.generation import Generation, ModelCall
from ct2stream.server.protocols.blocks import Blocks, ContentBlock, Delta
from ct2stream.server.site import Site, blaming
from ct2stream.sse import event, json_response

_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search", "mcp_toolset", "wait_")


class TextBlock(TextPart):
    type: Literal["text"]


class ThinkingBlock(BodyPart):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(BodyPart):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


Texts = str | list[Annotated[TextBlock, Field(discriminator="type")]]


def _not_running(status: Any) -> Any:
    if status == "running":
        raise ValueError("A call cannot be kept running here. Send its result once it has ended")
    return status


class ToolReference(BodyPart):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        """The model is shown every tool, deferred or not, so there is nothing more to load."""
        return f"The tool {self.tool_name} is available."


class ToolResult(BodyPart):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | list[Annotated[TextBlock | ToolReference, Discriminator("type")]] = ""
    is_error: bool = False
    status: Annotated[Literal["completed", "failed"], BeforeValidator(_not_running)] = "completed"


def _joined(content: str | Sequence[TextBlock | ToolReference]) -> str:
    return content if isinstance(content, str) else "\n".join(block.text for block in content)


class MessageParam(BodyPart):
    role: Literal["user", "assistant", "system"]
    content: (
        str
        | list[Annotated[TextBlock | ThinkingBlock | ToolUse | ToolResult, Discriminator("type")]]
    )

    def plain(self) -> Iterator[Json]:
        """This turn as chat messages, in which each tool result is a separate message."""
        if isinstance(self.content, str):
            yield {"role": self.role, "content": self.content}
            return
        texts = [block for block in self.content if isinstance(block, TextBlock)]
        message: Json = {"role": self.role, "content": _joined(texts)}
        thoughts = [block.thinking for block in self.content if isinstance(block, ThinkingBlock)]
        if any(thoughts):
            message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
        for block in self.content:
            match block:
                case ToolResult():
                    failed = block.is_error or block.status == "failed"
                    text = "Error: " * failed + _joined(block.content)
                    yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": text}
                case ToolUse():
                    call = tool_call(block.id, block.name, block.input)
                    message.setdefault("tool_calls", []).append(call)
        if texts or not any(isinstance(block, ToolResult) for block in self.content):
            yield message


def _declared(tool: Any) -> Any:
    """Let a hosted tool pass validation, and refuse one whose schema only Anthropic knows."""
    if is_hosted(tool, _HOSTED):
        return {"name": "", **tool, "input_schema": {}}
    if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
        raise ValueError(
            f"This server does not know the schema of the tool {tool['type']!r}. Give it an "
            "input_schema and no type"
        )
    return tool


class ClientTool(BodyPart):
    type: str = "custom"  # any other type is a hosted tool
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class ToolChoice(BodyPart):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class OutputFormat(BodyPart):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(BodyPart):
    effort: str | None = None
    format: OutputFormat | None = None


class CountRequest(TemplateFields, Body):
    """Count the tokens of a message's prompt."""

    prompt_field = "messages"

    messages: list[MessageParam]
    system: Texts = ""
    tools: list[Annotated[ClientTool, BeforeValidator(_declared)]] = []  # noqa: RUF012
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    cache_control: Any = None  # prefixes are always cached

    def conversation(self, site: Site) -> Conversation:
        messages = [{"role": "system", "content": _joined(self.system)}] if self.system else []
        for message in (message for turn in self.messages for message in turn.plain()):
            last = messages[-1] if messages else {}
            if message.keys() == last.keys() == {"role", "content"} and (
                message["role"] == last["role"]
            ):  # this API merges consecutive turns of one role, which many templates refuse
                last["content"] += "\n\n" + message["content"]
            else:
                messages.append(message)
        args: Json = {}
        if messages and messages[-1]["role"] == "assistant":  # the reply continues that message
            args["continue_final_message"] = True
        choice = self.tool_choice
        choices: Json = {"any": "required", "tool": function(name=choice.name)}
        return Conversation(
            site.with_system(messages),
            args | self.template_args(site),
            [
                function(
                    name=tool.name,
                    description=tool.description,
                    parameters=tool.input_schema,
                    strict=tool.strict,
                )
                for tool in self._client_tools(site)
            ],
            choices.get(choice.type, choice.type),
            not choice.disable_parallel_tool_use,
        )

    def _client_tools(self, site: Site) -> list[ClientTool]:
        own, choice = [tool for tool in self.tools if tool.type == "custom"], self.tool_choice
        for tool in self.tools:
            if tool.type != "custom":
                if tool.name == choice.name or (choice.type == "any" and not own):
                    message = f"tool_choice requires {tool.type}, and this server runs no tools."
                    raise ApiError(message, "tool_choice")
                site.skip_tool(tool.type)
        return own

    def _levels(self) -> dict[str, str | None]:
        return {"output_config.effort": self.output_config.effort, **super()._levels()}


class MessageRequest(CountRequest, Generation):
    """Reply to a conversation."""

    stop_sequences: list[str] | None = None
    output_format: OutputFormat | None = None  # the earlier name of output_config.format
    truncate: Literal["oldest"] | None = None

    def call(self, site: Site) -> ModelCall:
        call = self.conversation(site).call(truncate=self.truncate, separate_reasoning=True)
        return call._replace(n=0) if self.only_caches else call

    @property
    def only_caches(self) -> bool:
        return self.options().get("max_tokens") == 0

    def given(self) -> Iterator[tuple[str, str, Any]]:
        yield from super().given()
        yield "stop_sequences", "stop", self.stop_sequences
        formats = {"output_format": self.output_format, "output_config": self.output_config.format}
        for name, wanted in formats.items():
            yield name, "json_schema", wanted and wanted.definition


def count_tokens(site: Site, body: CountRequest) -> Response:
    conversation = body.conversation(site)
    with blaming(body):
        count = site.model.count_tokens(conversation.messages, **conversation.prompt_arguments())
    return json_response({"input_tokens": count})


# For each kind of block: the type of its deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageReply(Blocks[MessageRequest]):
    def __init__(self, site: Site, body: MessageRequest) -> None:
        super().__init__(site, body)
        self._envelope = _envelope(site)

    def holds(self, name: str) -> bool:
        return True  # Anthropic's SDKs parse even partial JSON into an `input`

    def keep_alive(self) -> bytes:
        return event({"type": "ping"}, "ping")

    def began(self) -> list[Json]:
        # The counts are not known yet. message_delta will give the real ones.
        empty: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = {**self._envelope, **empty, "usage": {"input_tokens": 0, "output_tokens": 0}}
        return [{"type": "message_start", "message": message}]

    def opened(self, block: ContentBlock) -> list[Json]:
        content = _content(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: ContentBlock, delta: Delta) -> list[Json]:
        kind, name = _DELTAS[block.kind]
        growth = {"type": kind, name: block.pieces[-1]}
        return [{"type": "content_block_delta", "index": block.index, "delta": growth}]

    def closed(self, block: ContentBlock, cut: bool) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def ended(self, result: ct2stream.Result) -> list[Json]:
        last = {"type": "message_delta", "delta": _stop(result), "usage": _usage(result.usage)}
        return [last, {"type": "message_stop"}]

    def final(self, result: ct2stream.Result) -> Json:
        content, usage = list(map(_content, self.blocks)), _usage(result.usage)
        return {**self._envelope, "content": content, **_stop(result), "usage": usage}

    def error_events(self, error: ApiError) -> bytes:
        return self.encode([error.for_anthropic()])


class Prewarm(Exchange[MessageRequest]):
    """`max_tokens: 0`, which caches the prompt and gives no reply."""

    def __init__(self, site: Site, body: MessageRequest) -> None:
        if body.stream:
            raise ApiError("max_tokens: 0 gives no reply to stream. Leave stream out.", "stream")
        if body.truncate:  # how much to cut would depend on the later request's max_tokens
            raise ApiError.unsupported("truncate", "max_tokens: 0 caches the whole prompt.")
        super().__init__(site, body)
        (self._messages,) = self.call.prompts
        self._arguments = {name: self.call.arguments[name] for name in ("template_args", "tools")}
        with blaming(body):
            self._count = site.model.count_tokens(self._messages, **self._arguments)

    async def reply(self) -> Json:
        salt = self.options.get("cache_salt")
        fitted = await self.site.model.prefill(self._messages, cache_salt=salt, **self._arguments)
        usage = _usage(ct2stream.Usage(self._count, 0, 0, 0, 0))
        if fitted:
            usage |= {"input_tokens": 0, "cache_creation_input_tokens": self._count}
        stop = {"stop_reason": "max_tokens", "stop_sequence": None}
        return {**_envelope(self.site), "content": [], **stop, "usage": usage}


def create(site: Site, body: MessageRequest) -> Response:
    return (Prewarm if body.only_caches else MessageReply)(site, body)


def _envelope(site: Site) -> Json:
    message_id = f"msg_{secrets.token_hex(12)}"
    return {"id": message_id, "type": "message", "role": "assistant", "model": site.name}


def _content(block: ContentBlock) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = block.call.arguments if block.call else {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _stop(result: ct2stream.Result) -> Json:
    usual = "end_turn" if result.stop_string is None else "stop_sequence"
    reason = {"length": "max_tokens", "tool_calls": "tool_use"}.get(result.finish_reason, usual)
    return {"stop_reason": reason, "stop_sequence": result.stop_string}


def _usage(counts: ct2stream.Usage) -> Json:
    return {
        "input_tokens": counts.prompt_tokens - counts.cached_tokens,  # excludes cached tokens
        "cache_read_input_tokens": counts.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": counts.completion_tokens,
    }
