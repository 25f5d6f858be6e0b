"""Translating a document, beside plain CTranslate2 at its best. Each has a process of its own."""

import argparse
import itertools
import statistics
import time

import psutil
import tokenizers

import ct2stream
from benchmarks.common import apart, prose
from benchmarks.results import print_table
from ct2stream.host import usable_cores

MODEL, PREFIX = "google-t5/t5-small", "translate English to German: "
BATCH_SIZES = (16, 32, 64)


def sentences(count: int) -> list[str]:
    """Plain ones, so that both contenders give their engine the same text."""
    found = dict.fromkeys(
        one.strip() for one in ct2stream.split_sentences(" ".join(prose().split()))
    )
    plain = [
        one
        for one in found
        if one[0].isupper() and one[-1] == "." and 5 <= len(one.split()) <= 30
        if all(word.strip(",.").replace("-", "").isalpha() for word in one.split())
    ]
    return list(itertools.islice(itertools.cycle(plain), count))


def plain(texts: list[str], beams: int, workers: int, size: int) -> float:
    """Sentences a second. It sorts them all by length, which a stream in order cannot."""
    import ctranslate2

    folder = ct2stream.convert_model(MODEL, progress=False)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    threads = {"inter_threads": workers, "intra_threads": usable_cores() // workers}
    engine = ctranslate2.Translator(str(folder), **threads)

    def translate(some: list[str]) -> list[str]:
        rows = [one.tokens for one in tokenizer.encode_batch([PREFIX + text for text in some])]
        results = engine.translate_batch(rows, beam_size=beams, max_batch_size=size)
        return [tokenizer.decoder.decode(result.hypotheses[0]) for result in results]

    translate(texts[:8])
    start = time.perf_counter()
    translate(texts)
    return len(texts) / (time.perf_counter() - start)


def ours(texts: list[str], beams: int) -> tuple[float, float, float, float]:
    """Sentences a second; the seconds to the first, and for it alone; and the most memory in MB."""
    with ct2stream.load_sync(MODEL, progress=False) as model:

        def first(text: str) -> float:
            start = time.perf_counter()
            with model.translate(text, prefix=PREFIX, beam_size=beams) as translation:
                next(translation)
                return time.perf_counter() - start

        model.translate(" ".join(texts[:8]), prefix=PREFIX, beam_size=beams).result()
        alone, process = statistics.median(first(texts[0]) for _ in range(5)), psutil.Process()
        start, times, memory = time.perf_counter(), [], 0
        for _ in model.translate("\n\n".join(texts), prefix=PREFIX, beam_size=beams):
            times.append(time.perf_counter() - start)
            if len(times) % 50 == 0:
                memory = max(memory, process.memory_info().rss)
    return len(texts) / times[-1], times[0], alone, memory / 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--beams", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--scaling", action="store_true", help="also try ten times the text")
    args, texts, rows = parser.parse_args(), sentences(500), []
    for beams in args.beams:
        ways = itertools.product({1, usable_cores()}, BATCH_SIZES)
        best = max(ways, key=lambda way: apart(plain, texts, beams, *way))
        runs = [
            (apart(plain, texts, beams, *best), *apart(ours, texts, beams))
            for _ in range(args.runs)
        ]
        theirs, rate, first, alone, memory = map(statistics.median, zip(*runs, strict=True))
        rows.append([beams, str(best), theirs, rate, rate / theirs, first, alone, memory])
    header = ["Beams", "Plain's workers and batch", "Plain, sentences/s", "ct2stream", "Ratio"]
    print_table([*header, "First sentence, s", "It alone, s", "Memory, MB"], rows, "translation")
    if args.scaling:
        sizes = [(count, apart(ours, sentences(count), 1)) for count in (500, 5000)]
        print_table(["sentences", "s", "memory, MB"], [[n, n / r[0], r[3]] for n, r in sizes])


if __name__ == "__main__":
    main()
