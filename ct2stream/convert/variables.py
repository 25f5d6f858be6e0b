"""How model.bin expresses activations and RoPE scaling. Both converters write these values."""

import math
from typing import Any

import numpy as np

# CTranslate2's number for each of transformers' names.
ACTIVATIONS = {
    "relu": 0,
    **dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], 1),
    **dict.fromkeys(["silu", "swish"], 2),
    **dict.fromkeys(["gelu", "gelu_python"], 3),
    "quick_gelu": 4,
}
ORIGINAL_LENGTH = "original_max_position_embeddings"
LINEAR, DIVIDED, LLAMA3 = map(np.int8, range(3))  # The values of rotary_scaling_type.


def linear_scaling(factor: float) -> dict[str, Any]:
    return {"rotary_scaling_type": LINEAR, "rotary_scaling_factor": np.float32(factor)}


def divided_scaling(divisors: Any) -> dict[str, Any]:
    """Divide each frequency by a number of its own.

    CTranslate2 never switches back from the long factors to the short, so both are set the same.
    """
    divisors = np.array(divisors, np.float32)
    return {
        "rotary_scaling_type": DIVIDED,
        "rotary_scaling_short_factor": divisors,
        "rotary_scaling_long_factor": divisors,
    }


def longrope_gain(factor: float, original_length: int) -> float:
    """Return LongRoPE's default attention_factor."""
    return math.sqrt(1 + math.log(max(factor, 1)) / math.log(original_length))
