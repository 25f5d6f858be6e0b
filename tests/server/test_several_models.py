"""One server of several models: routing, embeddings and reranking."""

import asyncio
import base64
import re
import shutil
import threading
from contextlib import ExitStack

import ctranslate2
import httpx
import numpy as np
import pytest

import ct2stream
from ct2stream.convert.files import ENCODER
from ct2stream.server import create_app
from ct2stream.testing import scripted
from tests.cli.test_serve import serve
from tests.commands import call
from tests.helpers import PATIENCE, serving, wait_for
from tests.tiny_encoders import POSITIONS, WIDTH, text, write_tiny_encoder
from tests.wire import ASKS, CHAT, HI, MESSAGES, send_raw

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = [text(3), text(9, 20), text(5, 40)]
MEAN = [("Pooling", {"pooling_mode": "mean", "embedding_dimension": WIDTH}), ("Normalize", {})]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("encoders")
    sources = {
        "vectors": write_tiny_encoder(root / "vectors", modules=MEAN),
        "scores": write_tiny_encoder(root / "scores", reranker=True),
    }
    options = {"quantization": "float32", "progress": False}
    return {name: ct2stream.convert_model(path, **options) for name, path in sources.items()}


async def opened(folder, **options):
    return await ct2stream.load_encoder(folder, **options)


@pytest.fixture(scope="module")
def encoders(folders):
    loaded = {name: asyncio.run(opened(folder)) for name, folder in folders.items()}
    yield loaded
    for encoder in loaded.values():
        asyncio.run(encoder.aclose())


@pytest.fixture
def client_of():
    with ExitStack() as stack:

        def make(models, **options):
            url = stack.enter_context(serving(create_app(models, **options)))
            return stack.enter_context(httpx.Client(base_url=url, timeout=PATIENCE))

        yield make


@pytest.fixture
def vectors(encoders):
    return asyncio.run(encoders["vectors"].embed(TEXTS))


def test_a_request_reaches_the_model_that_it_names(client_of, encoders):
    models = {"org/a": scripted(["Ay"] * 9), "b": scripted(["Bee"] * 9), **encoders}
    http = client_of(models)
    for path, body in ASKS.items():
        for name, reply in [("b", "Bee"), ("org/a", "Ay"), (None, "Ay")]:
            response = http.post(path, json={**body, "model": name})
            assert f'"{reply}"' in response.text and response.json()["model"] == (name or "org/a")
        for name in ("c", "vectors", ["b"]):
            response = http.post(path, json={**body, "model": name})
            error = response.json()["error"]
            assert response.status_code == 404 and error["message"].endswith("org/a, b.")
            wanted = "not_found_error" if path == MESSAGES else "model_not_found"
            assert error.get("code", error["type"]) == wanted
    assert http.post(EMBED, json={"input": "a", "model": "any"}).json()["model"] == "vectors"
    cards = http.get("/v1/models").json()["data"]
    assert [card["id"] for card in cards] == list(models)
    assert [card["task"] for card in cards] == ["generate", "generate", "embed", "rerank"]
    assert http.get("/v1/models/org/a").json() == cards[0]
    counts = re.findall(r'success_total{.*name="(.*)"} (\d+)', http.get("/metrics").text)
    assert dict(counts) == {"org/a": "8", "b": "4", "vectors": "1"}
    asyncio.run(models["b"].aclose())
    assert http.get("/health").status_code == 503


def test_a_kind_that_is_not_served_is_named(client_of, encoders):
    http = client_of(encoders["vectors"])
    for path, body, task in [(CHAT, {"messages": HI}, "generate"), (RERANK, {}, "rerank")]:
        response = http.post(path, json=body)
        assert response.status_code == 404 and f"no model that can {task}" in response.text
    for models, options in [({}, {}), (encoders, {"name": "a"}), (encoders, {"system": "Hi"})]:
        with pytest.raises(ValueError, match="model"):
            create_app(models, **options)


