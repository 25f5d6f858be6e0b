"""200 conversations through a prefix cache that holds 8, on a model that is never idle.

python -m benchmarks.churn [MODEL]; the default is a tiny model, which takes a minute.
"""

import asyncio
import random
import sys

import psutil

import ct2stream
from benchmarks.common import print_table, prose, tiny_model

CONVERSATIONS, HELD, USERS, TURNS = 200, 8, 2, 3


async def churn(source: object) -> None:
    draw, words = random.Random(0), prose().split()

    def text(count: int) -> str:
        start = draw.randrange(len(words) - count)
        return " ".join(words[start : start + count])

    async def converse(model: ct2stream.Model) -> list[ct2stream.Usage]:
        history, usages = [], []
        for turn in range(TURNS):
            history.append({"role": "user", "content": text(8 if turn else 80)})
            result = await model.chat(history, max_tokens=8, min_tokens=8).result()
            history.append(result.message)
            usages.append(result.usage)
        return usages[1:]

    async with ct2stream.load(source) as model:
        await model.prefill(ids := list(range(3, 103)))
        lengths = [model.count_tokens([{"role": "user", "content": text(80)}]) for _ in range(50)]
        size = HELD * model.stats().prefix_cache_mb * sum(lengths) / len(lengths) / len(ids)

    async def never_idle() -> None:
        while True:
            await model.generate([5, 6], max_tokens=32, min_tokens=32).result()

    async def user(numbers: range) -> list[ct2stream.Usage]:
        return [usage for _ in numbers for usage in await converse(model)]

    rows = []
    async with ct2stream.load(source, prefix_cache_mb=size) as model:
        load = asyncio.create_task(never_idle())
        for start in range(0, CONVERSATIONS, 50):
            shares = [range(start + i, start + 50, USERS) for i in range(USERS)]
            usages = [usage for each in await asyncio.gather(*map(user, shares)) for usage in each]
            hits = 100 * sum(usage.cached_tokens > 50 for usage in usages) // len(usages)
            memory = psutil.Process().memory_info().rss / 2**20
            rows.append([start + 50, hits, model.stats().prefix_cache_flushes, memory])
        load.cancel()
    print_table(["conversations", "later turns that hit, %", "flushes", "memory, MB"], rows)


if __name__ == "__main__":
    asyncio.run(churn(sys.argv[1] if sys.argv[1:] else tiny_model()))
