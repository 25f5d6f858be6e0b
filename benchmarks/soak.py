"""5,000 requests on a tiny model, a third of them cancelled, with many different prefixes."""

import asyncio
import gc
import random
from collections import Counter

import psutil

import ct2stream
from benchmarks.common import print_table, tiny_model

ROUNDS, EACH = 5, 1000


async def soak() -> None:
    draw, endings, room = random.Random(0), Counter(), asyncio.Semaphore(100)

    def tokens(count: int) -> list[int]:
        return [draw.randrange(3, 1000) for _ in range(count)]

    async def request(prefix: list[int]) -> None:
        async with room:
            prompt, heat = prefix + tokens(draw.randint(2, 30)), draw.choice([0, 0.7, 1])
            stream = model.generate(prompt, max_tokens=draw.randint(8, 64), temperature=heat)
            if draw.random() < 1 / 3:
                if draw.random() < 0.5:  # while it runs, or else while it waits
                    await anext(stream.steps())
                stream.cancel()
            endings[(await stream.result()).finish_reason] += 1

    rows, process = [], psutil.Process()
    async with ct2stream.load(tiny_model(), prefix_cache_mb=16) as model:
        for _ in range(ROUNDS):
            prefixes = [tokens(draw.randint(0, 120)) for _ in range(200)]
            await asyncio.gather(*(request(draw.choice(prefixes)) for _ in range(EACH)))
            await asyncio.sleep(3)  # idle, so that a full prefix cache is flushed
            gc.collect()
            stats = model.stats()
            row = [endings.total(), endings["cancelled"], stats.waiting + stats.running]
            row += [stats.prefix_cache_hits, process.memory_info().rss / 2**20]
            rows.append([*row, process.num_threads()])
    print_table(["ended", "cancelled", "not ended", "prefix hits", "memory, MB", "threads"], rows)


if __name__ == "__main__":
    asyncio.run(soak())
