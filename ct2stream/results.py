"""The plain values that a model hands back."""

from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts of one request."""

    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    accepted_prediction_tokens: int
    rejected_prediction_tokens: int


@dataclass(frozen=True, slots=True)
class Timings:
    """Seconds from the making of a request to each event; None if it never came."""

    started: float | None
    first_token: float | None
    finished: float


@dataclass(frozen=True, slots=True)
class Result:
    """A finished reply. `token_ids` includes the token that ended it."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: FinishReason
    stop_string: str | None
    usage: Usage
    timings: Timings


@dataclass(frozen=True, slots=True)
class Chunk:
    """A piece of text, with the tokens generated since the piece before it."""

    text: str
    token_ids: list[int]
    logprobs: list[float] | None


@dataclass(frozen=True, slots=True)
class Stats:
    """What a model is doing now, and its totals since it was loaded."""

    waiting: int
    running: int
    prompt_tokens: int
    generated_tokens: int
    engine_calls: int
    cached_tokens: int
    prefix_cache_hits: int
    prefix_cache_entries: int
    prefix_cache_mb: float
