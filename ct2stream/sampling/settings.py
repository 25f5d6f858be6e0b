"""A request's options after checking, with the model's defaults filled in."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from ct2stream.chat.tools import Toolset
from ct2stream.config import ModelConfig
from ct2stream.constraints.constraint import Constraint, check_constraint
from ct2stream.errors import about
from ct2stream.options import Sampling, check_options
from ct2stream.text.boundaries import Boundary

# Any lower temperature is greedy. CTranslate2 multiplies by its inverse, which overflows float16.
_COLDEST = 1e-3
_GPU_TOP_P_CLASSES = 8192  # the most tokens that CTranslate2's top-p can consider on a GPU
_ON_LOGITS = ("logit_bias", "frequency_penalty", "presence_penalty", "min_p", "top_logprobs")


@dataclass(frozen=True, slots=True)
class Settings:
    sampling: Sampling
    max_tokens: int | None = None  # None for the default, which depends on the prompt
    min_tokens: int | None = None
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
    constraint: Constraint | None = None
    toolset: Toolset | None = None
    logit_bias: Mapping[int, float] | None = None
    frequency_penalty: float = 0
    presence_penalty: float = 0
    min_p: float = 0
    top_logprobs: int | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None
    request_id: str | None = None
    inherited: frozenset[str] = frozenset()  # the options whose values are the model's defaults

    @property
    def needs_grammar(self) -> bool:
        return self.constraint is not None or bool(self.toolset and self.toolset.enforced)

    @property
    def needs_rules(self) -> bool:
        return self.needs_grammar or any(getattr(self, name) for name in _ON_LOGITS)


def resolve(
    options: Mapping[str, Any],
    config: ModelConfig,
    toolset: Toolset | None = None,
    on_cpu: bool = True,
) -> Settings:
    """Check a request's options, and fill in the defaults. Raises TypeError or ValueError."""
    given, own = check_options(options, len(config.tokens)), config.defaults.options
    values = {**own, **given, "inherited": frozenset(own.keys() - given.keys())}
    shapes = {
        name: values.pop(name, None) for name in ("json_schema", "regex", "choices", "grammar")
    }
    with about(next((name for name in shapes if name in given), None)):
        values["constraint"] = check_constraint(
            *shapes.values(), stop=values.get("stop", ()), target_prefix=values.get("target_prefix")
        )
    if values.get("top_logprobs") is not None:
        if values["top_logprobs"] and not values.get("logprobs", True):
            raise ValueError("top_logprobs needs logprobs: leave logprobs out, or make it True")
        values.setdefault("logprobs", True)

    # Give all greedy requests the same settings, so that they can share calls.
    if values["temperature"] < _COLDEST or values["top_k"] == 1:
        values.update(temperature=1.0, top_p=1.0, top_k=1, seed=None, min_p=0)
    elif values["top_k"] >= len(config.tokens):
        values["top_k"] = 0
    weighed = values["top_k"] or len(config.tokens)
    if not on_cpu and values["top_p"] < 1 and weighed > _GPU_TOP_P_CLASSES:
        values["top_k"] = _GPU_TOP_P_CLASSES
    sampling = {f.name: values.pop(f.name) for f in fields(Sampling) if f.name in values}
    settings = Settings(Sampling(**sampling), toolset=toolset, **values)
    if settings.max_tokens and (settings.min_tokens or 0) > settings.max_tokens:
        with about("min_tokens"):
            least, most = settings.min_tokens, settings.max_tokens
            raise ValueError(f"min_tokens ({least}) must not exceed max_tokens ({most})")
    if settings.target_prefix and settings.needs_rules:
        name = next((name for name in _ON_LOGITS if getattr(settings, name)), "tool_choice")
        with about("target_prefix"):
            raise ValueError(f"target_prefix cannot be used with {name}: leave one of them out")
    return settings
