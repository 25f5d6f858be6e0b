"""What each tuning mechanism gains, and what busy neighbours cost.

python -m benchmarks.conditions [--only allocator,chunks] [--repeats N]
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from unittest import mock

import psutil
import tokenizers

import ct2stream
from benchmarks import contenders
from benchmarks import workloads as w
from benchmarks.common import SMALL, prose
from benchmarks.results import print_table
from ct2stream.config import CHUNK

Figures = dict[str, float]
BATCHING = "ct2stream.scheduling.batching"


def run(model: contenders.Ours, jobs: list[w.Job]) -> list[w.Job]:
    model.run(jobs)
    return jobs


def long_rows(model: contenders.Ours, prompts: w.Prompts) -> Figures:
    shared = prompts.take(1000)
    turns = [run(model, [w.Job(shared + prompts.take(30), 24)])[0] for _ in range(5)]
    return {
        "prefill of 1,000 tokens, s": turns[0].first_token,
        "first token on a cached 1,000, s": w.median_first_token(turns[2:]),
        "a step there, ms": w.median_gap_ms(turns[2:]),
        "memory, MB": psutil.Process().memory_info().rss / 2**20,
    }


def long_prompt(model: contenders.Ours, prompts: w.Prompts) -> Figures:
    """A newcomer, and then a cancel, about half way through a prompt of 8,000 tokens."""
    whole = run(model, [w.Job(prompts.take(8000), 1)])[0].first_token

    async def interrupt() -> Figures:
        stream = model.model.generate(prompts.take(8000), max_tokens=1)
        await asyncio.sleep(whole / 3)
        await model.serve(newcomer := w.Job(prompts.take(24), 1, arrival=time.perf_counter()))
        await asyncio.sleep(whole / 10)
        cancelled = time.perf_counter()
        stream.cancel()
        while model.model.stats().running:
            await asyncio.sleep(0.002)
        return {
            "a newcomer's first token, s": newcomer.first_token,
            "until a cancel has freed the cores, s": time.perf_counter() - cancelled,
        }

    chunk = whole * CHUNK / 8000
    return {"8,000 tokens, s": whole, "the mean chunk, s": chunk} | asyncio.run(interrupt())


def crowd(model: contenders.Ours, prompts: w.Prompts) -> Figures:
    """More arrive than the cores can serve at once, each on a cached prefix of its own length."""
    starts = [prompts.take(length) for length in range(100, 580, 40)]
    run(model, [w.Job(start, 1) for start in starts])
    jobs = [w.Job(start + prompts.take(40), 48, delay=i / 4) for i, start in enumerate(starts)]
    run(model, jobs)
    return {"first token, s": w.median_first_token(jobs), "tokens/s": w.tokens_per_second(jobs)}


def flood(model: contenders.Ours, prompts: w.Prompts) -> Figures:
    jobs = run(model, [w.Job(prompts.take(24), 48, delay=index / 20) for index in range(48)])
    return {"first token, s": w.median_first_token(jobs), "tokens/s": w.tokens_per_second(jobs)}


def equal(model: contenders.Ours, prompts: w.Prompts) -> Figures:
    return {
        f"{count} at once, tokens/s": w.tokens_per_second(run(model, prompts.equal()[:count]))
        for count in (4, 16)
    }


def throughput(model: contenders.Ours, prompts: w.Prompts) -> Figures:
    eight = [w.Job(prompts.take(24), 24) for _ in range(8)]
    return {
        "lone, tokens/s": w.tokens_per_second(run(model, [w.Job(prompts.take(24), 48)])),
        "8 at once, tokens/s": w.tokens_per_second(run(model, eight)),
    }


def starts(model: contenders.Ours, prompts: w.Prompts) -> Figures:
    jobs = run(model, [w.Job(prompts.take(60), 8, delay=1.2 * index) for index in range(6)])
    return {"first token, s": w.median_first_token(jobs), "a step, ms": w.median_gap_ms(jobs)}


def spin() -> None:
    while True:
        sum(range(100))


# What is measured, and its sides: environment variables, and options in lower case.
TRIALS: dict[str, tuple[Callable[..., Figures], dict[str, dict[str, str]]]] = {
    "allocator": (
        long_rows,
        {
            f"{mb} MB, {name}": {"CT2_CPU_ALLOCATOR_CACHE_MB": mb, **side}
            for name, size, side in [
                ("in place", "256", {}),
                ("copied", "256", {"copied": "yes"}),
                ("no accelerator", "1024", {"CT2STREAM_NATIVE": "0"}),
            ]
            for mb in (size, "0")
        },
    ),
    "chunks": (long_prompt, {"default": {}}),
    "pauses": (crowd, {"default": {}, "off": {"without": "ct2stream.engine.cores.Cores.give_way"}}),
    "halving": (
        equal,
        {"default": {"wrap": "yes"}, "off": {"wrap": "yes", "without": f"{BATCHING}._spread"}},
    ),
    "gathering": (flood, {"default": {}, "off": {"without": f"{BATCHING}._alike"}}),
    "python": (throughput, {"quiet": {}, "busy": {"busy": "thread"}}),
    "shared": (
        starts,
        {"default": {"busy": "program"}, "threads=1": {"busy": "program", "threads": "1"}},
    ),
}


def one_side(trial: str, side: str) -> Figures:
    measure, sides = TRIALS[trial]
    tokenizer = tokenizers.Tokenizer.from_file(
        str(ct2stream.convert_model(SMALL) / "tokenizer.json")
    )
    prompts = w.Prompts(tokenizer.encode(prose()).ids, 0)
    if "without" in sides[side]:
        mock.patch(sides[side]["without"], lambda *_: 0).start()
    if "copied" in sides[side]:  # as for a model with windows
        mock.patch("ct2stream.convert.folder.ModelFolder.plain_attention", False).start()
    threads = int(sides[side].get("threads", 0)) or None
    model = contenders.Wrapped() if "wrap" in sides[side] else contenders.Ours(threads=threads)
    run(model, [w.Job(prompts.take(length), 16) for length in (16, 20, 24, 80)])
    if sides[side].get("busy") == "thread":
        threading.Thread(target=spin, daemon=True).start()
    if sides[side].get("busy") != "program":
        return measure(model, prompts)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as program:
        try:
            time.sleep(0.5)
            return measure(model, prompts)
        finally:
            program.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(TRIALS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--side", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.side:
        print(json.dumps(one_side(args.only, args.side)))
        return
    for trial in args.only.split(","):
        sides = TRIALS[trial][1]
        figures: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for side in [*sides] * args.repeats:
            variables = {name: value for name, value in sides[side].items() if name.isupper()}
            command = [sys.executable, "-m", __spec__.name, "--only", trial, "--side", side]
            output = subprocess.check_output(command, env={**os.environ, **variables})
            for measure, value in json.loads(output).items():
                figures[measure][side].append(value)
        rows = [[name, *map(statistics.median, runs.values())] for name, runs in figures.items()]
        print_table([trial, *sides], rows)


if __name__ == "__main__":
    main()
