"""Embedding and reranking as a caller sees them: sharing calls, limits, cancelling, closing."""

import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anyio
import ctranslate2
import numpy as np
import pytest
from tokenizers import Tokenizer

import ct2stream
from tests.helpers import PATIENCE, interruptions, run, wait_for
from tests.tiny_encoders import POSITIONS, VOCABULARY, WIDTH, text, write_json, write_tiny_encoder

TEXTS = [text(1 + i % 9, i) for i in range(30)]
MODULES = [("Pooling", {"word_embedding_dimension": WIDTH}), ("Normalize", None)]


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """An embedding model and a reranker, converted to float32."""
    root = tmp_path_factory.mktemp("encoders")
    sources = [
        write_tiny_encoder(root / "embedder", modules=MODULES),
        write_tiny_encoder(root / "reranker", reranker=True),
    ]
    write_json(sources[0] / "config_sentence_transformers.json", {"prompts": {"query": "Q: "}})

    def convert(source):
        return ct2stream.convert_model(source, quantization="float32", progress=False)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(convert, sources))


@pytest.fixture
def embedder(encoders):
    with ct2stream.load_encoder_sync(encoders[0]) as encoder:
        yield encoder


@pytest.fixture
def reranker(encoders):
    with ct2stream.load_encoder_sync(encoders[1]) as encoder:
        yield encoder


def test_repr(encoders, embedder, reranker):
    names = [repr(str(path)) for path in encoders]
    assert repr(embedder) == f"<SyncEncoder {names[0]} on cpu, float32, {WIDTH} dimensions>"
    reranker.close()
    assert repr(reranker) == f"<SyncEncoder {names[1]} on cpu, float32, reranker, closed>"


class Gate:
    """Holds the real engine's calls until they are let through, and lists their rows."""

    def __init__(self):
        self.calls, self.permits, self.broken = [], threading.Semaphore(1), False  # for the trial

    def open(self):
        self.permits.release(10_000)

    def reached(self, count):
        wait_for(lambda: len(self.calls) > count)


@pytest.fixture
def gate(monkeypatch):
    gate = Gate()

    class Gated(ctranslate2.Encoder):
        def forward_batch(self, ids, **options):
            gate.calls.append(ids)
            assert gate.permits.acquire(timeout=PATIENCE)
            if gate.broken:
                raise RuntimeError("out of memory")
            return super().forward_batch(ids, **options)

    monkeypatch.setattr(ctranslate2, "Encoder", Gated)
    yield gate
    gate.open()


@pytest.fixture
def gated(encoders, gate):
    """Loads an encoder of one worker, and gives it with a pool of threads to call it from."""
    with ThreadPoolExecutor(16) as pool, ExitStack() as stack:

        def load(**options):
            encoder = ct2stream.load_encoder_sync(encoders[0], threads=1, **options)
            return stack.enter_context(encoder), pool

        yield load
        gate.open()


def ready_jobs(encoder):
    return sum(bool(job.rows) for job in encoder._engine._jobs.copy())


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def framed(token, length):
    return [0, *[token] * (length - 2), 2]


def test_shapes_and_order(embedder, reranker):
    vectors = embedder.embed(iter(TEXTS))
    assert (vectors.shape, vectors.dtype) == ((30, WIDTH), np.float32)
    close(vectors, [embedder.embed(one) for one in TEXTS])
    close(embedder.embed(TEXTS * 20), np.tile(vectors, (20, 1)))  # several windows
    scores = reranker.rerank("types", TEXTS)
    close(scores, [reranker.rerank("types", [one])[0] for one in TEXTS])
    assert (embedder.embed([]).shape, reranker.rerank("a", []).shape) == ((0, WIDTH), (0,))
    assert (embedder.task, reranker.task) == ("embed", "rerank")
    assert (embedder.dimensions, embedder.context_length) == (WIDTH, POSITIONS)


def test_prompts_dimensions_and_token_ids(embedder, encoders):
    whole = embedder.embed(TEXTS[5])
    close(embedder.embed(TEXTS[5], prompt_name="query"), embedder.embed("Q: " + TEXTS[5]))
    close(embedder.embed(TEXTS[5], dimensions=8), whole[:8] / np.linalg.norm(whole[:8]))
    ids = Tokenizer.from_file(str(encoders[0] / "tokenizer.json")).encode(TEXTS[5]).ids
    close(embedder.embed([ids, TEXTS[5], np.array(ids)]), [whole] * 3)


