"""A tensor's location in its file, and a LoRA update. Neither is read until it is needed."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float32]
_STORED_AS = {"BF16": "<u2", "F16": "<f2", "F32": "<f4", "F64": "<f8"}


def to_float(view: np.ndarray) -> Array:
    if view.dtype == np.uint16:  # bfloat16, the upper half of a float32
        widened: Array = np.left_shift(view, 16, dtype=np.uint32).view(np.float32)
        return widened
    return view.astype(np.float32)


class Place(NamedTuple):
    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in values, not bytes; None means row-major

    @property
    def is_float(self) -> bool:
        return self.kind in _STORED_AS

    @property
    def transposed(self) -> "Place":
        """The transpose of a matrix."""
        strides = self.strides or (self.shape[1], 1)
        return self._replace(shape=self.shape[::-1], strides=strides[::-1])

    def view(self) -> np.ndarray:
        """Map the tensor in its stored type. It takes memory only while the array is kept."""
        stored = np.dtype(_STORED_AS[self.kind])
        steps = self.strides and [stride * stored.itemsize for stride in self.strides]
        return np.ndarray(self.shape, stored, np.memmap(self.path, mode="r"), self.offset, steps)


class Update(NamedTuple):
    """A low-rank product to add to a matrix. It has a row for each output, or for each token."""

    left: Place
    right: Place
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    def read(self, *selections: slice | list[int]) -> Array:
        """Compute the rows that remain after applying each selection in turn."""
        left = self.left.view()
        for rows in selections:
            left = left[rows]
        return (to_float(left) * self.scale) @ to_float(self.right.view())
