"""SmolLM2-1.7B-Instruct in int4, beside int8 and llama-server's 4 bits.

python -m benchmarks.int4 --llama-server PATH [--only quality lone prompts]
"""

import argparse
import re
from functools import partial
from pathlib import Path

import tokenizers

import ct2stream
from benchmarks import contenders, quality, serving
from benchmarks.common import LARGE, apart
from benchmarks.results import print_table

OURS, THEIRS = ("int8", "int4"), ("Q4_0", "Q4_K_M")
HEADER = ["Workload", "Measure", *OURS, *(f"llama-server {kind}" for kind in THEIRS)]


def compare_quality(llama_server: str) -> list[list[object]]:
    folders = [ct2stream.convert_model(LARGE, quantization=kind) for kind in ("float32", *OURS)]
    tokenizer = tokenizers.Tokenizer.from_file(str(folders[0] / "tokenizer.json"))
    text, windows = quality.sample(tokenizer)
    found = []  # each one's perplexity on prose, and on code
    for folder in folders:
        halves = apart(quality.log_probs, folder, True, windows)[:, quality.LENGTH // 2 :]
        found.append([quality.perplexity(part) for part in halves.reshape(2, -1)])
    for kind in THEIRS:
        weights = contenders.gguf_weights(LARGE, kind, llama_server)
        so_far = quality.llama_perplexities(llama_server, weights, text, tokenizer)
        prose, both = so_far[quality.WINDOWS - 1], so_far[-1]
        found.append([prose, both**2 / prose])
    return [
        [kind, "perplexity over float32", *(f"{other / exact - 1:+.1%}" for other in others)]
        for kind, (exact, *others) in zip(("Prose", "Code"), zip(*found, strict=True), strict=True)
    ]


def compare_speed(llama_server: str, workloads: list[str], repeats: int) -> list[list[object]]:
    memory: dict[str, list[float]] = {}

    def measured(name: str, start: partial) -> contenders.Server:
        """Its memory is read before any request."""
        server = start()
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        memory[name] = [
            int(re.findall(rf"{n}:\s*(\d+)", status)[0]) / 1024 for n in ("VmRSS", "VmHWM")
        ]
        return server

    def choose(room: contenders.Room) -> serving.Starts:
        ours = partial(contenders.OursOverHttp, LARGE)
        starts = {k: [partial(ours, flags=f"--no-speculate --quantization {k}")] for k in OURS}
        starts |= {k: contenders.llama_tunings(llama_server, LARGE, k, room) for k in THEIRS}
        return {
            name: [partial(measured, name, one) for one in each] for name, each in starts.items()
        }

    _, rows = serving.compare(LARGE, workloads, repeats, choose)
    rows = [row for row in rows if "percentile" not in row[1]]
    if "lone" not in workloads:
        return rows
    # llama-server's would count the KV cache that it reserves.
    resident, peak = zip(*(memory[kind] for kind in OURS), strict=True)
    blanks = [""] * len(THEIRS)
    return [
        *rows,
        ["Memory", "loaded, MB", *resident, *blanks],
        ["Memory", "peak while loading, MB", *peak, *blanks],
    ]


def main() -> None:
    parts = {
        "quality": compare_quality,
        "lone": partial(compare_speed, workloads=["lone"], repeats=7),
        "prompts": partial(compare_speed, workloads=["long", "apart"], repeats=3),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", required=True, metavar="PATH")
    parser.add_argument("--only", nargs="+", choices=list(parts), default=list(parts))
    args = parser.parse_args()
    for part in args.only:
        print_table(HEADER, parts[part](args.llama_server), f"int4 {part}")


if __name__ == "__main__":
    main()
