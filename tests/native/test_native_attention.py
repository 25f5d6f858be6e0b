"""Attention's kernels against NumPy, on each instruction set, real or emulated."""

import numpy as np
import pytest

from tests.native.support import SIZES, Head, PagedHead, Query, Rows, needs_accelerator

pytestmark = needs_accelerator
FEW_QUERIES, FEW_KEYS, LARGEST_HEAD = 16, 256, 256
PAGE, PAGED_QUERIES = 64, 24


def rows(array):
    return Rows(array.ctypes.data, array.strides[0] // array.itemsize)


def spaced(array, gap):
    """A copy whose rows lie apart, and whose last value is the last of its memory."""
    (m, n), size = array.shape, array.itemsize
    memory = np.full(m * (n + gap) - gap, 99, array.dtype)
    view = np.lib.stride_tricks.as_strided(memory, (m, n), ((n + gap) * size, size))
    view[:] = array
    return view


def shapes(count=80):
    random = np.random.default_rng(0)
    for _ in range(count):
        m, (n, k) = int(random.integers(1, 14)), random.choice(SIZES, 2).tolist()
        yield random, m, n, k, int(random.integers(3))


@pytest.mark.parametrize("magnitude", [1e-15, 1, 1e15])
def test_the_float_products_for_any_shape(kernels, magnitude):
    for random, m, n, k, gap in shapes():
        a, b = (magnitude * random.normal(size=(count, k)).astype(np.float32) for count in (m, n))
        wanted, slack = a.astype(float) @ b.T.astype(float), 1e-6 * k * magnitude**2
        a, b, turned, c = (spaced(x, gap) for x in (a, b, b.T, np.zeros((m, n), np.float32)))
        kernels.multiply_transposed(rows(a), rows(b), 0.25, rows(c), m, n, k)
        np.testing.assert_allclose(c, wanted / 4, 0, slack)
        kernels.multiply(rows(a), rows(turned), rows(c), m, n, k)
        np.testing.assert_allclose(c, wanted, 0, slack)


@pytest.mark.parametrize("scale", [0, 0.1, 300], ids=["even", "usual", "peaked"])
@pytest.mark.parametrize("few", [True, False], ids=["few", "many"])
def test_attention_for_any_head_size_and_mask(kernels, few, scale):
    for random, _, n, size, variant in shapes(60):
        m = int(random.integers(1, 1 + (FEW_QUERIES if few else kernels.many_queries)))
        n, size = min(n, FEW_KEYS) if few else 2 * n - 1, LARGEST_HEAD if size > 200 else size
        # Whole numbers, so that even huge scores are told apart as in float64.
        q, k, v = (random.integers(-3, 4, (count, size)).astype(np.float32) for count in (m, n, n))
        skipped = 9 * (variant == 2)
        visible = random.integers(0, n + skipped + 3, m, np.int32) if variant else None
        output, log_totals = np.full((m, size), np.nan, np.float32), np.zeros(m, np.float32)
        pointers = [x if x is None else x.ctypes.data for x in (q, k, v, visible, output)]
        head = Head(*pointers, m, n, skipped, size, scale)
        kernels.attend_few(head, log_totals.ctypes.data) if few else kernels.attend_many(head)

        for i in range(m):
            seen = n if visible is None else np.clip(visible[i] - skipped, 0, n)
            scores = scale * (k[:seen] @ q[i]).astype(float)
            log_total = np.logaddexp.reduce(scores, initial=-np.inf)
            wanted = np.exp(scores - log_total) @ v[:seen]
            np.testing.assert_allclose(output[i], wanted, 0, 0.1 if scale > 1 else 1e-4)
            if few and seen:
                assert log_totals[i] == pytest.approx(log_total / np.log(2), 1e-5, 1e-5)
            elif few:
                assert log_totals[i] < -1e20


def attend_to_pages(kernels, head, queries, spans):
    output = np.full_like(queries, np.nan)
    listed = (
        Query(q.ctypes.data, o.ctypes.data, *s)
        for q, o, s in zip(queries, output, spans, strict=True)
    )
    kernels.attend(head, (Query * len(spans))(*listed), len(spans))
    return output


@pytest.mark.parametrize("kind", [np.float16, np.float32])
def test_paged_attention_is_right_and_no_query_changes_another_s_bits(kernels, kind):
    kernels = kernels.half_pages if kind is np.float16 else kernels.float_pages
    for random, _, length, size, variant in shapes(40):
        keys, values = random.normal(size=(2, length, size)).astype(np.float32)
        # What lies past the last position was left by some other sequence.
        pages = [np.full(3 + 2 * PAGE * size, np.nan, kind) for _ in range(0, length, PAGE)]
        table = np.array([page.ctypes.data for page in pages])
        head = PagedHead(table.ctypes.data, 3, size, size**-0.5, 1.5 * (variant == 1))
        for position in range(length):
            kernels.put(head, position, keys[position].ctypes.data, values[position].ctypes.data)
        window = int(random.integers(1, 100)) if variant == 2 else length
        ends = np.sort(random.integers(1, length + 1, random.integers(1, PAGED_QUERIES + 1)))
        spans = [(max(0, end - window), end) for end in ends.tolist()]
        queries = random.normal(size=(len(spans), size)).astype(np.float32)
        together = attend_to_pages(kernels, head, queries, spans)

        for query, (first, end), output in zip(queries, spans, together, strict=True):
            scores = keys[first:end].astype(kind).astype(float) @ query * head.scale
            if head.softcap:
                scores = head.softcap * np.tanh(scores / head.softcap)
            weights = np.exp(scores - np.logaddexp.reduce(scores))
            np.testing.assert_allclose(output, weights @ values[first:end].astype(kind), 0, 2e-5)
            (by_itself,) = attend_to_pages(kernels, head, query[None], [(first, end)])
            assert by_itself.tobytes() == output.tobytes()


def test_a_value_too_large_for_float16_is_stored_as_the_largest(kernels):
    page, huge = np.zeros(4 * PAGE, np.float16), np.array([1e9, -1e9], np.float32)
    table = np.array([page.ctypes.data])
    kernels.half_pages.put(PagedHead(table.ctypes.data, 0, 2), 0, *[huge.ctypes.data] * 2)
    assert page[page != 0].tolist() == [65504, -65504] * 2
