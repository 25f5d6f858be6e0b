"""The plain values that a model hands back."""

from dataclasses import dataclass
from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from ct2stream.events import ToolCall, TopLogprobs

# What a reply is parsed into: its schema's class, or one of its choices.
Parsed = TypeVar("Parsed", default=Any)
FinishReason = Literal["stop", "length", "cancelled", "tool_calls"]
FlawReason = Literal["length", "empty", "unknown"]


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts of one request."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, slots=True)
class Timings:
    """Seconds from the creation of a request to each event, or None if it never happened.

    Text that a constraint forces can arrive before `started`. If the whole reply is forced, all
    three are equal.
    """

    started: float | None
    first_token: float | None
    finished: float


@dataclass(frozen=True)  # with slots, `Result[str](...)` would raise TypeError
class Result(Generic[Parsed]):
    """A finished reply. `token_ids` includes the token that ended it."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason
    stop_string: str | None
    usage: Usage
    timings: Timings
    top_logprobs: TopLogprobs | None
    reasoning: str | None
    tool_calls: list[ToolCall]
    parsed: Parsed | None
    message: dict[str, Any]  # to append to the history
    dropped_messages: int
    dropped_tokens: int
    request_id: str | None


@dataclass(frozen=True, slots=True)
class Score:
    """How likely a continuation is after its prompt. A token of rank 1 was the likeliest."""

    logprob: float  # of all its tokens together
    is_greedy: bool  # whether each of them was the likeliest
    token_ids: list[int]
    logprobs: list[float]
    ranks: list[int]
    top_logprobs: TopLogprobs | None


@dataclass(frozen=True, slots=True)
class Flaw:
    """A sentence whose translation is known to be faulty. `start` is its place in the source."""

    reason: FlawReason
    start: int
    source: str


@dataclass(frozen=True, slots=True)
class TranslationResult:
    """A translated document. If it was cancelled, `text` is the part translated so far."""

    text: str
    finish_reason: Literal["stop", "cancelled"]
    flaws: list[Flaw]
    usage: Usage


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of text, with the tokens generated since the piece before it."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    top_logprobs: TopLogprobs | None


@dataclass(frozen=True, slots=True)
class Stats:
    """What a model is doing now, and its totals since it was loaded.

    A cancelled request is `running` until CTranslate2 lets go of it. With continuous batching, each
    step is one of the `engine_calls`, and each page one of the `prefix_cache_entries`.
    `recomputed_tokens` are those that a pre-empted or restarted reply had to compute again. An
    encoder counts only the requests, `prompt_tokens` and `engine_calls`.
    """

    waiting: int
    running: int
    prompt_tokens: int
    generated_tokens: int
    engine_calls: int
    cached_tokens: int
    prefix_cache_hits: int
    prefix_cache_entries: int
    prefix_cache_mb: float
    preemptions: int
    recomputed_tokens: int
