"""The facts about a model that convert/ finds out, and that a runner needs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from ct2stream.generation_config import Defaults

ModelKind = Literal["decoder", "encoder-decoder"]
PAGE = 64  # The tokens in a page. It must match native/kernels.h.


class AttentionLayer(NamedTuple):
    width: int  # The number of values in one token's keys.
    window: int  # How many tokens each token attends to, including itself. 0 means all.
    rope_twin: int  # The index of the first layer with the same RoPE.


@dataclass(frozen=True)
class PageLayout:
    """Layers with the same window form a group. A page holds one group's keys and values."""

    layers: Sequence[AttentionLayer]
    half: bool  # Whether pages hold float16 rather than float32.

    @cached_property
    def windows(self) -> list[int]:
        """The window of each group."""
        return sorted({layer.window for layer in self.layers})

    @cached_property
    def page_bytes(self) -> list[int]:
        """The size of a page in each group."""
        item = 2 if self.half else 4
        return [item * self._values(window, len(self.layers)) for window in self.windows]

    @property
    def token_bytes(self) -> int:
        return sum(self.page_bytes) // PAGE

    def place(self, layer: int) -> tuple[int, int]:
        """Return a layer's group, and the offset of its values within a page."""
        window = self.layers[layer].window
        return self.windows.index(window), self._values(window, layer)

    def _values(self, window: int, layers: int) -> int:
        return sum(
            2 * PAGE * layer.width for layer in self.layers[:layers] if layer.window == window
        )


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """What is known about a model. CTranslate2's API reveals none of it."""

    tokens: Sequence[str]
    context_length: int
    end_ids: frozenset[int]
    kind: ModelKind
    # The default sizes are for `wrap`, and are those of a model with 7 billion weights.
    bytes_per_token: int = 2**20  # In CTranslate2's own KV cache.
    state_tokens: int = 0  # Linear attention's state takes as much memory as this many tokens.
    heads: int = 32
    forced_start: Sequence[int] = ()
    has_start_token: bool = True  # If not, CTranslate2 starts from the first forced token.
    defaults: Defaults = field(default_factory=Defaults)
    # This is False if a cached prefix could be longer than an unpatched sliding window. CTranslate2
    # would then write past its buffers, and the process would abort.
    caches_prefixes: bool = True
    cache_copies: int = 1  # How many copies of a row's KV cache exist while it is being extended.
