"""What constraints and the other rules on tokens cost, for a lone request, and their memory."""

import argparse
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import httpx
import jsonschema
import psutil
import tokenizers
from safetensors.numpy import load_file, save_file

import ct2stream
from benchmarks.common import SMALL
from benchmarks.contenders import LlamaServer
from benchmarks.drafts import CHATS, ESSAY
from benchmarks.results import print_table
from benchmarks.schemas import CASES
from tests.tiny import write_tiny

GRANITE = "ibm-granite/granite-4.0-350m"
HINT = "Reply with JSON that fits this schema, and nothing else:\n"
LONGEST = 200


class Reply(NamedTuple):
    text: str
    tokens: int
    seconds: float


def ask(model: ct2stream.SyncModel, prompt: list[int], **options: Any) -> Reply:
    result = model.generate(prompt, **{"max_tokens": LONGEST, "temperature": 0} | options).result()
    return Reply(result.text, len(result.token_ids), result.timings.finished)


def tokenize(model: ct2stream.SyncModel, question: str, system: str | None = None) -> list[int]:
    messages = [{"role": "system", "content": system}] if system else []
    return model.tokenize([*messages, {"role": "user", "content": question}])


def pace(replies: list[Reply]) -> float:
    """Milliseconds a token, the prompts and the compiling of grammars included."""
    return 1000 * sum(r.seconds for r in replies) / sum(r.tokens for r in replies)


def fits(text: str, schema: dict[str, Any]) -> bool:
    try:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def report(title: str, ways: dict[str, list[Reply]]) -> None:
    rows = []
    for name, replies in ways.items():
        valid = sum(fits(r.text, schema) for r, (_, schema) in zip(replies, CASES, strict=True))
        rows.append([title, name, f"{valid} of {len(CASES)}", pace(replies)])
    print_table(["Model", "Way", "Valid", "ms a token"], rows, f"schemas {title.split(',')[0]}")


def warm(model: ct2stream.SyncModel) -> None:
    """The first constraint of a model also indexes its vocabulary."""
    ask(model, tokenize(model, "Hello"), json_schema={"type": "array"}, max_tokens=8)


def hinted(args: argparse.Namespace) -> None:
    # Two models, or the second asking of each prompt could find it in the prefix cache.
    with (
        ct2stream.load_sync(args.granite, speculate=False) as plain,
        ct2stream.load_sync(args.granite, speculate=False) as model,
    ):
        warm(plain), warm(model)
        free, bound = [], []
        for question, schema in CASES:
            prompt = tokenize(model, question, HINT + json.dumps(schema))
            free.append(ask(plain, prompt))
            bound.append(ask(model, prompt, json_schema=schema))
    report("Granite, the schema in the prompt", {"unconstrained": free, "json_schema": bound})
    same = [(a, b) for a, b in zip(free, bound, strict=True) if a.text == b.text]
    print(f"\nTime a token, against unconstrained: {pace(bound) / pace(free):.2f}x")
    if same:
        ratio = sum(b.seconds for _, b in same) / sum(a.seconds for a, _ in same)
        print(f"Time of the {len(same)} replies that it would have written anyway: {ratio:.2f}x")


def unhinted(args: argparse.Namespace) -> None:
    with ct2stream.load_sync(SMALL, speculate=False) as model:
        warm(model)
        cases = [(tokenize(model, question), schema) for question, schema in CASES]
        ways = {"json_schema": [ask(model, prompt, json_schema=schema) for prompt, schema in cases]}
    if args.llama_server:
        server = LlamaServer(args.llama_server)
        try:
            with httpx.Client(base_url=server.url, timeout=None) as client:
                ask_llama(client, cases[0][0][:-8], {"type": "boolean"})
                ways["llama-server"] = [ask_llama(client, *case) for case in cases]
        finally:
            server.stop()
    report("SmolLM2-135M, no hint", ways)


def ask_llama(client: httpx.Client, prompt: list[int], schema: dict[str, Any]) -> Reply:
    body = {"prompt": prompt, "json_schema": schema, "n_predict": LONGEST, "temperature": 0}
    start = time.perf_counter()
    answer = client.post("/completion", json=body).raise_for_status().json()
    return Reply(answer["content"], answer["tokens_predicted"], time.perf_counter() - start)


