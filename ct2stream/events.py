"""What `events()` yields: the pieces of a reply's answer, reasoning and tool calls."""

from dataclasses import dataclass, field
from typing import Any

# For each token, the likeliest ids at that position with their log-probs, the likeliest first.
TopLogprobs = list[dict[int, float]]


@dataclass(frozen=True, slots=True)
class TextDelta:
    """A piece of the answer. From a stream, it also has the tokens since the previous event."""

    text: str
    token_ids: list[int] = field(default_factory=list, compare=False, kw_only=True)
    logprobs: list[float] | None = field(default=None, compare=False, kw_only=True)
    top_logprobs: TopLogprobs | None = field(default=None, compare=False, kw_only=True)


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """A piece of what the model thinks before it answers."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """A piece of a call's arguments, as JSON text. `index` counts the reply's calls from 0."""

    index: int
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call. ct2stream never runs it."""

    id: str
    name: str
    arguments: dict[str, Any]


Event = TextDelta | ReasoningDelta | ToolCallDelta | ToolCall
