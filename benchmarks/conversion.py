"""Converting to int8 beside the official converter, and the time to the first text."""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import ct2stream
from benchmarks.common import LARGE, MEDIUM, SMALL, checkpoint
from benchmarks.results import print_table

MODELS = (LARGE, MEDIUM, "google/flan-t5-small")
SCRIPTS = Path(sys.executable).parent


def cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def measure(*command: object) -> tuple[float, float, float]:
    """Seconds, CPU seconds and peak memory, of a process and its children together."""
    start, cpu, peak = time.perf_counter(), cpu_seconds(), 0
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
        time.sleep(0.05)
    if process.returncode:
        raise RuntimeError(f"{command[0]} failed")
    return time.perf_counter() - start, cpu_seconds() - cpu, peak / 2**20


def first_text() -> float:
    start = time.perf_counter()
    command = [SCRIPTS / "ct2stream", "generate", SMALL, "Why is the sky blue?", "--chat"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.kill()
        return time.perf_counter() - start


def compare(model: str, repeats: int) -> list[list[object]]:
    source = checkpoint(model)
    commands = {
        "ct2stream": ["convert", source, "--output"],
        "ct2-transformers-converter": ["--model", source, "--output_dir"],
    }
    runs = {name: [] for name in commands}
    for _ in range(repeats):
        for name, words in commands.items():
            with tempfile.TemporaryDirectory() as scratch:
                output = Path(scratch, "model")
                runs[name].append(measure(SCRIPTS / name, *words, output, "--quantization", "int8"))
    return [
        [Path(model).name, name, *map(statistics.median, zip(*figures, strict=True))]
        for name, figures in runs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    rows = [row for model in MODELS for row in compare(model, repeats)]
    print_table(["Model", "Converter", "Seconds", "CPU seconds", "Peak MB"], rows, "conversion")
    ct2stream.convert_model(SMALL)
    seconds = statistics.median(first_text() for _ in range(5))
    print(f"\nFrom process start to the first text, with SmolLM2-135M cached: {seconds:.2f} s")


if __name__ == "__main__":
    main()
