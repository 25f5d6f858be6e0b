"""Microseconds a token: TextDecoder, beside DecodeStream and TextStreamer.

With --growth, it looks instead for a text on which one of the package's patterns or splitters is
slower than linear. Neither `re` nor `regex` counts its steps, so that takes timing, and is no test.
"""

import argparse
import collections
import functools
import importlib
import itertools
import random
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import transformers

import ct2stream
from benchmarks.common import SMALL, prose
from benchmarks.results import print_table
from ct2stream.text.boundaries import RULES
from ct2stream.translation.document import Document

STOPS = ["\nUser:", "###END", "</answer>", "the end."]
PATIENCE_SECONDS = 5

# One of each class that a pattern may tell apart: every sign of ASCII, and other scripts' kinds.
CHARACTERS = [
    *"aA1 \t\n\r\0\x1b!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~",
    *"é好ก。，）…«»•²\xa0\u0301\u200d\u2028\uff0e\U0001f1e9\U0001f31e",
]
FACTOR = 8  # by which the text grows. Linear work grows as much, and quadratic work 64 times.
METHODS = "match|fullmatch|search|finditer|findall|sub|split"
MARKUP = ["*a ", "[a](", "{{<", "{%highlight", "<a ", "$$", "- ", ". ", "1) "]

Split = Callable[[str], object]
Text = tuple[str, ...]  # its start, the unit that is repeated, and its end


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


def decoding() -> None:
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


def texts(seed: str, count: int, openers: Sequence[str]) -> Iterator[Text]:
    draw, bits = random.Random(seed), [*CHARACTERS, *openers]
    yield from (("", unit, end) for unit in bits for end in ("", "a"))
    for _ in range(count):
        # What the pattern itself names is most likely to keep it going.
        pool = draw.choice([bits, [*openers, *"a .\n"]])
        yield tuple(
            "".join(draw.choices(pool, k=draw.randint(*n))) for n in [(0, 2), (1, 3), (0, 1)]
        )


def grows_too_fast(split: Split, parts: Text, size: int = 250) -> bool:
    start, unit, end = parts

    def cost(size: int) -> float:
        text, begun = start + unit * (size // len(unit)) + end, time.thread_time()
        if isinstance(result := split(text), Iterator):
            collections.deque(result, 0)
        return time.thread_time() - begun + 1e-5  # which is about the clock's resolution

    # Noise does not last through three tries, nor at two sizes.
    pairs = [(size, size * FACTOR)] * 3 + [(size * 2, size * 2 * FACTOR)] * 2
    return all(cost(long) > 3 * FACTOR * cost(short) for short, long in pairs)


def named_in(pattern: Any) -> list[str]:
    source = re.sub(r"(?m) # .*|\\[a-zA-Z](\{\w+\})?|\(\?P?<?[\w:=!]+>?", " ", pattern.pattern)
    words = re.findall(r"[a-z]{2,9}|(?:\\\W|[-<>!%:=/#&@,'\"`~])+|[^\s\w]", source)
    return sorted({word.replace("\\", "") or word for word in words})


def compiled(module: str, name: str) -> Iterator[Any]:
    """The patterns that a module keeps under a name, which may be that of a list."""
    value = getattr(importlib.import_module(module), name)
    for item in value if isinstance(value, list) else [value]:
        pattern = item[-1] if isinstance(item, tuple) else item
        if isinstance(pattern.pattern, bytes):  # the same pattern, over characters
            pattern = re.compile(pattern.pattern.decode("latin-1"), pattern.flags)
        yield pattern


def patterns() -> Iterator[tuple[str, Split, Iterator[Text]]]:
    """Each pattern that a module keeps, with each way in which that module uses it."""
    package = Path(ct2stream.__file__).parent
    for path in sorted(package.rglob("*.py")):
        parts = path.relative_to(package.parent).with_suffix("").parts
        if "convert" in parts:  # whose patterns are for the names in a model's files
            continue
        source, module = path.read_text("utf-8"), ".".join(parts)
        for name in re.findall(r"(?m)^(\w+) = .*\bre(?:gex)?\.compile\(", source):
            used = re.findall(rf"\b{name}\.({METHODS})\b", source) or ["search"]
            methods = sorted({method if "match" in method else "finditer" for method in used})
            for pattern, method in itertools.product(compiled(module, name), methods):
                cases = texts(name, 150, named_in(pattern))
                yield f"{module}.{name}.{method}", getattr(pattern, method), cases


def splitters() -> Iterator[tuple[str, Split, Iterator[Text]]]:
    def sentences(format: Any, text: str) -> object:
        return iter(Document(text, format, str.split, (), 170).sentences())

    splits = {"sentences": ct2stream.split_sentences, "words": RULES["word"]}
    splits |= {format: functools.partial(sentences, format) for format in ("text", "markdown")}
    return ((name, split, texts(name, 40, MARKUP)) for name, split in splits.items())


def growth() -> None:
    if not grows_too_fast(re.compile(r"[.!]+[a-z]").search, ("", ".", "")):
        raise SystemExit("A quadratic pattern went unnoticed. Try again on a quieter machine.")
    checks = [*patterns(), *splitters()]
    slow = [
        f"{name} is slower than linear on {text!r}"
        for name, split, cases in checks
        if (text := next(filter(functools.partial(grows_too_fast, split), cases), None))
    ]
    if slow:
        raise SystemExit("\n".join(slow))
    print(f"All {len(checks)} patterns and splitters are linear.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--growth", action="store_true")
    if parser.parse_args().growth:
        growth()
    else:
        decoding()


if __name__ == "__main__":
    main()
