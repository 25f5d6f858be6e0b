"""What each tuning mechanism gains, and what busy neighbours cost.

python -m benchmarks.conditions [--only budget,options] [--repeats N]
"""

import argparse
import asyncio
import atexit
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from unittest import mock

import numpy as np
import tokenizers

import ct2stream
from benchmarks import contenders
from benchmarks import workloads as w
from benchmarks.common import LARGE, SMALL, prose
from benchmarks.results import print_table

Figures = dict[str, float]
PLAIN = {"CT2STREAM_NATIVE": "0"}


def run(model: contenders.Ours, jobs: list[w.Job]) -> list[w.Job]:
    model.run(jobs)
    return jobs


def long_rows(model: contenders.Ours, prompts: w.Prompts) -> Figures:
    shared = prompts.take(1000)
    turns = [run(model, [w.Job(shared + prompts.take(30), 24)])[0] for _ in range(4)]
    return {
        "first token on a cached 1,000, s": w.median_first_token(turns[2:]),
        "a step there, ms": w.median_gap_ms(turns[2:]),
    }


def long_prompt(model: contenders.Ours, prompts: w.Prompts) -> Figures:
    """It arrives while a reply is being written."""
    reply, prompt = w.Job(prompts.take(24), 24), w.Job(prompts.take(1000), 1)

    async def both() -> None:
        async def interrupt() -> None:
            while len(reply.times) < 2:
                await asyncio.sleep(0.001)
            prompt.arrival = time.perf_counter()
            await model.serve(prompt)

        await asyncio.gather(model.serve(reply), interrupt())

    asyncio.run(both())
    return {
        "the reply's longest gap, s": float(np.diff(reply.times).max()),
        "the prompt's first token, s": prompt.first_token,
    }


def own_options(model: contenders.Server, prompts: w.Prompts) -> Figures:
    run(model, prompts.schemas()[:2])  # the first schema also indexes the vocabulary
    loads = {
        "all greedy": prompts.burst,
        "own sampling": prompts.mixed,
        "own schema": prompts.schemas,
    }
    return {
        f"{name}, tokens/s": w.tokens_per_second(run(model, jobs())) for name, jobs in loads.items()
    }


def backlog(count: int, model: contenders.Ours, prompts: w.Prompts) -> Figures:
    """A step of 32 replies, with so many prompts cached and as many requests waiting."""
    run(model, [w.Job(prompts.take(8), 1) for _ in range(count)])
    jobs = [w.Job(prompts.take(8), 48) for _ in range(32)]

    async def crowd() -> None:
        running = asyncio.gather(*map(model.serve, jobs))
        await asyncio.sleep(0.1)
        waiting = [model.model.generate(prompts.take(8)) for _ in range(count)]
        await running
        for stream in waiting:
            stream.cancel()

    asyncio.run(crowd())
    return {"a step of 32 replies, ms": w.median_gap_ms(jobs)}


def flood(model: contenders.Ours, prompts: w.Prompts) -> Figures:
    jobs = run(model, [w.Job(prompts.take(24), 32, delay=index / 50) for index in range(32)])
    return {"first token, s": w.median_first_token(jobs), "tokens/s": w.tokens_per_second(jobs)}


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


def budgets(**side: object) -> dict[str, dict]:
    name = "ct2stream.continuous.scheduler.BUDGET"
    return {f"{size} tokens": {**side, "patch": (name, size)} for size in (64, 128, 256)}


def on_and_off(name: str, off: object, **both: object) -> dict[str, dict]:
    return {"On": both, "Off": {**both, "patch": (f"ct2stream.{name}", off)}}


# What is measured, and its sides: environment variables, and options in lower case.
TRIALS: dict[str, tuple[Callable[..., Figures], dict[str, dict]]] = {
    "budget": (long_prompt, budgets()),
    "large budget": (long_prompt, budgets(model=LARGE)),
    "options": (own_options, {"A burst of 16, over HTTP": {"http": True}}),
    "backlog": (backlog, {f"{n} cached and {n} waiting": {"given": [n]} for n in (50, 500)}),
    "python": (throughput, {"Quiet": {}, "Beside a busy Python thread": {"busy": "thread"}}),
    "leaving cores": (
        starts,
        on_and_off("host.Neighbours.free_cores", lambda _: 999, busy="program"),
    ),
    "dividing cores": (
        flood,
        on_and_off("core.cores.Cores.begin_step", lambda _, most: most, **PLAIN),
    ),
    "gathering": (flood, on_and_off("batched.runner._LONGEST_GATHER", 0, **PLAIN)),
    "keeping buffers": (
        long_rows,
        {"On": PLAIN, "Off": {**PLAIN, "CT2_CPU_ALLOCATOR_CACHE_MB": "0"}},
    ),
}


def one_side(trial: str, side: str) -> Figures:
    measure, sides = TRIALS[trial]
    tokenizer = tokenizers.Tokenizer.from_file(
        str(ct2stream.convert_model(SMALL) / "tokenizer.json")
    )
    prompts = w.Prompts(tokenizer.encode(prose()).ids, 0)
    options = sides[side]
    measure = partial(measure, *options.get("given", ()))
    if "patch" in options:
        mock.patch(*options["patch"]).start()
    model = (
        contenders.OursOverHttp()
        if "http" in options
        else contenders.Ours(options.get("model", SMALL))
    )
    if "http" in options:
        atexit.register(model.stop)
    run(model, [w.Job(prompts.take(length), 8) for length in (16, 20, 24, 80)])
    if options.get("busy") == "thread":
        threading.Thread(target=spin, daemon=True).start()
    if options.get("busy") != "program":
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
        rows = [
            [trial, name, *map(statistics.median, runs.values())] for name, runs in figures.items()
        ]
        print_table(["Trial", "Measure", *sides], rows, trial)


if __name__ == "__main__":
    main()
