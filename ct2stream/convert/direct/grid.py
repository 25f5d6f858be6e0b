"""Rounding a matrix to 4 bits, in a way that leaves it an ordinary int8 matrix.

Each run of 32 weights in a row lies on a grid of 16 levels, `low + step * q`, where all three are
integers. The accelerator finds the grids again as it loads the model.

The weights are rounded one input at a time. The remaining weights are adjusted to make up for the
error, as far as their inputs are correlated. The idea is GPTQ's (Frantar et al., 2022).
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
from threadpoolctl import threadpool_limits

from ct2stream.convert.direct.checkpoint import Array
from ct2stream.convert.direct.rounding import Rounded, row_scales
from ct2stream.host import usable_cores

_RUN = 32  # as in native/kernels.h
_TOP = 15  # the largest q
_ROWS = 4096  # the rows that one thread rounds at a time
_SPAN = 2048  # errors are made up for within this many inputs; the cost grows with its square
# A short text shows false correlations, so this share of each input is treated as independent.
_DAMPING = 0.2


class Moments:
    """The second moments of a linear layer's inputs, with one matrix for each span of inputs."""

    def __init__(self, inputs: int) -> None:
        parts = -(-inputs // (_SPAN + _SPAN // 4))
        size = -(-inputs // (parts * _RUN)) * _RUN
        self._spans = [range(i, min(inputs, i + size)) for i in range(0, inputs, size)]
        self._sums = [np.zeros((len(span), len(span)), np.float32) for span in self._spans]

    def add(self, x: Array) -> None:
        """Add a batch of activations, whose last axis is the layer's inputs."""
        x = x.reshape(-1, x.shape[-1])
        for span, total in zip(self._spans, self._sums, strict=True):
            part = np.ascontiguousarray(x[:, span.start : span.stop])
            total += part.T @ part

    def round(self, matrices: list[Array]) -> list[Rounded]:
        """Round the matrices that read these inputs, in place."""
        rounded = [Rounded(matrix, row_scales(matrix)) for matrix in matrices]
        for levels, scales in rounded:
            levels *= scales[:, None]
        # The multiplications are small, and BLAS's own threads would mostly wait for each other.
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(min(usable_cores(), 4)) as pool:
            tasks = [
                pool.submit(_round_span, levels[row : row + _ROWS, span.start : span.stop], *plan)
                for span, plan in zip(self._spans, pool.map(_plan, self._sums), strict=True)
                for levels, _ in rounded
                for row in range(0, len(levels), _ROWS)
            ]
            for task in tasks:
                task.result()
        return rounded


def _plan(moments: Array) -> tuple[list[np.ndarray], Array]:
    """Return the runs of inputs in the order of rounding, and a lower triangle F in that order.

    The largest inputs come first, so that the most weights are left to make up for their errors.
    An output's error is the norm of F @ (the errors of its weights).
    """
    sizes = moments.diagonal()
    runs = [i + np.argsort(-sizes[i : i + _RUN]) for i in range(0, len(sizes), _RUN)]
    runs.sort(key=lambda run: -sizes[run[0]])
    own = _DAMPING * (sizes + np.median(sizes)) + 1e-6 * sizes.max() + 1e-20
    backwards = np.concatenate(runs)[::-1]
    factor = np.linalg.cholesky((moments + np.diag(own))[np.ix_(backwards, backwards)])
    return runs, np.ascontiguousarray(factor[::-1, ::-1].T)


def _round_span(matrix: Array, runs: list[np.ndarray], factor: Array) -> None:
    """Round one span of columns, in place."""
    order = np.concatenate(runs)
    weights = np.ascontiguousarray(matrix.T[order])
    levels, errors = np.zeros_like(weights), np.zeros_like(weights)
    importance = np.square(factor.diagonal())
    carry = factor / factor.diagonal()[:, None]
    end = 0
    for run in runs:
        start, end = end, end + len(run)
        carried = carry[start:end, :start] @ errors[:start]
        best = weights[start:end] + np.linalg.inv(carry[start:end, start:end]) @ carried
        low, step = _fit_grids(best, importance[start:end])
        places = {int(column): place for place, column in enumerate(run, start)}
        for column, i in places.items():
            wanted = weights[i] + carried[i - start] + carry[i, start:i] @ errors[start:i]
            # The sum of two neighbours must stay within 8 bits: see `row_scales`.
            neighbour = levels[places.get(column ^ 1, i)]
            least = np.maximum(np.ceil((-127 - neighbour - low) / step), 0)
            most = np.minimum(np.floor((127 - neighbour - low) / step), _TOP)
            q = np.minimum(np.maximum(np.rint((wanted - low) / step), least), most)
            levels[i] = low + step * q
            errors[i] = weights[i] - levels[i]
    matrix[:] = levels[np.argsort(order)].T


def _fit_grids(run: Array, importance: Array) -> tuple[Array, Array]:
    """Return each output's low and step, from the best of a few grids near its weights' range.

    Every grid spans zero, so a weight can always keep its sum with its neighbour within 8 bits.
    """
    least, most = np.clip(run.min(axis=0), -127, 0), np.clip(run.max(axis=0), 0, 127)
    lows, steps, losses = [], [], []
    for finer, shift in product((-1, 0, 1), (-0.5, -0.17, 0.17, 0.5)):
        step = np.clip(np.rint((most - least) / (_TOP + 0.5)) + finer, 1, 254 // _TOP)
        reach = _TOP * step
        low = np.rint((least + most - reach) / 2 + shift * step)
        low = np.clip(low, np.maximum(-127, -reach), np.minimum(0, 127 - reach))
        q = (run - low) / step
        q -= np.rint(q).clip(0, _TOP)
        lows.append(low)
        steps.append(step)
        losses.append(importance @ np.square(q, out=q) * step * step)
    best = np.argmin(losses, axis=0), np.arange(run.shape[1])
    return np.array(lows)[best], np.array(steps)[best]