def test_long_texts_are_refused_unless_truncated(embedder, reranker):
    with pytest.raises(ct2stream.ContextLengthError, match=r"text 1 takes .*truncate=") as caught:
        embedder.embed(["a", text(99)])
    assert caught.value.prompt_tokens == embedder.count_tokens(text(99))
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(ct2stream.ContextLengthError, match="takes about"):
        embedder.embed(text(99) * 999)
    with pytest.raises(ct2stream.ContextLengthError, match="document 0 with the query"):
        reranker.rerank("a", [text(99)])
    with pytest.raises(ct2stream.ContextLengthError):
        embedder.embed([framed(5, 65)])
    rows = [framed(5, 64), framed(5, 65)]
    cut = embedder.embed([text(99), text(99) * 999, *rows], truncate="end")
    close(cut[::2], cut[1::2])
    close(embedder.embed(" " * 99_999 + text(99), truncate="end"), cut[0])


def test_texts_can_be_cut_shorter_than_the_context(embedder, reranker):
    used, rows = [], [framed(5, 9), framed(5, 4)]
    close(*embedder.embed(rows, max_length=4))
    embedder.embed([text(99), "a"], max_length=9, on_usage=used.append)
    embedder.embed(text(99), max_length=10**6, on_usage=used.append)
    for limits in ({"max_length": 9}, {"max_document_length": 4}, {"max_document_length": 4096}):
        reranker.rerank("a", [text(99)], on_usage=used.append, **limits)
    pair = reranker.count_tokens("", query="a")
    assert used == [9 + embedder.count_tokens("a"), POSITIONS, 9, pair + 4, POSITIONS]
    with pytest.raises(ValueError, match="max_length must be from 3"):
        embedder.embed("a", max_length=2)


def test_raw_scores_come_before_the_models_activation(reranker):
    raw = reranker.rerank("types", TEXTS, raw_scores=True)
    close(1 / (1 + np.exp(-raw)), reranker.rerank("types", TEXTS))


@pytest.mark.parametrize("ids", [[5, 6, 7], [0, 5], [5, 2]])
def test_another_tokenizers_ids_are_refused(embedder, ids):
    with pytest.raises(ct2stream.PromptError, match="lack its start and end tokens"):
        embedder.embed([ids])


def test_ctrl_c_at_any_point_leaves_the_encoder_working(embedder):
    wanted = embedder.embed("a")
    with ThreadPoolExecutor(1) as other:
        for _ in interruptions(lambda: embedder.embed("a")):
            close(other.submit(embedder.embed, "a").result(PATIENCE), wanted)
    wait_for(lambda: not embedder.stats().running + embedder.stats().waiting)


def test_counted_tokens_are_those_that_are_read(embedder, reranker):
    texts, options = [*TEXTS, text(99)], {"truncate": "end"}
    embedder.embed(texts, prompt_name="query", **options)
    reranker.rerank("types", texts, **options)
    stats = embedder.stats()
    assert stats.prompt_tokens == embedder.count_tokens(texts, prompt_name="query", **options)
    assert reranker.stats().prompt_tokens == reranker.count_tokens(texts, query="types", **options)
    assert (stats.waiting, stats.running) == (0, 0) and 0 < stats.engine_calls < len(texts)


def test_bad_input_names_its_cause(embedder, reranker, encoders):
    error = ct2stream.PromptError
    for call, kind, cause in [
        (lambda: embedder.embed([[5, VOCABULARY]]), error, "id 500 in text 0 is out of range"),
        (lambda: embedder.embed([[-1]]), error, "out of range"),
        (lambda: embedder.embed([[1.5]]), error, "float, not a token id"),
        (lambda: embedder.embed(["a", []]), error, "Text 1 has no tokens"),
        (lambda: embedder.embed("\ud800"), error, "lone surrogate"),
        (lambda: embedder.embed("a", prompt_name="other"), error, "It has: query"),
        (lambda: embedder.embed([[5]], prompt_name="query"), error, "take no prompt_name"),
        (lambda: embedder.rerank("a", ["b"]), error, "Call embed"),
        (lambda: reranker.embed("a"), error, "Call rerank"),
        (lambda: embedder.embed([1, 2]), TypeError, "a list for each text"),
        (lambda: embedder.embed(None), TypeError, "texts must be a list"),
        (lambda: reranker.rerank("a", "b"), TypeError, "documents must be a list"),
        (lambda: reranker.rerank(None, ["b"]), TypeError, "query must be a string"),
        (lambda: embedder.embed("a", dimensions=33), ValueError, "from 1 to 32"),
        (lambda: embedder.embed("a", truncate=True), ValueError, "'end' or None"),
        (lambda: ct2stream.load_encoder(".", speculate=True), TypeError, "EncoderOptions"),
        (lambda: ct2stream.load_encoder_sync(encoders[0], context_length=65), ValueError, "to 64"),
    ]:
        with pytest.raises(kind, match=cause):
            call()
    assert embedder.embed("").shape == (WIDTH,) and embedder.stats().waiting == 0


