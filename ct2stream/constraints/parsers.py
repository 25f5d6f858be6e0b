"""Reading and moving one of llguidance's parsers, with its failures as ConstraintError."""

import re
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ct2stream.constraints.checking import summary
from ct2stream.errors import ConstraintError

if TYPE_CHECKING:
    from llguidance import LLMatcher

Mask = NDArray[np.bool_]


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