def test_embeddings_through_the_sdk_and_langchain(client_of, encoders, vectors):
    openai, base_url = pytest.importorskip("openai"), f"{client_of(encoders).base_url}/v1"
    create = openai.OpenAI(base_url=base_url, api_key="none").embeddings.create
    for options in ({}, {"encoding_format": "float"}):
        reply = create(model="m", input=TEXTS, **options)
        assert np.allclose([item.embedding for item in reply.data], vectors, atol=1e-5)
        assert reply.usage.prompt_tokens == encoders["vectors"].count_tokens(TEXTS)
    (short,) = create(model="m", input=TEXTS[0], dimensions=8).data
    assert np.allclose(short.embedding, vectors[0, :8] / np.linalg.norm(vectors[0, :8]), atol=1e-5)
    by_ids = asyncio.run(encoders["vectors"].embed([[0, 9, 2]]))[0]
    for ids in ([0, 9, 2], [[0, 9, 2]]):
        assert np.allclose(create(model="m", input=ids).data[0].embedding, by_ids, atol=1e-5)

    embeddings = pytest.importorskip("langchain_openai").OpenAIEmbeddings(
        base_url=base_url, api_key="none", check_embedding_ctx_length=False
    )
    assert np.allclose(embeddings.embed_documents(TEXTS), vectors, atol=1e-5)


def test_many_vectors_keep_their_order(client_of, encoders, vectors):
    body = {"input": TEXTS * 200, "encoding_format": "base64"}
    data = client_of(encoders).post(EMBED, json=body).json()["data"]
    assert [item["index"] for item in data] == list(range(600))
    got = np.frombuffer(b"".join(base64.b64decode(item["embedding"]) for item in data), "<f4")
    assert np.allclose(got.reshape(200, 3, WIDTH), vectors, atol=1e-5)


def test_reranking(client_of, encoders):
    http, scores = client_of(encoders), asyncio.run(encoders["scores"].rerank("types", TEXTS))
    order = np.argsort(-scores).tolist()
    results = http.post(RERANK, json={"query": "types", "documents": TEXTS}).json()["results"]
    assert [(r["index"], r["document"]["text"]) for r in results] == [(i, TEXTS[i]) for i in order]
    assert np.allclose([r["relevance_score"] for r in results], scores[order], atol=1e-5)
    body = {"documents": [{"text": one} for one in TEXTS], "top_n": 1, "return_documents": False}
    (best,) = http.post("/v2/rerank", json={"query": "types", **body}).json()["results"]
    assert best == {"index": order[0], "relevance_score": pytest.approx(scores.max(), abs=1e-5)}


def test_scores_are_from_0_to_1_whatever_the_model_ends_in(client_of, folders, tmp_path):
    folder = shutil.copytree(folders["scores"], tmp_path / "logits")
    (folder / ENCODER).write_text((folder / ENCODER).read_text().replace("Sigmoid", "Identity"))
    http = client_of(encoder := asyncio.run(opened(folder)))
    logits = np.sort(asyncio.run(encoder.rerank("types", TEXTS)))[::-1]

    def scores(**fields):
        reply = http.post(RERANK, json={"query": "types", "documents": TEXTS, **fields})
        return pytest.approx([one["relevance_score"] for one in reply.json()["results"]], abs=1e-5)

    assert scores() == 1 / (1 + np.exp(-logits))
    assert scores(raw_scores=True) == logits == scores(use_activation=False)


