"""What conversion knows of a model, and a runner needs in order to run it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from ct2stream.generation_config import Defaults

ModelKind = Literal["decoder", "encoder-decoder"]
PAGE = 64  # tokens, as in native/kernels.h


class AttentionLayer(NamedTuple):
    width: int  # of a token's keys
    window: int  # how many tokens each attends to, itself included; 0 for all
    rope_twin: int  # the first layer with the same RoPE


@dataclass(frozen=True)
class PageLayout:
    """Layers with the same window form a group. A page holds one group's keys and values."""

    layers: Sequence[AttentionLayer]
    half: bool  # float16, or else float32

    @cached_property
    def windows(self) -> list[int]:
        """Of each group."""
        return sorted({layer.window for layer in self.layers})

    @cached_property
    def page_bytes(self) -> list[int]:
        """Of each group."""
        item = 2 if self.half else 4
        return [item * self._values(window, len(self.layers)) for window in self.windows]

    @property
    def token_bytes(self) -> int:
        return sum(self.page_bytes) // PAGE

    def place(self, layer: int) -> tuple[int, int]:
        """A layer's group, and how many values lie before its own in a page."""
        window = self.layers[layer].window
        return self.windows.index(window), self._values(window, layer)

    def _values(self, window: int, layers: int) -> int:
        return sum(
            2 * PAGE * layer.width for layer in self.layers[:layers] if layer.window == window
        )


@dataclass(frozen=True, slots=True)
class ModelConfig:
    """What is known of a model. CTranslate2 itself tells none of it."""

    tokens: Sequence[str]
    context_length: int
    end_ids: frozenset[int]
    kind: ModelKind
    # The defaults, for a wrapped engine, are those of a model of 7 billion weights.
    bytes_per_token: int = 2**20  # of CTranslate2's own KV cache
    state_tokens: int = 0  # the state of linear attention takes as much memory as so many tokens
    heads: int = 32
    forced_start: Sequence[int] = ()
    has_start_token: bool = True  # or else the engine starts from the first token that is forced
    defaults: Defaults = field(default_factory=Defaults)
    # False where a cached prefix may be longer than a window that CTranslate2 would trim it to.
    # It then writes past its buffers, and the process aborts.
    caches_prefixes: bool = True
    cache_copies: int = 1  # that a running row needs, as its cache is copied to be changed
