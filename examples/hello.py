"""One reply, then three at once. Run: python examples/hello.py"""

import asyncio
import os

import ct2stream

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")


async def main() -> None:
    async with ct2stream.load(MODEL) as model:
        async for text in model.chat("Why is the sky blue?", max_tokens=60):
            print(text, end="", flush=True)
        print("\n")

        prompts = ["Once upon a", "def fib(n):", "The capital of Peru"]
        async with model.generate_batch(prompts, max_tokens=8) as batch:
            async for index, text in batch:
                print(index, repr(text))


asyncio.run(main())
