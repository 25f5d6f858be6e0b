"""Measuring how much accuracy quantization loses, and warning when it is too much."""

import logging
import math
from collections.abc import Iterable, Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from ct2stream.convert.files import ENCODER

logger = logging.getLogger("ct2stream")

LIMITS = {"int8": 0.05, "int4": 0.25}
INT8_LOSS = "int8_loss"  # A key of the manifest.
WIDER: Final = "float32"  # On a CPU, CTranslate2 would run half precision as float32 anyway.
_WORST = 1e6  # The largest loss that is recorded. It also stands for NaN.
Array = NDArray[np.float32]


def _recordable(loss: float) -> float:
    return round(max(loss, 0.0), 5) if loss < _WORST else _WORST


def perplexity_rise(blocks: Iterable[tuple[Array, Array]]) -> float:
    """Return how much quantization raises perplexity on text that the model itself would write.

    That is exp(KL divergence) - 1. It is steady over a few hundred tokens, unlike the perplexity of
    any one text. Each block has the exact and the quantized logits for a slice of the vocabulary.
    """

    def log_total(logits: Any) -> Any:
        peak = logits.max(axis=-1)
        return peak + np.log(np.exp(logits - peak[:, None]).sum(axis=-1, dtype=np.float64))

    parts = []
    for exact, rounded in blocks:
        total = log_total(exact)
        gap = (np.exp(exact - total[:, None]) * (exact - rounded)).sum(axis=-1)
        parts.append([total, log_total(rounded), gap])
    totals, rounded_totals, gaps = np.stack(parts, axis=-1)
    whole = log_total(totals)
    gap = (np.exp(totals - whole[:, None]) * gaps).sum(axis=-1)
    divergence = float(np.mean(gap - whole + log_total(rounded_totals)))
    return _recordable(math.expm1(divergence) if divergence < 99 else math.inf)


def vector_error(exact: Array, rounded: Array) -> float:
    """Return an encoder's loss, which is 1 minus the mean cosine of each token's two vectors."""
    lengths = np.linalg.norm(exact, axis=-1) * np.linalg.norm(rounded, axis=-1)
    return _recordable(1 - float(np.mean(((exact * rounded).sum(-1) + 1e-30) / (lengths + 1e-30))))


def _rounding(quantization: object) -> str:
    return "int4" if quantization == "int4" else "int8"


def loss_name(quantization: object) -> str:
    """Return the manifest's key for the loss."""
    return f"{_rounding(quantization)}_loss"


def is_too_lossy(manifest: Mapping[str, Any], asked: str | None) -> bool:
    """Whether the model would run quantized, and its recorded loss is over the limit."""
    stored = manifest.get("quantization")
    loss = manifest.get(loss_name(stored))
    rounded = any(str(kind).startswith("int") for kind in (stored, asked))
    return rounded and isinstance(loss, int | float) and loss > LIMITS[_rounding(stored)]


def describe_loss(name: str, manifest: Mapping[str, Any]) -> str:
    stored = manifest.get("quantization")
    harm = (
        "changes the vectors" if ENCODER in manifest.get("files", ()) else "raises the perplexity"
    )
    return f"{_rounding(stored)} {harm} of {name} by {manifest[loss_name(stored)]:,.1%}"


def warn_of_loss(name: str, manifest: Mapping[str, Any], widened: bool) -> None:
    rounding = _rounding(manifest.get("quantization"))
    better = "int8" if rounding == "int4" else WIDER
    choice = (
        f"So {WIDER} is used, which takes four times the memory. To use int8 anyway, load "
        "or convert the original with quantization='int8' (--quantization int8)."
        if widened
        else f"For better results, load or convert the original with quantization='{better}'."
    )
    limit = f"{LIMITS[rounding]:.0%}"
    logger.warning("%s, and the limit is %s. %s", describe_loss(name, manifest), limit, choice)
