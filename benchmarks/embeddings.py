"""Embedding speed beside peers, over HTTP and beside a chat; its scaling; and int8's loss.

Each measurement has a process of its own. The peers need onnxruntime and sentence-transformers.
"""

import argparse
import asyncio
import json
import random
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx
import huggingface_hub
import numpy as np
import psutil
import tokenizers

import ct2stream
from benchmarks.common import SMALL, apart, prose
from benchmarks.contenders import OursOverHttp
from benchmarks.results import print_table
from ct2stream.host import usable_cores

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MODELS = [
    MINILM,
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
CLIENTS, ROUNDS = 32, 20
Embed = Callable[[list[str]], Any]


def passages(count: int, fewest: int = 10, most: int = 100) -> list[str]:
    words, draw = [word for word in prose().split() if word.strip(".,").isalpha()], random.Random(0)
    starts = (draw.randrange(len(words) - most) for _ in range(count))
    return [" ".join(words[start : start + draw.randint(fewest, most)]) for start in starts]


def timed(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def ours(quantization: str) -> Embed:
    return ct2stream.load_encoder_sync(MINILM, quantization=quantization).embed


def onnx(quantization: str) -> Embed:
    """As ct2stream runs: small batches of one length, and a call of one thread on each core."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    name = "onnx/model_quantized.onnx" if quantization == "int8" else "onnx/model.onnx"
    session = onnxruntime.InferenceSession(
        huggingface_hub.hf_hub_download(MINILM_ONNX, name), options
    )
    tokenizer = tokenizers.Tokenizer.from_pretrained(MINILM)
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def call(rows: list[list[int]]) -> np.ndarray:
        ids = np.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
        mask = (ids > 0).astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums = (session.run(None, inputs)[0] * mask[..., None].astype(np.float32)).sum(axis=1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    def embed(texts: list[str]) -> np.ndarray:
        rows = sorted((encoding.ids for encoding in tokenizer.encode_batch(texts)), key=len)
        with ThreadPoolExecutor(usable_cores()) as pool:
            return np.vstack([*pool.map(call, (rows[i : i + 4] for i in range(0, len(rows), 4)))])

    return embed


def torch(quantization: str) -> Embed:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MINILM, device="cpu").encode


def throughput(load: Callable[[str], Embed], quantization: str) -> list[float]:
    embed, texts = load(quantization), passages(1000)
    embed(texts[:16])
    return [len(texts) / timed(embed, texts), psutil.Process().memory_info().rss / 2**20]


def speed() -> None:
    field = [
        ("ct2stream", ours, "int8"),
        ("onnxruntime", onnx, "int8"),
        ("ct2stream", ours, "float32"),
        ("onnxruntime", onnx, "float32"),
        ("sentence-transformers", torch, "float32"),
    ]
    runs = defaultdict(list)
    for name, load, quantization in field * 3:
        try:
            figures = apart(throughput, load, quantization)
        except ModuleNotFoundError as error:
            print(f"{name} is left out: {error}")
        else:
            runs[name, quantization].append(figures)
    rows = [[*key, *map(statistics.median, zip(*each, strict=True))] for key, each in runs.items()]
    print_table(["Contender", "Type", "Passages/s", "Memory, MB"], rows, "embeddings")


async def _clients(url: httpx.URL, inputs: list[list[Any]]) -> float:
    """Each client sends its inputs in turn. httpx would take much of the server's cores."""

    async def client(own: list[Any]) -> None:
        reader, writer = await asyncio.open_connection(url.host, url.port)
        for given in own:
            body = json.dumps({"model": MINILM, "input": given, "encoding_format": "base64"})
            writer.write(
                b"POST /v1/embeddings HTTP/1.1\r\nHost: %s\r\nContent-Type: application/json\r\n"
                b"Content-Length: %d\r\n\r\n%s" % (url.netloc, len(body), body.encode())
            )
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            reply = await reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
            if head.split()[1] != b"200":
                raise RuntimeError(reply.decode())
        writer.close()

    start = time.perf_counter()
    await asyncio.gather(*map(client, inputs))
    return time.perf_counter() - start


def http() -> None:
    server, queries = OursOverHttp(MINILM), passages(CLIENTS * ROUNDS, 5, 15)
    url, each = httpx.URL(server.url), [queries[i::CLIENTS] for i in range(CLIENTS)]
    try:
        asyncio.run(_clients(url, [own[:1] for own in each]))
        times = [[asyncio.run(_clients(url, i)) for i in ([[queries]], each)] for _ in range(3)]
    finally:
        server.stop()
    batch, clients = (
        len(queries) / statistics.median(seconds) for seconds in zip(*times, strict=True)
    )
    header = ["One batch over HTTP, queries/s", f"{CLIENTS} clients, a query at a time", "Ratio"]
    print_table(header, [[batch, clients, clients / batch]], "embeddings over HTTP")


def _waits() -> list[list[object]]:
    model, encoder = ct2stream.load_sync(SMALL), ct2stream.load_encoder_sync(MINILM)
    prompts = iter(passages(99, 30, 30))

    def measure() -> list[float]:
        first, whole, query = [], [], []
        for _ in range(7):
            time.sleep(random.uniform(0.05, 0.1))
            timings = model.chat(next(prompts), min_tokens=16, max_tokens=16).result().timings
            first.append(timings.first_token)
            whole.append(timings.finished)
            query.append(timed(encoder.embed, "What is a generator?"))
        return [1000 * statistics.median(seconds) for seconds in (first, whole, query)]

    def job(texts: list[str]) -> None:
        with suppress(ct2stream.ClosedError):
            encoder.embed(texts)

    idle = measure()
    threading.Thread(target=job, args=(passages(10_000),)).start()
    busy = measure()
    encoder.close()
    names = ["A chat's first token", "Its reply of 16 tokens", "One query's vector"]
    return [[name, a, b, b / a] for name, a, b in zip(names, idle, busy, strict=True)]


def chat() -> None:
    header = ["Time, ms", "Idle", "During a job of 10,000 passages", "Ratio"]
    print_table(header, apart(_waits), "embeddings beside a chat")


def _growth(count: int) -> list[object]:
    embed, texts, process = ours("int8"), passages(count, 3, 12), psutil.Process()
    embed(texts[:300])
    before = peak = process.memory_info().rss
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(timed, embed, texts)
        while not job.done():
            time.sleep(0.02)
            peak = max(peak, process.memory_info().rss)
    return [f"{count:,}", job.result(), (peak - before) / 2**20, count * 384 * 4 / 2**20]


def scaling() -> None:
    header = ["Texts of 3 to 12 words", "Seconds", "Growth in memory, MB", "The result, MB"]
    print_table(header, [apart(_growth, count) for count in (1_000, 10_000)], "many embeddings")


def _scores(name: str, quantization: str, queries: list[str], texts: list[str]) -> list[Any]:
    """The passages' vectors, and each query's score for each. A reranker gets a few of each."""
    with ct2stream.load_encoder_sync(name, quantization=quantization) as encoder:
        if encoder.task == "rerank":
            return [None, np.array([encoder.rerank(query, texts[:30]) for query in queries[:30]])]
        prefixes = ("query: ", "passage: ") if "e5" in name else ("", "")
        asked, found = (
            encoder.embed([prefix + text for text in group], truncate="end")
            for prefix, group in zip(prefixes, (queries, texts), strict=True)
        )
    found /= np.linalg.norm(found, axis=1, keepdims=True)
    return [found, asked @ found.T]


def quality() -> None:
    """Each query is six words from the middle of one passage, which it should find."""
    texts, rows = passages(300, 20, 60), []
    queries = [" ".join(text.split()[7:13]) for text in texts]
    for name in MODELS:
        exact, rounded = (_scores(name, kind, queries, texts) for kind in ("float32", "int8"))
        cosines = ["", ""]
        if exact[0] is not None:
            each = (exact[0] * rounded[0]).sum(axis=1)
            cosines = [f"{each.mean():.4f}", f"{each.min():.4f}"]
        a, b = (np.argsort(-scores, axis=1) for _, scores in (exact, rounded))
        shared = np.mean([len({*x[:10]} & {*y[:10]}) / 10 for x, y in zip(a, b, strict=True)])
        ranks = [1 + (order == np.arange(len(order))[:, None]).argmax(axis=1) for order in (a, b)]
        found = " / ".join(f"{(1 / rank).mean():.3f}" for rank in ranks)
        rows.append([name.split("/")[1], *cosines, f"{shared:.0%}", found])
    header = ["Model", "Cosine: mean", "Least", "Same top 10", "Reciprocal rank: float32 / int8"]
    print_table(header, rows, "quality of embeddings")


PARTS = {part.__name__: part for part in (speed, chat, scaling, http, quality)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(PARTS)} (default: all but the last)"
    )
    names = parser.parse_args().parts or list(PARTS)[:-1]
    if unknown := set(names) - PARTS.keys():
        parser.error(f"there is no part named {min(unknown)}")
    for name in names:
        PARTS[name]()


if __name__ == "__main__":
    main()
