"""Evening out activations, so that they survive int8.

The engine rounds each token's activations to 8 bits with one scale, so a few huge channels leave
the rest with almost no levels. Dividing such a channel by s, in the norm or projection that makes
it, and multiplying the next weights' column by s, leaves the function as it was. The idea is
SmoothQuant's (Xiao et al., 2022). The sizes of the channels come from running a short text
through each layer as it is converted.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ct2stream.convert.direct.checkpoint import Array
from ct2stream.convert.direct.declaration import Layer, Stack
from ct2stream.convert.direct.rope import Rope

Tensors = dict[str, Array]

# Running it is most of a conversion's time, so it is short, and as mixed as it can be.
CALIBRATION_TEXT = """\
The ferry left at 6:45. "Did you bring the map?" Ines asked, and her brother shook his head.

Enzymes lower the activation energy of a reaction, which is why its rate depends on them.

def median(values):
    return sorted(values)[len(values) // 2]

How can I keep bread fresh?
1. **Freeze** it in slices.

Prices rose, the bank said on Tuesday. La ville est calme. \u4eca\u5929\u5f88\u597d\u3002"""

_LIMIT = 64  # keeps scaled weights within reach of float16
_WIDEST_COLUMN = 10  # times the median


def _scales(activations: Array, weights: Array, strength: float = 0.5) -> Array:
    """From the size of each channel's activations, and of the weights that read it."""
    # A channel that the short text left quiet may be loud in another.
    activations = np.maximum(activations, np.median(activations) / 2 + 1e-12)
    weights = np.maximum(weights, np.median(weights) / 8 + 1e-12)
    scales = activations**strength / weights ** (1 - strength)
    clipped: Array = np.clip(scales / np.median(scales), 1 / _LIMIT, _LIMIT).astype(np.float32)
    return clipped


def _inner_scales(activations: Array, weights: Array) -> Array:
    """Inside an MLP few channels fire for each token, so the text says less about them.

    For the first token, some fire thousands of times harder than for any other. Columns that grew
    to match would leave the rest of each row with almost no levels, for every token.
    """
    scales = _scales(activations, weights, 0.4)
    widest = _WIDEST_COLUMN * np.median(scales * weights)
    limited: Array = np.minimum(scales, (widest + 1e-12) / (weights + 1e-12))
    return limited


def _sizes(*matrices: Array) -> Array:
    """The 4-norm of each column: led by its large values, yet steadier than the single largest."""
    squares = (m * m for m in matrices)
    norms: Array = np.sum([np.einsum("ij,ij->j", s, s) for s in squares], axis=0) ** 0.25
    return norms


def _linear(tensors: Tensors, role: str, x: Array) -> Array:
    y: Array = x @ tensors[role].T + tensors.get(f"{role}_bias", 0)
    return y


def _activate(name: str, x: Array) -> Array:
    """Each GELU is taken as x times a sigmoid, which is near enough to find sizes."""
    if name == "relu":
        return np.maximum(x, 0)
    y: Array = x * (0.5 + 0.5 * np.tanh(x * (0.851 if name.startswith("gelu") else 0.5)))
    return y


def _rotate(rope: Rope, x: Array) -> Array:
    frequencies = rope.theta ** -(np.arange(0, rope.size, 2) / rope.size) / rope.divisors
    angles = np.outer(np.arange(x.shape[1]), frequencies).astype(np.float32)
    cos, sin = np.cos(angles), np.sin(angles)
    a, b, rest = np.split(x, [rope.size // 2, rope.size], axis=-1)
    turned: Array = np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], -1)
    return turned * rope.gain


def _divide(tensors: Tensors, role: str, scales: Array) -> None:
    """Scale down what a norm or a linear layer puts out."""
    tensors[role] /= scales if tensors[role].ndim == 1 else scales[:, None]
    if f"{role}_bias" in tensors:
        tensors[f"{role}_bias"] /= scales


def _centre(tensors: Tensors, norm: str, x: Array) -> Array | None:
    """Take each channel's mean out of `x`, and out of its norm, if that has a bias to hold it."""
    if f"{norm}_bias" not in tensors:
        return None
    mean: Array = x[1:].mean(0)  # the first token is unlike any other
    x -= mean
    tensors[f"{norm}_bias"] -= mean
    return mean


def _buckets(count: int, buckets: int, max_distance: int, causal: bool) -> Any:
    """T5's, for each query and key: one for each short distance, then ever wider ones."""
    ahead = np.arange(count) - np.arange(count)[:, None]
    one_way, distance = buckets if causal else buckets // 2, np.abs(ahead)
    exact = one_way // 2
    growth = np.log(np.maximum(distance, exact) / exact) / np.log(max_distance / exact)
    far = np.minimum(exact + (growth * (one_way - exact)).astype(int), one_way - 1)
    return np.where(distance < exact, distance, far) + (0 if causal else one_way * (ahead > 0))


def _smooth_input(tensors: Tensors, norm: str, x: Array, roles: Sequence[str]) -> None:
    """Between a norm, whose output is `x`, and the linear layers that read it."""
    if (mean := _centre(tensors, norm, x)) is not None:
        tensors |= {f"{role}_bias": _linear(tensors, role, mean) for role in roles}
    scales = _scales(_sizes(x), _sizes(*(tensors[role] for role in roles)))
    _divide(tensors, norm, scales)
    for role in roles:
        tensors[role] *= scales


class Smoother:
    """Carries the calibration text through a pre-norm stack, one layer at a time.

    Each step runs a part of a layer, then rescales its tensors in place.
    """

    def __init__(self, stack: Stack, epsilon: float, embedded: Array, causal: bool) -> None:
        self._stack, self._epsilon, self._hidden, self._causal = stack, epsilon, embedded, causal
        self.encoder: Smoother | None = None  # that has run, for a decoder that attends to one
        self.scales = np.ones(embedded.shape[1], np.float32)  # of the stack's output

    def _norm(self, tensors: Tensors, role: str, x: Array) -> Array:
        if role not in tensors:
            return x
        if f"{role}_bias" in tensors:
            x = x - x.mean(-1, keepdims=True)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + self._epsilon)
        normed: Array = x * tensors[role] + tensors.get(f"{role}_bias", 0)
        return normed

    def _score_bias(self, tensors: Tensors) -> Array:
        """No real window is as short as the text."""
        count, distance = len(self._hidden), self._stack.max_distance
        bias = np.triu(np.full((count, count), -np.inf if self._causal else 0, np.float32), 1)
        if distance:
            table = tensors["relative_positions"]
            bias = bias + table.T[:, None, _buckets(count, len(table), distance, self._causal)]
        return bias

    def _attend(self, layer: Layer, tensors: Tensors, memory: Array | None = None) -> None:
        stack = self._stack
        prefix, norm = ("", "attention_norm") if memory is None else ("cross_", "cross_norm")
        x = self._norm(tensors, norm, self._hidden)
        other = x if memory is None else memory
        q, k, v = (
            _linear(tensors, prefix + role, y).reshape(len(y), -1, stack.head_size).swapaxes(0, 1)
            for role, y in zip("qkv", (x, other, other), strict=True)
        )
        q, k = self._norm(tensors, "q_norm", q), self._norm(tensors, "k_norm", k)
        if layer.rope:
            q, k = _rotate(layer.rope, q), _rotate(layer.rope, k)
        q = q.reshape(len(k), -1, *q.shape[1:]) * layer.attention_scale
        scores = q @ k[:, None].swapaxes(-1, -2)
        if layer.softcap:
            scores = np.tanh(scores / layer.softcap) * layer.softcap
        if memory is None:
            scores += self._score_bias(tensors)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights @ v[:, None] / weights.sum(-1, keepdims=True)
        merged, o = mixed.transpose(2, 0, 1, 3).reshape(len(x), -1), f"{prefix}o"
        self._hidden += self._norm(tensors, "after_attention_norm", _linear(tensors, o, merged))

        _smooth_input(tensors, norm, x, ("q", "k", "v") if memory is None else ("cross_q",))
        # Heads that share their values must share their scales.
        shape = (stack.kv_heads, -1, stack.head_size)
        by_head = (_sizes(m).reshape(shape) for m in (merged, tensors[o]))
        shared = _scales(*(np.linalg.norm(heads, 4, axis=1) for heads in by_head))
        tensors[o] *= np.repeat(shared, stack.heads // stack.kv_heads, axis=0).ravel()
        _divide(tensors, f"{prefix}v", shared.ravel())

    def _feed_forward(self, tensors: Tensors) -> None:
        roles = ("gate", "up") if "gate" in tensors else ("up",)
        x = self._norm(tensors, "mlp_norm", self._hidden)
        inner = _activate(self._stack.activation, _linear(tensors, roles[0], x))
        if "gate" in tensors:
            inner *= _linear(tensors, "up", x)
        self._hidden += self._norm(tensors, "after_mlp_norm", _linear(tensors, "down", inner))

        _smooth_input(tensors, "mlp_norm", x, roles)
        if "gate" in tensors or self._stack.activation == "relu":  # no other lets a scale through
            scales = _inner_scales(_sizes(inner), _sizes(tensors["down"]))
            tensors["down"] *= scales
            _divide(tensors, "up", scales)

    def smooth(self, layer: Layer, tensors: Tensors) -> None:
        self._attend(layer, tensors)
        if self.encoder:
            for role in ("cross_k", "cross_v"):
                tensors[role] *= self.encoder.scales
            self._attend(layer, tensors, self.encoder._hidden)
        self._feed_forward(tensors)

    def smooth_output(self, tensors: Tensors, blocks: Callable[[], Iterable[Array]] | None) -> None:
        """After the last layer. Whatever reads the stack's output must then take on `scales`.

        `blocks` gives the matrix that does, unless this is an encoder, which has many.
        """
        x = self._norm(tensors, "norm", self._hidden)
        sizes = np.ones_like(self.scales)
        if blocks:
            sizes = _sizes(np.stack([_sizes(block) for block in blocks()]))
            if (mean := _centre(tensors, "norm", x)) is not None:
                moved = np.concatenate([block @ mean for block in blocks()])
                tensors["output_bias"] = moved + tensors.get("output_bias", 0)
        self.scales = _scales(_sizes(x), sizes)
        _divide(tensors, "norm", self.scales)
        self._hidden = x / self.scales
