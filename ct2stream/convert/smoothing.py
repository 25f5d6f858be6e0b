"""Evening out activations, so that they survive int8.

The engine rounds each token's activations to 8 bits with one scale, so a few huge channels leave
the rest with almost no levels. Dividing such a channel by s, in the norm or projection that makes
it, and multiplying the next weights' column by s, leaves the function as it was. The idea is
SmoothQuant's (Xiao et al., 2022). The sizes of the channels come from running a short text
through each layer as it is converted.
"""

import numpy as np

from ct2stream.convert.llama_config import LlamaConfig
from ct2stream.convert.tensors import Array

Layer = dict[str, Array]

# Running it is most of a conversion's time, so it is short, and as mixed as it can be.
CALIBRATION_TEXT = """\
The ferry left at 6:45. "Did you bring the map?" Ines asked, and her brother shook his head.

Enzymes lower the activation energy of a reaction, which is why its rate depends on them.

def median(values):
    return sorted(values)[len(values) // 2]

How can I keep bread fresh?
1. **Freeze** it in slices.

Prices rose, the bank said on Tuesday. La ville est calme. \u4eca\u5929\u5f88\u597d\u3002"""

_STRENGTH = 0.5
_LIMIT = 64  # keeps scaled weights within reach of float16


def _scales(activations: Array, weights: Array) -> Array:
    """From the size of each channel's activations, and of the weights that read it."""
    # A channel that the short text left quiet may be loud in another.
    activations = np.maximum(activations, np.median(activations) / 2 + 1e-12)
    weights = np.maximum(weights, np.median(weights) / 8 + 1e-12)
    scales = activations**_STRENGTH / weights ** (1 - _STRENGTH)
    clipped: Array = np.clip(scales / np.median(scales), 1 / _LIMIT, _LIMIT).astype(np.float32)
    return clipped


def sizes(*matrices: Array) -> Array:
    """The 4-norm of each column: led by its large values, yet steadier than the single largest."""
    squares = (m * m for m in matrices)
    norms: Array = np.sum([np.einsum("ij,ij->j", s, s) for s in squares], axis=0) ** 0.25
    return norms


class Smoother:
    """Carries the calibration text through the model, one layer at a time."""

    def __init__(self, config: LlamaConfig, embedded: Array) -> None:
        self._config = config
        self._hidden = embedded
        count, size = len(embedded), config.head_size
        # Over so few positions, Llama 3's scaling of the slowest frequencies changes nothing.
        rope = config.rope
        stretch = np.array(rope.settings["factor"] if rope.kind == "linear" else rope.divisors or 1)
        frequencies = rope.theta ** -(np.arange(0, size, 2) / size) / stretch
        angles = np.outer(np.arange(count), frequencies).astype(np.float32)
        self._cos, self._sin = np.cos(angles), np.sin(angles)
        self._mask = np.triu(np.full((count, count), -np.inf, np.float32), 1)

    def _norm(self, x: Array, weight: Array) -> Array:
        normed: Array = x / np.sqrt((x * x).mean(-1, keepdims=True) + self._config.epsilon) * weight
        return normed

    def _heads(self, layer: Layer, name: str, x: Array) -> Array:
        y = _linear(layer, name, x).reshape(len(x), -1, self._config.head_size).transpose(1, 0, 2)
        if name == "v":
            return y
        if f"{name}_norm" in layer:
            y = self._norm(y, layer[f"{name}_norm"])
        a, b = np.split(y, 2, axis=-1)
        return np.concatenate([a * self._cos - b * self._sin, b * self._cos + a * self._sin], -1)

    def _attend(self, layer: Layer, x: Array) -> Array:
        config = self._config
        q, k, v = (self._heads(layer, name, x) for name in "qkv")
        q = q.reshape(config.kv_heads, -1, len(x), config.head_size) * config.attention_scale
        scores = q @ k[:, None].swapaxes(-1, -2) * config.rope.gain + self._mask
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = weights @ v[:, None] / weights.sum(-1, keepdims=True)
        merged: Array = mixed.transpose(2, 0, 1, 3).reshape(len(x), -1)
        return merged

    def smooth(self, layer: Layer) -> None:
        """Run the layer, then rescale its tensors in place."""
        config = self._config
        before_attention = self._norm(self._hidden, layer["attention_norm"])
        attended = self._attend(layer, before_attention)
        self._hidden = self._hidden + _linear(layer, "o", attended)
        before_mlp = self._norm(self._hidden, layer["mlp_norm"])
        gate = _linear(layer, "gate", before_mlp)
        inner = gate * (0.5 + 0.5 * np.tanh(gate / 2)) * _linear(layer, "up", before_mlp)
        self._hidden = self._hidden + _linear(layer, "down", inner)

        for norm, x, names in (
            ("attention_norm", before_attention, ("q", "k", "v")),
            ("mlp_norm", before_mlp, ("gate", "up")),
        ):
            scales = _scales(sizes(x), sizes(*(layer[name] for name in names)))
            layer[norm] /= scales
            for name in names:
                layer[name] *= scales
        # Heads that share their values must share their scales.
        shape = (config.kv_heads, -1, config.head_size)
        by_head = (sizes(m).reshape(shape) for m in (attended, layer["o"]))
        shared = _scales(*(np.linalg.norm(heads, 4, axis=1) for heads in by_head))
        layer["o"] *= np.repeat(shared, config.heads // config.kv_heads, axis=0).ravel()
        _divide_rows(layer, "v", shared.ravel())
        scales = _scales(sizes(inner), sizes(layer["down"]))
        layer["down"] *= scales
        _divide_rows(layer, "up", scales)

    def output_scales(self, norm: Array, weight_sizes: Array) -> Array:
        """The scales for the output projection, once every layer has been run."""
        return _scales(sizes(self._norm(self._hidden, norm)), weight_sizes)


def _linear(layer: Layer, name: str, x: Array) -> Array:
    y: Array = x @ layer[name].T + layer.get(f"{name}_bias", 0)
    return y


def _divide_rows(layer: Layer, name: str, scales: Array) -> None:
    layer[name] /= scales[:, None]
    if f"{name}_bias" in layer:
        layer[f"{name}_bias"] /= scales
