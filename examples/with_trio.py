"""Unrelated trio tasks share engine calls. Run: python examples/with_trio.py"""

import os

import trio

import ct2stream

MODEL = os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct")


async def ask(model: ct2stream.Model, animal: str) -> None:
    async with model.chat(f"Describe the {animal} in one sentence.", max_tokens=40) as stream:
        with trio.move_on_after(30):  # leaving the block frees the row
            async for _ in stream:
                pass
        print(f"{animal}: {stream.text!r}")


async def main() -> None:
    async with ct2stream.load(MODEL) as model:
        async with trio.open_nursery() as nursery:
            for animal in ("otter", "heron", "moth", "yak", "newt", "wren"):
                nursery.start_soon(ask, model, animal)
        print(f"Engine calls: {model.stats().engine_calls}")


trio.run(main)