def test_each_way_to_ask_for_truncation(client_of, encoders):
    bodies = {EMBED: {"input": text(200)}, RERANK: {"query": "a", "documents": [text(200)]}}
    plain, cutting = client_of(encoders), client_of(encoders, truncate=True)

    def tokens(http, path, **fields):
        return (
            http.post(path, json=bodies[path] | fields).json().get("usage", {}).get("total_tokens")
        )

    for path in bodies:
        for fields in [{"truncate": True}, {"truncate": "END"}, {"truncate_prompt_tokens": -1}]:
            assert tokens(plain, path, **fields) == POSITIONS
        assert tokens(plain, path, truncate_prompt_tokens=20) == 20
        assert (tokens(cutting, path), tokens(cutting, path, truncate=False)) == (POSITIONS, None)
    pair = encoders["scores"].count_tokens("", query="a")
    assert tokens(plain, RERANK, max_tokens_per_doc=9) == pair + 9
    assert tokens(plain, RERANK, max_tokens_per_doc=4096) == POSITIONS
    with pytest.raises(ValueError, match="truncate is for embeddings"):
        create_app(scripted([]), truncate=True)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        (EMBED, {"input": [[9906, 1917]]}, "check_embedding_ctx_length=False"),
        (EMBED, {"input": text(200)}, "context_length_exceeded"),
        (EMBED, {"input": ["a"] * 4097}, "the limit is 4,096"),
        (EMBED, {"dimensions": WIDTH + 1, "input": "a"}, "dimensions"),
        (EMBED, {"prompt_name": "query", "input": "a"}, "prompt_name"),
        (RERANK, {"documents": [text(200)], "query": "a"}, "--truncate"),
        (RERANK, {"max_tokens_per_doc": 0, "documents": [], "query": "a"}, "max_tokens_per_doc"),
        (EMBED, {"input": [[7, 8, 9]]}, "check_embedding_ctx_length=False"),
        (EMBED, {"truncate_prompt_tokens": 1, "input": "a"}, "from 3"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_says_why(client_of, encoders, path, body, words):
    http = client_of(encoders, api_key="k")
    assert http.post(path, json=body).status_code == 401
    response = http.post(path, json=body, headers={"x-api-key": "k"})
    assert (response.status_code, response.json()["error"]["param"]) == (400, next(iter(body)))
    assert words in response.text


def test_a_client_that_leaves_ends_its_work(client_of, folders, monkeypatch):
    held, free = threading.Event(), threading.Event()

    class Held(ctranslate2.Encoder):
        def forward_batch(self, *arguments, **options):
            held.set()
            assert free.wait(PATIENCE)
            return super().forward_batch(*arguments, **options)

    monkeypatch.setattr(ctranslate2, "Encoder", Held)
    free.set()
    encoder = asyncio.run(opened(folders["vectors"], max_batch_size=2, threads=1))
    held.clear(), free.clear()
    try:
        with send_raw(client_of(encoder), {"input": TEXTS * 100}, EMBED):
            assert held.wait(PATIENCE)
        wait_for(lambda: not encoder.stats().waiting and not encoder.stats().running)
    finally:
        free.set()
        asyncio.run(encoder.aclose())
    assert encoder.stats().engine_calls == 1


def test_the_command_takes_a_list(tiny, folders, vectors):
    models = [f"find={folders['vectors']}", f"chat={tiny}", folders["scores"]]
    with serve(*models, "--context-length", 999, "--max-tokens", 2) as (process, http):
        cards = http.get("/v1/models").json()["data"]
        lengths = {card["id"]: card["max_model_len"] for card in cards}
        assert lengths == {"find": 64, "chat": 999, folders["scores"].name: 64}
        assert http.post(CHAT, json={"messages": HI}).json()["usage"]["completion_tokens"] == 2
        (item,) = http.post(EMBED, json={"input": TEXTS[0]}).json()["data"]
        assert np.allclose(item["embedding"], vectors[0], atol=1e-5)
        process.terminate()
        assert process.wait(PATIENCE) == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [("a a", "Two models"), ("a b --name c", "NAME=MODEL"), ("a b --revision c", "single")],
)
def test_the_command_refuses_what_is_ambiguous(capsys, words, cause):
    status, _, errors = call(capsys, "serve", *words.split())
    assert status == 1 and cause in errors
