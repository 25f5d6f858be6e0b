"""Converting SmolLM2-360M to int8 beside the official converter, and the time to the first text."""

import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

import ct2stream
from benchmarks.common import MEDIUM, SMALL, checkpoint, print_table

SCRIPTS = Path(sys.executable).parent


def measure(*command: object) -> tuple[float, float]:
    """Seconds, and the peak of the memory of a process and its children together."""
    start, peak = time.perf_counter(), 0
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
    return time.perf_counter() - start, peak / 2**20


def first_text() -> float:
    start = time.perf_counter()
    command = [SCRIPTS / "ct2stream", "generate", SMALL, "Why is the sky blue?", "--chat"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.read(1)
        process.kill()
        return time.perf_counter() - start


def main() -> None:
    source = checkpoint(MEDIUM)
    commands = {
        "ct2stream": ["convert", source, "--output"],
        "ct2-transformers-converter": ["--model", source, "--output_dir"],
    }
    runs = {name: [] for name in commands}
    for _ in range(3):
        for name, words in commands.items():
            with tempfile.TemporaryDirectory() as scratch:
                output = Path(scratch, "model")
                runs[name].append(measure(SCRIPTS / name, *words, output, "--quantization", "int8"))
    rows = [[name, *map(statistics.median, zip(*r, strict=True))] for name, r in runs.items()]
    print_table(["converter", "seconds", "peak memory, MB"], rows)
    ct2stream.convert_model(SMALL)
    seconds = statistics.median(first_text() for _ in range(5))
    print(f"\nFrom process start to the first text, with SmolLM2-135M cached: {seconds:.2f} s")


if __name__ == "__main__":
    main()
