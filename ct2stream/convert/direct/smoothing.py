"""Evening out activations, so that they survive int8.

The plain engine rounds each token's activations to 8 bits with one scale, so a few huge channels
leave the rest with almost no levels. Dividing such a channel by s, in the norm or projection that
makes it, and multiplying the next weights' column by s, leaves the function as it was. The idea is
SmoothQuant's (Xiao et al., 2022). A column that grows too wide takes the levels of the other
weights, though, so inside an MLP the loudest channels are split into several instead.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ct2stream.convert.direct.checkpoint import Array
from ct2stream.convert.direct.declaration import Stack
from ct2stream.convert.direct.forward import Tensors
from ct2stream.convert.direct.rounding import row_scales


class _Tradeoff(NamedTuple):
    strength: float  # the power of a channel's size that is moved into its weights
    fewest_levels: float  # of the median weight after a norm, which has about 17 before smoothing


_USUAL = _Tradeoff(0.5, 11)
_IF_MASSIVE = _Tradeoff(0.5, 6)  # more of the weights' precision is given up for the activations'
_FOR_INT4 = _Tradeoff(0.25, 11)  # the weights have little to give
_LIMIT = 64  # of a scale; it keeps scaled weights within reach of float16
_WIDEST = 4  # how wide a column of an MLP's last weights may grow, against the median
_MASSIVE = 10  # of `massiveness`
_LOUD = 100  # a channel's peak, against the mean size of a usual token's activations
_COPIES = 1 / 16  # the most in one MLP, as a share of its channels
_REMAINDER = 64  # what rounding takes from a weight, times this, is within 32 levels


def _scales(activations: Array, weights: Array, strength: float) -> Array:
    """From the size of each channel's activations, and of the weights that read it."""
    # A channel that the short text left quiet may be loud in another.
    activations = np.maximum(activations, np.median(activations) / 2 + 1e-12)
    weights = np.maximum(weights, np.median(weights) / 8 + 1e-12)
    scales = activations**strength / weights ** (1 - strength)
    clipped: Array = np.clip(scales / np.median(scales), 1 / _LIMIT, _LIMIT).astype(np.float32)
    return clipped


def _keeping_levels(scales: Array, weights: Array, fewest: float) -> Array:
    """Lower the largest scales, until the median weight is rounded to `fewest` levels or more."""
    while scales.max() > 2:
        scaled = weights * scales
        if np.median(abs(scaled) * row_scales(scaled)[:, None]) >= fewest:
            break
        scales = np.minimum(scales, 0.8 * scales.max())
    return scales


def _sizes(*arrays: Array) -> Array:
    """Each channel's 4-norm: led by its large values, yet steadier than the single largest."""
    squares = (np.square(array).reshape(-1, array.shape[-1]) for array in arrays)
    norms: Array = np.sum([np.einsum("ij,ij->j", s, s) for s in squares], axis=0) ** 0.25
    return norms


def _divide(tensors: Tensors, role: str, scales: Array) -> None:
    """Scale down what a norm or a linear layer puts out."""
    tensors[role] /= scales if tensors[role].ndim == 1 else scales[:, None]
    if f"{role}_bias" in tensors:
        tensors[f"{role}_bias"] /= scales


def _centre(tensors: Tensors, norm: str, x: Array) -> Array | None:
    """Take each channel's mean out of `x`, and out of its norm, if that has a bias to hold it."""
    if f"{norm}_bias" not in tensors:
        return None
    mean: Array = x[:, 1:].mean((0, 1))  # the first token is unlike any other
    x -= mean
    tensors[f"{norm}_bias"] -= mean
    return mean


def massiveness(output: Array) -> float:
    """Of an attention's or an MLP's output: the longest token's, against the median token's.

    A few of those give some tokens massive values, or take them away again, and every other token
    depends on that.
    """
    lengths = np.linalg.norm(output, axis=-1) + 1e-12
    return float(lengths.max() / np.median(lengths))


