"""A model's forward pass in NumPy, a layer at a time, so that only that layer need be in memory.

It is used to measure activations, and to compare int8 with floats. Two approximations are close
enough for that. Every GELU is computed as x times a sigmoid. And sliding windows are ignored,
because the texts are shorter than any real model's window.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ct2stream.convert.direct.checkpoint import Array
from ct2stream.convert.direct.declaration import Layer, Stack
from ct2stream.convert.direct.rope import Rope
from ct2stream.convert.direct.rounding import Rounded

Tensors = dict[str, Array]  # by role


def _activate(name: str, x: Array) -> Array:
    if name == "relu":
        return np.maximum(x, 0)
    y: Array = x * (0.5 + 0.5 * np.tanh(x * (0.851 if "gelu" in name else 0.5)))
    return y


def _rotate(rope: Rope, x: Array) -> Array:
    frequencies = rope.theta ** -(np.arange(0, rope.size, 2) / rope.size) / rope.divisors
    angles = np.outer(np.arange(x.shape[-2]), frequencies).astype(np.float32)
    cos, sin = np.cos(angles), np.sin(angles)
    a, b, rest = np.split(x, [rope.size // 2, rope.size], axis=-1)
    turned: Array = np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)
    return turned * np.float32(rope.gain)


def _buckets(count: int, buckets: int, max_distance: int, causal: bool) -> Any:
    """Return T5's bucket for each query and key. Far distances share ever wider buckets."""
    ahead = np.arange(count) - np.arange(count)[:, None]
    one_way, distance = buckets if causal else buckets // 2, np.abs(ahead)
    exact = one_way // 2
    growth = np.log(np.maximum(distance, exact) / exact) / np.log(max_distance / exact)
    far = np.minimum(exact + (growth * (one_way - exact)).astype(int), one_way - 1)
    return np.where(distance < exact, distance, far) + (0 if causal else one_way * (ahead > 0))


def soft_cap(x: Array, cap: float | None) -> Array:
    capped: Array = np.tanh(x / cap) * cap if cap else x
    return capped


class ForwardPass:
    """A batch of texts on its way through one stack. Arrays are (rows, tokens, channels)."""

    def __init__(self, stack: Stack, epsilon: float, hidden: Array, memory: Array | None) -> None:
        self._stack, self._epsilon, self._causal = stack, epsilon, stack.is_decoder
        self.hidden = hidden
        self._memory = memory  # the encoder's output, for a decoder that attends to one
        self._tensors: Tensors = {}
        self._rounded: Mapping[str, Rounded] = {}
        # The input and output of each linear layer in the latest step, by role.
        self.inputs: Tensors = {}
        self.outputs: Tensors = {}

    def normalize(self, tensors: Tensors, role: str) -> None:
        """Apply a norm that is outside the layers, if the stack has it."""
        self._tensors = tensors
        self.hidden = self._norm(role, self.hidden)

    def step(self, layer: Layer, tensors: Tensors, rounded: Mapping[str, Rounded]) -> None:
        """Run one layer. The roles in `rounded` are multiplied in int8."""
        self._tensors, self._rounded = tensors, rounded
        y = self._attend(layer, "", self._enter("attention_norm"), None)
        self._leave("attention_norm", y)
        if self._memory is not None:
            y = self._attend(layer, "cross_", self._enter("cross_norm"), self._memory)
            self._leave("cross_norm", y)
        self._leave("mlp_norm", self._feed_forward(self._enter("mlp_norm")))
        self._tensors, self._rounded = {}, {}

    def _enter(self, norm: str) -> Array:
        return self._norm(norm, self.hidden) if self._stack.pre_norm else self.hidden

    def _leave(self, norm: str, output: Array) -> None:
        added = self.hidden + self._norm(f"after_{norm}", output)
        self.hidden = added if self._stack.pre_norm else self._norm(norm, added)

    def _norm(self, role: str, x: Array) -> Array:
        tensors = self._tensors
        if role not in tensors:
            return x
        if f"{role}_bias" in tensors:
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self._epsilon)
        normed: Array = x * tensors[role] + tensors.get(f"{role}_bias", 0)
        return normed

    def _linear(self, role: str, x: Array) -> Array:
        flat = x.reshape(-1, x.shape[-1])
        if role in self._rounded:
            y = self._rounded[role].multiply(flat)
        else:
            y = flat @ self._tensors[role].T
        y = y.reshape(*x.shape[:-1], -1) + self._tensors.get(f"{role}_bias", 0)
        self.inputs[role], self.outputs[role] = x, y
        return y

    def _score_bias(self) -> Array:
        count, distance = self.hidden.shape[1], self._stack.max_distance
        bias = np.triu(np.full((count, count), -np.inf if self._causal else 0, np.float32), 1)
        if distance:
            table = self._tensors["relative_positions"]
            bias = bias + table.T[:, None, _buckets(count, len(table), distance, self._causal)]
        return bias

    def _attend(self, layer: Layer, prefix: str, x: Array, memory: Array | None) -> Array:
        def heads(role: str, source: Array) -> Array:
            """Project to the shape (rows, key-value heads, heads per group, tokens, channels)."""
            shape = (*source.shape[:2], self._stack.kv_heads, -1, self._stack.head_size)
            split = self._linear(prefix + role, source).reshape(shape)
            return self._norm(f"{prefix}{role}_norm", split.transpose(0, 2, 3, 1, 4))

        other = x if memory is None else memory
        q, k, v = heads("q", x), heads("k", other), heads("v", other)
        if layer.rope:
            q, k = _rotate(layer.rope, q), _rotate(layer.rope, k)
        scores = soft_cap(q @ k.swapaxes(-1, -2) * layer.attention_scale, layer.softcap)
        if memory is None:
            scores += self._score_bias()
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights @ v / weights.sum(-1, keepdims=True)
        return self._linear(f"{prefix}o", mixed.transpose(0, 3, 1, 2, 4).reshape(*x.shape[:2], -1))

    def _feed_forward(self, x: Array) -> Array:
        gated = "gate" in self._tensors
        inner = _activate(self._stack.activation, self._linear("gate" if gated else "up", x))
        if gated:
            inner *= self._linear("up", x)
        return self._linear("down", inner)
