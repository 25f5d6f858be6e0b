"""NgramCorpus on real source code: time to build, time to follow a stream, and memory."""

import sysconfig
import time
import tracemalloc
from pathlib import Path

import tokenizers

import ct2stream
from benchmarks.common import SMALL, print_table


def main() -> None:
    folder = ct2stream.convert_model(SMALL)
    tokenizer, ids = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")), []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        ids += tokenizer.encode(path.read_text("utf-8")).ids
    rows = []
    for size in (100_000, 1_000_000):
        documents = [ids[start : start + 1000] for start in range(0, size, 1000)]
        corpus, start = ct2stream.NgramCorpus(), time.perf_counter()
        corpus.add("code", documents)
        built = time.perf_counter() - start

        stream = ids[:20_000] + ids[-20_000:]  # half of it known, and half new
        matcher, start = corpus.matcher(), time.perf_counter()
        for token in stream:
            matcher.push(token)
            matcher.propose(32)
        following = 1e6 * (time.perf_counter() - start) / len(stream)

        tracemalloc.start()
        corpus.add("code", documents)
        memory = tracemalloc.get_traced_memory()[0] / 2**20
        tracemalloc.stop()
        rows.append([f"{corpus.sizes()['code']:,}", built, following, memory])
    print_table(["tokens", "build, s", "push and propose, µs", "memory, MB"], rows)


if __name__ == "__main__":
    main()
