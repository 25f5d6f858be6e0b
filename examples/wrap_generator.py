"""Stream from a Generator that you made, and go on using it.

Run: python examples/wrap_generator.py
"""

import asyncio
import os

import ctranslate2
import transformers

import ct2stream

folder = ct2stream.convert_model(os.environ.get("MODEL", "HuggingFaceTB/SmolLM2-360M-Instruct"))
# With a second replica, a newcomer need not wait for the running call.
generator = ctranslate2.Generator(str(folder), inter_threads=2, intra_threads=1)
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)


async def main() -> None:
    async with ct2stream.wrap(generator, tokenizer) as model:
        async for text in model.chat("Name three rivers.", max_tokens=40):
            print(text, end="", flush=True)


asyncio.run(main())
(score,) = generator.score_batch([tokenizer.tokenize("The generator is still yours.")])
print(f"\nLog-prob: {sum(score.log_probs):.1f}")
