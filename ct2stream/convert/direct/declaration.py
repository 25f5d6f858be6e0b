"""The classes with which a family describes a model. No weight is read until it is written."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from ct2stream.convert.direct.checkpoint import Array, Checkpoint
from ct2stream.convert.direct.config import NotUnderstood
from ct2stream.convert.direct.place import to_float
from ct2stream.convert.direct.rope import Rope

_VALUES_AT_ONCE = 2**18


@dataclass(frozen=True, slots=True, eq=False)
class Weight:
    """A tensor of the checkpoint, and how to slice, scale and shift it when it is read."""

    names: tuple[str, ...]  # the first that the checkpoint has is read
    shape: tuple[int, ...]  # as it is stored
    default: Array | None = None  # used if the checkpoint has none of the names
    transposed: bool = False
    rows: slice = field(default_factory=lambda: slice(None))
    factor: float | Array = 1.0
    offset: float | Array = 0.0

    @property
    def count(self) -> int:
        """The number of rows that are used."""
        return len(range(self.shape[0])[self.rows])

    def times(self, factor: float | Array) -> "Weight":
        return replace(self, factor=self.factor * factor, offset=self.offset * factor)

    def plus(self, offset: float | Array) -> "Weight":
        return replace(self, offset=self.offset + offset)

    def split(self, *counts: int) -> list["Weight"]:
        """Split it into consecutive parts with these numbers of rows."""
        ends = zip(counts, accumulate(counts), strict=True)
        return [replace(self, rows=slice(end - count, end)) for count, end in ends]

    def view(self, checkpoint: Checkpoint) -> np.ndarray:
        name = checkpoint.find(self.names)
        stored = checkpoint.places[name].view() if name else np.asarray(self.default)
        return (stored.T if self.transposed else stored)[self.rows]

    def read(self, checkpoint: Checkpoint, rows: slice | list[int] = slice(None)) -> Array:
        """Return a copy in float32, which the caller may change."""
        values = to_float(self.view(checkpoint)[rows])
        if (name := checkpoint.find(self.names)) in checkpoint.updates:
            values += checkpoint.updates[name].read(self.rows, rows)
        if np.any(self.factor != 1):
            values *= self.factor
        if np.any(self.offset):
            values += self.offset
        return values

    def blocks(self, checkpoint: Checkpoint) -> Iterator[Array]:
        """Read a large matrix a block of rows at a time."""
        count, width = self.view(checkpoint).shape
        step = max(1, _VALUES_AT_ONCE // width)
        return (self.read(checkpoint, slice(i, i + step)) for i in range(0, count, step))


def weight(names: str, *shape: int, default: Array | None = None) -> Weight:
    """`names` is separated by spaces, since a tied tensor may be stored under any of several."""
    return Weight(tuple(names.split()), shape, default)


def module(role: str, name: str, *shape: int, bias: bool = False) -> dict[str, Weight]:
    """Declare the tensors of a norm, or of a linear layer, whose shape is (outputs, inputs)."""
    tensors = {role: weight(f"{name}.weight", *shape)}
    if bias:
        tensors[f"{role}_bias"] = weight(f"{name}.bias", shape[0])
    return tensors


@dataclass(slots=True)
class Layer:
    """Tensors are keyed by the roles that writer.py lists. A norm with no bias is an RMS norm."""

    tensors: dict[str, Weight]
    attention_scale: float
    rope: Rope | None = None
    window: int | None = None
    softcap: float | None = None


@dataclass(slots=True)
class Stack:
    """An encoder or a decoder.

    The roles of the tensors outside its layers are embeddings, positions, norm and output. BERT
    adds token_types and embeddings_norm, BART adds embeddings_norm, and MPNet adds pad_position.
    """

    tensors: dict[str, Weight]
    layers: list[Layer]
    heads: int
    kv_heads: int
    head_size: int
    activation: str
    embedding_scale: float = 1.0
    pre_norm: bool = True
    max_distance: int | None = None  # of relative positions
    softcap: float | None = None  # of the logits

    @property
    def is_decoder(self) -> bool:
        return "output" in self.tensors

    @property
    def width(self) -> int:
        return self.tensors["embeddings"].shape[1]


@dataclass(slots=True)
class Plan:
    stack: Stack  # the decoder, if there is one
    epsilon: float
    positions: int | None  # the length that the model states
    encoder: Stack | None = None  # of an encoder-decoder
    start_id: int | None = None  # the token from which an encoder-decoder's reply starts
    unused: str = r".*\.inv_freq"  # a pattern of the tensors that play no part
    smoothed: bool = True  # whether to smooth it for int8, which needs pre-norm layers
    pooled: bool = False  # whether its hidden states are pooled, to embed or rerank

    @property
    def context_limit(self) -> int | None:
        """The length beyond which the converted model would differ from the original."""
        limits = [layer.rope.limit for layer in self.stack.layers if layer.rope]
        if table := self.stack.tensors.get("positions"):
            limits.append(table.count)
        return min(filter(None, limits), default=None)

    @property
    def context_length(self) -> int | None:
        return min(filter(None, (self.positions, self.context_limit)), default=None)

    @property
    def weights(self) -> list[Weight]:
        stacks = [stack for stack in (self.encoder, self.stack) if stack]
        parts = [s.tensors for s in stacks] + [layer.tensors for s in stacks for layer in s.layers]
        return [tensor for part in parts for tensor in part.values()]

    def check(self, checkpoint: Checkpoint) -> None:
        """Check that the checkpoint holds exactly the tensors that the configuration implies."""
        unexpected = set(checkpoint.shapes)
        for tensor in self.weights:
            name = checkpoint.find(tensor.names)
            if name is None and tensor.default is None:
                raise NotUnderstood(f"it has no tensor {tensor.names[0]}")
            if name and checkpoint.shapes[name] != tensor.shape:
                raise NotUnderstood(f"its tensor {name} is not as its configuration says")
            unexpected -= set(tensor.names)
        if self.encoder and self.start_id not in range(self.stack.tensors["output"].shape[0]):
            raise NotUnderstood("its decoder_start_token_id is not in its vocabulary")
        for name in sorted(unexpected):
            if not re.fullmatch(self.unused, name):
                raise NotUnderstood(f"its configuration has no place for its tensor {name}")
