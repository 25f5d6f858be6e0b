"""Rounding a matrix to int8, and multiplying by it as CTranslate2 does without the accelerator."""

from typing import NamedTuple

import numpy as np

from ct2stream.convert.direct.checkpoint import Array


class Rounded(NamedTuple):
    levels: Array  # whole numbers, though still floats
    scales: Array  # one for each row, whose levels are its values times this

    def multiply(self, x: Array) -> Array:
        """Return x @ matrix.T. As in CTranslate2, each row of x is first rounded with one scale."""
        inputs = round_rows(x.copy(), paired=False)
        y: Array = inputs.levels @ self.levels.T
        y /= inputs.scales[:, None]
        y /= self.scales
        return y


def _peaks(matrix: Array) -> Array:
    largest: Array = np.maximum(matrix.max(axis=1), -matrix.min(axis=1))
    return largest


def row_scales(matrix: Array, paired: bool = True) -> Array:
    """Return the scale of each row. Set `paired` for weights that are used in multiplications.

    Without VNNI, CTranslate2 multiplies two neighbouring weights by up to 255, and adds the
    products in 16 bits. That saturates unless the sum of the two weights also fits in 8 bits.
    """
    largest = _peaks(matrix)
    if paired:
        largest = np.maximum(largest, _peaks(matrix[:, :-1:2] + matrix[:, 1::2]))
    scales: Array = 127 / np.where(largest < 1e-30, np.float32(127), largest)
    return scales


def round_rows(matrix: Array, paired: bool = True) -> Rounded:
    """Round a matrix to int8 levels, in place."""
    scales = row_scales(matrix, paired)
    matrix *= scales[:, None]
    return Rounded(np.rint(matrix, out=matrix), scales)
