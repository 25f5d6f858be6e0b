"""Reading a model's config.json. A field that the model's family never reads is refused."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ct2stream.convert.variables import ACTIVATIONS

# In any family, these change nothing in a forward pass.
_IRRELEVANT = re.compile(
    "|".join(
        """
        _.* .*_token_(id|index) .*dropout.* .*_pdrop .*layerdrop initializer_.* init_std unsloth.*
        model_type architectures auto_map dtype torch_dtype transformers_version tokenizer_class
        transformers.js_config use_cache cache_implementation gradient_checkpointing pretraining_tp
        id2label label2id num_labels problem_type finetuning_task task_specific_params prefix
        output_(past|attentions|hidden_states|scores) return_dict.* torchscript use_bfloat16
        tf_legacy_loss chunk_size_feed_forward (max|min)_length do_sample temperature top_[kp]
        typical_p num_(beams|beam_groups|return_sequences) early_stopping .*_penalty bad_words_ids
        .*no_repeat_ngram_size .*suppress_tokens remove_invalid_values matryoshka_dimensions
        is_matryoshka
        """.split()
    )
)
# These are harmless when false. When true, they turn on a feature that the family must handle.
_UNLESS_SET = (
    "add_cross_attention is_decoder is_encoder_decoder pruned_heads tie_encoder_decoder "
    "rope_interleaved use_mrope use_sliding_window use_bidirectional_attention"
).split()


class NotUnderstood(Exception):
    """The direct converter cannot handle a model. The message is a clause that says why."""


class Config:
    def __init__(self, given: Mapping[str, Any]) -> None:
        self._values = dict(given)
        self._unread = {name for name, value in given.items() if value is not None}

    def defaults(self, **values: Any) -> None:
        """Set transformers' defaults for absent fields. A default that was set earlier wins."""
        self._values = values | self._values

    def get(self, name: str, fallback: Any = None) -> Any:
        """Return a field, or `fallback` if it is absent or null."""
        self._unread.discard(name)
        value = self._values.get(name)
        return fallback if value is None else value

    def size(self, name: str, fallback: int | None = None) -> int:
        value = self.get(name, fallback)
        if type(value) is not int or value < 1:
            raise _unusable(name, value)
        return value

    def number(self, name: str, fallback: float | None = None) -> float:
        value = self.get(name, fallback)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise _unusable(name, value)
        return float(value)

    def optional(self, name: str) -> float | None:
        """Return a number that may be null, which turns its feature off."""
        return None if self.get(name) is None else self.number(name)

    def activation(self, name: str, fallback: str) -> str:
        value = self.get(name, fallback)
        if str(value) not in ACTIVATIONS:
            raise _unusable(name, value)
        return str(value)

    def each_layer(self, name: str, fallback: list[Any], *choices: Any) -> list[Any]:
        """Return a list that has one of `choices` for each layer."""
        values = self.get(name, fallback)
        fits = isinstance(values, list) and len(values) == len(fallback)
        if not fits or any(value not in choices for value in values):
            raise _unusable(name, values)
        return list(values)

    def require(self, **values: Any) -> None:
        """Refuse the model if any of these fields is set to another value."""
        for name, value in values.items():
            if self.get(name, value) != value:
                raise _unusable(name, self.get(name))

    def ignore(self, pattern: str) -> None:
        """Accept the matching fields, which change nothing in this family's forward pass."""
        self._unread = {name for name in self._unread if not re.fullmatch(pattern, name)}

    def section(self, name: str) -> "Config":
        values = self.get(name, {})
        if not isinstance(values, dict):
            raise _unusable(name, values)
        return Config(values)

    def check_all_read(self) -> None:
        for name in sorted(self._unread):
            if not _IRRELEVANT.fullmatch(name) and (name not in _UNLESS_SET or self._values[name]):
                raise NotUnderstood(f"its configuration sets {name}")


def _unusable(name: str, value: Any) -> NotUnderstood:
    if value is None:
        return NotUnderstood(f"its configuration has no {name}")
    return NotUnderstood(f"its configuration sets {name} to {value!r:.80}")
