"""Evening out activations, so that they survive int8.

CTranslate2 rounds each token's activations to 8 bits with one scale, so a few outlier channels
leave the rest with almost no precision. Such a channel is divided by s in the norm or projection
that produces it, and the column of weights that reads it is multiplied by s. The model then
computes the same function. The idea is SmoothQuant's (Xiao et al., 2022).

A column that grows too large costs the other weights their precision, though. So inside an MLP,
the largest channels are split into several instead.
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
    fewest_levels: float  # the least int8 level for the median weight; unsmoothed, it is about 17


_USUAL = _Tradeoff(0.5, 11)
_IF_MASSIVE = _Tradeoff(0.5, 6)  # the weights give up more precision to the activations
_FOR_INT4 = _Tradeoff(0.25, 11)  # 4-bit weights have little precision to spare
_LIMIT = 64  # the largest scale, which keeps scaled weights within the range of float16
_WIDEST = 4  # how large a column of an MLP's "down" matrix may grow, relative to the median
_MASSIVE = 10  # an output with a higher `massiveness` counts as massive
_LOUD = 100  # a channel is split if its peak is this many times a typical token's mean activation
_COPIES = 1 / 16  # the most copies in one MLP, as a share of its channels
_REMAINDER = 64  # a weight's rounding error is stored times this, which is at most 32 levels


def _scales(activations: Array, weights: Array, strength: float) -> Array:
    """Choose each channel's scale from the sizes of its activations and of its weights."""
    # A channel that is small in the calibration text may be large in another text.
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
    """Return each channel's 4-norm, which follows large values but is steadier than the maximum."""
    squares = (np.square(array).reshape(-1, array.shape[-1]) for array in arrays)
    norms: Array = np.sum([np.einsum("ij,ij->j", s, s) for s in squares], axis=0) ** 0.25
    return norms


def _divide(tensors: Tensors, role: str, scales: Array) -> None:
    """Divide the output of a norm or a linear layer by the scales."""
    tensors[role] /= scales if tensors[role].ndim == 1 else scales[:, None]
    if f"{role}_bias" in tensors:
        tensors[f"{role}_bias"] /= scales


def _centre(tensors: Tensors, norm: str, x: Array) -> Array | None:
    """If the norm has a bias, subtract each channel's mean from it and `x`. Return the means."""
    if f"{norm}_bias" not in tensors:
        return None
    mean: Array = x[:, 1:].mean((0, 1))  # the first token is an attention sink, and so atypical
    x -= mean
    tensors[f"{norm}_bias"] -= mean
    return mean


def massiveness(output: Array) -> float:
    """Return the largest norm of any token's output, divided by the median token's.

    A few attention blocks and MLPs give some tokens massive activations, or remove them again.
    Every other token depends on those.
    """
    lengths = np.linalg.norm(output, axis=-1) + 1e-12
    return float(lengths.max() / np.median(lengths))


def _smooth_input(
    tensors: Tensors, norm: str, roles: Sequence[str], x: Array, tradeoff: _Tradeoff
) -> None:
    """Smooth between a norm, whose output is `x`, and the linear layers that read it."""
    if (mean := _centre(tensors, norm, x)) is not None:
        for role in roles:
            tensors[f"{role}_bias"] = tensors[role] @ mean + tensors.get(f"{role}_bias", 0)
    # One huge channel makes the norm shrink a token's other channels, which matter just as much.
    # So each token is measured against its own median.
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
    """Smooth between the values and attention's output. Heads that share values share scales."""
    shape = (stack.kv_heads, -1, stack.head_size)
    by_head = (_sizes(m).reshape(shape) for m in (mixed, tensors[f"{prefix}o"]))
    activations, weights = (np.linalg.norm(heads, 4, axis=1) for heads in by_head)
    shared = _scales(activations, weights, tradeoff.strength)
    tensors[f"{prefix}o"] *= np.repeat(shared, stack.heads // stack.kv_heads, axis=0).ravel()
    _divide(tensors, f"{prefix}v", shared.ravel())


def _smooth_inner(tensors: Tensors, inner: Array, tradeoff: _Tradeoff) -> Array:
    """Smooth an MLP's inner activations, and return them."""
    # Few channels are active for each token, so calibration is less reliable, and smoothing weaker.
    weights = _sizes(tensors["down"])
    scales = _scales(_sizes(inner), weights, 0.8 * tradeoff.strength)
    widest = (_WIDEST * np.median(scales * weights) + 1e-12) / (weights + 1e-12)
    scales = np.minimum(scales, np.maximum(widest, 1 / _LIMIT))
    tensors["down"] *= scales
    _divide(tensors, "up", scales)
    smoothed: Array = inner / scales
    return smoothed


def _count_parts(inner: Array) -> np.ndarray:
    """Decide how many parts each channel gets. Each copy goes to the channel that is largest."""
    sizes = abs(inner).reshape(-1, inner.shape[-1])
    peaks, loud = sizes.max(axis=0), _LOUD * np.median(sizes.mean(axis=1))
    parts = np.ones(len(peaks), int)
    for _ in range(int(_COPIES * len(parts))):
        loudest = np.argmax(peaks / parts)
        if peaks[loudest] / parts[loudest] > loud:
            parts[loudest] += 1
    return parts


def _split_inner(tensors: Tensors, parts: np.ndarray) -> None:
    """Widen the MLP, so that each part of a split channel carries an equal share of it.

    A huge activation also magnifies the rounding of the weights that read it. So each such channel
    gets one more copy, whose weights hold the rounding error of the other copies' weights.
    """
    count, split = len(parts), np.flatnonzero(parts > 1)
    copies = np.repeat(split, parts[split] - 1)
    # The copies are spread out, because the sum of neighbouring weights must fit in 8 bits.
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
    """Smooth a pre-norm layer in place, given its `inputs` and its outputs' `massiveness`."""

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
    if "gate" in tensors or stack.activation == "relu":  # only these are linear in a scale
        parts = _count_parts(_smooth_inner(tensors, inputs["down"], tradeoff("down")))
        if parts.max() > 1:
            _split_inner(tensors, parts)


def smooth_output(
    tensors: Tensors, x: Array, blocks: Callable[[], Iterable[Array]] | None
) -> Array:
    """Smooth the final norm, whose output is `x`. Return the scales for the weights that read it.

    `blocks` reads the output matrix. It is None for an encoder, whose output many matrices read.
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