def _smooth_input(
    tensors: Tensors, norm: str, roles: Sequence[str], x: Array, tradeoff: _Tradeoff
) -> None:
    """Between a norm, whose output is `x`, and the linear layers that read it."""
    if (mean := _centre(tensors, norm, x)) is not None:
        for role in roles:
            tensors[f"{role}_bias"] = tensors[role] @ mean + tensors.get(f"{role}_bias", 0)
    # Where one channel towers, the norm shrinks the token's others. They count no less for that.
    usual = np.median(abs(x), axis=-1, keepdims=True)
    relative = x / np.maximum(usual, np.median(usual) / 1e3 + 1e-12)
    weights = _sizes(*(tensors[role] for role in roles))
    some = np.concatenate([tensors[role][:: 1 + len(tensors[role]) // 128] for role in roles])
    scales = _scales(_sizes(relative), weights, tradeoff.strength)
    scales = _keeping_levels(scales, some, tradeoff.fewest_levels)
    _divide(tensors, norm, scales)
    for role in roles:
        tensors[role] *= scales


def _smooth_values(
    stack: Stack, tensors: Tensors, prefix: str, mixed: Array, tradeoff: _Tradeoff
) -> None:
    """Between the values and attention's output. Heads that share values must share scales."""
    shape = (stack.kv_heads, -1, stack.head_size)
    by_head = (_sizes(m).reshape(shape) for m in (mixed, tensors[f"{prefix}o"]))
    activations, weights = (np.linalg.norm(heads, 4, axis=1) for heads in by_head)
    shared = _scales(activations, weights, tradeoff.strength)
    tensors[f"{prefix}o"] *= np.repeat(shared, stack.heads // stack.kv_heads, axis=0).ravel()
    _divide(tensors, f"{prefix}v", shared.ravel())


def _smooth_inner(tensors: Tensors, inner: Array, tradeoff: _Tradeoff) -> Array:
    """Few channels fire for each token, so the text says less of them. Returns them, smoothed."""
    weights = _sizes(tensors["down"])
    scales = _scales(_sizes(inner), weights, 0.8 * tradeoff.strength)
    widest = (_WIDEST * np.median(scales * weights) + 1e-12) / (weights + 1e-12)
    scales = np.minimum(scales, np.maximum(widest, 1 / _LIMIT))
    tensors["down"] *= scales
    _divide(tensors, "up", scales)
    smoothed: Array = inner / scales
    return smoothed


def _count_parts(inner: Array) -> np.ndarray:
    """Into how many parts to split each channel. Each copy goes to the one that is then loudest."""
    sizes = abs(inner).reshape(-1, inner.shape[-1])
    peaks, loud = sizes.max(axis=0), _LOUD * np.median(sizes.mean(axis=1))
    parts = np.ones(len(peaks), int)
    for _ in range(int(_COPIES * len(parts))):
        loudest = np.argmax(peaks / parts)
        if peaks[loudest] / parts[loudest] > loud:
            parts[loudest] += 1
    return parts


def _split_inner(tensors: Tensors, parts: np.ndarray) -> None:
    """Widen the MLP, so that each of a loud channel's parts carries an equal share of it.

    A huge activation also magnifies the rounding of the weights that read it. So each such channel
    gets one more copy, whose weights are what rounding will take from the others'.
    """
    count, split = len(parts), np.flatnonzero(parts > 1)
    copies = np.repeat(split, parts[split] - 1)
    # Side by side, equal weights would add up past the bounds on neighbours.
    places = np.linspace(0, count, len(copies), endpoint=False).astype(int)
    sources = np.insert(np.arange(count), places, copies)
    down = tensors["down"].take(sources, axis=1)
    # Zeros make the width a multiple of 16, and keep the remainders from changing a row's scale.
    zeros = 1 + -(len(sources) + len(split) + 1) % 16
    down = np.pad(down, [(0, 0), (0, zeros + len(split))])
    scales = row_scales(down)[:, None]
    exact = tensors["down"][:, split]
    down[:, -len(split) :] = (exact - np.rint(exact * scales) / scales) * _REMAINDER
    tensors["down"] = down

    rows = np.concatenate([sources, np.zeros(zeros, int), split])
    for role in tensors.keys() & {"gate", "gate_bias", "up", "up_bias"}:
        tensors[role] = tensors[role][rows]
    shares = [parts[sources], np.full(zeros, np.inf), np.full(len(split), _REMAINDER)]
    _divide(tensors, "up", np.concatenate(shares, dtype=np.float32))


def smooth_layer(
    stack: Stack, tensors: Tensors, inputs: Tensors, massive: dict[str, float], int4: bool
) -> None:
    """Change the tensors of a pre-norm layer, from its `inputs` and its outputs' `massiveness`."""

    def tradeoff(last: str) -> _Tradeoff:
        if massive[last] > _MASSIVE:
            return _IF_MASSIVE
        return _FOR_INT4 if int4 else _USUAL

    _smooth_input(tensors, "attention_norm", ("q", "k", "v"), inputs["q"], tradeoff("o"))
    _smooth_values(stack, tensors, "", inputs["o"], tradeoff("o"))
    if "cross_q" in tensors:
        _smooth_input(tensors, "cross_norm", ("cross_q",), inputs["cross_q"], tradeoff("cross_o"))
        _smooth_values(stack, tensors, "cross_", inputs["cross_o"], tradeoff("cross_o"))
    roles = ("gate", "up") if "gate" in tensors else ("up",)
    _smooth_input(tensors, "mlp_norm", roles, inputs["up"], tradeoff("down"))
    if "gate" in tensors or stack.activation == "relu":  # no other lets a scale through
        parts = _count_parts(_smooth_inner(tensors, inputs["down"], tradeoff("down")))
        if parts.max() > 1:
            _split_inner(tensors, parts)


def smooth_output(
    tensors: Tensors, x: Array, blocks: Callable[[], Iterable[Array]] | None
) -> Array:
    """Change the last norm, whose output is `x`. Returns the scales for whatever reads it.

    `blocks` gives the matrix that does, unless this is an encoder, which has many.
    """
    sizes = np.ones(x.shape[-1], np.float32)
    if blocks:
        sizes = _sizes(np.stack([_sizes(block) for block in blocks()]))
        if (mean := _centre(tensors, "norm", x)) is not None:
            moved = np.concatenate([block @ mean for block in blocks()])
            tensors["output_bias"] = moved + tensors.get("output_bias", 0)
    scales = _scales(_sizes(x), sizes, _USUAL.strength)
    _divide(tensors, "norm", scales)
    return scales
