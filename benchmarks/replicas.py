"""Conversations on two Ray replicas: how much of each prompt is cached, for each routing."""

import argparse
import asyncio
import json
import os
import random
import socket
import statistics
import tempfile
import time

import httpx
import psutil
import ray
from ray import serve

import ct2stream
from benchmarks.common import SMALL, prose
from benchmarks.results import print_table
from ct2stream.server.ray import build_app

SYSTEM_WORDS, REPLY_TOKENS = 250, 64


async def converse(http: httpx.AsyncClient, user: int, args: argparse.Namespace) -> list[dict]:
    """One user's turns. The system prompt is shared, and the rest is the user's own."""
    draw, words = random.Random(user), prose().split()
    messages = [{"role": "system", "content": " ".join(words[:SYSTEM_WORDS])}]
    turns = []
    for _ in range(args.turns):
        await asyncio.sleep(draw.uniform(args.pause / 2, args.pause * 3 / 2))
        start = draw.randrange(len(words) - 40)
        said = " ".join(words[start : start + draw.randint(10, 40)])
        messages.append({"role": "user", "content": said})
        body = {"messages": messages, "max_tokens": REPLY_TOKENS, "min_tokens": REPLY_TOKENS}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        began, first, reply = time.perf_counter(), None, ""
        async with http.stream("POST", "/v1/chat/completions", json=body) as response:
            response.raise_for_status()
            async for line in response.aiter_lines():
                chunk = json.loads(line[6:]) if line.startswith("data: {") else {"choices": []}
                for choice in chunk["choices"]:
                    reply += choice["delta"].get("content", "")
                    first = first or (reply and time.perf_counter() - began)
                if chunk.get("usage"):
                    turns.append({**chunk["usage"], "first": first})
        messages.append({"role": "assistant", "content": reply})
    return turns


async def everyone(url: str, args: argparse.Namespace) -> list[dict]:
    async with httpx.AsyncClient(base_url=url, timeout=None) as http:
        users = await asyncio.gather(*(converse(http, user, args) for user in range(args.users)))
    return [turn for turns in users for turn in turns[1:]]


def cpu_seconds() -> float:
    """Of Ray and all that it runs."""
    return sum(sum(one.cpu_times()[:2]) for one in psutil.Process().children(recursive=True))


def measure(url: str, folder: str, routing: str, args: argparse.Namespace) -> list[object]:
    serve.run(build_app({"model": folder, "replicas": 2, "num_cpus": 1, "routing": routing}))
    before = cpu_seconds()
    turns = asyncio.run(everyone(url, args))
    spent = cpu_seconds() - before
    serve.delete("default")
    prompts = sum(turn["prompt_tokens"] for turn in turns)
    cached = sum(turn["prompt_tokens_details"]["cached_tokens"] for turn in turns)
    first = statistics.median(turn["first"] for turn in turns)
    return [routing, f"{cached / prompts:.0%}", (prompts - cached) / len(turns), first, spent]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--users", type=int, default=4)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--pause", type=float, default=8, help="mean seconds before a message")
    args = parser.parse_args()
    folder = args.model if os.path.isdir(args.model) else ct2stream.convert_model(args.model)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with tempfile.TemporaryDirectory() as scratch:
        local = {"_node_ip_address": "127.0.0.1", "_temp_dir": scratch, "include_dashboard": False}
        ray.init("local", num_cpus=2, object_store_memory=10**8, log_to_driver=False, **local)
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            url = f"http://127.0.0.1:{port}"
            rows = [measure(url, str(folder), how, args) for how in ("load", "conversation")]
        finally:
            serve.shutdown()
            ray.shutdown()
    header = ["Routing", "Later turns: cached", "Tokens read a turn", "First token, s", "CPU, s"]
    print_table(header, rows, "replicas")


if __name__ == "__main__":
    main()
