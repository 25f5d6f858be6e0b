"""What follows an encoder's layers: pooling, then dense layers and normalizing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]

# The names are sentence-transformers'. Each pools a text's hidden states from token `first` on.
POOLINGS: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda states, first: states[first],
    "max": lambda states, first: states[first:].max(axis=0),
    "mean": lambda states, first: states[first:].mean(axis=0),
    "mean_sqrt_len_tokens": lambda states, first: (
        states[first:].sum(axis=0) / (len(states) - first) ** 0.5
    ),
    "weightedmean": lambda states, first: np.average(
        states[first:], 0, np.arange(first, len(states), dtype=np.float32) + 1
    ),
    "lasttoken": lambda states, first: states[-1],
}


def normalize(vectors: Array) -> Array:
    unit: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return unit


FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": lambda x: x,
    "Normalize": normalize,
    "ReLU": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "Tanh": np.tanh,
}


@dataclass(frozen=True, slots=True, eq=False)
class HeadLayer:
    """One of FUNCTIONS, after a linear layer if there is a weight."""

    function: str
    weight: Array | None = None
    bias: Array | None = None


@dataclass(frozen=True, slots=True)
class Head:
    """Turns hidden states into a vector. For a reranker, that vector holds a single score."""

    width: int  # of the hidden states
    poolings: Sequence[str]
    steps: Sequence[HeadLayer]
    truncate_dim: int | None = None  # as in sentence-transformers, nothing is normalized after it

    @property
    def dimensions(self) -> int:
        sizes = (len(step.weight) for step in reversed(self.steps) if step.weight is not None)
        whole = next(sizes, self.width * len(self.poolings))
        return min(whole, self.truncate_dim or whole)

    def apply(self, states: Array, skipped: int, dimensions: int) -> Array:
        """Return one text's vector. If shortening it undoes a final Normalize, normalize again."""
        first = min(skipped, len(states) - 1)
        vector = np.concatenate([POOLINGS[name](states, first) for name in self.poolings])
        for step in self.steps:
            if step.weight is not None:  # not `@`, which would wake the threads of NumPy's BLAS
                vector = np.einsum("oi,i->o", step.weight, vector)
            vector = FUNCTIONS[step.function](vector if step.bias is None else vector + step.bias)
        if dimensions < self.dimensions and self.steps and self.steps[-1].function == "Normalize":
            return normalize(vector[:dimensions])
        return vector[:dimensions]
