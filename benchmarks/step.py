"""A lone step of a model too large for the processor's caches, against one read of its weights."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import ct2stream
from benchmarks import contenders
from benchmarks import workloads as w
from benchmarks.common import LARGE
from benchmarks.results import print_table
from ct2stream.convert.weights import read_contents
from ct2stream.host import usable_cores

REPEATS = 5


def in_two_streams(share: np.ndarray) -> float:
    half = len(share) // 2
    return share[:half] @ share[half : 2 * half]


def read_ms(memory: np.ndarray) -> float:
    """The quickest of several passes over it, with all the cores, in one stream each or in two."""
    shares, times = np.array_split(memory, usable_cores()), []
    with ThreadPoolExecutor(len(shares)) as pool:
        for read in [np.max, in_two_streams] * 5:
            start = time.perf_counter()
            list(pool.map(read, shares))
            times.append(1000 * (time.perf_counter() - start))
    return min(times)


def main() -> None:
    spans = read_contents(ct2stream.convert_model(LARGE) / "model.bin").spans
    # A step reads one row of the embeddings, and all of the rest.
    size = sum(len(span) for name, span in spans.items() if "embeddings" not in name)
    memory = np.ones(size // 4, np.float32)
    model, prompts, pairs = contenders.Ours(LARGE), w.Prompts(list(range(300, 5000)), 0), []
    for _ in range(REPEATS):
        model.run(jobs := [w.Job(prompts.take(24), 32)])
        time.sleep(0.5)  # the engine's threads spin for a while
        pairs.append((read_ms(memory), w.median_gap_ms(jobs)))
    read, step = map(statistics.median, zip(*pairs, strict=True))
    header = ["Weights, MB", "One read of them, ms", "A step, ms", "Ratio"]
    print_table(header, [[memory.nbytes / 2**20, read, step, step / read]], "step")


if __name__ == "__main__":
    main()
