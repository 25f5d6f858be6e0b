"""Declares the options of a request, and checks their values."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Generic, Literal, TypedDict

from typing_extensions import TypeForm

from ct2stream.chat.tools import Tool
from ct2stream.errors import about
from ct2stream.results import Parsed
from ct2stream.text.boundaries import Boundary, check_boundary
from ct2stream.text.stops import check_stops

_LARGEST = 2**31 - 1
_MOST_TOP_LOGPROBS = 20


class Options(TypedDict, Generic[Parsed], total=False):
    """Keyword arguments of `generate`, `chat` and their batch forms. None means the default."""

    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    repetition_penalty: float | None
    no_repeat_ngram_size: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    seed: int | None
    logprobs: bool | None
    boundary: Boundary | None
    skip_special_tokens: bool | None
    priority: int | None
    prediction: str | None
    target_prefix: str | None
    source_lang: str | None
    target_lang: str | None
    json_schema: Mapping[str, Any] | type[Parsed] | None
    regex: str | None
    choices: Iterable[Parsed] | TypeForm[Parsed] | None  # strings, an Enum or a Literal
    grammar: str | None
    logit_bias: Mapping[int, float] | None
    frequency_penalty: float | None
    presence_penalty: float | None
    min_p: float | None
    top_logprobs: int | None
    ignore_eos: bool | None
    cache_salt: str | None
    request_id: str | None


class ScoreOptions(TypedDict, total=False):
    """Keyword arguments of `score` and `classify`, which mean what they do for a reply."""

    template_args: Mapping[str, Any] | None
    tools: Iterable[Tool] | None
    truncate: Literal["oldest", "end"] | None
    priority: int | None
    source_lang: str | None
    target_lang: str | None
    cache_salt: str | None
    request_id: str | None


@dataclass(frozen=True, slots=True)
class Sampling:
    """The settings that apply to a whole CTranslate2 call. The default is greedy decoding."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 1
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    beam_size: int = 1  # above 1, a reply's tokens come only once its call has ended

    @property
    def greedy(self) -> bool:
        return self.top_k == 1

    @property
    def penalized(self) -> bool:
        return self.repetition_penalty != 1 or self.no_repeat_ngram_size > 0


def check_integer(name: str, value: Any, low: float = 0, high: float = _LARGEST) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)


def check_number(name: str, value: Any, low: float = 0, high: float = _LARGEST) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    number: Any = value
    if not low <= number <= high:  # NaN fails this too
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return float(number)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def check_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value


def _check_bias(value: Any, vocabulary_size: int) -> dict[int, float]:
    if not isinstance(value, Mapping):
        raise TypeError("logit_bias must be a dict from token ids to numbers")
    bias = {}
    for key, amount in value.items():
        # JSON's keys are strings.
        token = int(key) if isinstance(key, str) and key.isdecimal() else key
        token = check_integer("A token id in logit_bias", token, 0, vocabulary_size - 1)
        bias[token] = check_number("A value of logit_bias", amount, -100, 100)
    return bias


def _check(name: str, value: Any, vocabulary_size: int) -> Any:
    match name:
        case "max_tokens":
            return check_integer(name, value, 1)
        case "min_tokens" | "top_k" | "no_repeat_ngram_size":
            return check_integer(name, value)
        case "priority":
            return check_integer(name, value, -_LARGEST)
        case "seed":
            return check_integer(name, value, 0, math.inf)
        case "temperature":
            return check_number(name, value)
        case "top_p":
            return check_number(name, value, 1e-9, 1)
        case "repetition_penalty":
            return check_number(name, value, 0.01, 100)
        case "frequency_penalty" | "presence_penalty":
            return check_number(name, value, -2, 2)
        case "min_p":
            return check_number(name, value, 0, 1)
        case "top_logprobs":
            return check_integer(name, value, 0, _MOST_TOP_LOGPROBS)
        case "logit_bias":
            return _check_bias(value, vocabulary_size)
        case "json_schema" | "regex" | "choices" | "grammar":
            return value  # these are checked together
        case "stop":
            return check_stops(value)
        case "stop_token_ids":
            if isinstance(value, str | bytes) or not isinstance(value, Iterable):
                raise TypeError("stop_token_ids must be a list of integers")
            return frozenset(check_integer(name, i, 0, vocabulary_size - 1) for i in value)
        case "boundary":
            return check_boundary(value)
        case "logprobs" | "skip_special_tokens" | "ignore_eos":
            return check_flag(name, value)
        case _:
            return check_text(name, value)


def check_options(options: Mapping[str, Any], vocabulary_size: int) -> dict[str, Any]:
    """Return the checked options that are not None. Raises TypeError or ValueError."""
    values = {}
    for name, value in options.items():
        if name not in Options.__annotations__:
            close = difflib.get_close_matches(name, Options.__annotations__, 1)
            hint = f"did you mean {close[0]}?" if close else "see ct2stream.Options."
            if name in ("tools", "tool_choice", "parallel_tool_calls"):
                hint = "only chat and chat_batch take tools."
            elif name == "response_format":
                hint = "give its schema as json_schema."
            raise TypeError(f"Unknown option {name!r}: {hint}")
        if value is not None:
            with about(name):
                values[name] = _check(name, value, vocabulary_size)
    return values