def options(_: argparse.Namespace) -> None:
    with ct2stream.load_sync(SMALL, speculate=False) as model:
        warm(model)
        common = model.tokenize(" the a and of")
        frequency = {"frequency_penalty=0.5": {"frequency_penalty": 0.5}}
        greedy = {
            "ignore_eos": {"ignore_eos": True, "min_tokens": 0},
            "top_logprobs=20": {"top_logprobs": 20},
            "logit_bias, -100 on four common words": {"logit_bias": dict.fromkeys(common, -100)},
            "logit_bias, -2 on them": {"logit_bias": dict.fromkeys(common, -2)},
            "presence_penalty=0.5": {"presence_penalty": 0.5},
        }
        rows = compare(model, CHATS, 64, 0, greedy | frequency)
        rows += compare(model, CHATS, 64, 0.8, {"min_p=0.05, at temperature 0.8": {"min_p": 0.05}})
        rows += compare(model, [ESSAY], 1000, 0, frequency)
    print_table(["Option", "Tokens", "Time, against none"], rows, "rules")


def compare(
    model: ct2stream.SyncModel, questions: list[str], length: int, heat: float, cases: dict
) -> list[list[object]]:
    cases = {"none": {}} | cases
    replies: dict[str, list[Reply]] = {name: [] for name in cases}
    for question in questions:
        prompt = tokenize(model, question)
        model.prefill(prompt)  # or only the later cases would find it cached
        for name, case in cases.items():
            settings = {"min_tokens": length, "max_tokens": length, "temperature": heat} | case
            replies[name].append(ask(model, prompt, **settings))
    plain = pace(replies.pop("none"))
    return [[name, length, pace(runs) / plain] for name, runs in replies.items()]


def wide_model(folder: Path) -> Path:
    """The tests' tiny model with as many logits as SmolLM2, so that they are all of its memory.

    It only ever chooses ASCII, so a grammar for any text never restarts a row: the worst case.
    """
    write_tiny(folder, vocab_size=49152)
    weights = load_file(folder / "model.safetensors")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    head = weights["lm_head.weight"]
    texts = [tokenizer.decode([i]) for i in range(len(head))]  # empty, past the tokenizer's end
    head[[not (text and text.isascii()) for text in texts]] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return ct2stream.convert_model(folder, folder / "converted", quantization="float32")


def growth(work: Callable[[], object]) -> float:
    """The most megabytes that the process gains during `work`."""
    process, worker = psutil.Process(), threading.Thread(target=work)
    before = peak = process.memory_info().rss
    worker.start()
    while worker.is_alive():
        peak = max(peak, process.memory_info().rss)
        worker.join(0.01)
    return (peak - before) / 2**20


def memory(args: argparse.Namespace) -> None:
    """Of the batched runner, whose calls keep their logits."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, CT2STREAM_NATIVE="0"),
    ):
        name = args.memory_model or wide_model(Path(scratch))
        with ct2stream.load_sync(name, batch_memory_mb=args.memory_mb, prefix_cache_mb=0) as model:
            warm(model)
            prompts = [f"Story number {10 + row}. Once upon a time" for row in range(32)]
            settings = {"regex": "(?s:.*)", "min_tokens": 512, "max_tokens": 512, "temperature": 0}
            calls, results = model.stats().engine_calls, []
            grown = growth(
                lambda: results.extend(model.generate_batch(prompts, **settings).results())
            )
            calls = model.stats().engine_calls - calls
    tokens = sum(len(result.token_ids) for result in results)
    row = [args.memory_model or "tiny, with 49,152 logits", tokens, calls, args.memory_mb, grown]
    print_table(["32 constrained rows", "tokens", "calls", "batch_memory_mb", "MB gained"], [row])


def main() -> None:
    # Memory comes first, while the process has none to spare from the other parts.
    parts = {part.__name__: part for part in (memory, hinted, unhinted, options)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--granite", default=GRANITE, help="its Hub id or folder")
    parser.add_argument("--llama-server", help="the command, with any flags, in quotes")
    parser.add_argument("--memory-model", help="a real model, which takes minutes")
    parser.add_argument("--memory-mb", type=int, default=1024)
    args = parser.parse_args()
    for name, part in parts.items():
        if name in args.only:
            part(args)


if __name__ == "__main__":
    main()
