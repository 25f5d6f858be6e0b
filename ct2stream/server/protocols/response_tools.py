"""Converting the Responses API's kinds of tool into the functions that chat templates know."""

import json
from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Discriminator

from ct2stream.server.body import BodyPart
from ct2stream.server.conversation import Conversation, Definition, function, is_hosted
from ct2stream.server.errors import ApiError, Json
from ct2stream.server.site import Site

INPUT = "input"  # the one argument of the function that stands for a custom tool
# The model is shown every tool, deferred or not, so it needs no tool_search either.
_HOSTED = (
    *("web_search", "file_search", "code_interpreter", "image_generation", "mcp", "tool_search"),
    *("clock", "programmatic_tool_calling", "video_read"),
)


class FunctionTool(Definition):
    type: Literal["function"]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class InputFormat(BodyPart):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class CustomTool(BodyPart):
    """A tool whose input is free text."""

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: InputFormat = InputFormat()
    strict: bool | None = None

    @property
    def parameters(self) -> Json:
        about = "The tool's whole input, as text."
        if self.format.definition:
            about += f" It must match this {self.format.syntax}:\n{self.format.definition}"
        properties = {INPUT: {"type": "string", "description": about}}
        return {"type": "object", "properties": properties, "required": [INPUT]}


class Namespace(BodyPart):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: list[Annotated[FunctionTool | CustomTool, Discriminator("type")]]


class Hosted(BodyPart):
    """A tool that OpenAI's own server would run, such as web_search."""

    type: Literal["hosted"]
    kind: str


def _mark_hosted(tool: Any) -> Any:
    return {"type": "hosted", "kind": tool["type"]} if is_hosted(tool, _HOSTED) else tool


Tool = Annotated[
    FunctionTool | CustomTool | Namespace | Hosted,
    Discriminator("type"),
    BeforeValidator(_mark_hosted),
]


class Named(BodyPart):
    type: str
    name: str | None = None
    namespace: str | None = None


class Allowed(BodyPart):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[Named]


ToolChoice = Literal["auto", "none", "required"] | Allowed | Named


class Offered(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: Namespace | None = None


def qualified(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace else name


def custom_input(arguments: Json) -> str:
    """The only string argument, which small models may misname. Anything else is sent as JSON."""
    match list(arguments.values()):
        case [str(text)]:
            return text
    return json.dumps(arguments, ensure_ascii=False)


class Toolbox:
    """A request's tools, under the names that the model sees."""

    def __init__(self, tools: list[Tool]) -> None:
        self._hosted = [tool.kind for tool in tools if isinstance(tool, Hosted)]
        self._offered: list[tuple[str, Offered]] = []
        for tool in tools:
            if isinstance(tool, Namespace):
                inner = ((qualified(t.name, tool.name), Offered(t, tool)) for t in tool.tools)
                self._offered += inner
            elif not isinstance(tool, Hosted):
                self._offered.append((tool.name, Offered(tool)))
        # Models often omit the namespace, so a bare name is accepted if it is unambiguous.
        counts = Counter(one.tool.name for _, one in self._offered)
        self._named = {one.tool.name: one for _, one in self._offered if counts[one.tool.name] == 1}
        self._named.update(self._offered)

    def offer(self, conversation: Conversation, choice: ToolChoice, site: Site) -> None:
        """Set the conversation's tools and its tool choice."""
        for name, (tool, namespace) in self._offered:
            description = tool.description
            # The namespace's description is shown once, with its first tool.
            if namespace and namespace.description and namespace.tools[0] is tool:
                description = f"{namespace.description}\n{description or ''}".rstrip()
            definition: Json = {"parameters": tool.parameters, "strict": tool.strict}
            if isinstance(tool, CustomTool) and tool.format.definition:
                if tool.strict or _requires_a_call(choice):  # the same rule as for a schema
                    key = "grammar" if tool.format.syntax == "lark" else "regex"
                    definition[key] = tool.format.definition
                else:
                    reason = "A custom tool's grammar is enforced only if it is strict or required."
                    site.skip("the field", "format", reason)
            conversation.tools.append(function(name=name, description=description, **definition))
        match choice:
            case Allowed():
                own = [one for one in choice.tools if not one.type.startswith(_HOSTED)]
                if own or choice.mode == "required" or not choice.tools:
                    names = set().union(*map(self._names, own or choice.tools))
                    conversation.allow_only(names, choice.mode)
                else:
                    conversation.tools = []
            case Named():
                (name, *others) = self._names(choice)
                if others:
                    conversation.allow_only({name, *others}, "required")
                else:
                    conversation.tool_choice = function(name=name)
            case "required" if self._hosted and not self._offered:
                raise _cannot_run(self._hosted[0])
            case _:
                conversation.tool_choice = choice
        for kind in self._hosted:
            site.skip_tool(kind)

    def _names(self, choice: Named) -> list[str]:
        if choice.type not in ("function", "custom", "namespace"):
            raise _cannot_run(choice.type)
        if choice.name is None:
            raise ApiError("tool_choice must give the tool's name.", "tool_choice")
        name = qualified(choice.name, choice.namespace)
        if choice.type == "namespace":
            found = [n for n, one in self._offered if one.namespace and one.namespace.name == name]
        else:
            found = [n for n, one in self._offered if one is self._named.get(name)]
        return found or [name]

    def is_custom(self, name: str) -> bool:
        return name in self._named and isinstance(self._named[name].tool, CustomTool)

    def address(self, name: str) -> Json:
        """The fields by which a call names its tool."""
        tool, namespace = self._named.get(name, (None, None))
        if tool is None or namespace is None:
            return {"name": name}
        return {"name": tool.name, "namespace": namespace.name}


def _requires_a_call(choice: ToolChoice) -> bool:
    mode = choice.mode if isinstance(choice, Allowed) else choice
    return mode not in ("auto", "none")


def _cannot_run(kind: str) -> ApiError:
    message = f"tool_choice requires {kind[:80]}, and this server runs no tools."
    return ApiError(message, "tool_choice")