def test_the_wrong_function_names_the_right_one(encoders, tiny):
    with pytest.raises(ct2stream.ModelKindError, match=r"ct2stream\.load_encoder"):
        ct2stream.load_sync(encoders[0])
    with pytest.raises(ct2stream.ModelKindError, match=r"ct2stream\.load\."):
        ct2stream.load_encoder_sync(tiny)


def test_requests_share_calls_by_length(gated, gate):
    encoder, pool = gated()
    rows = [framed(3 + i, 50 if i % 2 else 4) for i in range(9)]
    futures = [pool.submit(encoder.embed, rows[:1])]
    gate.reached(1)
    futures += [pool.submit(encoder.embed, [row]) for row in rows[1:]]
    wait_for(lambda: ready_jobs(encoder) == 8)
    assert (encoder.stats().waiting, encoder.stats().running) == (8, 1)
    gate.open()
    vectors = [future.result()[0] for future in futures]
    assert sorted(list(map(len, call)) for call in gate.calls[2:]) == [[4] * 4, [50] * 4]
    close(vectors, encoder.embed(rows))


def test_a_query_goes_ahead_of_a_large_job(gated, gate, monkeypatch):
    monkeypatch.setattr("ct2stream.embedding.engine._BULK_DELAY", PATIENCE)
    encoder, pool = gated()
    job = pool.submit(encoder.embed, [framed(5, 9)] * 10_000)
    gate.reached(1)
    query = pool.submit(encoder.embed, [framed(6, 9)])
    wait_for(lambda: ready_jobs(encoder) == 2)
    gate.permits.release(2)
    query.result()
    assert gate.calls[2] == [framed(6, 9)] and not job.done()


def test_a_query_goes_ahead_of_a_job_in_many_parts(gated, gate, monkeypatch):
    monkeypatch.setattr("ct2stream.embedding.engine._LONG_DELAY", PATIENCE)
    encoder, pool = gated()
    for _ in range(3):
        pool.submit(encoder.embed, [framed(5, 50)] * 30)
    gate.reached(1)
    wait_for(lambda: ready_jobs(encoder) == 3)
    query = pool.submit(encoder.embed, [framed(6, 9)])
    wait_for(lambda: ready_jobs(encoder) == 4)
    gate.permits.release(2)
    query.result()
    assert gate.calls[2] == [framed(6, 9)]


def test_a_full_queue_refuses_and_a_failure_spares_later_requests(gated, gate):
    encoder, pool = gated(max_queue=1)
    running = pool.submit(encoder.embed, "a")
    gate.reached(1)
    waiting = pool.submit(encoder.embed, "b")
    wait_for(lambda: encoder.stats().waiting)
    with pytest.raises(ct2stream.OverloadedError, match="max_queue"):
        encoder.embed("c")
    gate.broken = True
    gate.permits.release()
    with pytest.raises(ct2stream.GenerationError, match="out of memory"):
        running.result()
    gate.broken = False
    gate.open()
    assert waiting.result().shape == (WIDTH,) and encoder.healthy


@pytest.mark.parametrize("drain", [0, PATIENCE])
def test_closing_ends_or_drains_requests(gated, gate, drain):
    encoder, pool = gated()
    job = pool.submit(encoder.embed, TEXTS * 3)
    gate.reached(1)
    closing = pool.submit(encoder.close, drain)
    wait_for(lambda: encoder.closed)
    with pytest.raises(ct2stream.ClosedError):
        encoder.embed("a")
    if not drain:
        assert isinstance(job.exception(), ct2stream.ClosedError)
    gate.open()
    closing.result()
    assert not encoder.healthy and (not drain or len(job.result()) == 90)


@pytest.mark.anyio
async def test_cancelling_a_task_ends_its_work(encoders, gate):
    async with ct2stream.load_encoder(encoders[1], threads=1) as encoder:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(encoder.rerank, "a", TEXTS * 99)
            await anyio.to_thread.run_sync(gate.reached, 1)
            tasks.cancel_scope.cancel()
        assert (encoder.stats().waiting, encoder.stats().running) == (0, 0)
        gate.open()
        assert (await encoder.rerank("a", ["b"])).shape == (1,)
        assert len(gate.calls) == 3
    assert encoder.closed


def test_an_encoder_that_is_dropped_closes(encoders):
    engine = ct2stream.load_encoder_sync(encoders[0])._engine
    wait_for(lambda: engine.closed)


EXITING = """
import sys, threading, time, ct2stream
encoder = ct2stream.load_encoder_sync(sys.argv[1])
def job():
    try: encoder.embed(["some words"] * 10**6)
    except ct2stream.ClosedError: pass
threading.Thread(target=job, daemon=True).start()
while not encoder.stats().engine_calls: time.sleep(0.01)
"""


def test_exiting_in_the_middle_of_a_job_is_clean(encoders):
    done = run(sys.executable, "-c", EXITING, encoders[0])
    assert done.returncode == 0 and "Traceback" not in done.stderr
