"""The longest that loading a model keeps the event loop waiting, in a fresh process.

python -m benchmarks.stalls [MODEL]
"""

import asyncio
import sys
import time

import ct2stream


async def longest_stall(source: str) -> float:
    async def use() -> None:
        async with ct2stream.load(source, progress=False) as model:
            await model.chat("Hi", max_tokens=1).result()

    loading, longest = asyncio.create_task(use()), 0.0
    while not loading.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - start)
    await loading
    return longest


if __name__ == "__main__":
    # Not from benchmarks.common, whose imports would spare the load some of its own.
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    print(f"{asyncio.run(longest_stall(model)):.3f} s")
