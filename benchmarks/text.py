"""Microseconds a token: TextDecoder, beside DecodeStream and TextStreamer."""

import itertools
import statistics
import time
from collections.abc import Callable

import numpy as np
import tokenizers
import transformers

import ct2stream
from benchmarks.common import SMALL, prose
from benchmarks.results import print_table

STOPS = ["\nUser:", "###END", "</answer>", "the end."]
PATIENCE_SECONDS = 5


class Silent(transformers.TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        pass


def per_token(make: Callable[[], Callable[[int], object]], ids: list[int]) -> float | str:
    times = []
    for _ in range(5):
        push, start = make(), time.perf_counter()
        for place in range(0, len(ids), 500):
            for token in ids[place : place + 500]:
                push(token)
            if (spent := time.perf_counter() - start) > PATIENCE_SECONDS:
                return f"over {1e6 * spent / (place + 500):.0f}"
        times.append(1e6 * spent / len(ids))
    return statistics.median(times)


def main() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL)
    backend = tokenizer.backend_tokenizer

    def ours(boundary: str) -> Callable[[int], object]:
        return ct2stream.TextDecoder(tokenizer, stop=STOPS, boundary=boundary).push

    def decode_stream() -> Callable[[int], object]:
        stream = tokenizers.decoders.DecodeStream()
        return lambda token: stream.step(backend, token)

    def streamer() -> Callable[[int], object]:
        silent = Silent(tokenizer)
        return lambda token: silent.put(np.array([token]))

    contenders = {
        "TextDecoder, words": lambda: ours("word"),
        "TextDecoder, sentences": lambda: ours("sentence"),
        "DecodeStream": decode_stream,
        "TextStreamer": streamer,
    }
    english = prose()
    for stop in STOPS:  # a decoder that has stopped does no more work
        english = english.replace(stop, "")
    texts = {
        "English": backend.encode(english).ids,
        "Chinese": backend.encode("今天天气很好，我们去公园散步吧。\n").ids,
        "Invalid bytes": [backend.token_to_id("\u00a1")],  # the lone byte 0xA1
    }
    rows = []
    for (name, ids), count in itertools.product(texts.items(), (1000, 100_000)):
        ids = list(itertools.islice(itertools.cycle(ids), count))
        rows.append([name, f"{count:,}", *(per_token(make, ids) for make in contenders.values())])
    print_table(["Text", "Tokens", *contenders], rows, "text")


if __name__ == "__main__":
    main()
