"""A thin layer over llguidance's parsers, which raises their failures as ConstraintError."""

import re
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ct2stream.errors import ConstraintError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits

Mask = NDArray[np.bool_]


def limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    # A row of the Earley parser has four items for each optional property that may come next.
    return LLParserLimits(max_items_in_row=10_000, step_max_items=250_000, verbose_errors=False)


def summary(message: str) -> str:
    """An llguidance error on one line, without the source that it quotes."""
    lines = [line.strip() for line in re.split(r"\n *\d+ \| ", message)[0].splitlines()]
    text = " ".join(line for line in lines if line.strip("^"))
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"


def read_mask(parser: "LLMatcher", size: int) -> Mask:
    """Which of the first `size` tokens may come next."""
    bits = np.frombuffer(parser.compute_bitmask(), np.uint8)
    if parser.is_error() and "NoExtension" not in parser.get_error():
        raise failure(parser)
    return np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)


def consume(parser: "LLMatcher", token: int) -> None:
    if not parser.consume_token(token):
        raise failure(parser)


def failure(parser: "LLMatcher") -> ConstraintError:
    fault = summary(parser.get_error()).removesuffix(" <non-verbose/>")
    if re.search("too many|fuel", fault, re.IGNORECASE):
        return ConstraintError(
            f"The constraint is too complex for llguidance ({fault}). Simplify it, or offer fewer "
            "strict tools."
        )
    return ConstraintError(f"The constraint cannot be followed: {fault}")
