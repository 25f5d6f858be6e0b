"""Conversations over HTTP with SmolLM2-135M-Instruct in int8, beside other servers.

python -m benchmarks.chat [--only 1 4] [--llama-server PATH] [--openvino PYTHON]
"""

import argparse
import asyncio
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tokenizers

import ct2stream
from benchmarks import contenders
from benchmarks.common import SMALL, prose
from benchmarks.results import print_table

TURNS, REPLY, SYSTEM = 5, 64, 400
# The users of each, and the tokens of the document that each user's first message holds.
WORKLOADS = {"1": (1, 0), "4": (4, 0), "16": (16, 0), "documents": (1, 2000)}
CONTEXT = 1536  # tokens that llama-server reserves for a user; with 1,024 it has to evict


@dataclass
class Turn:
    first_token: float
    whole: float
    prompt_tokens: int
    cached_tokens: int


@dataclass
class Run:
    users: list[list[Turn]]
    memory: float  # MB, resident at the end

    @property
    def total(self) -> float:
        return sum(turn.whole for turns in self.users for turn in turns)


class Script:
    """What the users say and how long they pause: the same for every contender."""

    def __init__(self, workload: str, seed: int) -> None:
        users, document = WORKLOADS[workload]
        draw, words = random.Random(f"{workload} {seed}"), prose().split()
        tokenizer = tokenizers.Tokenizer.from_file(
            str(ct2stream.convert_model(SMALL) / "tokenizer.json")
        )

        def text(count: int) -> str:
            start = draw.randrange(len(words) - count)
            return " ".join(words[start : start + count])

        def tokens(count: int) -> str:
            return tokenizer.decode(tokenizer.encode(text(count)).ids[:count])

        self.system = tokens(SYSTEM)
        self.users = []
        for _ in range(users):
            turns = [[draw.uniform(2, 6), text(draw.randint(10, 40))] for _ in range(TURNS)]
            turns[0] = [draw.uniform(0, 4) * (users > 1), f"{tokens(document)} {turns[0][1]}"]
            self.users.append(turns)


async def ask(server: contenders.Server, messages: list[dict[str, str]]) -> tuple[Turn, str]:
    # Each server's own way to hold off the end token.
    exact = {"ignore_eos": True} if isinstance(server, contenders.LlamaServer) else {}
    body = {
        "messages": messages,
        "max_tokens": REPLY,
        "temperature": 0,
        "stream_options": {"include_usage": True},
        **(exact or {"min_tokens": REPLY}),
    }
    start, first, reply, usage = time.perf_counter(), 0.0, "", {}
    async for event in server.events("/v1/chat/completions", body):
        reply += "".join(choice["delta"].get("content") or "" for choice in event["choices"])
        first = first or (time.perf_counter() - start if reply else 0)
        usage = event.get("usage") or usage
    assert usage["completion_tokens"] == REPLY, "a reply has the wrong length"
    cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
    return Turn(first, time.perf_counter() - start, usage.get("prompt_tokens", 0), cached), reply


async def converse(server: contenders.Server, script: Script) -> list[list[Turn]]:
    """Each user's turns."""

    async def user(turns: list[list]) -> list[Turn]:
        messages, taken = [{"role": "system", "content": script.system}], []
        for pause, message in turns:
            await asyncio.sleep(pause)
            messages.append({"role": "user", "content": message.strip()})
            turn, reply = await ask(server, messages)
            messages.append({"role": "assistant", "content": reply})
            taken.append(turn)
        return taken

    await ask(server, [{"role": "user", "content": "Hello."}])
    return await asyncio.gather(*map(user, script.users))


def measure(start: Callable[[], contenders.Server], script: Script) -> Run:
    """A server is started afresh for each run, and no other is alive beside it."""
    server = start()
    try:
        users = asyncio.run(converse(server, script))
        return Run(users, server.memory()[0])
    finally:
        server.stop()


def summarize(runs: list[Run]) -> dict[str, object]:
    """A percentile is over the turns of all the runs."""
    openings = [turns[0] for run in runs for turns in run.users]
    later = [turn for run in runs for turns in run.users for turn in turns[1:]]
    first = np.percentile([turn.first_token for turn in later], [50, 95]).tolist()
    whole = np.percentile([turn.whole for turn in later], [50, 95]).tolist()
    prompts = sum(turn.prompt_tokens for turn in later)
    cached = f"{sum(turn.cached_tokens for turn in later) / prompts:.0%}" if prompts else ""
    return {
        "first turn: first token, s": statistics.median(turn.first_token for turn in openings),
        "first turn: whole reply, s": statistics.median(turn.whole for turn in openings),
        "later: first token, s": first[0],
        "later: first token, 95th percentile": first[1],
        "later: whole reply, s": whole[0],
        "later: whole reply, 95th percentile": whole[1],
        "later: prompt cached": cached,
        "memory, MB": statistics.median(run.memory for run in runs),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    contenders.add_flags(parser, list(WORKLOADS))
    args = parser.parse_args()
    for workload in args.only:
        users, document = WORKLOADS[workload]
        each = CONTEXT + document
        field = contenders.chosen(args, SMALL, contenders.Room(users, each, users * each))
        runs = defaultdict(list)
        for seed in range(args.repeats):
            script = Script(workload, seed)
            for name, starts in field.items():  # of its tunings, the first round picks one
                tried = {start: measure(start, script) for start in starts}
                best = min(tried, key=lambda start: tried[start].total)
                field[name] = [best]
                runs[name].append(tried[best])
                print(workload, name, best.args[:1], summarize(runs[name][-1:]), flush=True)
        columns = [summarize(each) for each in runs.values()]
        rows = [[workload, key, *(column[key] for column in columns)] for key in columns[0]]
        print_table(["Users", "Measure", *field], rows, f"chat {workload}")


if __name__ == "__main__":
    main()
