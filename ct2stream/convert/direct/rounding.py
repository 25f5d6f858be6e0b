"""Rounding a matrix to int8, and multiplying by it as the plain engine would."""

from typing import NamedTuple

import numpy as np

from ct2stream.convert.direct.checkpoint import Array


class Rounded(NamedTuple):
    levels: Array  # whole numbers, though still floats
    scales: Array  # of each row: its levels are its values times this

    def multiply(self, x: Array) -> Array:
        """x times the transposed matrix. The engine rounds each row of x with one scale too."""
        inputs = round_rows(x.copy(), paired=False)
        y: Array = inputs.levels @ self.levels.T
        y /= inputs.scales[:, None]
        y /= self.scales
        return y


def _peaks(matrix: Array) -> Array:
    largest: Array = np.maximum(matrix.max(axis=1), -matrix.min(axis=1))
    return largest


def row_scales(matrix: Array, paired: bool = True) -> Array:
    """`paired` is for weights that are multiplied, and not only looked up.

    Without VNNI, the plain engine multiplies two neighbours by up to 255 and adds them in 16 bits.
    That clips unless their sum, too, is within 8 bits.
    """
    largest = _peaks(matrix)
    if paired:
        largest = np.maximum(largest, _peaks(matrix[:, :-1:2] + matrix[:, 1::2]))
    scales: Array = 127 / np.where(largest < 1e-30, np.float32(127), largest)
    return scales


def round_rows(matrix: Array, paired: bool = True) -> Rounded:
    """It overwrites the matrix."""
    scales = row_scales(matrix, paired)
    matrix *= scales[:, None]
    return Rounded(np.rint(matrix, out=matrix), scales)
