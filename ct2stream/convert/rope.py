"""Rotary position embeddings, in the terms that the engine has for them.

It knows the linear and Llama 3 scalings by name. The others come down to a divisor for each
frequency and a gain on the attention scores, and it takes both.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

_ORIGINAL = "original_max_position_embeddings"
# The settings that each kind needs, and those that it may have too.
_SETTINGS: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "dynamic": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor", _ORIGINAL}, set()),
    "yarn": ({"factor"}, {_ORIGINAL, "attention_factor", "beta_fast", "beta_slow"}),
    "longrope": ({"short_factor", "long_factor", _ORIGINAL}, {"factor", "attention_factor"}),
}


@dataclass(frozen=True, slots=True)
class Rope:
    kind: str
    theta: float
    settings: Mapping[str, Any]
    positions: int  # how far it is exact
    divisors: list[float] | None = None
    gain: float = 1.0

    @classmethod
    def read(cls, config: Mapping[str, Any], head_size: int) -> "Rope":
        """Raises ValueError for one that is not understood in full."""
        given = config.get("rope_scaling") or config.get("rope_parameters") or {}
        settings = {name: value for name, value in given.items() if value is not None}
        older_name = settings.pop("type", "default")
        kind = settings.pop("rope_type", older_name)
        theta = settings.pop("rope_theta", config.get("rope_theta") or 10_000.0)
        needed, optional = _SETTINGS.get(kind, (None, set()))
        if settings.keys() - optional != needed:
            raise ValueError(f"its RoPE scaling is {kind} with {sorted(settings)}")

        positions = config["max_position_embeddings"]
        original = settings.get(_ORIGINAL, positions)
        factor = settings.get("factor", positions / original)
        growth = math.log(max(1, factor))
        if kind == "yarn":
            divisors, gain = _yarn(settings, theta, original, head_size), 1 + growth / 10
        elif kind == "longrope":
            # Past its original length it turns to other divisors, so the context ends there.
            divisors, positions = settings["short_factor"], min(original, positions)
            gain = math.sqrt(1 + growth / math.log(original))
        else:  # a dynamic scaling changes nothing within max_position_embeddings
            return cls(kind, theta, settings, positions)
        if len(divisors) != head_size // 2:
            raise ValueError("its RoPE scaling does not fit its heads")
        # It scales both queries and keys.
        return cls(
            kind, theta, settings, positions, divisors, settings.get("attention_factor", gain) ** 2
        )


def _yarn(settings: Mapping[str, Any], theta: float, original: int, size: int) -> list[float]:
    """Fast frequencies stay, slow ones are divided by the factor, and those between are blended."""

    def place(turns: float) -> float:
        """Of the frequency that turns this many times in the original length."""
        return size / 2 * math.log(original / (2 * math.pi * turns), theta)

    first = max(0, math.floor(place(settings.get("beta_fast") or 32)))
    last = min(size - 1, math.ceil(place(settings.get("beta_slow") or 1)))
    slowed = np.clip((np.arange(size // 2) - first) / (last - first or 1e-3), 0, 1)
    return list(1 / (1 - slowed + slowed / settings["factor"]))
