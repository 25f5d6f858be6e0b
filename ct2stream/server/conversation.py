"""The common form of a conversation, into which every chat protocol converts its requests."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from ct2stream.server.body import BodyPart
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.generation import ModelCall
from ct2stream.server.site import Site


class Reasoning(BodyPart):
    effort: str | None = None
    enabled: bool | None = None


class Thinking(BodyPart):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]


class TemplateFields(BodyPart):
    """Fields for the chat template: vLLM's, and those with which protocols ask for reasoning."""

    chat_template_kwargs: Json = Field(
        {}, validation_alias=AliasChoices("chat_template_kwargs", "template_args")
    )
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: Thinking | bool | None = None
    enable_thinking: bool | None = None

    def effort(self) -> tuple[str, str] | None:
        """The deciding field and its reasoning effort. "Off" beats a level, which beats "on"."""
        thinking = self.thinking
        if isinstance(thinking, Thinking):
            thinking = thinking.type in ("enabled", "adaptive")
        switches = {
            "thinking": thinking,
            "enable_thinking": self.enable_thinking,
            "reasoning.enabled": self.reasoning.enabled,
        }
        efforts = {
            **{name: "none" for name, is_on in switches.items() if is_on is False},
            **self._levels(),
            **{name: "auto" for name, is_on in switches.items() if is_on},
        }
        return next(((name, effort) for name, effort in efforts.items() if effort), None)

    def _levels(self) -> dict[str, str | None]:
        return {"reasoning_effort": self.reasoning_effort, "reasoning": self.reasoning.effort}

    def template_args(self, site: Site) -> Json:
        name, effort = self.effort() or ("", None)
        args = site.reasoning_args(effort, name) | self.chat_template_kwargs
        for name in ("continue_final_message", "add_generation_prompt"):
            if (value := getattr(self, name)) is not None:
                args[name] = value
        return args


@dataclass(slots=True)
class Conversation:
    """Its messages and tools have the shapes of OpenAI's chat completions."""

    messages: list[Json]
    template_args: Json
    tools: list[Json] = field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True

    def prompt_arguments(self) -> Json:
        """The keyword arguments for `tokenize` and `count_tokens`."""
        return {"template_args": self.template_args, "tools": self.tools or None}

    def call(self, n: int = 1, **arguments: Any) -> ModelCall:
        choice = {"tool_choice": self.tool_choice, "parallel_tool_calls": self.parallel_tool_calls}
        # A broken call has already been streamed as arguments, so it must not come again as text.
        arguments |= self.prompt_arguments() | choice | {"keep_broken_calls": True}
        return ModelCall(True, [self.messages], arguments, n)

    def allow_only(self, names: set[str], mode: str) -> None:
        """Apply OpenAI's `allowed_tools`."""
        self.tools = [tool for tool in self.tools if tool["function"]["name"] in names]
        if not self.tools or len(self.tools) < len(names):
            raise ApiError(
                "tool_choice must name one or more of the request's tools.", "tool_choice"
            )
        self.tool_choice = mode


class Definition(BodyPart):
    """A function's definition, in OpenAI's protocols."""

    name: str

    @model_validator(mode="after")
    def _check_schema_name(self) -> Self:
        extra = self.model_extra or {}
        for name in ("input_schema", "inputSchema", "schema", "params", "parameter", "properties"):
            if name in extra and not getattr(self, "parameters", None):
                raise ValueError(f"It has {name}. Send a function's schema as parameters")
        return self


def is_hosted(tool: Any, kinds: tuple[str, ...]) -> bool:
    """Whether the API's provider would run this tool. `kinds` are the prefixes of such types."""
    return isinstance(tool, dict) and str(tool.get("type")).startswith(kinds)


def function(**definition: Any) -> Json:
    """The shape that OpenAI uses for a tool, a tool choice and a tool call."""
    given = {name: value for name, value in definition.items() if value is not None}
    return {"type": "function", "function": given}


def tool_call(call_id: str, name: str, arguments: Any) -> Json:
    return {"id": call_id, **function(name=name, arguments=arguments)}
