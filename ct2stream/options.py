"""The options of a request: their one declaration, their checks and their defaults."""

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, TypedDict

from ct2stream.text.boundaries import Boundary, check_boundary
from ct2stream.text.stops import check_stops

DEFAULT_MAX_TOKENS = 512
_LARGEST = 2**31 - 1
# The engine multiplies by 1 / temperature, which overflows half precision long before zero.
_COLDEST = 1e-3


class Options(TypedDict, total=False):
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


@dataclass(frozen=True, slots=True)
class Sampling:
    """The settings that hold for a whole engine call. The default is plain greedy decoding."""

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 1
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    @property
    def greedy(self) -> bool:
        return self.top_k == 1

    @property
    def penalized(self) -> bool:
        return self.repetition_penalty != 1 or self.no_repeat_ngram_size > 0


@dataclass(frozen=True, slots=True)
class Settings:
    """Options after checking, with the model's defaults filled in."""

    sampling: Sampling
    max_tokens: int = DEFAULT_MAX_TOKENS
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    seed: int | None = None
    logprobs: bool = False
    boundary: Boundary = "word"
    skip_special_tokens: bool = True
    priority: int = 0
    prediction: str | None = None
    target_prefix: str | None = None
    source_lang: str | None = None
    target_lang: str | None = None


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


def _check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}")
    return value


def _check_text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a string, not {type(value).__name__}")
    return value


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
        case "stop":
            return check_stops(value)
        case "stop_token_ids":
            if isinstance(value, str | bytes) or not isinstance(value, Iterable):
                raise TypeError("stop_token_ids must be a list of integers")
            return frozenset(check_integer(name, i, 0, vocabulary_size - 1) for i in value)
        case "boundary":
            return check_boundary(value)
        case "logprobs" | "skip_special_tokens":
            return _check_flag(name, value)
        case _:
            return _check_text(name, value)


def sampling_defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
    """Read the defaults from a generation_config.json as transformers does."""
    defaults = {"temperature": 1.0, "top_p": 1.0, "top_k": 50}
    for name in defaults:
        if generation_config.get(name) is not None:
            defaults[name] = _check(name, generation_config[name], 0)
    if not generation_config.get("do_sample"):
        defaults["temperature"] = 0.0
    return defaults


def resolve(
    options: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary_size: int
) -> Settings:
    """Check a caller's options. Raises TypeError or ValueError."""
    values = dict(defaults)
    for name, value in options.items():
        if name not in Options.__annotations__:
            close = difflib.get_close_matches(name, Options.__annotations__, 1)
            hint = f"did you mean {close[0]}?" if close else "see ct2stream.Options."
            raise TypeError(f"Unknown option {name!r}: {hint}")
        if value is not None:
            values[name] = _check(name, value, vocabulary_size)

    # All ways to say "greedy" become one, so that they share calls.
    if values["temperature"] < _COLDEST or values["top_k"] == 1:
        values.update(temperature=1.0, top_p=1.0, top_k=1, seed=None)
    elif values["top_k"] >= vocabulary_size:
        values["top_k"] = 0
    sampling = {f.name: values.pop(f.name) for f in fields(Sampling) if f.name in values}
    values.setdefault("max_tokens", max(DEFAULT_MAX_TOKENS, values.get("min_tokens", 0)))
    settings = Settings(Sampling(**sampling), **values)
    if settings.min_tokens > settings.max_tokens:
        raise ValueError(
            f"min_tokens ({settings.min_tokens}) must not exceed max_tokens ({settings.max_tokens})"
        )
    return settings
