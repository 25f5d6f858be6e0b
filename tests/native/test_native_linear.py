"""The linear layer against NumPy, on each instruction set, real or emulated."""

import ctypes
import math

import numpy as np
import pytest

from tests.native.support import SIZES, Linear, needs_accelerator

pytestmark = needs_accelerator
ROWS = [1, 2, 3, 4, 5, 6, 7, 11, 12, 13, 16, 17, 33]
TYPES = pytest.mark.parametrize("kind", [np.int8, np.float32])


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


# In the engine's order.
ACTIVATIONS = [
    lambda x: np.maximum(x, 0),
    lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
    lambda x: x * sigmoid(x),
    lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    lambda x: x * sigmoid(1.702 * x),
    np.tanh,
    sigmoid,
]


def aligned(size):
    """Filled with what would show in a result, if it were read before it is written."""
    memory = np.full(size + 64, 0xFF, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size]


def linear(kernels, x, weights, divisors=1, bias=None, activation=-1, residual=None, nibbles=False):
    """With `nibbles`, it is None for weights that cannot be held in those."""
    own = kernels.int8 if weights.dtype == np.int8 else kernels.float32
    x, weights = np.ascontiguousarray(x, np.float32), np.ascontiguousarray(weights)
    (rows, inputs), outputs = x.shape, len(weights)
    panels, tile_bytes = -(-outputs // 64), -(-inputs * weights.itemsize // 64) * 1024
    packed = aligned(4 * panels * tile_bytes)
    layer = Linear(rows, inputs, outputs, tile_bytes, panels * tile_bytes, packed.ctypes.data)
    norms = [own.pack(layer, weights.ctypes.data, panel) for panel in range(panels)]
    layer.largest_norm, layer.activation = max(norms), activation
    if nibbles:
        packed, layer.nibbles = aligned(len(packed) // 16 * 9), True
        layer.weights = packed.ctypes.data
        if not all(kernels.pack_nibbles(layer, weights.ctypes.data, i) for i in range(panels)):
            return None
    arrays = {"input": x, "bias": bias, "residual": residual}
    if weights.dtype == np.int8:
        arrays["divisors"] = np.ones(outputs) * divisors
    arrays = {name: np.array(a, np.float32) for name, a in arrays.items() if a is not None}
    arrays["output"] = np.full((rows, outputs), np.nan, np.float32)
    arrays["scratch"] = aligned(own.scratch_bytes(ctypes.byref(layer)))
    for name, array in arrays.items():
        setattr(layer, name, array.ctypes.data)
    for row in range(rows):
        own.prepare(layer, row)
    room = aligned(4 * tile_bytes)
    for panel in range(panels):
        own.multiply(layer, panel, room.ctypes.data)
    return arrays["output"]


def cases(count=40):
    random = np.random.default_rng(0)
    for i in range(count):
        yield random, ROWS[i % len(ROWS)], *random.choice(SIZES, 2).tolist()


def draw_weights(random, outputs, inputs, kind):
    return np.clip(random.normal(0, 28, (outputs, inputs)), -127, 127).astype(kind)


def relative_errors(got, x, weights):
    """Of each row, against the size that its outputs have with unrelated weights."""
    wanted = x.astype(float) @ weights.T.astype(float)
    usual = np.linalg.norm(x.astype(float), axis=1) * np.sqrt(
        np.square(weights, dtype=float).mean()
    )
    return np.sqrt(np.square(got - wanted).mean(axis=1)) / (usual + 1e-300)


@TYPES
@pytest.mark.parametrize("magnitude", [1e-25, 1, 1e25])
def test_any_shape_and_magnitude(kernels, kind, magnitude):
    for random, rows, outputs, inputs in cases():
        x = (magnitude * random.normal(size=(rows, inputs))).astype(np.float32)
        weights = draw_weights(random, outputs, inputs, kind)
        errors = relative_errors(linear(kernels, x, weights), x, weights)
        assert errors.max() < (0.04 if kind == np.int8 else 2e-6)


def test_int8_sums_do_not_overflow_with_the_largest_values(kernels):
    for random, rows, outputs, inputs in [*cases(), (np.random.default_rng(1), 7, 5, 32_768)]:
        for choices, signs in [
            ([127], [1]),
            ([-128], [1]),
            ([-128, 127], [-1, 1]),
            ([0, 99], [-1]),
        ]:
            weights = random.choice(choices, (outputs, inputs)).astype(np.int8)
            x = random.choice(signs, (rows, inputs))
            got, wanted = linear(kernels, x, weights), x @ weights.T.astype(int)
            assert (abs(got - wanted) <= abs(weights.astype(int)).sum(axis=1) / 28).all()


def test_int8_sums_do_not_overflow_where_inputs_line_up_with_weights(kernels):
    for random, rows, _, inputs in cases():
        spread = random.choice([5, 30, 90])
        weights = np.clip(random.normal(0, spread, (rows, inputs)), -128, 127).astype(np.int8)
        x = weights.astype(float)
        np.testing.assert_allclose(linear(kernels, x, weights).diagonal(), (x * x).sum(1), 0.03)


@pytest.mark.parametrize("spikes", [[50], [3e4], [3e4, -700, 90, 20], [500] * 100])
def test_outliers_leave_the_rest_of_their_row_its_levels(kernels, spikes):
    random = np.random.default_rng(0)
    weights, rest = draw_weights(random, 70, 2001, np.int8), random.normal(size=(8, 2001))
    loud = np.zeros_like(rest)
    for row in loud:
        row[random.choice(2001, len(spikes), replace=False)] = spikes
    loud[0] = np.roll(loud[0], 2000 - loud[0].argmax())  # in the last, incomplete line
    got = linear(kernels, rest + loud, weights) - loud @ weights.T
    assert relative_errors(got, rest, weights).max() < 0.03


def test_rows_that_are_empty_sparse_or_all_outliers(kernels):
    random = np.random.default_rng(0)
    weights = draw_weights(random, 20, 9000, np.int8)
    x = random.normal(size=(4, 9000))
    x[0], x[1, 1:], x[2, ::5] = 0, 0, 1e4
    x[3] *= 2.0 ** random.integers(-40, 40, 9000)
    assert relative_errors(linear(kernels, x, weights), x, weights).max() < 0.03


@TYPES
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(kernels, kind, bad):
    random = np.random.default_rng(0)
    weights, x = draw_weights(random, 20, 100, kind), random.normal(size=(8, 100))
    sound = linear(kernels, x, weights)
    x[3, 50] = bad
    got = linear(kernels, x, weights)
    assert not np.isfinite(got[3]).any()
    np.testing.assert_array_equal(np.delete(got, 3, 0), np.delete(sound, 3, 0))


@TYPES
@pytest.mark.parametrize("activation", range(len(ACTIVATIONS)))
def test_scales_bias_activation_and_residual(kernels, kind, activation):
    for random, rows, outputs, inputs in cases(8):
        x, weights = random.normal(size=(rows, inputs)), draw_weights(random, outputs, inputs, kind)
        divisors = random.uniform(5, 20, outputs) * inputs**0.5
        if kind == np.float32:
            weights, divisors = (weights / divisors[:, None]).astype(kind), 1
        bias = random.normal(size=outputs) * random.choice([1, 1e4, 1e20], outputs)
        residual = random.normal(size=(rows, outputs))
        wanted = ACTIVATIONS[activation](linear(kernels, x, weights) / divisors + bias) + residual
        got = linear(kernels, x, weights, divisors, bias, activation, residual)
        np.testing.assert_allclose(got, wanted, 2e-6, 4e-6)


@TYPES
def test_no_bit_of_a_row_depends_on_the_others(kernels, kind):
    for random, rows, outputs, inputs in cases(26):
        x = random.standard_t(1, (rows, inputs))  # with outliers
        weights, bias = draw_weights(random, outputs, inputs, kind), random.normal(size=outputs)
        settings = (weights, 99, bias, int(random.integers(-1, len(ACTIVATIONS))))
        alone = np.vstack([linear(kernels, row[None], *settings) for row in x])
        assert linear(kernels, x, *settings).tobytes() == alone.tobytes()


def draw_grids(random, outputs, inputs):
    """Some grids are as wide as int8, and some have only a few of their levels in use."""
    shape = (outputs, -(-inputs // 32), 1)
    top = random.choice([0, 1, 2, 9, 14, 15, 15, 15], shape)
    step = random.integers(1, 255 // np.maximum(top, 1) + 1)
    low = random.integers(-128, 128 - top * step)
    q = random.integers(0, top + 1, (*shape[:2], 32))
    return (low + step * q).reshape(outputs, -1)[:, :inputs].astype(np.int8)


def test_nibbles_give_the_bits_of_the_int8_matrix(kernels):
    for random, rows, outputs, inputs in cases(52):
        x, weights = random.standard_t(1, (rows, inputs)), draw_grids(random, outputs, inputs)
        settings = (x, weights, random.uniform(5, 20, outputs), random.normal(size=outputs))
        got = linear(kernels, *settings, nibbles=True)
        assert got.tobytes() == linear(kernels, *settings).tobytes()


def test_one_weight_off_its_grid_keeps_a_matrix_out_of_nibbles(kernels):
    random = np.random.default_rng(0)
    for outputs, inputs in [(1, 32), (70, 95), (130, 128)]:
        weights = np.resize(np.arange(-60, 60, 8), (outputs, inputs)).astype(np.int8)
        x = np.ones((1, inputs))
        assert linear(kernels, x, weights, nibbles=True) is not None
        weights[random.integers(outputs), random.integers(inputs)] += 1
        assert linear(kernels, x, weights, nibbles=True) is None
