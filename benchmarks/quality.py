"""Perplexity in int8 against float32, on text that was not used to calibrate, beside the peers'.

python -m benchmarks.quality [--llama-server PATH] [--openvino PYTHON]
"""

import argparse
import json
import math
import os
import re
import subprocess
import tempfile
from itertools import takewhile
from pathlib import Path

import httpx
import numpy as np
import tokenizers

import ct2stream
from benchmarks import contenders
from benchmarks.common import LARGE, MEDIUM, SMALL, apart, code, open_generator, prose
from benchmarks.results import print_table
from ct2stream.backend.stepper import Span
from ct2stream.host import usable_cores

MODELS = (LARGE, MEDIUM, SMALL, "ibm-granite/granite-4.0-350m", "openai-community/gpt2")
T5_MODELS = ("google/flan-t5-small", "google-t5/t5-small")
WINDOWS, LENGTH, SOURCES = 4, 512, 24  # of each kind of text


def sample(tokenizer: tokenizers.Tokenizer) -> tuple[str, list[list[int]]]:
    """Stretches from all over the prose and then the code: as one text, and as its windows."""
    pieces = []
    for text in (prose(), code()):
        ids = tokenizer.encode(text).ids
        starts = range(0, len(ids), len(ids) // WINDOWS)[:WINDOWS]
        pieces += [tokenizer.decode(ids[start : start + LENGTH]) for start in starts]
    whole = "".join(pieces) + " So it ends." * 8  # joining them can save a few tokens
    ids = tokenizer.encode(whole).ids
    return whole, [ids[i * LENGTH : (i + 1) * LENGTH] for i in range(2 * WINDOWS)]


def log_probs(folder: Path, accelerated: bool, rows: list[list[int]]) -> np.ndarray:
    """Of each token of each row, from the second."""
    if accelerated:
        with ct2stream.load_sync(folder) as model:
            return np.array([log_probs_in_a_step(model, row) for row in rows])
    engine = open_generator(folder, usable_cores())
    tokens = json.loads((folder / "vocabulary.json").read_text())
    results = engine.score_batch([[tokens[i] for i in row] for row in rows], max_batch_size=1)
    return np.array([result.log_probs for result in results])


def log_probs_in_a_step(model: ct2stream.SyncModel, row: list[int]) -> np.ndarray:
    """As a reply would compute them, with the KV cache in pages."""
    runner, count, found = model._engine.runner, len(row) - 1, []

    def score(logits: np.ndarray) -> list:
        logits = logits - logits.max(axis=1, keepdims=True)
        found.extend(logits[range(count), row[1:]] - np.log(np.exp(logits).sum(axis=1)))
        return []

    table = runner.pool.new_table(None)
    runner.pool.extend(table, count)
    span = Span(0, row[:-1], count, table.addresses(count))
    runner._stepper.run([span], usable_cores(), False, score, lambda _: True)
    runner.pool.release(table)
    return np.array(found)


def perplexity(scores: np.ndarray) -> float:
    return math.exp(-scores.mean())


def llama_perplexity(
    server: str, weights: Path, text: str, tokenizer: tokenizers.Tokenizer
) -> float:
    """By llama.cpp's own program, which scores the second half of each window."""
    # Its windows must be the same, and transformers may have dropped SmolLM2's rule for digits.
    splitting = "smollm" if "Digits" in str(tokenizer.pre_tokenizer) else "gpt-2"
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        command = [Path(server).with_name("llama-perplexity"), "-m", weights, "-f", file.name]
        command += ["-c", LENGTH, "-b", LENGTH, "--chunks", 2 * WINDOWS, "-t", usable_cores()]
        command += ["--override-kv", f"tokenizer.ggml.pre=str:{splitting}"]
        done = subprocess.run(
            [*map(str, command), "--no-escape", "--no-warmup"], capture_output=True, text=True
        )
    return float(re.findall(r"\[\d+\]([\d.]+),", done.stdout)[-1])


def openvino_log_probs(python: str, model: str, rows: list[list[int]]) -> np.ndarray:
    server = contenders.OpenVino(python, model)
    try:
        replies = [httpx.post(f"{server.url}/score", json=row, timeout=None) for row in rows]
        return np.array([reply.json()[1:] for reply in replies])
    finally:
        server.stop()


def compare(name: str, args: argparse.Namespace) -> list[list[object]]:
    """Its rows of the table. For a model that the peers are timed on, it also scores them."""
    exact = ct2stream.convert_model(name, quantization="float32")
    rounded = ct2stream.convert_model(name, quantization="int8")
    tokenizer = tokenizers.Tokenizer.from_file(str(exact / "tokenizer.json"))
    text, rows = sample(tokenizer)
    ways = [(exact, True), (rounded, True), (rounded, False)]
    scores = [apart(log_probs, *way, rows) for way in ways]
    if name in (LARGE, SMALL):
        base, on, off = (perplexity(each[:, LENGTH // 2 :]) for each in scores)
        found = {"ct2stream": on, contenders.UNACCELERATED: off}
        if name == LARGE:
            small = ct2stream.convert_model(name, quantization="int4")
            found[contenders.INT4] = perplexity(
                apart(log_probs, small, True, rows)[:, LENGTH // 2 :]
            )
        for kind in contenders.llama_types(name) if args.llama_server else ():
            weights = contenders.gguf_weights(name, kind, args.llama_server)
            found[f"llama-server {kind}"] = llama_perplexity(
                args.llama_server, weights, text, tokenizer
            )
        if args.openvino:
            theirs = openvino_log_probs(args.openvino, name, rows)
            found["OpenVINO"] = perplexity(theirs[:, LENGTH // 2 :])
        row = [
            "Quality",
            "perplexity over float32",
            *(f"{p / base - 1:+.1%}" for p in found.values()),
        ]
        print_table(["Workload", "Measure", *found], [row], f"perplexity {Path(name).name}")
    loss, table = json.loads((rounded / "ct2stream.json").read_text())["int8_loss"], []
    for kind, part in {"prose": slice(WINDOWS), "code": slice(WINDOWS, None)}.items():
        base, *others = (perplexity(each[part]) for each in scores)
        rises = [f"{value / base - 1:+.1%}" for value in others]
        table.append([Path(name).name, kind, base, *rises, f"{loss:+.1%}"])
    print(table, flush=True)
    return table


def t5_error(name: str) -> list[object]:
    """The RMS error of a log-prob in float32's replies, and how many of those int8 repeats."""
    sentences = [" ".join(s.split()) for s in prose().split(". ") if 60 < len(s) < 200]
    tasks = ("translate English to German: ", "translate English to French: ", "summarize: ")
    chosen = sentences[:: len(sentences) // SOURCES][:SOURCES]
    prompts = [f"{tasks[i % 3]}{sentence}." for i, sentence in enumerate(chosen)]

    def replies(quantization: str, native: str) -> list[ct2stream.Result]:
        os.environ["CT2STREAM_NATIVE"] = native
        with ct2stream.load_sync(name, quantization=quantization) as model:
            return model.generate_batch(prompts, max_tokens=48, logprobs=True).results()

    exact, row = replies("float32", "1"), [Path(name).name]
    for native in "10":
        pairs = list(zip(exact, replies("int8", native), strict=True))
        errors = []
        for a, b in pairs:
            shared = zip(a.token_ids, b.token_ids, a.logprobs, b.logprobs, strict=False)
            errors += [x - y for _, _, x, y in takewhile(lambda s: s[0] == s[1], shared)]
        same = sum(a.token_ids == b.token_ids for a, b in pairs)
        row += [f"{np.sqrt(np.square(errors).mean()):.3f}", f"{same} of {SOURCES}"]
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    contenders.add_peer_flags(parser)
    args = parser.parse_args()
    header = ["Model", "Text", "float32", "int8", "With no accelerator", "Recorded loss"]
    print_table(header, [row for name in MODELS for row in compare(name, args)], "quality")
    header = ["Model", "int8: error", "Same replies", "With no accelerator: error", "Same"]
    print_table(header, [apart(t5_error, name) for name in T5_MODELS], "quality of T5")


if __name__ == "__main__":
    main()
