"""Translating the settings of rotary position embeddings (RoPE) into CTranslate2's variables.

CTranslate2 has the linear and Llama 3 scalings built in. Every other scaling is expressed as a
divisor for each frequency and a gain on the attention scores.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ct2stream.convert.direct.config import Config, NotUnderstood
from ct2stream.convert.variables import (
    LLAMA3,
    ORIGINAL_LENGTH,
    divided_scaling,
    linear_scaling,
    longrope_gain,
)


@dataclass(frozen=True, slots=True)
class Rope:
    size: int  # how many of a head's channels are rotated
    theta: float
    divisors: Any = 1.0  # of the frequencies: one for all, or one for each
    scaling: dict[str, Any] = field(default_factory=dict)  # CTranslate2's variables for the scaling
    gain: float = 1.0  # on both the queries and the keys
    limit: int | None = None  # the length up to which it matches transformers

    @classmethod
    def linear(cls, size: int, theta: float, factor: float) -> "Rope":
        return cls(size, theta, factor, linear_scaling(factor))

    @classmethod
    def divided(
        cls, size: int, theta: float, divisors: Any, gain: float, limit: int | None = None
    ) -> "Rope":
        if np.shape(divisors) != (size // 2,):
            raise NotUnderstood("its RoPE scaling does not fit its heads")
        divisors = np.array(divisors, np.float32)
        return cls(size, theta, divisors, divided_scaling(divisors), gain, limit)

    def variables(self) -> dict[str, Any]:
        return {
            "rotary_dim": np.int32(self.size),
            "rotary_interleave": np.int8(False),
            "rotary_base": np.float32(self.theta),
            **self.scaling,
        }


def rope_settings(config: Config) -> Config:
    """Find the RoPE settings, which have two names. Older models keep some at the top level."""
    newer = config.section("rope_parameters")
    settings = config.section("rope_scaling") if config.get("rope_scaling") else newer
    settings.defaults(
        rope_theta=config.number("rope_theta", 10_000),
        partial_rotary_factor=config.get("partial_rotary_factor"),
    )
    return settings


def read_rope(config: Config, settings: Config, size: int, kind: str | None = None) -> Rope:
    """`kind` overrides the name that the settings give."""
    named = settings.get("rope_type", settings.get("type", "default"))
    theta, positions = settings.number("rope_theta"), config.size("max_position_embeddings")

    def original() -> int:
        return config.size(ORIGINAL_LENGTH, settings.size(ORIGINAL_LENGTH, positions))

    match kind or named:
        case "default":
            rope = Rope(size, theta)
        case "linear":
            rope = Rope.linear(size, theta, settings.number("factor"))
        case "dynamic":  # it changes nothing within the stated length
            settings.ignore("factor")
            rope = Rope(size, theta, limit=positions)
        case "llama3":  # calibration needs no divisors, because its texts are too short
            scaling = {
                "rotary_scaling_type": LLAMA3,
                "rotary_scaling_factor": np.float32(settings.number("factor")),
                "rotary_low_freq_factor": np.float32(settings.number("low_freq_factor")),
                "rotary_high_freq_factor": np.float32(settings.number("high_freq_factor")),
                ORIGINAL_LENGTH: np.int32(original()),
            }
            rope = Rope(size, theta, scaling=scaling)
        case "yarn":
            # YaRN's own code and vLLM read these, and transformers ignores them.
            settings.ignore("attn_factor|extrapolation_factor|finetuned")
            divisors = _yarn(settings, theta, original(), size)
            rope = Rope.divided(size, theta, divisors, _yarn_gain(settings))
        case "longrope":
            # Beyond the original length, all positions switch to the long factors, even cached
            # ones. CTranslate2 cannot do that for one request alone, so the context ends there.
            settings.ignore("long_factor")
            factor = settings.number("factor", positions / original())
            gain = settings.number("attention_factor", longrope_gain(factor, original()))
            rope = Rope.divided(size, theta, settings.get("short_factor"), gain, original())
        case _:
            raise NotUnderstood(f"its RoPE scaling is {named}")
    settings.check_all_read()
    return rope


def _yarn_gain(settings: Config) -> float:
    growth = math.log(max(1, settings.number("factor"))) / 10
    above, below = (settings.get(n) and settings.number(n) for n in ("mscale", "mscale_all_dim"))
    usual = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    return settings.number("attention_factor", usual)


def _yarn(settings: Config, theta: float, original: int, size: int) -> Any:
    """Fast frequencies stay, slow ones are divided by the factor, and those between are blended."""

    def place(turns: float) -> float:
        """Return the index of the frequency that turns this many times in the original length."""
        return size / 2 * math.log(original / (2 * math.pi * turns), theta)

    first, last = place(settings.number("beta_fast", 32)), place(settings.number("beta_slow", 1))
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(0, first), min(size - 1, last)
    slowed = np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)
    return 1 / (1 - slowed + slowed / settings.number("factor"))
