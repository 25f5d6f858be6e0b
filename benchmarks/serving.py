"""ct2stream beside the other ways to serve a model, all over HTTP.

python -m benchmarks.serving [--large] [--only lone] [--llama-server PATH] [--openvino PYTHON]
"""

import argparse
import copy
import statistics
import time
from functools import partial
from pathlib import Path

import numpy as np
import tokenizers

import ct2stream
from benchmarks import contenders
from benchmarks import workloads as w
from benchmarks.common import LARGE, SMALL, prose
from benchmarks.results import print_table

Runs = list[list[w.Job]]
WORKLOADS = ["lone", "long", "apart", "burst", "mixed"]


def measures(workload: str, runs: Runs) -> dict[str, float]:
    """A percentile is over the requests of all the runs."""
    rate = statistics.median(map(w.tokens_per_second, runs))
    first = np.percentile([job.first_token for jobs in runs for job in jobs], [50, 95]).tolist()
    whole = np.percentile([job.whole for jobs in runs for job in jobs], [50, 95]).tolist()
    if workload == "long":
        return {"first token, s": first[0]}
    if workload == "lone":
        return {"tokens/s": rate, "first token, s": first[0]}
    return {
        "tokens/s": rate,
        "first token, s": first[0],
        "first token, 95th percentile": first[1],
        "whole reply, s": whole[0],
        "whole reply, 95th percentile": whole[1],
    }


def race(
    workload: str, rounds: Runs, field: dict[str, list[contenders.Server]]
) -> list[list[object]]:
    """All take turns at the same requests. Of a contender's tunings, the first round picks one."""
    runs: dict[str, Runs] = {name: [] for name in field}
    for given in rounds:
        for name, servers in field.items():
            tried = {server: copy.deepcopy(given) for server in servers}
            for server, jobs in tried.items():
                time.sleep(0.5)  # the last contender's threads spin for a while after it ends
                server.run(jobs)
                print(workload, name, server.flags, measures(workload, [jobs]), flush=True)
            best = min(tried, key=lambda server: sum(job.whole for job in tried[server]))
            field = field | {name: [best]}
            runs[name].append(tried[best])
    columns = [measures(workload, each) for each in runs.values()]
    return [[workload.title(), key, *(column[key] for column in columns)] for key in columns[0]]


def memory(field: dict[str, list[contenders.Server]], peak: bool) -> list[float]:
    """Each contender's resident size. Of two tunings, the smaller counts."""
    return [min(server.memory()[peak] for server in servers) for servers in field.values()]


def compare(args: argparse.Namespace, model: str) -> tuple[list[str], list[list[object]]]:
    """The header and the rows of a table."""
    tokenizer = tokenizers.Tokenizer.from_file(
        str(ct2stream.convert_model(model) / "tokenizer.json")
    )
    prompts = w.Prompts(tokenizer.encode(prose()).ids, 0)
    draws = {name: getattr(prompts, name) for name in args.only}
    if model == LARGE:
        draws |= {"long": partial(prompts.long, 800), "apart": partial(prompts.apart, 0.7)}
    rounds = {name: [draws[name]() for _ in range(args.repeats)] for name in args.only}

    firsts = [each[0] for each in rounds.values()]
    lengths = [[len(job.ids) + job.new_tokens for job in jobs] for jobs in firsts]
    slots = max(map(len, lengths))
    room = contenders.Room(slots, each=max(map(max, lengths)), total=2 * max(map(sum, lengths)))
    starts = contenders.chosen(args, model, room)
    field: dict[str, list[contenders.Server]] = {name: [] for name in starts}
    try:
        for name, tunings in starts.items():
            for start in tunings:
                field[name].append(server := start())
                server.run([w.Job(prompts.take(length), 4) for length in (16, 20, 24)])
        ready = ["Memory", "after three short requests, MB", *memory(field, peak=False)]
        rows = [row for name, each in rounds.items() for row in race(name, each, field)]
        rows += [ready, ["Memory", "peak, MB", *memory(field, peak=True)]]
    finally:
        for servers in field.values():
            for server in servers:
                server.stop()
    return ["Workload", "Measure", *field], rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help=f"run {LARGE}")
    contenders.add_flags(parser, WORKLOADS)
    args = parser.parse_args()
    model = LARGE if args.large else SMALL
    print_table(*compare(args, model), f"serving {Path(model).name}")


if __name__ == "__main__":
    main()
